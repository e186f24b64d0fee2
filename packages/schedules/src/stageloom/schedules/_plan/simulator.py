"""Step time and memory of a schedule: every operation runs as early as its rank and its input allow."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, repeat
from operator import add, attrgetter, sub
from typing import NamedTuple

from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.operations import BACKWARDS, TRAITS, F, Op, OpKind, R
from stageloom.schedules._plan.prices import Price, Prices
from stageloom.schedules._plan.schedule import KEEP, Schedule, Stage
from stageloom.schedules._plan.validation import check_parts, execution_order, validate

_PEAK, _CHANGE = attrgetter("peak"), attrgetter("change")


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


class SimulatedStep:
    """The step of a schedule whose parts are known to be right, for passes that try many."""

    def __init__(self, schedule: Schedule, prices: Prices) -> None:
        self._order = schedule.order
        priced = [price_row(schedule, row, prices) for row in schedule.order]
        self.starts, self.ends, waiting = _run(schedule, priced, prices)
        residents = prices.resident(schedule.ranks)
        held = zip(priced, residents, waiting, strict=True)
        self.memory = [list(map(add, peaks_of(row, resident), accumulate(waits))) for row, resident, waits in held]
        self.step_time = max(end[-1] for end in self.ends if end)
        self.peak_memory = tuple(max(sizes, default=idle) for sizes, idle in zip(self.memory, residents, strict=True))

    @cached_property
    def timeline(self) -> tuple[tuple[Span, ...], ...]:
        ranks = zip(self._order, self.starts, self.ends, self.memory, strict=True)
        # Calling Span itself goes through Python, and takes twice as long.
        return tuple(tuple(map(tuple.__new__, repeat(Span), zip(*rank, strict=True))) for rank in ranks)


def simulate(schedule: Schedule, costs: Costs) -> Simulation:
    """Validate a schedule and price it.

    A stage's output, or its gradient, counts against the rank that will use it, from when it is made until it is used.
    """
    check_parts(schedule)
    simulated = SimulatedStep(schedule, Prices(schedule.stages, costs))
    rows = list(zip(simulated.starts, simulated.ends, strict=True))
    busy = sum(sum(map(sub, end, start)) for start, end in rows) / schedule.ranks
    return Simulation(
        step_time=simulated.step_time,
        peak_memory=simulated.peak_memory,
        bubble_rate=_idle_share(busy, simulated.step_time),
        span_bubble_rate=_idle_share(busy, max(end[-1] - start[0] for start, end in rows if end)),
        timeline=simulated.timeline,
    )


def step_times(schedule: Schedule, placements: Sequence[Sequence[Stage]], costs: Costs) -> list[float]:
    """Only the step time of an order that recomputes nothing, with its stages cut in each of these ways."""
    rows = [iter(row) for row in schedule.order]
    remote, transfer = Prices(schedule.stages, costs).remote, costs.transfer
    steps: dict[tuple[int, OpKind], int] = {}
    sequence, found = [], []
    for rank in execution_order(schedule):
        stage, kind, microbatch = next(rows[rank])
        direction, step = TRAITS[kind].direction, steps.setdefault((stage, kind), len(steps))
        sequence.append((rank, step, microbatch, direction and remote[stage + (direction < 0)], direction))
    for stages in placements:
        prices = Prices(stages, costs)
        seconds = [prices.seconds(stage, kind) for stage, kind in steps]
        free, made = [0.0] * schedule.ranks, [0.0] * schedule.microbatches
        for rank, step, microbatch, receives, sends in sequence:
            start = free[rank]
            if receives and (arrival := made[microbatch] + transfer) > start:
                start = arrival
            free[rank] = end = start + seconds[step]
            if sends:
                made[microbatch] = end
        found.append(max(free))
    return found


def price_row(schedule: Schedule, row: Sequence[Op], prices: Prices) -> list[Price]:
    """The price of each of one rank's operations."""
    if not (schedule.recompute or schedule.savings):
        return [prices[stage, kind, KEEP, False] for stage, kind, _ in row]
    drops = {(s, m): schedule.drop(s, m) for s, kind, m in row if kind is F}
    done = {(stage, microbatch) for stage, kind, microbatch in row if kind is R}
    return [prices[s, kind, drops[s, m], kind in BACKWARDS and (s, m) in done] for s, kind, m in row]


def peaks_of(row: Sequence[Price], resident: float) -> list[float]:
    """The most that a rank holds during each operation, apart from tensors that wait to be used."""
    return list(map(add, accumulate(map(_CHANGE, row), initial=resident), map(_PEAK, row)))


def _run(
    schedule: Schedule, priced: list[list[Price]], prices: Prices
) -> tuple[list[list[float]], list[list[float]], list[list[float]]]:
    """Each operation's start and end, and the change in the bytes that wait on its rank."""
    order, remote, payload, transfer = schedule.order, prices.remote, prices.payload, prices.costs.transfer
    starts: list[list[float]] = [[] for _ in order]
    ends: list[list[float]] = [[] for _ in order]
    waiting: list[list[float]] = [[0] * len(row) for row in order]
    # A microbatch has one tensor in flight at a time: this is when it was made, and how many stages it has passed.
    made, passed = [0.0] * schedule.microbatches, [0] * schedule.microbatches
    owners, last = [stage.rank for stage in schedule.stages], 2 * len(schedule.stages) - 1
    takers = [*owners[1:], *reversed(owners), 0]
    awake, awaited = deque(range(len(order))), [-1] * len(order)
    while awake:
        rank = awake.popleft()
        row, costs, begun, done, waits = order[rank], priced[rank], starts[rank], ends[rank], waiting[rank]
        clock = done[-1] if done else 0.0
        for at in range(len(done), len(row)):
            stage, kind, microbatch = row[at]
            if direction := TRAITS[kind].direction:
                turn, boundary = (stage, stage) if direction > 0 else (last - stage, stage + 1)
                if passed[microbatch] != turn:
                    awaited[rank] = microbatch
                    break
                sent = made[microbatch]
                if sent < clock and (size := payload[boundary]):
                    waits[bisect_right(done, sent)] += size
                    waits[at] -= size
                if remote[boundary] and sent + transfer > clock:
                    clock = sent + transfer
                made[microbatch], passed[microbatch] = clock + costs[at].seconds, turn + 1
                if awaited[taker := takers[turn]] == microbatch:
                    awaited[taker] = -1
                    awake.append(taker)
            begun.append(clock)
            clock += costs[at].seconds
            done.append(clock)
    if list(map(len, ends)) != list(map(len, order)):
        validate(schedule)  # names the deadlock
    return starts, ends, waiting


def _idle_share(busy: float, total: float) -> float:
    return max(0.0, 1 - busy / total) if total else 0.0
