"""What each rank does."""
