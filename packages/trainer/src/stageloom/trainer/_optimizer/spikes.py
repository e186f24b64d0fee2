"""Which steps have a spike in their gradient's norm."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

#: No step is judged against fewer.
_FEWEST = 8


class SpikeTest:
    """It sees only the whole model's norm, which every rank has to the bit, so all of them decide alike."""

    def __init__(self, factor: float, window: int) -> None:
        self._factor, self._fewest = factor, min(_FEWEST, window)
        self._norms: deque[float] = deque(maxlen=window)
        self.skipped = 0

    def is_spike(self, norm: float) -> bool:
        """A finite spike's norm is remembered too, so a lasting rise is accepted within half a window."""
        found = True
        if math.isfinite(norm):
            found = len(self._norms) >= self._fewest and norm > self._factor * statistics.median(self._norms) > 0
            self._norms.append(norm)
        self.skipped += found
        return found

    def state(self) -> dict[str, Any]:
        return {"norms": list(self._norms), "skipped": self.skipped}

    def resume(self, state: Mapping[str, Any]) -> None:
        self._norms.extend(state["norms"])
        self.skipped = state["skipped"]
