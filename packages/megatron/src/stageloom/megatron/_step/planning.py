"""Chooses a schedule for stages that Megatron has already placed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from stageloom.megatron._step.chunk import ChunkSpec
from stageloom.megatron._step.costs import Measured
from stageloom.megatron._step.options import Options, in_microbatch_order
from stageloom.megatron._step.orders import megatron_order, with_late_weights
from stageloom.schedules import Case, Costs, DoesNotFit, Schedule, Stage, generate, search, simulate, with_recompute
from stageloom.schedules._internal import OpKind, with_slack

#: The search leaves room for late messages, which is worth more than a simulated gain of this much.
_PREFERENCE = 1.005


def place(specs: Sequence[ChunkSpec], ranks: int) -> tuple[Stage, ...]:
    edges = pairwise([0, *accumulate(spec.blocks for spec in specs)])
    return tuple(Stage(start, stop, index % ranks) for index, (start, stop) in enumerate(edges))


@dataclass(frozen=True)
class Problem:
    """What a schedule is to be found for."""

    options: Options
    specs: tuple[ChunkSpec, ...]
    ranks: int
    microbatches: int
    #: Megatron's `microbatch_group_size_per_vp_stage`.
    group: int

    @property
    def stages(self) -> tuple[Stage, ...]:
        return place(self.specs, self.ranks)

    @property
    def needs_costs(self) -> bool:
        return self.options.memory_limit is not None or (self.options.schedule == "auto" and self.ranks > 1)

    def megatrons(self) -> Schedule:
        return megatron_order(self.stages, self.microbatches, self.group)

    def while_measuring(self) -> Schedule:
        """Megatron's order, which never splits a backward. Under a limit it is as lean as it may be."""
        lean = self.options.memory_limit is not None and self.options.recompute != "none"
        return self._recomputed(self.megatrons(), "full" if lean else self.options.recompute)

    def unmeasured(self) -> Schedule:
        return self._recomputed(self._named(None), self.options.recompute)

    def best(self, measured: Measured) -> Schedule:
        """The fastest that fits."""
        # A rank's chunks share its generators, so the order of their forwards decides which numbers each one draws.
        costs, _, keep_forwards = measured
        if (limit := self.options.memory_limit) is None:
            costs, limit = self._within_megatrons(measured)
        else:
            costs = self._with_state(costs, [spec.state + spec.optimizer for spec in self.specs])
        wanted = _forwards(self.megatrons())
        found: list[tuple[float, int, Schedule]] = []
        smallest: list[float] = []
        for candidate, handicap in self._candidates(costs, limit, smallest):
            if self.options.schedule == "auto" and keep_forwards and _forwards(candidate) != wanted:
                continue
            result = simulate(candidate, costs)
            smallest.append(max(result.peak_memory))
            if smallest[-1] <= limit and in_microbatch_order(candidate):
                found.append((result.step_time * handicap, len(found), candidate))
        if not found:
            raise DoesNotFit(limit, min(size for size in smallest if size > limit))
        return min(found)[2]

    def head_starts(self, schedule: Schedule, costs: Costs) -> set[tuple[int, int]]:
        """The stages and microbatches whose backward begins by recomputing one layer, after waiting for a gradient.

        There may be no room for an R, which rebuilds every layer. That one layer can always be rebuilt in the wait.
        """
        if self.options.schedule != "auto" or self.options.recompute == "full" or self.ranks == 1:
            return set()
        rebuilt = {(op.stage, op.microbatch) for row in schedule.order for op in row if op.kind is OpKind.RECOMPUTE}
        rests = [costs.blocks[stage.stop - 1] for stage in self.stages[:-1]]
        return {
            (stage, microbatch)
            for stage, rest in enumerate(rests)
            for microbatch in range(self.microbatches)
            if 0 < schedule.dropped(stage, microbatch) == self.specs[stage].droppable and rest.activation <= rest.output
        } - rebuilt

    def _candidates(self, costs: Costs, limit: float, smallest: list[float]) -> Iterator[tuple[Schedule, float]]:
        mode, auto = self.options.recompute, self.options.schedule == "auto"
        configured = any(spec.configured for spec in self.specs)
        may_drop = mode != "none" and (mode is not None or configured or self.options.memory_limit is not None)
        first = self._named(costs)
        for order in (first, *(with_late_weights(first) if auto else ())):
            yield self._recomputed(order, mode), _PREFERENCE
            if may_drop and mode != "full":
                yield self._recomputed(order, "full"), _PREFERENCE
                with suppress(DoesNotFit):
                    fitted = with_recompute(order, mode or "bubble", costs=costs, memory_limit=limit)
                    yield self._clamped(fitted), _PREFERENCE
        if not auto:
            return
        case = Case(costs=costs, ranks=self.ranks, microbatches=self.microbatches, memory_limit=limit)
        try:
            found = with_slack(search(case, stages=self.stages, recompute=may_drop), case, recompute=may_drop)
        except DoesNotFit as error:
            smallest.append(error.smallest_limit)
        else:
            yield self._recomputed(found, "full") if mode == "full" else self._clamped(found), 1.0

    def _named(self, costs: Costs | None) -> Schedule:
        request = self.options.schedule
        if isinstance(request, Schedule):
            return self._clamped(request)
        if request in ("auto", "interleaved"):
            return self.megatrons()
        return generate(request, self.stages, self.microbatches, costs=costs)

    def _recomputed(self, order: Schedule, mode: str | None) -> Schedule:
        """With no mode, a schedule keeps its own recomputation, or gets that of Megatron's config."""
        configured = [spec.configured for spec in self.specs]
        if mode is None:
            if order.recompute:
                return order
            return Schedule(order.stages, order.order, [[count] * self.microbatches for count in configured])
        return self._clamped(with_recompute(order, mode), configured if mode == "advance" and any(configured) else None)

    def _clamped(self, schedule: Schedule, most: Sequence[int] | None = None) -> Schedule:
        """On our stages, and dropping no more than each has layers."""
        most = most or [spec.droppable for spec in self.specs]
        stages = range(len(self.specs))
        table = [[min(schedule.dropped(s, m), most[s]) for m in range(self.microbatches)] for s in stages]
        rows = [
            [op for op in row if op.kind is not OpKind.RECOMPUTE or table[op.stage][op.microbatch]]
            for row in schedule.order
        ]
        return Schedule(self.stages, rows, table)

    def _within_megatrons(self, measured: Measured) -> tuple[Costs, float]:
        """A limit at which no rank holds more than the fullest one does under Megatron's order.

        We cannot see the optimizer, so this has to hold with all of its state and with none.
        """
        costs, order = measured.costs, self._recomputed(self.megatrons(), self.options.recompute)
        # A faster kernel may need more room than Megatron's, and its order always has to fit.
        peaks = list(map(max, simulate(order, measured.megatrons).peak_memory, simulate(order, costs).peak_memory))
        ranks = range(self.ranks)
        least = [sum(spec.state for spec in self.specs[rank :: self.ranks]) for rank in ranks]
        most = [least[rank] + sum(each.optimizer for each in self.specs[rank :: self.ranks]) for rank in ranks]
        room = [max(peaks[o] + min(least[o] - least[r], most[o] - most[r]) for o in ranks) for r in ranks]
        # The search takes one limit, so a rank with less room is given state to make up the difference.
        return self._with_state(costs, [max(room) - each for each in room]), max(room) + 1

    def _with_state(self, costs: Costs, amounts: Sequence[float]) -> Costs:
        blocks = list(costs.blocks)
        for stage, amount in zip(self.stages, amounts, strict=False):
            blocks[stage.start] = replace(blocks[stage.start], state=amount)
        return replace(costs, blocks=tuple(blocks))


def _forwards(schedule: Schedule) -> list[list[int]]:
    return [[op.stage for op in row if op.kind is OpKind.FORWARD] for row in schedule.order]
