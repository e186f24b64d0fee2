"""Step time and memory of a schedule: every operation runs as early as its rank and its input allow."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import add, sub
from typing import NamedTuple

from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.prices import Price, Prices
from stageloom.schedules._plan.schedule import Op, Schedule, Stage
from stageloom.schedules._plan.validation import execution_order


class Span(NamedTuple):
    """When an operation ran, in seconds, and the most bytes that its rank held meanwhile."""

    op: Op
    start: float
    end: float
    memory: float


#: Each rank's spans, in order.
Timeline = Sequence[Sequence[Span]]


@dataclass(frozen=True)
class Simulation:
    """One simulated step."""

    step_time: float
    #: Bytes, for each rank.
    peak_memory: tuple[float, ...]
    #: The share of the step that the ranks spend idle.
    bubble_rate: float
    #: The same, over the longest time from one rank's first operation to its last, as the Zero Bubble paper counts.
    #: It assumes that steps overlap, with no barrier at the optimizer.
    span_bubble_rate: float
    timeline: tuple[tuple[Span, ...], ...] = field(repr=False)


def simulate(schedule: Schedule, costs: Costs) -> Simulation:
    """Validate a schedule and price it."""
    sequence = execution_order(schedule)
    prices = Prices(schedule.stages, costs)
    priced = [price_row(schedule, row, prices) for row in schedule.order]
    starts, ends, waiting = _replay(schedule, sequence, priced, prices)
    resident = prices.resident(schedule.ranks)
    memory = [list(map(add, peaks_of(row, resident[r]), accumulate(waiting[r]))) for r, row in enumerate(priced)]
    busy = sum(sum(map(sub, end, start)) for start, end in zip(starts, ends, strict=True)) / schedule.ranks
    step_time = max(end[-1] for end in ends if end)
    longest_span = max(end[-1] - start[0] for start, end in zip(starts, ends, strict=True) if end)
    return Simulation(
        step_time=step_time,
        peak_memory=tuple(max(sizes, default=costs.reserved) for sizes in memory),
        bubble_rate=_idle_share(busy, step_time),
        span_bubble_rate=_idle_share(busy, longest_span),
        timeline=tuple(tuple(map(Span, *rank)) for rank in zip(schedule.order, starts, ends, memory, strict=True)),
    )


def step_times(schedule: Schedule, placements: Sequence[Sequence[Stage]], costs: Costs) -> list[float]:
    """Only the step time of an order that recomputes nothing, with its stages cut in each of these ways."""
    rows = [iter(row) for row in schedule.order]
    sequence, found = [(rank, *next(rows[rank])) for rank in execution_order(schedule)], []
    for stages in placements:
        prices = Prices(stages, costs)
        free, made = [0.0] * schedule.ranks, [0.0] * schedule.microbatches
        for rank, stage, kind, microbatch in sequence:
            start = free[rank]
            if kind != "W" and prices.remote[stage + (kind != "F")]:
                start = max(start, made[microbatch] + costs.transfer)
            free[rank] = start + prices[stage, kind, 0].seconds
            if kind != "W":
                made[microbatch] = free[rank]
        found.append(max(free))
    return found


def price_row(schedule: Schedule, row: Sequence[Op], prices: Prices) -> list[Price]:
    """The price of each of one rank's operations."""
    table = schedule.recompute
    if not table:
        return [prices[stage, kind, 0] for stage, kind, _ in row]
    rebuilt = {(stage, microbatch) for stage, kind, microbatch in row if kind == "R"}
    return [prices[s, kind, 0 if kind in "IB" and (s, m) in rebuilt else table[s][m]] for s, kind, m in row]


def peaks_of(row: Sequence[Price], resident: float) -> list[float]:
    """The most that a rank holds during each operation, apart from tensors that wait to be used."""
    held = accumulate((price.change for price in row), initial=resident)
    return [before + price.peak for price, before in zip(row, held, strict=False)]


def _replay(
    schedule: Schedule, sequence: list[int], priced: list[list[Price]], prices: Prices
) -> tuple[list[list[float]], list[list[float]], list[list[float]]]:
    """Each operation's start and end, and the change in the bytes that wait on its rank."""
    order, remote, payload, transfer = schedule.order, prices.remote, prices.payload, prices.costs.transfer
    starts: list[list[float]] = [[] for _ in order]
    ends: list[list[float]] = [[] for _ in order]
    waiting: list[list[float]] = [[0] * len(row) for row in order]
    # A microbatch has one tensor in flight at a time: this is when it was made.
    made = [0.0] * schedule.microbatches
    for rank in sequence:
        done = ends[rank]
        at = len(done)
        stage, kind, microbatch = order[rank][at]
        start = done[-1] if at else 0.0
        if kind in "FIB":
            boundary = stage if kind == "F" else stage + 1
            sent = made[microbatch]
            if payload[boundary] and sent < start:
                waiting[rank][bisect_right(done, sent)] += payload[boundary]
                waiting[rank][at] -= payload[boundary]
            if remote[boundary] and sent + transfer > start:
                start = sent + transfer
            made[microbatch] = start + priced[rank][at].seconds
        starts[rank].append(start)
        done.append(start + priced[rank][at].seconds)
    return starts, ends, waiting


def _idle_share(busy: float, total: float) -> float:
    return max(0.0, 1 - busy / total) if total else 0.0
