"""Adds up the losses and metrics of several evaluations, as if they had been one."""

from collections import Counter, defaultdict
from typing import Any

from torch import Tensor

from stageloom.core import add_loss, add_metric, collect_auxiliary
from stageloom.schedules import Pipeline
from stageloom.trainer._objectives.objective import Objective


class MetricAccumulator:
    """A block's figure whose count the objective does not give is weighted as the main loss is."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._by_token = objective, objective.reduction == "token"
        self._totals: dict[str, float] = defaultdict(float)
        self._counts: dict[str, float] = defaultdict(float)
        #: The counts of what the loss has reported on this rank, in the present evaluation.
        self._reported: dict[str, float] = defaultdict(float)

    def evaluate(self, pipe: Pipeline, microbatches: list[Any]) -> None:
        self._reported.clear()
        result = pipe.evaluate(self._objective.prepare(microbatches, "held_out"), self._loss)
        declared: Counter[str] = Counter()
        reported: Counter[str] = Counter()
        for microbatch in microbatches:
            declared.update(self._objective.counts(microbatch) if self._by_token else {"loss": 1})
        for theirs in pipe.gather(self._reported):
            reported.update(theirs)
        for name, value in {"loss": result.loss, **result.metrics}.items():
            count = float(reported.get(name, declared.get(name, declared.get("loss", result.count))))
            self._totals[name] += value * count
            self._counts[name] += count

    def means(self) -> dict[str, float]:
        return {name: total / (self._counts[name] or 1) for name, total in self._totals.items()}

    def _loss(self, output: Any, microbatch: Any) -> tuple[Tensor, Tensor | int]:
        """A Pipeline's result has only the means, so their counts are noted on the way."""
        with collect_auxiliary() as terms:
            returned = self._objective.loss(output, microbatch)
        for term in terms:
            figure: Any = term.name, term.total, term.count
            if term.weight is None:
                add_metric(*figure)
            else:
                add_loss(*figure, weight=term.weight, mean=term.mean)
            if term.mean == "microbatch":
                self._reported[term.name] += 1
            elif term.count is not None and (self._by_token or term.weight is None):
                self._reported[term.name] += float(term.count)
        return returned
