"""Turns a Pipeline's arguments into its stages, and into a schedule for each number of microbatches."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from stageloom.core import UsageError
from stageloom.schedules._plan.costs import Case, Costs
from stageloom.schedules._plan.errors import DoesNotFit
from stageloom.schedules._plan.generators import generate
from stageloom.schedules._plan.kinds import canonical_kind
from stageloom.schedules._plan.placement import place
from stageloom.schedules._plan.recompute import canonical_mode, with_recompute
from stageloom.schedules._plan.schedule import Schedule, Stage
from stageloom.schedules._plan.search import search, with_slack
from stageloom.schedules._plan.simulator import simulate
from stageloom.schedules._plan.sizes import parse_bytes
from stageloom.schedules._plan.validation import validate

# With no costs, a small price on each operation keeps the search from splitting a backward for nothing.
_UNIT_OVERHEAD = 0.05
# The last percent of a search is worth nothing when the costs are a guess.
_UNIT_EFFORT = 0.1
_USUAL_MICROBATCHES_PER_RANK = 4


class Planner:
    """Checks its arguments when it is made, before anything is measured or sent."""

    def __init__(
        self,
        schedule: str | Schedule,
        recompute: str | None,
        *,
        ranks: int,
        blocks: int,
        split: Sequence[int] | None,
        stages_per_rank: int | None,
        microbatches: int | None,
        memory_limit: float | str | None,
        has_costs: bool,
        replicated: bool = False,
    ) -> None:
        self._replicated = replicated
        self._request = schedule if isinstance(schedule, Schedule) else canonical_kind(schedule)
        self._mode = None if recompute is None else canonical_mode(recompute)
        self._limit = None if memory_limit is None else parse_bytes(memory_limit)
        self._ranks, self._blocks = ranks, blocks
        self._split, self._stages_per_rank = split, stages_per_rank
        self._microbatches = microbatches
        self._schedules: dict[int, Schedule] = {}
        self.costs: Costs | None = None
        if microbatches is not None and (not isinstance(microbatches, int) or microbatches < 1):
            raise UsageError(f"microbatches is how many a step usually has, so it cannot be {microbatches!r}")
        if self._limit is not None and not has_costs:
            raise UsageError("memory_limit needs the blocks' sizes: pass sample= with one microbatch, or costs=")
        self.stages = self._place()

    def _place(self) -> tuple[Stage, ...]:
        request = self._request
        if isinstance(request, str):
            return place(
                request,
                self._ranks,
                self._blocks,
                costs=self.costs,
                stages_per_rank=self._stages_per_rank,
                split=self._split,
                memory_limit=self._limit if self.costs and self._microbatches else None,
                microbatches=self._microbatches,
                recompute=self._mode not in (None, "none"),
            )
        validate(request)
        if self._split is not None or self._stages_per_rank is not None:
            raise UsageError("a Schedule value has its own stages: leave out split and stages_per_rank")
        if request.ranks != self._ranks:
            raise UsageError(f"the schedule is for {request.ranks} ranks, but the pipeline has {self._ranks}")
        if request.stages[-1].stop != self._blocks:
            raise UsageError(f"the schedule is for {request.stages[-1].stop} blocks, but there are {self._blocks}")
        return request.stages

    def settle(self, costs: Costs | None) -> None:
        """Fix the placement for good, and refuse now what cannot fit."""
        if costs is not None and len(costs.blocks) != self._blocks:
            raise UsageError(f"costs describes {len(costs.blocks)} blocks, but there are {self._blocks}")
        self.costs = costs
        self.stages = self._place()
        if costs is not None and self._request == "auto" and self._split is None and self._stages_per_rank is None:
            usual = self._microbatches or _USUAL_MICROBATCHES_PER_RANK * self._ranks
            self._schedules[usual] = self._search(usual, None)
            self.stages = self._schedules[usual].stages
        elif isinstance(self._request, Schedule):
            self.schedule_for(self._request.microbatches)
        elif self._microbatches:
            self.schedule_for(self._microbatches)

    def schedule_for(self, microbatches: int) -> Schedule:
        if microbatches not in self._schedules:
            self._schedules[microbatches] = self._plan(microbatches)
        return self._schedules[microbatches]

    def _plan(self, microbatches: int) -> Schedule:
        request = self._request
        if request == "auto":
            return self._search(microbatches, self.stages)
        if isinstance(request, str):
            return self._fit(generate(request, self.stages, microbatches, costs=self.costs))
        if self._replicated and microbatches < request.microbatches:
            return _shortened(self.schedule_for(request.microbatches), microbatches)
        if microbatches != request.microbatches:
            raise UsageError(
                f"the schedule is for {request.microbatches} microbatches, but the step has {microbatches}"
            )
        return self._fit(request)

    def _search(self, microbatches: int, stages: tuple[Stage, ...] | None) -> Schedule:
        costs = self.costs or replace(Costs.unit(self._blocks), overhead=_UNIT_OVERHEAD)
        case = Case(costs=costs, ranks=self._ranks, microbatches=microbatches, memory_limit=self._limit)
        effort = _UNIT_EFFORT if self.costs is None else 1.0
        found = search(case, stages=stages, recompute=self._mode != "none", effort=effort)
        if self.costs is not None and self._mode in (None, "none"):
            found = with_slack(found, case, recompute=self._mode is None)
        # Under a limit, the search already drops only what it must and rebuilds in idle time.
        return found if self._mode is None or (self._mode == "bubble" and self._limit) else self._fit(found)

    def _fit(self, schedule: Schedule) -> Schedule:
        if self._mode is not None:
            schedule = with_recompute(schedule, self._mode, costs=self.costs, memory_limit=self._limit)
        if self._limit is not None and self.costs is not None:
            peak = max(simulate(schedule, self.costs).peak_memory)
            if peak > self._limit:
                raise DoesNotFit(self._limit, peak, "This schedule, with no further recomputation, does not fit")
        return schedule


def _shortened(schedule: Schedule, microbatches: int) -> Schedule:
    """For a replica with fewer. Leaving operations out can neither block the rest nor need more memory."""
    return replace(
        schedule,
        order=tuple(tuple(op for op in row if op.microbatch < microbatches) for row in schedule.order),
        recompute=tuple(row[:microbatches] for row in schedule.recompute),
    )


def digest(schedule: Schedule) -> str:
    """Short, and different for schedules that differ."""
    text = repr((schedule.stages, schedule.order, schedule.recompute))
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
