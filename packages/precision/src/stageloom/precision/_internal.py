"""What the other stageloom packages use, and users are not offered."""

from stageloom.precision._patterns import Paths
from stageloom.precision._policy import pattern_text

__all__ = ["Paths", "pattern_text"]
