"""The named schedules, for any number of ranks and microbatches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

from stageloom.core import UsageError
from stageloom.schedules._plan import limits, patterns
from stageloom.schedules._plan.bubble_filling import fill_bubbles
from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.kinds import canonical_kind, stage_ranks
from stageloom.schedules._plan.operations import BACKWARDS, B, I, Op, W
from stageloom.schedules._plan.prices import Prices
from stageloom.schedules._plan.schedule import Schedule, Stage
from stageloom.schedules._plan.simulator import SimulatedStep
from stageloom.schedules._plan.validation import check_stages

#: Past this many forwards a step, tuning to the costs takes seconds and gains little: the steady state rules.
_MOST_TUNED = 2**14
#: Planning asks for the same few short orders again and again, so up to this many forwards they are kept.
_MOST_KEPT = 2**13


def generate(kind: str, stages: Sequence[Stage], microbatches: int, *, costs: Costs | None = None) -> Schedule:
    """The named schedule on the stages that `place` gives for it.

    Each stage runs its forwards, its input gradients and its weight gradients in microbatch order. `costs` tune where
    the weight gradients go.
    """
    kind = canonical_kind(kind)
    if kind == "auto":
        raise UsageError("auto is searched for, not generated. Call search(case), or name a schedule.")
    microbatches = limits.count("microbatches", microbatches, limits.MAX_MICROBATCHES)
    stages = Schedule(stages, ()).stages
    limits.check_forwards(limits.count("The number of stages", len(stages), limits.MAX_BLOCKS), microbatches)
    ranks = 1 + max(stage.rank for stage in stages)
    if [stage.rank for stage in stages] != (owners := stage_ranks(kind, ranks, len(stages))):
        raise UsageError(f"{kind} puts its stages on ranks {limits.show(owners)}. Get them from place({kind!r}, ...).")
    check_stages(Schedule(stages, [()] * ranks))
    forwards = len(stages) * microbatches
    costs = costs if forwards <= _MOST_TUNED else None

    def untuned(*, filled: bool) -> Schedule:
        order = _order if forwards <= _MOST_KEPT else _order.__wrapped__
        return Schedule(stages, order(kind, tuple(owners), microbatches, filled))

    if kind in ("v-half", "v-min") or (kind == "zb-v" and (costs or microbatches < 2 * ranks - 1)):
        filled = untuned(filled=True)
        return _tightest(untuned(filled=False), filled, costs) if costs else fuse_backwards(filled)
    schedule = fuse_backwards(untuned(filled=False))
    if costs is None or kind in ("gpipe", "1f1b", "interleaved"):
        return schedule
    return _fuse_in_slack(schedule, costs)


def fuse_backwards(schedule: Schedule, unhurried: Callable[[Op], bool] = lambda _: False) -> Schedule:
    """Make a B of an I and the W straight after it, where no other rank waits for the I or it is `unhurried`."""
    stages = schedule.stages
    rows = []
    for rank, row in enumerate(schedule.order):
        fused: list[Op] = []
        for op in row:
            stage, kind, microbatch = op
            follows = kind is W and fused[-1] == (stage, I, microbatch)
            if follows and (stage == 0 or stages[stage - 1].rank == rank or unhurried(op)):
                fused[-1] = Op(stage, B, microbatch)
            else:
                fused.append(op)
        rows.append(fused)
    return Schedule(stages, rows, schedule.recompute)


@lru_cache(maxsize=32)
def _order(kind: str, owners: tuple[int, ...], microbatches: int, filled: bool) -> tuple[tuple[Op, ...], ...]:
    """The published pattern, or that with its bubbles filled for equal stages."""
    ranks, count = 1 + max(owners), len(owners)
    rows = [_pattern(kind, rank, ranks, microbatches, count) for rank in range(ranks)]
    chunks = Schedule([(s, s + 1, rank) for s, rank in enumerate(owners)], rows)
    return (fill_bubbles(chunks, Costs.unit(count)) if filled else chunks).order


def _pattern(kind: str, rank: int, ranks: int, microbatches: int, stages: int) -> list[Op]:
    if kind == "gpipe":
        return patterns.gpipe(rank, microbatches)
    if kind in ("zb-h1", "zb-h2"):
        return patterns.zero_bubble(rank, ranks, microbatches, depth=1 if kind == "zb-h1" else 2)
    if stages == ranks:
        return patterns.one_f_one_b(rank, ranks, microbatches)
    if kind == "interleaved":
        return patterns.interleaved(rank, ranks, microbatches, stages // ranks)
    shapes = {"zb-v": patterns.zb_v, "v-half": patterns.v_half, "v-min": patterns.v_min}
    return shapes.get(kind, patterns.dualpipe_v)(rank, ranks, microbatches)


def _tightest(schedule: Schedule, filled: Schedule, costs: Costs) -> Schedule:
    """The fastest of the pattern and its bubble-filled forms that needs no more memory than the pattern."""
    best, prices = fuse_backwards(schedule), Prices(schedule.stages, costs)
    result = SimulatedStep(best, prices)
    room = max(result.peak_memory)
    for candidate in map(fuse_backwards, (filled, fill_bubbles(schedule, costs))):
        other = SimulatedStep(candidate, prices)
        if other.step_time < result.step_time and max(other.peak_memory) <= room:
            best, result = candidate, other
    return _fuse_in_slack(best, costs, result)


def _fuse_in_slack(schedule: Schedule, costs: Costs, result: SimulatedStep | None = None) -> Schedule:
    """Save an operation wherever the gradient would still arrive before it is wanted."""
    if not costs.overhead and not any(block.split_overhead for block in costs.blocks):
        return schedule
    prices = Prices(schedule.stages, costs)
    result = result or SimulatedStep(schedule, prices)
    spans = [span for row in result.timeline for span in row]
    wanted = {(op.stage + 1, op.microbatch): start for op, start, _, _ in spans if op.kind in BACKWARDS}
    finished = {op: end + costs.transfer for op, _, end, _ in spans if op.kind is W}
    fused = fuse_backwards(schedule, lambda op: finished[op] < wanted[op.stage, op.microbatch])
    return fused if max(SimulatedStep(fused, prices).peak_memory) <= max(result.peak_memory) else schedule
