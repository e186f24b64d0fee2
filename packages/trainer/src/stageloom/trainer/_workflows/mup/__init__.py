"""`stageloom mup`: the coordinate check, and sweeps of the learning rate."""
