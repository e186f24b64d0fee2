"""DPO's reference model: the run's initial weights, run forward-only through the pipeline that trains them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from stageloom.core import get_backend
from stageloom.schedules import Pipeline
from stageloom.trainer._objectives.initial_weights import keep_initial_weights


@contextmanager
def live_reference(pipe: Pipeline) -> Iterator[Callable[[list[Any], str], list[Any]]]:
    """Gives a function that scores microbatches with the weights that the pipeline holds now."""
    with keep_initial_weights(pipe) as weights:

        def attach(microbatches: list[Any], _: str) -> list[Any]:
            with weights.in_place():
                return with_reference(microbatches, score(pipe, microbatches))

        yield attach


def score(pipe: Pipeline, microbatches: list[Any]) -> list[Tensor]:
    """Each answer's log-probability, on every rank. Summed as the loss sums, so that equal weights give equal bits."""
    outputs = pipe.evaluate(microbatches, return_outputs=True).outputs or []
    return [output.to(get_backend().device).sum(1) for output in outputs]


def with_reference(microbatches: Sequence[Any], sums: Sequence[Tensor]) -> list[Any]:
    return [each | {"reference": own.to(get_backend().device)} for each, own in zip(microbatches, sums, strict=True)]
