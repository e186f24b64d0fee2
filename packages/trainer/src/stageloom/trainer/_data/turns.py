"""Which source gives each row of a mix. It is worked out, not drawn, so every stretch of rows has the mix's shares."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np

from stageloom.core import UsageError

#: The turns repeat. Weights that need a longer period are rounded, each by at most a thousandth of itself if it can be.
_USUAL_PERIOD, _LONGEST_PERIOD, _PRECISION = 100_000, 1 << 20, 1000


def whole_weights(weights: dict[str, float]) -> list[int]:
    """The smallest whole numbers in about the same proportions."""
    exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
    total = sum(exact.values())
    shares = {name: weight / total for name, weight in exact.items()}
    least, name = min((share, name) for name, share in shares.items() if share)
    if least * _LONGEST_PERIOD < 1:
        raise UsageError(f"data.sources.{name} would have less than one row in {_LONGEST_PERIOD:,}. Raise its weight.")
    period = math.lcm(*(share.denominator for share in shares.values()))
    period = min(period, max(_USUAL_PERIOD, math.ceil(_PRECISION / least)), _LONGEST_PERIOD)
    counts = [round(share * period) for share in shares.values()]
    return [count // math.gcd(*counts) for count in counts]


class Turns:
    """Tijdeman's solution of the chairman assignment problem.

    After any number of rows, each of k sources is within 1 - 1 / (2k - 2) rows of its share.
    """

    def __init__(self, weights: Sequence[int]) -> None:
        self._weights, self._period = weights, sum(weights)
        self._sources = np.empty(self._period, np.uint16)
        self._earlier = np.empty(self._period, np.int32)
        slack, counts = max(2 * len(weights) - 2, 2), [0] * len(weights)

        def due(source: int, parts: int) -> int:
            """The first row by which the source is owed `parts / slack` of its next turn."""
            return -(-(counts[source] * slack + parts) * self._period // (slack * weights[source]))

        waiting = sorted((due(source, 1), source) for source in range(len(weights)))
        ready: list[tuple[int, int]] = []
        for row in range(self._period):
            while waiting and waiting[0][0] <= row + 1:
                _, source = heapq.heappop(waiting)
                heapq.heappush(ready, (due(source, slack - 1), source))
            _, source = heapq.heappop(ready)
            self._sources[row], self._earlier[row] = source, counts[source]
            counts[source] += 1
            heapq.heappush(waiting, (due(source, 1), source))

    def at(self, position: int) -> tuple[int, int]:
        """The source, and how many rows it has given before."""
        periods, row = divmod(position, self._period)
        source = int(self._sources[row])
        return source, periods * self._weights[source] + int(self._earlier[row])

    def counts(self, rows: int) -> list[int]:
        """How many of the first rows are each source's."""
        periods, rest = divmod(rows, self._period)
        within = np.bincount(self._sources[:rest], minlength=len(self._weights)).tolist()
        return [periods * weight + count for weight, count in zip(self._weights, within, strict=True)]


@lru_cache(4)
def turns_for(weights: tuple[int, ...]) -> Turns:
    return Turns(weights)
