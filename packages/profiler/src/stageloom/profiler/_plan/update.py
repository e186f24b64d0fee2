"""What follows the last backward: reducing gradients, summing tied ones, and the optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stageloom.profiler._plan.workload import Workload, block_ranks, trained_weights
from stageloom.profiler._profile import BlockProfile, Tie
from stageloom.schedules import Schedule, Simulation
from stageloom.schedules._internal import TRAITS

#: Adding two gradients is three passes over memory, and the whole update about twelve.
_SUM_OVER_UPDATE = 0.25


class UpdateTimes(NamedTuple):
    """What each part adds to the step."""

    reduction: float
    ties: float
    optimizer: float


def spread_ties(work: Workload, schedule: Schedule) -> list[tuple[Tie, set[int]]]:
    """The trained ties that several ranks hold, with those ranks."""
    ranks = block_ranks(schedule.stages)
    holders = [(tie, {ranks[index] for index in blocks}) for tie, blocks in work.ties]
    return [(tie, held) for tie, held in holders if len(held) > 1 and tie.gradients]


def optimizer_seconds(work: Workload, blocks: Sequence[BlockProfile], speed: float) -> float:
    """A sharded optimizer has to gather the weights that it trains, and FSDP2 the frozen ones too."""
    shard, seconds = work.layout.shard, sum(block.optimizer for block in blocks) / speed
    if shard == "none" or work.regathers:
        return seconds
    sizes = [(b.weights, b.expert_weights) if shard == "weights" else trained_weights(b) for b in blocks]
    return seconds + work.groups.all_reduce(sum(size for size, _ in sizes), sum(size for _, size in sizes)) / 2


def reduction_seconds(work: Workload, blocks: Sequence[BlockProfile]) -> float:
    """Where weights are gathered for each pass, each backward's time holds its own reduction."""
    if work.regathers:
        return 0.0
    sizes = sum(block.gradients for block in blocks), sum(block.expert_gradients for block in blocks)
    return work.groups.all_reduce(*sizes) / (1 if work.layout.shard == "none" else 2)


def update_times(work: Workload, schedule: Schedule, simulation: Simulation) -> UpdateTimes:
    blocks = work.blocks(schedule.stages, as_reduced=True)
    done = [_reduced(work, schedule, simulation, blocks, rank) for rank in range(schedule.ranks)]
    reduced = max(done)
    plain = [block for kind, block in work.measurement.kinds.items() if not work.takes_muon(kind)]
    per_byte = sum(block.optimizer for block in plain) / (sum(block.gradients for block in plain) or 1)
    for tie, ranks in spread_ties(work, schedule):
        each = work.link.message(tie.gradients) + _SUM_OVER_UPDATE * per_byte * tie.gradients
        end = max(done[rank] for rank in ranks) + (len(ranks) - 1) * each
        done = [end if rank in ranks else time for rank, time in enumerate(done)]
    # The gradient norm needs every rank, so no optimizer starts before the last is ready.
    owners = block_ranks(schedule.stages)
    own = [[b for b, owner in zip(blocks, owners, strict=True) if owner == rank] for rank in range(schedule.ranks)]
    slowest = max(optimizer_seconds(work, held, speed) for held, speed in zip(own, work.speeds, strict=True))
    return UpdateTimes(reduced - simulation.step_time, max(done) - reduced, slowest)


def _reduced(
    work: Workload, schedule: Schedule, simulation: Simulation, blocks: Sequence[BlockProfile], rank: int
) -> float:
    """A stage's gradients are reduced block by block, as its last weight gradients are made."""
    row = simulation.timeline[rank]
    free = 0.0
    last = {span.op.stage: span for span in row if "backward_weight" in TRAITS[span.op.kind].times}
    for stage, span in sorted(last.items(), key=lambda item: item[1].end):
        own = blocks[schedule.stages[stage].start : schedule.stages[stage].stop]
        seconds = reduction_seconds(work, own)
        first_ready = span.start + (span.end - span.start) / len(own)
        free = max(max(free, first_ready) + seconds, span.end + seconds / len(own))
    return max(free, row[-1].end) if row else 0.0
