"""How much timing is enough."""

from dataclasses import dataclass

from stageloom.core import UsageError
from stageloom.profiler._values import Checked, Count, Seconds


@dataclass(frozen=True, kw_only=True)
class Repeats(Checked):
    """How long each kind of block is timed at each size."""

    #: Untimed iterations, beyond the passes that build the block and count its memory.
    warmup: int = 0
    #: A fixed number of timed iterations. None stops when the mean is steady, or `seconds` have passed.
    count: Count | None = None
    #: The standard error, over the mean, that counts as steady.
    tolerance: float = 0.005
    #: For the commonest kind. A rarer one matters less and gets less, down to a quarter.
    seconds: Seconds = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.warmup, int) or self.warmup < 0 or not self.tolerance >= 0:
            raise UsageError("The warm-up must be a whole number from 0, and the tolerance a number from 0.")
