"""Adds up the losses and metrics of several pipeline calls, as if they had been one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from stageloom.schedules import StepResult
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._objectives.objective import Objective


class MetricAccumulator:
    def __init__(self, objective: Objective, reduction: str) -> None:
        self._objective = objective
        self._by_microbatch = reduction == "microbatch"
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add(self, result: StepResult, microbatches: Sequence[Microbatch]) -> None:
        counts: Counter[str] = Counter()
        for microbatch in microbatches:
            counts.update({"loss": 1} if self._by_microbatch else self._objective.count(microbatch))
        for name, value in {"loss": result.loss, **result.metrics}.items():
            count = counts.get(name, counts["loss"])
            self._totals[name] += value * count
            self._counts[name] += count

    def figures(self) -> dict[str, float]:
        return {name: total / (self._counts[name] or 1) for name, total in self._totals.items()}
