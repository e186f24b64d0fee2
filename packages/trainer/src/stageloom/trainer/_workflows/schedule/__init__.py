"""The parts of `stageloom schedule`. Nothing here imports torch."""
