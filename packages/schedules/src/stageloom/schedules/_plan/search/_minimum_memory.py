"""The least memory that a problem can run in: one microbatch at a time, on the placement that suits that best."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, product

from stageloom.schedules._plan.operations import B, F, I, Op, W
from stageloom.schedules._plan.schedule import Placement, Schedule, stages_of
from stageloom.schedules._plan.search._placements import is_allowed
from stageloom.schedules._plan.search._problem import PlacedCosts, Problem

#: How many blocks may be weighed while looking for a placement that needs less memory.
_WEIGHINGS = 1_000_000
#: Up to this many ways to give the blocks to the ranks, all are tried.
_EXHAUSTIVE = 600


class SerialSchedule:
    """One microbatch at a time, with each stage checkpointing, and splitting its backward, to make the peak least."""

    def __init__(self, placed: PlacedCosts, *, waits: bool = True) -> None:
        """Without `waits`, no tensor is taken to arrive during a W, and `peak` is one that no order goes below."""
        self.placed, self.waits = placed, waits
        self.choice = [(0, False)] * len(placed.stages)
        self.peak = max(held + self._choose(own) for held, own in zip(placed.resident, placed.own, strict=True))

    def _choose(self, own: list[int]) -> float:
        later, costs = 0.0, self.placed.cost
        # During a W, the gradient for the rank's stage before may arrive, or else the next microbatch.
        following = costs[own[0] - 1].output if own[0] and self.placed.problem.microbatches > 1 else 0.0
        arrivals = [following, *(costs[stage].output for stage in own[:-1])]
        for stage, arriving in zip(reversed(own), reversed(arrivals), strict=True):
            cost, options = costs[stage], []
            for checkpointed, kept in enumerate(cost.kept if self.placed.problem.recompute else cost.kept[:1]):
                before = max(cost.forward_rise[checkpointed], kept + later)
                split = max(kept + cost.input_rise[checkpointed], cost.stash + cost.weight_rise + arriving * self.waits)
                options.append((max(before, kept + cost.backward_rise[checkpointed]), False, checkpointed))
                options.append((max(before, split), True, checkpointed))
            later, is_split, checkpointed = min(options)
            self.choice[stage] = checkpointed, is_split
        return later

    def schedule(self) -> Schedule:
        placed, count = self.placed, self.placed.problem.microbatches
        rows = []
        for own in placed.own:
            backwards = [(s, kind) for s in reversed(own) for kind in ((I, W) if self.choice[s][1] else (B,))]
            steps = [*((s, F) for s in own), *backwards]
            rows.append([Op(s, kind, j) for j in range(count) for s, kind in steps])
        return Schedule(placed.stages, rows, [(checkpointed,) * count for checkpointed, _ in self.choice])


class BinPacker:
    """Gives blocks to ranks so that the fullest rank holds least."""

    def __init__(self, problem: Problem) -> None:
        blocks = problem.costs.blocks
        inputs = [0.0, *(block.output for block in blocks[:-1])]
        self.problem = problem
        self.state = [block.state for block in blocks]
        self.kept = [
            min(block.activation, size) if problem.recompute else block.activation
            for block, size in zip(blocks, inputs, strict=True)
        ]
        self.running = [block.activation + max(block.transient_forward, block.transient_backward) for block in blocks]
        self.weighed = 0

    def consecutive(self) -> Placement:
        """The placement with one stage a rank that needs the least memory."""
        low, high = 0.0, self._weigh(range(self.problem.blocks))
        best = self._fill(2 * high)
        for _ in range(40):
            sizes = self._fill(middle := (low + high) / 2)
            if len(sizes) == self.problem.ranks:
                best, high = sizes, middle
            else:
                low = middle
        return stages_of(range(self.problem.ranks), best)

    def _fill(self, room: float) -> list[int]:
        """Fill each rank in turn, leaving a block for every later one."""
        sizes, state, kept, peak = [0], 0.0, 0.0, 0.0
        for i in range(self.problem.blocks):
            fits = state + self.state[i] + max(peak, kept + self.running[i]) <= room
            if sizes[-1] and not (fits and self.problem.blocks - i > self.problem.ranks - len(sizes)):
                sizes.append(0)
                state = kept = peak = 0.0
            sizes[-1] += 1
            state, kept, peak = state + self.state[i], kept + self.kept[i], max(peak, kept + self.running[i])
        return sizes

    def scattered(self, starts: Iterable[Placement]) -> Iterator[Placement]:
        """Low-memory placements in which a rank's blocks need not be neighbours."""
        ranks, blocks = self.problem.ranks, self.problem.blocks
        if blocks < 20 and ranks**blocks <= _EXHAUSTIVE:
            ways = [owners for owners in product(range(ranks), repeat=blocks) if len(set(owners)) == ranks]
            found = [min(ways, key=lambda owners: max(map(self._weigh, self._members(owners))))]
        else:
            found = [self._improve([s.rank for s in start for _ in range(s.start, s.stop)]) for start in starts]
        for owners in found:
            runs = [(rank, len(list(run))) for rank, run in groupby(owners)]
            if is_allowed(self.problem, len(runs)):
                yield stages_of([rank for rank, _ in runs], [size for _, size in runs])

    def _improve(self, owners: list[int]) -> tuple[int, ...]:
        """Move or exchange blocks of the fullest rank until that stops helping."""
        members = self._members(owners)
        peaks = [self._weigh(own) for own in members]
        while exchange := self._exchange(members, peaks):
            for rank, own in exchange:
                members[rank], peaks[rank] = own, self._weigh(own)
        return tuple(rank for _, rank in sorted((i, rank) for rank, own in enumerate(members) for i in own))

    def _exchange(self, members: list[list[int]], peaks: list[float]) -> list[tuple[int, list[int]]]:
        fullest = peaks.index(max(peaks))
        for other in sorted(range(len(peaks)), key=peaks.__getitem__):
            for taken, given in product([-1, *members[other]], members[fullest]):
                if other == fullest or self.weighed > _WEIGHINGS:
                    break
                mine = sorted({*members[fullest], taken} - {given, -1})
                theirs = sorted({*members[other], given} - {taken})
                if mine and max(self._weigh(mine), self._weigh(theirs)) < peaks[fullest]:
                    return [(fullest, mine), (other, theirs)]
        return []

    def _members(self, owners: Sequence[int]) -> list[list[int]]:
        members: list[list[int]] = [[] for _ in range(self.problem.ranks)]
        for block, rank in enumerate(owners):
            members[rank].append(block)
        return members

    def _weigh(self, blocks: Sequence[int]) -> float:
        self.weighed += 4 + len(blocks)
        state = kept = peak = 0.0
        for i in blocks:
            state, kept, peak = state + self.state[i], kept + self.kept[i], max(peak, kept + self.running[i])
        return state + peak
