"""The unsplit model: its names and ties, its state, and how its blocks get memory."""
