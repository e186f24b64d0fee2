"""How often a snapshot is made."""

import math
from collections import deque
from statistics import median

from stageloom.trainer._log import log
from stageloom.trainer._text import counted

#: The share of the training time that snapshots may take.
_BUDGET = 0.03
# The median of a few, since a first step or a save disturbs one.
_LEAST_SAMPLES, _MOST_SAMPLES = 3, 7


class SnapshotInterval:
    """Every rank adds the same figures, so all choose the same steps."""

    def __init__(self, fixed: int | None) -> None:
        self.steps = self._most_said = fixed or 1
        self._is_fixed = fixed is not None
        self._shares: deque[float] = deque(maxlen=_MOST_SAMPLES)

    def add(self, copy_seconds: float, step_seconds: float) -> None:
        """The loop has spent `copy_seconds` on a snapshot, beside a step's own time."""
        self._shares.append(copy_seconds / max(step_seconds, 1e-9))
        if self._is_fixed or len(self._shares) < _LEAST_SAMPLES:
            return
        share = median(self._shares)
        self.steps = max(1, math.ceil(share / _BUDGET))
        if self.steps > self._most_said:
            self._most_said = self.steps
            log.info(f"snapshots    a copy costs {share:.1%} of a step, so {describe_interval(self.steps)}")


def describe_interval(steps: int) -> str:
    when = "after each step" if steps == 1 else f"every {steps:,} steps"
    return f"one is made {when}, and a fault can cost {counted(steps, 'finished step')}"
