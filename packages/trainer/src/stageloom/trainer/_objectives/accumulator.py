"""Adds up the losses and metrics of several pipeline calls, as if they had been one."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from stageloom.schedules import StepResult
from stageloom.trainer._objectives.objective import Objective


class MetricAccumulator:
    """A figure whose count the objective does not give is weighted as the main loss is."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)

    def add(self, result: StepResult, microbatches: Sequence[object]) -> None:
        counts: Counter[str] = Counter()
        for microbatch in microbatches:
            counts.update(
                {"loss": 1} if self._objective.reduction == "microbatch" else self._objective.counts(microbatch)
            )
        for name, value in {"loss": result.loss, **result.metrics}.items():
            count = counts.get(name, counts.get("loss", result.count))
            self._totals[name] += value * float(count)
            self._counts[name] += float(count)

    def means(self) -> dict[str, float]:
        return {name: total / (self._counts[name] or 1) for name, total in self._totals.items()}
