"""From a device's free memory, and any limit that the user gave, to the limit that a plan is made for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TypeVar

from stageloom.schedules._plan.errors import DoesNotFit

T = TypeVar("T")

_FRAGMENTATION = 0.06
#: For communicators, workspaces and kernels. A small device has small ones, or it could run nothing.
_RUNTIME_BYTES, _RUNTIME_SHARE = 2 * 2**30, 0.12
#: Free memory differs a little from run to run, and rounding keeps that from changing the plan.
_SIGNIFICANT_BITS = 7
#: After a step has run out of memory, the next plan aims at this share of its peak.
_TIGHTER = 0.8


def usable_memory(capacity: float) -> int:
    """What a plan may fill with tensors, of a device that has `capacity` bytes free. The rest is the reserve."""
    rest = int(capacity * (1 - _FRAGMENTATION) - min(_RUNTIME_BYTES, capacity * _RUNTIME_SHARE))
    shift = max(0, rest.bit_length() - _SIGNIFICANT_BITS)
    return rest >> shift << shift


@dataclass(frozen=True)
class Budget:
    """The bytes that each rank should stay within, and those past which a plan is refused."""

    limit: float
    ceiling: float
    #: What the average rank has. It is below `ceiling` where one rank can use what another leaves.
    capacity: float = math.inf
    #: Whether `limit` is the user's own, which is met as it is or refused.
    given: bool = True

    @classmethod
    def of(cls, capacity: float, asked: float | None = None, *, sharers: int = 1) -> Budget:
        """`capacity` is a rank's share of the memory that `sharers` ranks draw on. It binds whatever is asked."""
        if asked is not None and asked <= capacity:
            return cls(asked, asked)
        return cls(usable_memory(capacity), min(capacity * sharers, asked or math.inf), capacity, given=False)

    def below(self, peak: float) -> Budget:
        """For a plan to replace one that ran out of memory, though its predicted `peak` was within the budget."""
        limit, ceiling = min(self.limit, int(_TIGHTER * peak)), min(self.ceiling, math.ceil(peak) - 1)
        return replace(self, limit=limit, ceiling=ceiling, given=False)

    def meet(self, plan: Callable[[float], T], peaks: Callable[[T], Sequence[float]]) -> T:
        """`plan(limit)`, or if that raises DoesNotFit, a plan that takes a little of the reserve."""
        try:
            return plan(self.limit)
        except DoesNotFit as refusal:
            if self.given:
                raise
            least, subject = refusal.smallest_limit, refusal.subject
        has = min(self.ceiling, self.capacity)
        if least > has:
            # What a refusal names is for balanced stages, and others may need less.
            with suppress(DoesNotFit):
                return plan(has)
        if least <= self.ceiling:
            # The minimum-memory schedule runs one microbatch at a time.
            found = plan(least + max(0, int(has - least) // 4))
            if fmean(peaks(found)) <= self.capacity:
                return found
        raise DoesNotFit(has, least, subject, available=True)
