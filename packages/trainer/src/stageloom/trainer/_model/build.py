"""A run's model, as the rest of the trainer sees it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from torch import Tensor, nn

from stageloom.trainer._model.custom import CustomModel
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.transformer import Transformer
from stageloom.trainer._train.schema import Config

if TYPE_CHECKING:
    from stageloom.trainer._latent.spec import LatentSpec


class Model(Protocol):
    spec: ModelSpec
    #: The unsplit model, whose names the parameters keep.
    module: nn.Module
    blocks: list[nn.Module]

    @property
    def embedding(self) -> nn.Module:
        """The token embedding."""

    @property
    def hidden_size(self) -> int: ...

    @property
    def initialize(self) -> Callable[[str, nn.Module], None] | None:
        """Fills one module's own tensors, reading only those from the checkpoint. A module added later starts anew."""

    @property
    def initialize_randomly(self) -> Callable[[str, nn.Module], None] | None:
        """Fills them for measuring, without reading anything."""

    def new_layer(self) -> nn.Module:
        """A fresh block like the last layer's, on the meta device."""

    def new_norm(self) -> nn.Module:
        """A fresh norm like the final one, on the meta device."""

    def run_unsplit(self, documents: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | float]:
        """Each document's logits or score from the model's own forward, and their weighted balancing loss."""

    def describe(self) -> str: ...

    def record(self) -> dict[str, Any]:
        """What `stageloom export` has to know besides the weights, as JSON."""


def build_model(spec: ModelSpec, config: Config, *, head: Literal["lm", "score"] = "lm") -> Model:
    """Not yet cast, and on the meta device unless a user's function says otherwise."""
    if config.hiddens.enabled:
        # Imported here, so that other runs do not wait for T5.
        from stageloom.trainer._latent.model import LatentTransformer

        return LatentTransformer(cast("LatentSpec", spec), config)
    return CustomModel(spec, config, head) if config.model.function else Transformer(spec, config.model, head)
