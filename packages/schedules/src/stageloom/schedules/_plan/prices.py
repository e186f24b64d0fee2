"""What one operation costs, in time and in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stageloom.core import UsageError
from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.schedule import Stage

_PARTS = {
    "F": ("forward",),
    "R": (),
    "I": ("backward_input",),
    "W": ("backward_weight",),
    "B": ("backward_input", "backward_weight"),
}


class Price(NamedTuple):
    """`peak` and `change` are bytes, relative to what the rank held when the operation began."""

    seconds: float
    peak: float
    change: float


class Prices(dict[tuple[int, str, int], Price]):
    """`prices[stage, kind, dropped]`, worked out on first use.

    For I and B, `dropped` counts the blocks that are rebuilt inside the operation, so it is 0 after an R.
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

    def __missing__(self, key: tuple[int, str, int]) -> Price:
        stage, kind, dropped = key
        walk = {"F": self._forward, "R": self._recompute, "W": self._weight}.get(kind)
        span = range(self.stages[stage].start, self.stages[stage].stop)
        peak, change = walk(span, dropped) if walk else self._backward(span, dropped, split=kind == "I")
        price = self[key] = Price(self.seconds(stage, kind, dropped), max(0, peak, change), change)
        return price

    def resident(self, ranks: int) -> list[float]:
        """What each rank holds throughout the step."""
        held = [self.costs.reserved] * ranks
        for start, stop, rank in self.stages:
            held[rank] += sum(block.state for block in self.costs.blocks[start:stop])
        return held

    def seconds(self, stage: int, kind: str, dropped: int) -> float:
        blocks = self.costs.blocks[self.stages[stage].start : self.stages[stage].stop]
        seconds: float = self.costs.overhead + sum(getattr(block, part) for block in blocks for part in _PARTS[kind])
        if kind in "RIB":
            seconds += sum(block.forward for block in blocks[:dropped])
        if kind == "W":
            seconds += sum(block.split_overhead for block in blocks)
        if kind in "FIB":
            seconds += self.costs.message_overhead * (self.remote[stage] + self.remote[stage + 1])
        return seconds

    def _forward(self, span: range, dropped: int) -> tuple[float, float]:
        peak: float = 0
        held: float = 0
        for i in span:
            block = self.costs.blocks[i]
            peak = max(peak, held + block.activation + block.transient_forward)
            held += self._inputs[i] if i < span.start + dropped else block.activation
        return peak, held

    def _recompute(self, span: range, dropped: int) -> tuple[float, float]:
        peak: float = 0
        held: float = 0
        for i in span[:dropped]:
            block = self.costs.blocks[i]
            held += block.activation - self._inputs[i]
            if block.transient_forward:
                peak = max(peak, held + block.transient_forward)
        return peak, held

    def _backward(self, span: range, dropped: int, split: bool) -> tuple[float, float]:
        peak: float = 0
        held: float = 0
        for i in reversed(span):
            block = self.costs.blocks[i]
            transient = block.transient_input if split else block.transient_backward
            if i < span.start + dropped:
                held += block.activation - self._inputs[i]
                transient = max(transient, block.transient_forward)
            peak = max(peak, held + transient)
            held += (block.weight_stash if split else 0) - block.activation
        return peak, held

    def _weight(self, span: range, dropped: int) -> tuple[float, float]:
        peak: float = 0
        held: float = 0
        for i in reversed(span):
            peak = max(peak, held + self.costs.blocks[i].transient_weight)
            held -= self.costs.blocks[i].weight_stash
        return peak, held
