"""The parts of `stageloom profile`, `plan` and `simulate`. Only measuring imports torch."""
