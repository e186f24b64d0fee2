"""What blocks and messages cost, measured through the code that a step runs."""
