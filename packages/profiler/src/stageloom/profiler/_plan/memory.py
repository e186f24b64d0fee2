"""Memory that the simulator leaves out: gradients that appear during the step, and what the update holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stageloom.profiler._plan.update import spread_ties
from stageloom.profiler._plan.workload import Workload
from stageloom.profiler._profile import BlockProfile
from stageloom.schedules import BlockCost, Costs, Schedule, Simulation, simulate
from stageloom.schedules._internal import TRAITS, Span

_Rows = Sequence[Sequence[Span]]
_BUCKET_BYTES = 25 * 2**20  # a Pipeline's default


def simulate_step(work: Workload, schedule: Schedule) -> Simulation:
    """The simulator's step, with peaks that cover the update as well."""
    costs, blocks = work.costs_under(schedule), work.blocks(schedule.stages)
    result = simulate(schedule, costs)
    rows: _Rows = result.timeline
    resting = [work.reserved] * schedule.ranks
    for start, stop, rank in schedule.stages:
        resting[rank] += sum(block.state for block in costs.blocks[start:stop])
    # A Pipeline makes each gradient when it is first needed.
    if work.profile.is_of_pipeline and not work.regathers:
        rows = _with_late_gradients(schedule, costs, blocks, rows)
        if work.layout.replicas > 1:
            rows = _with_buckets(work, schedule, costs, rows)
    extra, replicated = [0.0] * schedule.ranks, [0.0] * schedule.ranks
    for start, stop, rank in schedule.stages:
        replicated[rank] += sum(block.replicated_gradients for block in blocks[start:stop])
        extra[rank] = max(extra[rank], *(block.transient_optimizer for block in blocks[start:stop]))
    ties, shards = spread_ties(work, schedule), 1 if work.layout.shard == "none" else work.layout.replicas
    # Tensor ranks sum a copy of the gradients that each holds whole, and compare it with their own.
    extra = [max(more, 2 * size / shards) for more, size in zip(extra, replicated, strict=True)]
    for tie, ranks in ties:
        for rank in ranks:  # the other holders' gradients, their sum, and another tie's that may still be leaving
            others = (other.gradients for other, held in ties if rank in held and other is not tie)
            extra[rank] = max(extra[rank], tie.gradients * (len(ranks) + (len(ranks) > 2)) + max(others, default=0))
    peaks = (max([held + more, *(s.memory for s in row)]) for held, more, row in zip(resting, extra, rows, strict=True))
    return replace(result, peak_memory=tuple(peaks), timeline=tuple(map(tuple, rows)))


def _with_buckets(work: Workload, schedule: Schedule, costs: Costs, rows: _Rows) -> _Rows:
    """A stage's last operation copies its gradients into buckets, of which one at a time is held twice.

    It has freed the activations of a bucket's blocks by then, and only then does a sharded optimizer's sum get memory.
    """
    blocks, sharded = work.blocks(schedule.stages, as_reduced=True), work.layout.shard != "none"
    if work.groups.expert_replicas == 1:
        blocks = list(map(_without_experts, blocks))
    shares = [sharded * work.groups.share(each.gradients, each.expert_gradients) * each.gradients for each in blocks]
    closing, copies, sums = list[BlockCost](), list[float](), list[float]()
    for start, stop, _ in schedule.stages:
        own = [block for block in blocks[start:stop] if block.gradients]
        # A bucket is sized by its weights. A larger matrix goes alone, and is copied only to be scattered.
        bucket = max((_BUCKET_BYTES * max(1, block.gradients / (block.weights or 1)) for block in own), default=0)
        bucket = max([bucket, *(block.gradients for block in (blocks[0], blocks[-1]) if sharded and block in own)])
        copies.append(min(bucket, sum(block.gradients for block in own)))
        sums.append(sum(shares[start:stop]))
        closing += _closing(costs.blocks[start:stop], blocks[start:stop], shares[start:stop], bucket)
    lasts = {span.op.stage: at for row in rows for at, span in enumerate(row)}
    found = []
    for row, other in zip(rows, simulate(schedule, replace(costs, blocks=tuple(closing))).timeline, strict=True):
        spans, later = [], sum(sums[stage] for stage in {span.op.stage for span in row})
        for at, (span, reducing) in enumerate(zip(row, other, strict=True)):
            memory, stage = span.memory - later, span.op.stage
            if at == lasts[stage]:  # The second simulation has every gradient from the start.
                memory = min(memory + sums[stage] + copies[stage], reducing.memory - later)
                later -= sums[stage]
            spans.append(span._replace(memory=memory))
        found.append(spans)
    return found


