"""The published order of each named schedule, for one rank.

A rank's order is written as steps of (stage, kind). Each kind of step takes its stage's microbatches in turn.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from stageloom.schedules._plan.operations import B, F, I, Op, OpKind, W

Steps = list[tuple[int, OpKind]]


def gpipe(rank: int, microbatches: int) -> list[Op]:
    return _numbered([(rank, F)] * microbatches + [(rank, B)] * microbatches, microbatches)


def one_f_one_b(rank: int, ranks: int, microbatches: int) -> list[Op]:
    warm_up = [(rank, F)] * (ranks - 1 - rank)
    return _numbered(warm_up + [(rank, F), (rank, B)] * microbatches, microbatches)


def zero_bubble(rank: int, ranks: int, microbatches: int, depth: int) -> list[Op]:
    """ZB-H1 at depth 1 and ZB-H2 at depth 2. Later ranks need less warm-up, and spend that memory on holding W back."""
    f, i, w = (rank, F), (rank, I), (rank, W)
    return _numbered(
        [f] * (depth * (ranks - 1 - rank)) + [f, i] * (depth * rank) + [f, i, w] * microbatches, microbatches
    )


def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Op]:
    """Groups of microbatches go through each chunk in turn.

    A group smaller than the ranks cannot fill the pipeline, so a remainder is spread over the groups.
    """
    count = max(1, microbatches // ranks)
    groups = [(microbatches + count - 1 - index) // count for index in range(count)]
    own = range(rank, ranks * chunks, ranks)
    forwards = [(stage, F) for size in groups for stage in own for _ in range(size)]
    backwards = [(stage, B) for size in groups for stage in reversed(own) for _ in range(size)]
    warm_up = min(2 * (ranks - 1 - rank) + (chunks - 1) * groups[0], len(forwards))
    steady = [step for pair in zip(forwards[warm_up:], backwards, strict=False) for step in pair]
    return _numbered(forwards[:warm_up] + steady + backwards[len(forwards) - warm_up :], microbatches)


def zb_v(rank: int, ranks: int, microbatches: int) -> list[Op]:
    down, up, below = rank, 2 * ranks - 1 - rank, ranks - rank
    full = max(microbatches, 2 * ranks - 1)
    fill = _on(down, F) * (2 * below - 1) + (_on(up, F) + _on(down, F)) * rank + _on(up, F, I, W) * below
    steady = (_on(down, F, I, W) + _on(up, F, I, W)) * (full - ranks)
    drain = (_on(down, I) + _on(up, I)) * rank + _on(down, I, W) * below + _on(up, W) * rank + _on(down, W) * rank
    return _numbered(fill + steady + drain, microbatches)


def dualpipe_v(rank: int, ranks: int, microbatches: int) -> list[Op]:
    """Whole backwards, except in the fill and in the second half of the drain."""
    down, up, below = rank, 2 * ranks - 1 - rank, ranks - 1 - rank
    full = max(microbatches, 2 * ranks)
    fill = _on(down, F) * (2 * below) + (_on(down, F) + _on(up, F)) * (rank + 1) + _on(up, I, W, F) * below
    steady = [(down, F), (up, B), (up, F), (down, B)] * (full - ranks)
    last = [up, down] * (rank + 1)
    whole, split = last[: rank + 1], last[rank + 1 :] + [down] * below
    drain = [(stage, B) for stage in whole] + [(stage, I) for stage in split[: rank + 1]]
    for index, stage in enumerate(split):
        drain += _on(stage, W) + _on(down, I) * (index < below)
    return _numbered(fill + steady + drain, microbatches)


def v_min(rank: int, ranks: int, microbatches: int) -> list[Op]:
    shift = 0 if ranks % 3 else 2
    slots = rank, 2 * ranks - rank - 1, 2 * ranks + shift + rank, 4 * ranks + shift - rank - 1
    return _repeated(rank, ranks, microbatches, slots)


def v_half(rank: int, ranks: int, microbatches: int) -> list[Op]:
    shift = 0 if ranks % 2 else 3
    slots = 2 * rank, 3 * ranks - rank - 2, 3 * ranks + shift + 2 * rank - 1, 6 * ranks + shift - rank - 2
    return _repeated(rank, ranks, microbatches, slots)


def _repeated(rank: int, ranks: int, microbatches: int, slots: tuple[int, int, int, int]) -> list[Op]:
    """One microbatch's two Fs and two Is at the given slots, each W in the next free one, repeated every six slots."""
    down, up = rank, 2 * ranks - 1 - rank
    block = list(zip(slots, [(down, F), (up, F), (up, I), (down, I)], strict=True))
    for slot, (stage, _) in block[2:]:
        taken = {other % 6 for other, _ in block}
        block.append((next(free for free in range(slot + 1, slot + 7) if free % 6 not in taken), (stage, W)))
    timed = sorted((slot + 6 * microbatch, step) for microbatch in range(microbatches) for slot, step in block)
    return _numbered((step for _, step in timed), microbatches)


def _on(stage: int, *kinds: OpKind) -> Steps:
    return [(stage, kind) for kind in kinds]


def _numbered(steps: Iterable[tuple[int, OpKind]], microbatches: int) -> list[Op]:
    """Give each step its microbatch, and leave out those past the last. Leaving out never makes an order deadlock."""
    turns: Counter[tuple[int, OpKind]] = Counter()
    ops = []
    for stage, kind in steps:
        key = (stage, I if kind is B else kind)
        if turns[key] < microbatches:
            ops.append(Op(stage, kind, turns[key]))
        turns[key] += 1
        if kind is B:
            turns[stage, W] += 1
    return ops
