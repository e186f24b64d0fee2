"""A run's model, as the rest of the trainer sees it: a description in the launcher, and blocks on the ranks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from stageloom.core import UsageError
from stageloom.trainer._model.config import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor, nn

    from stageloom.schedules import TensorSplit
    from stageloom.trainer._data.base import Data
    from stageloom.trainer._data.tokens.tokenizer import Tokenizer
    from stageloom.trainer._model.weights import WeightFiles

#: What the last block can give: each label's log-probability, a score for each row, or the model's own output.
HEADS = ("log_probs", "score", "output")
#: Where a model holds the blocks that a user's objective adds.
ADDED = "objective"


class Size(NamedTuple):
    """What muP varies."""

    width: int
    heads: int
    layers: int


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ABC):
    """What model a run has, settled before any rank starts. A Llama from scratch needs no torch for that."""

    config: ModelConfig
    head: str
    seed: int
    blocks: int
    #: 0 if it reads no tokens.
    vocabulary: int
    #: What transformers keeps in config.json. Empty for a user's own model.
    settings: dict[str, Any] = field(default_factory=dict)
    #: None when the weights start from scratch.
    checkpoint: WeightFiles | None = None
    #: The default targets of LoRA that a resumed run does not have.
    unadapted: frozenset[str] = frozenset()
    #: Whether it is built for `stageloom check` to compare with, and so gets none of our operators.
    is_reference: bool = False
    #: Whether its blocks are the user's, so that nothing is known of them without building them.
    is_custom: ClassVar[bool] = False

    @property
    def runs_user_code(self) -> bool:
        return self.is_custom

    @abstractmethod
    def build(self) -> Model:
        """Not yet cast, and on the meta device unless a user's function says otherwise."""

    @abstractmethod
    def resized(self, size: Size) -> Self:
        """Every other width of it grows in proportion."""

    def check(self, *, adds_layers: bool) -> None:  # noqa: B027
        """Refuses what only the ranks would find, or none would."""

    def count_halves(self) -> int:
        """How many more blocks it has with its layers in halves. Finding out takes a moment."""
        return 0

    def import_code(self) -> None:  # noqa: B027
        """Import what `build` needs, so that forked ranks share the work, and restarted ones skip it."""

    def size(self) -> Size:
        config: Any = self.transformers_config() if self.config.name else self.config
        return Size(config.hidden_size, config.num_attention_heads, config.num_hidden_layers)

    def doubled(self) -> Self:
        """Its heads grow in size, so that the keys' and values' widths grow too, however few their heads are."""
        return self.resized(self.size()._replace(width=2 * self.size().width))

    def transformers_config(self) -> Any:
        """A config.json may leave out what is transformers' default."""
        from transformers import AutoConfig

        return AutoConfig.for_model(**deepcopy(self.settings))

    def sections(self) -> dict[str, Any]:
        """The sections of a config that describe it."""
        return {"model": self.config}

    def divided_sizes(self) -> Mapping[str, int]:
        """What the number of tensor ranks has to divide, by name."""
        return {}

    def context_problem(self) -> str | None:
        """Why context ranks cannot split its rows. A user's blocks are checked as they first run."""
        return None if self.is_custom else "it is not a decoder"

    def decoder_config(self) -> Any:
        """transformers' config, if the profiler can estimate the model from it."""
        return None

    def fitted_to(self, data: Data, run: Path) -> Self:
        """With the settings that depend on the data. A run that is resumed keeps those that it had."""
        return self

    def default_rate(self, scratch: float, tuning: float) -> float:
        """A rate that suits a model from scratch would wreck a pretrained one."""
        return tuning if self.config.is_pretrained else scratch

    def fingerprint(self) -> str:
        """A hash of the pretrained weights, or "" without any."""
        return self.checkpoint.fingerprint() if self.checkpoint else ""


class Parts(NamedTuple):
    """What it takes to add layers of a model's own kind. The new modules are on the meta device."""

    embedding: nn.Module
    width: int
    new_layer: Callable[[], nn.Module]
    new_norm: Callable[[], nn.Module]
    #: The model's own, whose input is the last layer's output.
    final_norm: nn.Module | None = None


class Model(ABC):
    """A model, cut into blocks."""

    spec: ModelSpec
    #: The unsplit model, whose names the parameters keep.
    module: nn.Module
    blocks: list[nn.Module]
    #: The children of `module` that the architecture itself does not have.
    added: tuple[str, ...] = ()
    #: Fills one module's own meta tensors, and reads only those. None leaves it to their reset_parameters().
    initialize: Callable[[str, nn.Module], None] | None = None
    #: Fills them for measuring, without reading anything.
    initialize_randomly: Callable[[str, nn.Module], None] | None = None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def record(self) -> dict[str, Any]:
        """What `stageloom export` has to know besides the weights, as JSON."""

    @abstractmethod
    def tensor_plan(self, given: Mapping[str, str], *, sequence: bool = False) -> Mapping[str, str | TensorSplit]:
        """`given` is parallel.tensor_plan, and `sequence` is parallel.sequence."""

    def add(self, name: str, child: nn.Module) -> None:
        self.module.add_module(name, child)
        self.added += (name,)

    def halved(self, *, dropout: bool) -> list[nn.Module]:
        """`blocks`, with each layer in two that allows it, and the same results. Or a UsageError that says why not."""
        raise UsageError("only a transformers decoder's layers are cut in two")

    def parts(self) -> Parts:
        raise UsageError("layers of its own kind cannot be added to this model")

    def run_documents(
        self, documents: Sequence[Tensor], images: Sequence[Mapping[str, Tensor]] = ()
    ) -> tuple[list[Tensor], Tensor | float]:
        """Each one's logits or score from the model's own forward, and their weighted balancing loss.

        `images` has the processor's inputs for each, if any has images.
        """
        raise UsageError("this objective needs a model that reads one sequence of tokens")

    def write_sample(self, sampler: Sampler, prompt: str, *, is_chat: bool) -> str:
        """The prompt and its continuation."""
        import torch

        tokenizer = sampler.tokenizer
        tokens = tokenizer.encode_prompt(prompt) if is_chat else tokenizer.encode(prompt)
        for _ in range(sampler.tokens):
            context = tokens[-sampler.length :]
            token = sampler.draw({"input_ids": torch.tensor([context]), "lengths": ((len(context),),)}, False)
            if token in (tokenizer.eos_id, *tokenizer.end_ids):
                break
            tokens.append(token)
        return tokenizer.decode(tokens)


class Sampler(NamedTuple):
    """How a model writes a sample through its pipeline."""

    tokenizer: Tokenizer
    #: How many to write, and the longest context.
    tokens: int
    length: int
    #: From a microbatch of one row, and whether to take the likeliest, to the next token.
    draw: Callable[[Any, bool], int]
