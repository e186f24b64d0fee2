"""A run's Pipeline. It is given a whole step's microbatches, so nothing else has to know of the replicas."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from stageloom.profiler import Plan
from stageloom.schedules import Pipeline, StepResult


class PlannedPipeline(Pipeline):
    """Each replica takes a run of the microbatches that one process would have, so every layout has the same losses."""

    #: The schedule that it runs, and what a whole step is predicted to cost.
    prediction: Plan
    #: Ends a rank whose step or evaluation hangs.
    deadline: Callable[[], AbstractContextManager[None]] = nullcontext

    def step(self, microbatches: Iterable[Any], *args: Any, **options: Any) -> StepResult:
        return super().step(self._own(microbatches), *args, **options)

    def evaluate(self, microbatches: Iterable[Any], *args: Any, **options: Any) -> StepResult:
        with self.deadline():
            result, layout = super().evaluate(self._own(microbatches), *args, **options), self.prediction.layout
        if result.outputs is None or layout.data == 1:
            return result
        speaks = dist.get_rank() in range(0, layout.data * layout.tensor, layout.tensor)
        return replace(result, outputs=[each for part in self.gather(result.outputs * speaks) for each in part])

    def _own(self, microbatches: Iterable[Any]) -> list[Any]:
        layout, whole = self.prediction.layout, list(microbatches)
        if layout.data == 1:
            return whole
        replica, (size, larger) = dist.get_rank() // layout.tensor % layout.data, divmod(len(whole), layout.data)
        start = replica * size + min(replica, larger)
        return whole[start : start + size + (replica < larger)]
