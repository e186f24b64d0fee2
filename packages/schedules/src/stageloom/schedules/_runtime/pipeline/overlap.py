"""A W starts early, inside the operation before it, while that waits for an exchange between expert ranks.

Where it does follows from the schedule and the costs alone, which all ranks share. No sum changes its order.
The exception is a weight that autograd also adds to, but not in the stage's first I of a step: its gradient can differ
in its last bits from plan to plan.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.operations import TRAITS, F, I, Op, R, W
from stageloom.schedules._plan.prices import Prices
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.simulator import Simulation, price_row, simulate
from stageloom.schedules._plan.validation import execution_order
from stageloom.schedules._runtime.comm.monitor import Activity
from stageloom.schedules._runtime.pipeline.executor import Stopwatch, priceable
from stageloom.schedules._runtime.stage.block_stage import BlockStage
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.utils import internals

_ROUNDING = 1 + 1e-9


class Overlap(NamedTuple):
    """A W, and the blocks of the operation before it during whose exchanges it runs."""

    op: Op
    blocks: frozenset[int]


def plan_overlaps(schedule: Schedule, rank: int, costs: Costs | None, blocks: Sequence[int]) -> dict[Op, Overlap]:
    """For this rank's operations. `blocks` have experts. Neither the rank's peak nor the step's time may grow."""
    schedule, costs = priceable(schedule, costs)
    simulation, row = simulate(schedule, costs), schedule.order[rank]
    following = _in_time(schedule, simulation, costs.transfer)
    plain, found = price_row(schedule, row, Prices(schedule.stages, costs)), dict[Op, Overlap]()
    for stage, (start, stop, _) in enumerate(schedule.stages):
        space = max(each.transient_weight for each in costs.blocks[start:stop])
        for index in (index for index in blocks if start <= index < stop):
            block = costs.blocks[index]
            block = replace(
                block, transient_forward=block.transient_forward + space, transient_input=block.transient_input + space
            )
            larger = replace(costs, blocks=(*costs.blocks[:index], block, *costs.blocks[index + 1 :]))
            prices = price_row(schedule, row, Prices(schedule.stages, larger))
            for (op, _, _, held), before, after in zip(simulation.timeline[rank], plain, prices, strict=True):
                fits = held + (after.peak - before.peak) <= simulation.peak_memory[rank]
                if fits and op.stage == stage and op in following:
                    found[op] = Overlap(following[op], (found[op].blocks if op in found else frozenset()) | {index})
    return found


def _in_time(schedule: Schedule, simulation: Simulation, transfer: float) -> dict[Op, Op]:
    """The operations whose message can wait for the W after them, even if that hides nothing, and those Ws."""
    rows = [iter(row) for row in simulation.timeline]
    spans = [(rank, next(rows[rank])) for rank in execution_order(schedule)]
    # A microbatch has one message in flight at a time. This is when it must be made, and for which rank.
    due: dict[int, tuple[float, int]] = {}
    deadlines, latest = dict[Op, float](), [simulation.step_time] * schedule.ranks
    for rank, (op, start, end, _) in reversed(spans):
        needed, reader = due.get(op.microbatch, (simulation.step_time, rank))
        sends = TRAITS[op.kind].direction and reader != rank
        deadlines[op] = needed - transfer if sends else simulation.step_time
        latest[rank] = min(latest[rank], deadlines[op]) - (end - start)
        if TRAITS[op.kind].direction:
            due[op.microbatch] = latest[rank], rank
    pairs = (pair for row in simulation.timeline for pair in pairwise(row))
    after = {a.op: b for a, b in pairs if a.op.kind in (F, R, I) and (b.op.kind, b.op.stage) == (W, a.op.stage)}
    found, free, made = dict[Op, Op](), [0.0] * schedule.ranks, dict[int, tuple[float, int]]()
    for rank, (op, start, end, _) in spans:
        sent, writer = made.get(op.microbatch, (0.0, rank))
        arrival = sent + transfer if TRAITS[op.kind].direction and writer != rank else 0.0
        free[rank] = done = max(free[rank], arrival) + (end - start)
        if (weights := after.get(op)) and done + (weights.end - weights.start) <= deadlines[op] * _ROUNDING:
            found[op], done = weights.op, done + (weights.end - weights.start)
        if TRAITS[op.kind].direction:
            made[op.microbatch] = done, rank
    return found


@contextmanager
def overlapping(
    overlaps: Mapping[Op, Overlap],
    blocks: Mapping[int, Block],
    runners: Mapping[int, BlockStage],
    activity: Activity,
    stopwatch: Stopwatch | None,
) -> Iterator[None]:
    """Around a program. A block has two exchanges, and a W is spread evenly over those that it runs in."""
    left = {op: 2 * len(each.blocks) for op, each in overlaps.items()}
    modes = internals.modes()

    def meanwhile(block: int) -> None:
        if internals.modes() != modes:  # A block's, such as a selective checkpoint, would take the W for its own.
            return
        if isinstance(host := activity.doing, Op) and host in overlaps and block in overlaps[host].blocks:
            op = overlaps[host].op
            # Its own I is still making the products, so each exchange takes all that there are.
            parts = 1 if op.microbatch == host.microbatch else max(1, left[host])
            left[host] -= 1
            with stopwatch.inside(host, op) if stopwatch else nullcontext():
                runners[op.stage].start_weight_gradients(op.microbatch, parts)

    for stage in {op.stage for op in overlaps}:
        runners[stage].expect_early_weight_gradients()
    try:
        for index in {index for each in overlaps.values() for index in each.blocks}:
            blocks[index].meanwhile = partial(meanwhile, index)
        yield
    finally:
        for block in blocks.values():
            block.meanwhile = None
