"""The token loss of a run with a `hiddens` section. The latent's block adds the hidden loss."""

from dataclasses import dataclass

from torch import Tensor

from stageloom.core import add_metric
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._objectives.tokens import NextToken


@dataclass(frozen=True)
class Reconstruction:
    tokens_loss_weight: float
    #: The names that are means over the examples.
    figures: tuple[str, ...]
    mtp_depth: int = 0

    def loss(self, output: Tensor, microbatch: Microbatch) -> tuple[Tensor, int]:
        total = -output.sum()
        if self.tokens_loss_weight != 1:
            add_metric("tokens_loss", total, microbatch["tokens"])
        return self.tokens_loss_weight * total, microbatch["tokens"]

    def count(self, microbatch: Microbatch) -> dict[str, int]:
        return NextToken(self.mtp_depth).count(microbatch) | dict.fromkeys(self.figures, len(microbatch["examples"]))
