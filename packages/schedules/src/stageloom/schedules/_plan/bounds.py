"""A step time that no schedule can beat, whatever its stages, order and recomputation."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import accumulate

from stageloom.schedules._plan.costs import Case


def lower_bound(case: Case) -> float:
    """The largest of several bounds: the paths through each block, the busiest rank, and the shared work.

    It is infinite if the ranks together cannot hold the model's state.
    """
    shared = _SharedWork(case)
    # A schedule may leave ranks unused, which shortens the fill.
    return max(_through_blocks(case), _busiest_rank(case), min(map(shared.bound, range(1, case.ranks + 1))))


def _through_blocks(case: Case) -> float:
    """The first microbatch must reach each block, the block must run them all, and the last must finish."""
    blocks, count = case.costs.blocks, case.microbatches
    round_trip = sum(block.forward + block.backward_input for block in blocks) + blocks[0].backward_weight
    longest = forwards = inputs = 0.0
    for index, block in enumerate(blocks):
        way_back = inputs + blocks[0].backward_weight * (index > 0)
        longest = max(
            longest,
            forwards + count * block.work,
            forwards + count * (block.forward + block.backward_input) + way_back,
            round_trip + (count - 1) * max(block.forward, block.backward_input),
        )
        forwards += block.forward
        inputs += block.backward_input
    return longest + case.costs.overhead


def _busiest_rank(case: Case) -> float:
    """Of the heaviest k * ranks + 1 blocks, some rank has k + 1."""
    heaviest = [0.0, *accumulate(sorted((block.work for block in case.costs.blocks), reverse=True))]
    loads = (heaviest[top + 1] - heaviest[top - k] for k, top in enumerate(range(0, len(heaviest) - 1, case.ranks)))
    return case.microbatches * (max(loads) + 2 * case.costs.overhead)


class _SharedWork:
    """All the work, plus the fill, plus the recomputation that the memory limit forces, spread evenly.

    A block's activations live at least as long as the round trip through the later blocks. Those byte-seconds must fit
    in the free memory times the step time, and checkpointing a block saves some of them at the price of its forward.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        costs, blocks, count = case.costs, case.costs.blocks, case.microbatches
        self.work = count * sum(block.work for block in blocks)
        self.state = sum(block.state for block in blocks)
        hop = costs.transfer + costs.overhead
        self.fill = [0.0, *accumulate(accumulate((block.forward + hop for block in blocks), initial=0.0))]
        self.area, life, trades = 0.0, 0.0, []
        for index, block in reversed(list(enumerate(blocks))):
            kept = blocks[index - 1].output if index else 0
            self.area += count * life * block.activation
            if (saved := count * life * (block.activation - kept)) > 0:
                trades.append((count * block.forward / saved, saved))
            life += block.forward + block.backward_input
        trades.sort()
        self.rates = [rate for rate, _ in trades]
        self.saved = [0.0, *accumulate(saved for _, saved in trades)]
        self.spent = [0.0, *accumulate(rate * saved for rate, saved in trades)]

    def bound(self, ranks: int) -> float:
        case = self.case
        total = self.work + self.fill[ranks] + 2 * case.microbatches * ranks * case.costs.overhead
        if case.memory_limit is None:
            return total / ranks
        free = ranks * (case.memory_limit - case.costs.reserved) - self.state
        if free < 0:
            return math.inf
        low, high = total / ranks, (total + self.spent[-1]) / ranks
        for _ in range(40):
            middle = (low + high) / 2
            if total + self._recomputation(self.area - free * middle) > ranks * middle:
                low = middle
            else:
                high = middle
        return max(low, (self.area - self.saved[-1]) / free if free else 0)

    def _recomputation(self, excess: float) -> float:
        """The least time that saves `excess` byte-seconds, if parts of blocks could be checkpointed."""
        if excess <= 0:
            return 0
        whole = bisect_left(self.saved, excess) - 1
        if whole == len(self.rates):
            return self.spent[-1]
        return self.spent[whole] + self.rates[whole] * (excess - self.saved[whole])
