"""Room for operations that run late.

The fastest schedule in simulation often has each message arrive just as it is needed, so on a real machine every delay
spreads to the next rank. One that was planned for late messages keeps more work in hand, and is often as fast.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from stageloom.schedules._plan.costs import Case
from stageloom.schedules._plan.errors import DoesNotFit
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.search._driver import search
from stageloom.schedules._plan.simulator import simulate

#: How late a message may be on its way through all the ranks, as a share of a rank's time for one microbatch.
_LATENESS = (1.0, 0.3)
_MOST_SLOWDOWN = 1.005
#: With no limit we do not know how much memory there is, so only a little is spent.
_SPARE_BYTES = 128 * 2**20
#: Past this many operations, more searches would take longer than they are likely to save.
_MOST_OPERATIONS = 2000
_EFFORT = 0.3


def with_slack(schedule: Schedule, case: Case, *, recompute: bool) -> Schedule:
    """An order on the same stages that suffers less from delays, or `schedule` if that would cost time or memory."""
    costs = case.costs
    if case.ranks == 1 or sum(map(len, schedule.order)) > _MOST_OPERATIONS:
        return schedule
    tight = simulate(schedule, costs)
    limit = max(tight.peak_memory) + _SPARE_BYTES if case.memory_limit is None else case.memory_limit
    per_hop = sum(block.work for block in costs.blocks) / case.ranks / (case.ranks - 1)
    may_drop = recompute and case.memory_limit is not None
    for lateness in _LATENESS:
        late = replace(case, costs=replace(costs, transfer=costs.transfer + lateness * per_hop), memory_limit=limit)
        with suppress(DoesNotFit):
            loose = search(late, stages=schedule.stages, recompute=may_drop, effort=_EFFORT)
            # On time, other tensors wait than when messages are late, so the peak has to be checked again.
            result = simulate(loose, costs)
            if result.step_time <= _MOST_SLOWDOWN * tight.step_time and max(result.peak_memory) <= limit:
                return loose
    return schedule
