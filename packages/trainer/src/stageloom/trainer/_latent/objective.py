"""The token loss of a run with a `hiddens` section. The latent's block adds the hidden loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from stageloom.core import add_metric
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._latent.config import HiddensConfig
from stageloom.trainer._latent.data import Seq2seqFormat
from stageloom.trainer._model.model import Model
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._objectives.tokens import NextToken

if TYPE_CHECKING:
    from torch import Tensor, nn


class Reconstruction(NextToken):
    """The cross-entropy of each target, given its source's latent."""

    # T5's usual rate for fine-tuning, which the new modules need too.
    tuning_rates = (3e-4, 3e-4)

    def __init__(self, config: ObjectiveConfig, section: HiddensConfig, figures: tuple[str, ...] = ()) -> None:
        """`figures` are the names that are means over the examples."""
        super().__init__(config)
        self.records = "text" if config.kind == "pretrain" else "answers"
        self._section, self._figures = section, figures

    def task(self, kind: str) -> Task:
        return Task(kind, self.records, format=Seq2seqFormat(kind, self._section.class_count))

    def for_model(self, model: Any) -> Objective:
        return Reconstruction(self.config, self._section, model.figures)

    def loss(self, output: Tensor, microbatch: Microbatch) -> tuple[Tensor, int]:
        total, weight = -output.sum(), self._section.tokens_loss_weight
        if weight != 1:
            add_metric("tokens_loss", total, microbatch["tokens"])
        return weight * total, microbatch["tokens"]

    def count(self, microbatch: Microbatch) -> dict[str, int]:
        return super().count(microbatch) | dict.fromkeys(self._figures, len(microbatch["examples"]))

    def unsplit(self, model: Model, blocks: Sequence[nn.Module], microbatches: Sequence[Any]) -> Callable[[], float]:
        from stageloom.trainer._latent.unsplit import LatentUnsplit

        return partial(LatentUnsplit(model.module, self._section, self.config).backpropagate, microbatches)
