"""Going on from the last finished step after a failure."""
