"""What one operation costs, in time and in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stageloom.core import UsageError
from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.operations import TRAITS, F, OpKind, W
from stageloom.schedules._plan.schedule import Stage


class Price(NamedTuple):
    """One operation's cost. `peak` and `change` are bytes, relative to what the rank held when it began."""

    seconds: float
    peak: float
    change: float


class Prices(dict[tuple[int, OpKind, int], Price]):
    """`prices[stage, kind, checkpointed]`, worked out on first use.

    For I and B, `checkpointed` counts the blocks that are recomputed inside the operation, so it is 0 after an R.
    """

    def __init__(self, stages: Sequence[Stage], costs: Costs) -> None:
        if stages[-1].stop != len(costs.blocks):
            raise UsageError(
                f"The schedule places {stages[-1].stop} blocks, but the costs describe {len(costs.blocks)}."
            )
        self.stages, self.costs = stages, costs
        self._inputs = [0, *(block.output for block in costs.blocks)]
        #: For boundary s, between stages s - 1 and s: whether it changes rank, and the bytes that cross it.
        self.remote = [0 < s < len(stages) and stages[s - 1].rank != stages[s].rank for s in range(len(stages) + 1)]
        self.payload = [*(self._inputs[stage.start] for stage in stages), 0]

    def __missing__(self, key: tuple[int, OpKind, int]) -> Price:
        stage, kind, checkpointed = key
        span = range(self.stages[stage].start, self.stages[stage].stop)
        peak, change = self._memory(span, checkpointed, kind)
        price = self[key] = Price(self.seconds(stage, kind, checkpointed), max(0, peak, change), change)
        return price

    def resident(self, ranks: int) -> list[float]:
        """What each rank holds throughout the step."""
        held = [self.costs.reserved] * ranks
        for start, stop, rank in self.stages:
            held[rank] += sum(block.state for block in self.costs.blocks[start:stop])
        return held

    def seconds(self, stage: int, kind: OpKind, checkpointed: int) -> float:
        blocks, traits = self.costs.blocks[self.stages[stage].start : self.stages[stage].stop], TRAITS[kind]
        seconds: float = self.costs.overhead + sum(getattr(block, part) for block in blocks for part in traits.times)
        if traits.recomputes:
            seconds += sum(block.forward for block in blocks[:checkpointed])
        if kind == W:
            seconds += sum(block.split_overhead for block in blocks)
        if traits.direction:
            seconds += self.costs.message_overhead * (self.remote[stage] + self.remote[stage + 1])
        return seconds

    def _memory(self, span: range, checkpointed: int, kind: OpKind) -> tuple[float, float]:
        """The peak and the change. A kind that frees something goes through the blocks from last to first."""
        traits = TRAITS[kind]
        peak: float = 0
        held: float = 0
        for i in reversed(span) if traits.frees else span:
            block, is_checkpointed = self.costs.blocks[i], i < span.start + checkpointed
            transient, kept = getattr(block, traits.transient), getattr(block, traits.keeps) if traits.keeps else 0
            if kind == F:
                peak = max(peak, held + kept + transient)
                held += self._inputs[i] if is_checkpointed else kept
                continue
            if is_checkpointed and traits.recomputes:
                held += block.activation - self._inputs[i]
                transient = max(transient, block.transient_forward)
            if traits.frees:
                peak = max(peak, held + transient)
                held += kept - getattr(block, traits.frees)
            elif is_checkpointed and transient:
                peak = max(peak, held + transient)
        return peak, held


def rank_loads(stages: Sequence[Stage], costs: Costs) -> list[float]:
    """Each rank's work for one microbatch."""
    loads = [0.0] * (1 + max(stage.rank for stage in stages))
    for start, stop, rank in stages:
        loads[rank] += sum(block.work for block in costs.blocks[start:stop])
    return loads
