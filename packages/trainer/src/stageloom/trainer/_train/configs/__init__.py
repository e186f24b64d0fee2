"""The whole config, and the sections that set the loop itself."""
