"""Forward-only work: held-out figures, and a sample of what the model writes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch

from stageloom.core import get_backend
from stageloom.schedules import Pipeline
from stageloom.trainer._data.base import Split
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._model.model import Model, Sampler
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.configs.loop import SampleConfig
from stageloom.trainer._train.metrics import HELD_OUT, json_figures
from stageloom.trainer._train.step import require_finite


class Evaluation(Callback):
    """Adds the held-out figures to every `every`th step's, and to the last one's."""

    def __init__(self, held_out: Split, objective: Objective, train: TrainingBatches, every: int) -> None:
        self._held_out, self._objective, self._train, self._every = held_out, objective, train, every

    def on_step_end(self, state: TrainerState) -> None:
        is_due = state.is_last_step or (self._every and state.step % self._every == 0)
        if is_due and f"{HELD_OUT}loss" not in state.metrics:
            figures = self.figures(state.pipeline)
            require_finite("held-out loss", figures["loss"], state.step)
            state.metrics |= json_figures({HELD_OUT + name: value for name, value in figures.items()})

    def on_log(self, state: TrainerState) -> None:
        self.on_step_end(state)  # Only now is it known that a callback has made this step the last.

    def figures(self, pipe: Pipeline) -> dict[str, float]:
        """The loss and the metrics. A mix has each source's, and their means by the sources' weights."""
        if not (sources := self._held_out.sources):
            return self._figures_of(pipe, None)
        each = {source: self._figures_of(pipe, source.examples) for source in sources}
        # If only sources that are not trained on have held-out data, they count alike.
        weights = [source.weight for source in sources] if any(source.weight for source in sources) else None
        names = (name for name in each[sources[0]] if all(name in own for own in each.values()))
        means = {name: fmean([own[name] for own in each.values()], weights) for name in names}
        return means | {f"{name}/{source.name}": value for source, own in each.items() for name, value in own.items()}

    def _figures_of(self, pipe: Pipeline, examples: range | None) -> dict[str, float]:
        """Each example is counted once."""
        totals, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        batches = self._train.batching.sweep(self._held_out, self._train.batch, get_backend().device, examples)
        with _evaluating(pipe):
            for microbatches in batches:
                result = pipe.evaluate(self._objective.prepare(microbatches, "held_out"), self._objective.loss)
                for name, value in {"loss": result.loss, **result.metrics}.items():
                    totals[name] += value * result.divisors[name]
                    counts[name] += result.divisors[name]
        return {name: total / (counts[name] or 1) for name, total in totals.items()}


def write_sample(pipe: Pipeline, model: Model, data: TokenData, config: SampleConfig, *, is_chat: bool) -> str:
    """Every rank calls this. The first one's draws hold, since replicas may round differently."""
    generator = torch.Generator().manual_seed(model.spec.seed)

    def draw(microbatch: Any, likeliest: bool) -> int:
        (output,) = pipe.evaluate([microbatch], return_outputs=True).outputs or []
        # A model may have more rows than its tokenizer has tokens.
        logits = output.reshape(-1, output.shape[-1])[-1, : data.tokenizer.vocabulary]
        # The Gumbel-max form of sampling, which at temperature 0 is the likeliest token.
        noise = -torch.empty(len(logits)).exponential_(generator=generator).log()
        return pipe.gather(int((logits.to(noise) + (0 if likeliest else config.temperature) * noise).argmax()))[0]

    with _evaluating(pipe):
        return model.write_sample(
            Sampler(data.tokenizer, config.tokens, data.length, draw), config.prompt, is_chat=is_chat
        )


@contextmanager
def _evaluating(pipe: Pipeline) -> Iterator[None]:
    was_training = pipe.block(pipe.local_blocks[0]).training
    pipe.eval()
    try:
        yield
    finally:
        pipe.train(was_training)
