"""Next-token prediction, for pretraining and SFT. They differ only in which labels the data gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from stageloom.core import UsageError
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._model.model import Model, ModelSpec
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor, nn

    from stageloom.trainer._objectives.unsplit import Document


class NextToken(Objective):
    """The cross-entropy of every token, and with multi-token prediction that of the tokens further ahead."""

    head, keys = "log_probs", ("reduction", "mtp_depth", "mtp_weight", "z_loss")
    takes_flat_rows = True

    def __init__(self, config: ObjectiveConfig) -> None:
        self.config, self.reduction, self.extra_blocks = config, config.reduction, config.mtp_depth

    def loss(self, output: Tensor, microbatch: Microbatch) -> tuple[Tensor, int]:
        return -output.sum(), microbatch["tokens"]

    def count(self, microbatch: Microbatch) -> dict[str, int]:
        if not self.extra_blocks:
            return {"loss": microbatch["tokens"]}
        from stageloom.trainer._objectives.multi_token import count_targets, on_host

        return {name: int(count) for name, count in count_targets(*on_host(microbatch), self.extra_blocks).items()}

    def for_model(self, model: ModelSpec) -> Objective:
        if self.extra_blocks and model.is_custom:
            raise UsageError(
                "objective.mtp_depth adds layers of the model's own kind, so it cannot be used with model.function. "
                "Leave it out, or use stageloom.trainer.objectives.MultiTokenPrediction in a loop of your own."
            )
        return self

    def add_blocks(self, model: Model) -> Sequence[nn.Module]:
        from stageloom.trainer._objectives.multi_token import add_depths

        if self.config.z_loss:
            vars(model.blocks[-1])["z_loss"] = self.config.z_loss
        return add_depths(model, self.extra_blocks, self.config.mtp_weight) if self.extra_blocks else ()

    def describe(self) -> str:
        ahead = f", multi-token prediction of depth {self.extra_blocks} and weight {self.config.mtp_weight:g}"
        return (
            self.config.kind
            + ahead * bool(self.extra_blocks)
            + f", z-loss {self.config.z_loss:g}" * bool(self.config.z_loss)
        )

    def unsplit(
        self, model: Model, blocks: Sequence[nn.Module], microbatches: Sequence[Microbatch]
    ) -> Callable[[], float]:
        from stageloom.trainer._model.heads import Z_LOSS
        from stageloom.trainer._objectives.multi_token import loss_name
        from stageloom.trainer._objectives.unsplit import by_document, labelled, losses_ahead

        depths, z_loss = range(self.extra_blocks + 1), self.config.z_loss

        def sums(documents: list[Document], _: int) -> tuple[list[Tensor], Tensor | float]:
            return losses_ahead(model, documents, self.extra_blocks, with_z=bool(z_loss))

        weights = {loss_name(depth): self.config.mtp_weight / self.extra_blocks if depth else 1 for depth in depths}
        return partial(
            by_document,
            blocks,
            microbatches,
            weights | ({Z_LOSS: z_loss} if z_loss else {}),
            lambda each: [labelled(each, d) for d in (*depths, *[0] * bool(z_loss))],
            sums,
            self.reduction,
        )


class Supervised(NextToken):
    """The same, on the answers alone."""

    records = "answers"
