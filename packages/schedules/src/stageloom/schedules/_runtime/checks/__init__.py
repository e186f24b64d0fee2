"""What every step checks, where a split model could silently differ from the whole."""