def _closing(
    costs: Sequence[BlockCost], blocks: Sequence[BlockProfile], sums: Sequence[float], bucket: float
) -> list[BlockCost]:
    """A bucket may close before any block's backward. The last is counted before the first block's, with all sums."""
    found, done, summed = [], 0.0, 0.0
    for at, cost in reversed(list(enumerate(costs))):
        done, summed, before = done + blocks[at].gradients, summed + sums[at], (done, summed)
        copied, held = before if at else (done, summed)
        copying = held + min(bucket, copied) + cost.output
        backward, weight = (max(each + before[1], copying) for each in (cost.transient_backward, cost.transient_weight))
        found.append(replace(cost, transient_backward=backward, transient_weight=weight))
    return found[::-1]


def _without_experts(block: BlockProfile) -> BlockProfile:
    if not block.expert_weights:
        return block
    weights, gradients = block.weights - block.expert_weights, max(0, block.gradients - block.expert_gradients)
    return replace(block, weights=weights, gradients=gradients, expert_weights=0, expert_gradients=0)


def _with_late_gradients(schedule: Schedule, costs: Costs, blocks: Sequence[BlockProfile], rows: _Rows) -> _Rows:
    """Take out the gradients that are not yet made.

    An operation that makes some gains them block by block as it frees activations. A second simulation, in which each
    block's transient is raised by the gradients made so far, gives that operation's peak.
    """
    growing = [
        cost for start, stop, _ in schedule.stages for cost in _growing(costs.blocks[start:stop], blocks[start:stop])
    ]
    making = simulate(schedule, replace(costs, blocks=tuple(growing))).timeline
    missing: dict[tuple[int, str], float] = {}
    absent = [0.0] * schedule.ranks
    for stage, (start, stop, rank) in enumerate(schedule.stages):
        missing[stage, "backward_weight"] = sum(_deferred(block) for block in blocks[start:stop])
        missing[stage, "backward_input"] = sum(block.gradients - _deferred(block) for block in blocks[start:stop])
        absent[rank] += missing[stage, "backward_weight"] + missing[stage, "backward_input"]
    found = []
    for row, other, later in zip(rows, making, absent, strict=True):
        spans = []
        for span, first in zip(row, other, strict=True):
            made = [(span.op.stage, part) for part in TRAITS[span.op.kind].times]
            fresh = bool(made) and all(key in missing for key in made)
            before, later = later, later - sum(missing.pop(key, 0) for key in made)
            spans.append(span._replace(memory=first.memory - before if fresh else span.memory - later))
        found.append(spans)
    return found


def _deferred(block: BlockProfile) -> float:
    return min(block.gradients, block.deferred_gradients)


def _growing(costs: Sequence[BlockCost], blocks: Sequence[BlockProfile]) -> list[BlockCost]:
    found, early, late = [], 0.0, 0.0
    for cost, block in zip(reversed(costs), reversed(blocks), strict=True):
        early, late = early + block.gradients - _deferred(block), late + _deferred(block)
        found.append(
            replace(
                cost,
                transient_input=cost.transient_input + early,
                transient_weight=cost.transient_weight + late,
                transient_backward=cost.transient_backward + early + late,
            )
        )
    return found[::-1]
