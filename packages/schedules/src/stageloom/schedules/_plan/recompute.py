"""Recomputation as passes over any schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from stageloom.core import UsageError
from stageloom.schedules._plan import limits
from stageloom.schedules._plan.costs import BlockCost, Costs
from stageloom.schedules._plan.errors import DoesNotFit
from stageloom.schedules._plan.eviction import Key, RankMemory
from stageloom.schedules._plan.operations import BACKWARDS, F, Op, R, W
from stageloom.schedules._plan.prices import Prices
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.simulator import SimulatedStep, peaks_of, price_row
from stageloom.schedules._plan.sizes import parse_limit
from stageloom.schedules._plan.validation import validate

MODES = ("none", "full", "advance", "bubble")

#: Recomputing changes the timing, and so which tensors wait on a rank. This many tries may allow for that.
_TRIES = 8


def canonical_mode(name: str) -> str:
    """The name as `MODES` spells it."""
    return limits.choose("recompute mode", name, MODES)


def with_recompute(
    schedule: Schedule, mode: str, *, costs: Costs | None = None, memory_limit: float | str | None = None
) -> Schedule:
    """The same order, with its recomputation replaced.

    - `none` keeps every activation, whatever the limit.
    - `full` checkpoints every block and recomputes it inside the backward.
    - `advance` recomputes in an R while the rank waits for the gradient, and keeps what is used at once.
    - `bubble` checkpoints only what exceeds `memory_limit`, or without one, as many chunks as the model has stages.

    Raises DoesNotFit if checkpointing everything still exceeds `memory_limit`.
    """
    mode = canonical_mode(mode)
    validate(schedule)
    plain = Schedule(schedule.stages, [[op for op in row if op.kind is not R] for row in schedule.order])
    if mode == "none":
        return plain
    full = replace(plain, recompute=tuple((size,) * plain.microbatches for size in plain.split))
    if memory_limit is None or memory_limit == math.inf:
        return full if mode == "full" else _advance(plain) if mode == "advance" else _within_one_model(plain, costs)
    if costs is None:
        raise UsageError("A memory limit needs costs, to know how large the activations are. Give both, or neither.")
    limit = parse_limit(memory_limit)
    first_choice = full if mode == "full" else _advance(plain) if mode == "advance" else plain
    prices = Prices(plain.stages, costs)
    if (peak := max(SimulatedStep(first_choice, prices).peak_memory)) <= limit:
        return first_choice
    if (least := max(SimulatedStep(full, prices).peak_memory)) > limit:
        raise DoesNotFit(limit, min(least, peak), "This schedule does not fit, even with every block recomputed,")
    return _MemoryFitter(plain, prices, limit, _advance_checkpoints(plain) if mode == "advance" else None).run() or full


def _advance_checkpoints(plain: Schedule) -> dict[Key, int]:
    """Every block, unless the rank runs nothing but weight gradients between its forward and its backward."""
    split, checkpointed = plain.split, {}
    for row in plain.order:
        for op, following in pairwise(op for op in row if op.kind is not W):
            if op.kind is F and (following.stage, following.microbatch) != (op.stage, op.microbatch):
                checkpointed[op.stage, op.microbatch] = split[op.stage]
    return checkpointed


def _advance(plain: Schedule) -> Schedule:
    checkpointed, stages = _advance_checkpoints(plain), plain.stages
    waits = [stage.rank != following.rank for stage, following in pairwise(stages)] + [False]
    rows: list[list[Op]] = [[] for _ in plain.order]
    for row, original in zip(rows, plain.order, strict=True):
        for op in original:
            if op.kind in BACKWARDS and waits[op.stage] and (op.stage, op.microbatch) in checkpointed:
                row.append(Op(op.stage, R, op.microbatch))
            row.append(op)
    return _assemble(plain, rows, checkpointed)


def _within_one_model(plain: Schedule, costs: Costs | None) -> Schedule:
    """Fit a model of one block a stage, each holding one chunk, into as many chunks as there are stages."""
    prices = Prices(plain.stages, costs or Costs.unit(plain.stages[-1].stop))
    blocks = [prices.costs.blocks[start:stop] for start, stop, _ in plain.stages]
    chunks = tuple(
        BlockCost(
            forward=sum(block.forward for block in own),
            backward_input=sum(block.backward_input for block in own),
            backward_weight=sum(block.backward_weight for block in own),
            activation=1,
        )
        for own in blocks
    )
    coarse = Schedule([(s, s + 1, stage.rank) for s, stage in enumerate(plain.stages)], plain.order)
    prices = Prices(coarse.stages, replace(prices.costs, blocks=chunks, reserved=0))
    fitted = _MemoryFitter(coarse, prices, len(chunks), None).run()
    if fitted is None:
        raise RuntimeError("Checkpointing chunks failed to meet a bound that one chunk at a time always meets.")
    table = [[len(own) * count for count in row] for own, row in zip(blocks, fitted.recompute, strict=False)]
    return Schedule(plain.stages, fitted.order, table)


def _assemble(plain: Schedule, rows: Sequence[Sequence[Op]], checkpointed: dict[Key, int]) -> Schedule:
    table = [[checkpointed.get((s, m), 0) for m in range(plain.microbatches)] for s in range(len(plain.stages))]
    return Schedule(plain.stages, rows, table)


class _MemoryFitter:
    """Checkpoints as little as fits the limit, or `at_least` that much, and recomputes ahead where there is room."""

    def __init__(self, plain: Schedule, prices: Prices, limit: float, at_least: dict[Key, int] | None) -> None:
        self.plain, self.prices, self.limit, self.at_least = plain, prices, limit, at_least or {}
        self.resident = self.prices.resident(plain.ranks)
        self.room = [[limit - held] * len(row) for row, held in zip(plain.order, self.resident, strict=True)]

    def run(self) -> Schedule | None:
        for attempt in range(_TRIES):
            ranks = [RankMemory(row, room, self.prices) for row, room in zip(self.plain.order, self.room, strict=True)]
            for rank in ranks:
                rank.evict(self.at_least)
            checkpointed = {key: count for rank in ranks for key, count in rank.checkpointed.items()}
            schedule = _assemble(self.plain, [rank.with_recomputations() for rank in ranks], checkpointed)
            result = SimulatedStep(schedule, self.prices)
            if max(result.peak_memory) <= self.limit:
                return self._hoisted(schedule, result, ranks)
            self._allow_for_waiting(schedule, result, everywhere=attempt >= _TRIES // 2)
        return None

    def _allow_for_waiting(self, schedule: Schedule, result: SimulatedStep, everywhere: bool) -> None:
        """Take the tensors that waited on each rank out of its room: where they did, or at last throughout."""
        for row, sizes, held, room in zip(schedule.order, result.memory, self.resident, self.room, strict=True):
            own = peaks_of(price_row(schedule, row, self.prices), 0)
            at = 0
            for op, size, peak in zip(row, sizes, own, strict=True):
                room[at] = min(room[at], self.limit - max(held, size - peak))
                at += op.kind is not R
            if everywhere and room:
                room[:] = [min(room)] * len(room)

    def _hoisted(self, schedule: Schedule, result: SimulatedStep, ranks: list[RankMemory]) -> Schedule:
        """Move Rs back into earlier waits, if that is faster and still fits."""
        if not schedule.recompute:
            return schedule
        self._allow_for_waiting(schedule, result, everywhere=False)
        rows = [rank.with_recomputations(idle) for rank, idle in zip(ranks, _idle_times(result), strict=True)]
        hoisted = Schedule(schedule.stages, rows, schedule.recompute)
        other = SimulatedStep(hoisted, self.prices)
        return hoisted if other.step_time < result.step_time and max(other.peak_memory) <= self.limit else schedule


def _idle_times(result: SimulatedStep) -> list[list[float]]:
    """How long each rank waits before each operation other than R."""
    waits: list[list[float]] = []
    for spans in result.timeline:
        ends = [0.0, *(span.end for span in spans)]
        waits.append([])
        for at, span in enumerate(spans):
            if span.op.kind is not R:
                wait = span.start - ends[at]
                # An R that ended before the gradient came is already hidden, and keeps its place.
                waits[-1].append(math.inf if wait > 0 and at and spans[at - 1].op.kind is R else wait)
    return waits
