"""A placement, with its costs in the form that the search's inner loops read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import sub

from stageloom.schedules._plan.costs import BlockCost, Case
from stageloom.schedules._plan.schedule import Stage
from stageloom.schedules._plan.simulator import Simulation

#: The share of the step that one more operation for each rank and microbatch must save.
OPERATION_SURCHARGE = 0.0005
#: The share of the step that must be saved for each further `baseline` of memory.
MEMORY_SURCHARGE = 0.05


def priced(time: float, peak: float, baseline: float) -> float:
    """The step time, with a surcharge for the memory above `baseline`."""
    return time * (1 + MEMORY_SURCHARGE * (peak / baseline - 1)) if peak > baseline > 0 else time


class StageTables:
    """The times and sizes of a run of blocks. Lists are indexed by the number of checkpointed blocks.

    A rise is the most that an operation holds beyond what was held before it. All are floats, which Python
    compares with each other much faster than with large integers.
    """

    def __init__(self, blocks: Sequence[BlockCost], first_input: float, recompute: bool) -> None:
        inputs = [first_input, *(block.output for block in blocks[:-1])]
        self.size = len(blocks)
        self.recompute = list(accumulate((block.forward for block in blocks), initial=0.0))
        self.forward = self.recompute[-1]
        self.backward_input = math.fsum(block.backward_input for block in blocks)
        self.backward_weight = math.fsum(block.backward_weight for block in blocks)
        self.split_overhead = math.fsum(block.split_overhead for block in blocks)
        self.work = self.forward + self.backward_input + self.backward_weight
        self.state = math.fsum(block.state for block in blocks)
        self.stash = math.fsum(block.weight_stash for block in blocks)
        self.output = float(blocks[-1].output)
        saved = [0.0, *accumulate(block.activation - size for block, size in zip(blocks, inputs, strict=True))]
        whole = math.fsum(block.activation for block in blocks)
        self.kept = [whole - size for size in saved]
        nothing = [0.0] * self.size
        stashes = [block.weight_stash for block in blocks]
        in_forward = [block.transient_forward for block in blocks]
        in_input = [block.transient_input for block in blocks]
        in_backward = [block.transient_backward for block in blocks]
        forward_rise = self._rises(blocks, inputs, nothing, in_forward, in_forward)
        self.forward_rise = [kept + rise for kept, rise in zip(self.kept, forward_rise, strict=True)]
        input_rise = self._rises(blocks, inputs, stashes, in_input, list(map(max, in_input, in_forward)))
        self.input_rise = [max(rise, self.stash - kept) for kept, rise in zip(self.kept, input_rise, strict=True)]
        self.backward_rise = self._rises(blocks, inputs, nothing, in_backward, list(map(max, in_backward, in_forward)))
        passing = (size + extra if extra else 0.0 for size, extra in zip(saved[1:], in_forward, strict=True))
        self.recompute_rise = list(map(max, saved, accumulate(passing, max, initial=0.0)))
        freed = accumulate(reversed(stashes), initial=0.0)
        self.weight_rise = max(map(sub, (block.transient_weight for block in reversed(blocks)), freed))
        #: The fewest checkpointed blocks that leave the least held.
        self.most = self.kept.index(min(self.kept)) if recompute else 0

    def _rises(
        self,
        blocks: Sequence[BlockCost],
        inputs: list[float],
        left: list[float],
        if_kept: list[float],
        if_checkpointed: list[float],
    ) -> list[float]:
        """The peak of one pass over the blocks, above `kept`, when each later block holds only `left`."""
        below = [0.0, *accumulate(inputs)]
        kept_peaks, checkpointed_peaks = [0.0], []
        stashed = released = 0.0
        for i in reversed(range(self.size)):
            kept_peaks.append(max(kept_peaks[-1], stashed - released + if_kept[i]))
            checkpointed_peaks.append(below[i] + blocks[i].activation + stashed + if_checkpointed[i])
            stashed += left[i]
            released += blocks[i].activation
        highest = [-math.inf, *accumulate(reversed(checkpointed_peaks), max)]
        return [max(kept_peaks[self.size - k], highest[k] - self.kept[k]) for k in range(self.size + 1)]


class Problem:
    """A case, what the caller allows, and the stage costs worked out so far."""

    def __init__(self, case: Case, *, recompute: bool, baseline: float = math.inf) -> None:
        self.case, self.baseline = case, baseline
        self.costs = case.costs
        self.ranks = case.ranks
        self.microbatches = case.microbatches
        self.blocks = len(case.costs.blocks)
        self.limit = math.inf if case.memory_limit is None else float(case.memory_limit)
        self.overhead, self.transfer = float(case.costs.overhead), float(case.costs.transfer)
        self.recompute = recompute and self.limit < math.inf
        #: The work done so far. The unit is the list scheduler's work for one operation.
        self.spent = 0.0
        self._all_activations = case.microbatches * sum(block.activation for block in case.costs.blocks) / case.ranks
        self._state = case.costs.reserved + sum(block.state for block in case.costs.blocks) / case.ranks
        self._stage_costs: dict[tuple[int, int], StageTables] = {}

    def score(self, time: float, operations: int, peak: float) -> float:
        """The step time, with a slight surcharge that settles near ties for fewer operations and less memory."""
        memory = (peak - self._state) / (self._all_activations + abs(peak - self._state) or 1)
        ties = OPERATION_SURCHARGE * operations / self.ranks / self.microbatches + 0.004 * memory
        return priced(time, peak, self.baseline) * (1 + ties)

    def price(self, simulation: Simulation) -> float:
        """What schedules that fit are compared by. With no baseline it is the step time."""
        return priced(simulation.step_time, max(simulation.peak_memory), self.baseline)

    def stage_cost(self, start: int, stop: int) -> StageTables:
        if (start, stop) not in self._stage_costs:
            blocks = self.costs.blocks
            first_input = blocks[start - 1].output if start else 0.0
            self._stage_costs[start, stop] = StageTables(blocks[start:stop], first_input, self.recompute)
            self.spent += 4 * (stop - start)
        return self._stage_costs[start, stop]


class PlacedCosts:
    """One placement of a problem's blocks."""

    def __init__(self, problem: Problem, stages: Sequence[Stage]) -> None:
        costs = problem.costs
        self.problem = problem
        self.stages = tuple(stages)
        self.cost = [problem.stage_cost(stage.start, stage.stop) for stage in stages]
        self.rank = [stage.rank for stage in stages]
        #: Whether the edge in front of each stage, and the one after the last, joins two ranks.
        self.crosses = [0 < s < len(stages) and self.rank[s - 1] != self.rank[s] for s in range(len(stages) + 1)]
        #: What every F, I and B of a stage takes beyond its blocks.
        self.fixed = [
            problem.overhead + costs.message_overhead * (self.crosses[s] + self.crosses[s + 1])
            for s in range(len(stages))
        ]
        self.own: list[list[int]] = [[] for _ in range(problem.ranks)]
        for s, rank in enumerate(self.rank):
            self.own[rank].append(s)
        self.resident = [costs.reserved + sum(self.cost[s].state for s in own) for own in self.own]
        self.mean_operation = sum(cost.work for cost in self.cost) / len(stages) / 3
        problem.spent += 3 * len(stages)

    @cached_property
    def lower_bound(self) -> float:
        """No order on this placement is faster."""
        count, transfer = self.problem.microbatches, self.problem.transfer
        hops = [transfer * crosses for crosses in self.crosses[1:]]
        parts = list(zip(self.cost, self.fixed, hops, strict=True))
        reached = [0.0, *accumulate(cost.forward + fixed + hop for cost, fixed, hop in parts)]
        unwound = [0.0, *accumulate(cost.backward_input + fixed + hop for cost, fixed, hop in parts)]
        bound = reached[-1] + unwound[-1] + self.cost[0].backward_weight
        for own in self.own:
            later = weights = 0.0
            for s in reversed(own):
                # None of the work of this stage and the rank's later ones starts before a microbatch gets here.
                later += count * (self.cost[s].work + 2 * self.fixed[s])
                weights += count * self.cost[s].backward_weight
                bound = max(bound, reached[s] + later + max(0.0, unwound[s] - weights))
        return bound
