"""What the other stageloom packages use, and users are not offered."""

from stageloom.precision._patterns import Paths

__all__ = ["Paths"]
