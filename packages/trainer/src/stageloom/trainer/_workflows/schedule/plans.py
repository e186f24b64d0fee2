"""Making one kind of schedule for a case."""

from dataclasses import dataclass
from typing import NamedTuple

from stageloom import schedules
from stageloom.schedules import Case, Schedule, Simulation


class ScheduledCase(NamedTuple):
    """A schedule and its simulation."""

    name: str
    schedule: Schedule
    result: Simulation


@dataclass(frozen=True)
class ScheduleOptions:
    """The commands' options that shape a schedule."""

    mode: str | None
    stages_per_rank: int | None
    split: list[int] | None

    def recomputed(self, planned: Schedule, case: Case) -> Schedule:
        if self.mode is None:
            return planned
        return schedules.with_recompute(planned, self.mode, costs=case.costs, memory_limit=case.memory_limit)


def make_plan(kind: str, case: Case, options: ScheduleOptions) -> ScheduledCase:
    stages = None
    if kind != "auto" or options.stages_per_rank is not None or options.split is not None:
        stages = schedules.place(
            kind,
            case.ranks,
            len(case.costs.blocks),
            costs=case.costs,
            stages_per_rank=options.stages_per_rank,
            split=options.split,
            memory_limit=case.memory_limit,
            microbatches=case.microbatches,
            recompute=options.mode not in (None, "none"),
        )
    if kind == "auto" or stages is None:
        found = schedules.search(case, stages=stages, recompute=options.mode != "none")
        # The search has already dropped only what it must.
        return priced(kind, options.recomputed(found, case) if options.mode in ("full", "advance") else found, case)
    named = schedules.generate(kind, stages, case.microbatches, costs=case.costs)
    return priced(kind, options.recomputed(named, case), case)


def priced(name: str, planned: Schedule, case: Case) -> ScheduledCase:
    return ScheduledCase(name, planned, schedules.simulate(planned, case.costs))
