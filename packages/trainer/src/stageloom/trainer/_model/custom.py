"""A user's own model: `model.function` returns its blocks."""

import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._distributed.threads import one_thread
from stageloom.trainer._model.blocks import EmbeddingBlock
from stageloom.trainer._model.heads import HeadBlock, ScoreBlock, at_least_fp32, last_positions
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._train.schema import Config
from stageloom.trainer._user_code import import_named

_OFFERED_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
    "dropout",
)


def describe_custom(config: Config, vocabulary: int) -> ModelSpec:
    with one_thread():
        head = "score" if config.objective.kind == "orm" else "lm"
        return ModelSpec(len(CustomModel(ModelSpec(0, vocabulary, None), config, head).blocks), vocabulary, None)


class CustomModel:
    # The modules' own reset_parameters() do it.
    initialize = initialize_randomly = None

    def __init__(self, spec: ModelSpec, config: Config, head: str) -> None:
        self.spec, self._name, self._head = spec, config.model.function or "", head
        self._packs = Task(config.objective.kind).packs if config.data.packing is None else config.data.packing
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.run.seed)
            own = call_function(config, spec.vocabulary)
            if head == "score":
                own[-1] = self._score(own[-1])
        self.module: nn.Module = own
        first, *middle, last = self._own = list(own)
        if isinstance(first, nn.Embedding) and first.num_embeddings < spec.vocabulary:
            raise UsageError(
                f"{self._name} embeds {first.num_embeddings:,} tokens of a vocabulary of {spec.vocabulary:,}"
            )
        if not any(parameter.requires_grad for parameter in own.parameters()):
            raise UsageError(f"{self._name} has no parameter that requires a gradient, so there is nothing to train")
        self.blocks = [EmbeddingBlock(first) if _is_plain(first, nn.Embedding) else first, *middle, self._last(last)]

    @property
    def embedding(self) -> NoReturn:
        self._refuse()

    @property
    def hidden_size(self) -> NoReturn:
        self._refuse()

    def new_layer(self) -> NoReturn:
        self._refuse()

    def new_norm(self) -> NoReturn:
        self._refuse()

    def run_unsplit(self, documents: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | float]:
        outputs = []
        for document in documents:
            batch = {"input_ids": document[None], "lengths": ((len(document),),)}
            value = self.blocks[0](batch)
            for block in self._own[1:]:
                value = call_block(block, value, batch)
            outputs.append(value[0, -1, 0] if self._head == "score" else value[0])
        return outputs, 0.0

    def describe(self) -> str:
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        blind = self._packs and _is_plain(self._own[0], nn.Embedding) and not any(map(_takes_batch, self._own))
        note = ". No block takes `batch`, so documents packed into one row see each other" if blind else ""
        return f"{self._name}: {len(self.blocks)} blocks, {parameters:,} parameters{note}"

    def record(self) -> dict[str, Any]:
        return {"head": self._head, "function": self._name}

    def _score(self, last: nn.Module) -> nn.Module:
        if not isinstance(last, nn.Linear):
            raise UsageError(f"a reward model replaces the last block, so {self._name} must end with an nn.Linear")
        return nn.Linear(last.in_features, 1, bias=False, device=last.weight.device)

    def _last(self, last: Any) -> nn.Module:
        if self._head == "score":
            return ScoreBlock(nn.Identity(), last)
        if isinstance(last, nn.Linear) and last.out_features < self.spec.vocabulary:
            raise UsageError(
                f"{self._name} gives {last.out_features:,} logits for a vocabulary of {self.spec.vocabulary:,}"
            )
        if _is_plain(last, nn.Linear) and last.bias is None and not last._forward_hooks | last._forward_pre_hooks:
            return HeadBlock(nn.Identity(), last)
        return LogitsBlock(last, self.spec.vocabulary)

    def _refuse(self) -> NoReturn:
        raise UsageError("multi-token prediction adds layers of the model's own kind, so it cannot use model.function")


class LogitsBlock(nn.Module):
    """A user's last block, which gives every logit, made to give what `HeadBlock` does."""

    def __init__(self, block: nn.Module, vocabulary: int) -> None:
        super().__init__()
        self.block = block
        self._vocabulary = vocabulary

    def forward(self, hidden: object, batch: Microbatch) -> Tensor:
        logits = call_block(self.block, hidden, batch)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != batch["input_ids"].shape:
            raise UsageError("the last block of model.function must return logits, as [rows, length, vocabulary]")
        if logits.shape[-1] < self._vocabulary:
            raise UsageError(
                f"the last block of model.function gives {logits.shape[-1]:,} logits for a vocabulary of "
                f"{self._vocabulary:,}. With tensor ranks, only a plain nn.Linear without a bias can be a column head."
            )
        if "labels" not in batch:
            return at_least_fp32(last_positions(logits, batch))
        labels, flat = batch["labels"], at_least_fp32(logits).flatten(0, 1)
        losses = nn.functional.cross_entropy(flat, labels.flatten(), ignore_index=IGNORED, reduction="none")
        return -losses.view(labels.shape)


def call_function(config: Config, vocabulary: int) -> nn.Sequential | nn.ModuleList:
    name = config.model.function or ""
    try:
        function = _find(name)
        blocks = function(**_arguments(function, config, vocabulary))
    except UsageError:
        raise
    except Exception as error:
        own = __file__, import_named.__code__.co_filename
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if frame.filename not in own]
        frames = [frame for frame in frames if "importlib" not in frame.filename]
        where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise UsageError(f"model.function={name} failed{where}: {type(error).__name__}: {error}") from None
    is_sequence = isinstance(blocks, list | tuple | nn.Sequential | nn.ModuleList)
    if not is_sequence or len(blocks) < 2 or not all(isinstance(block, nn.Module) for block in blocks):
        raise UsageError(f"model.function={name} must return a list or an nn.Sequential of at least two modules")
    return blocks if isinstance(blocks, nn.Sequential | nn.ModuleList) else nn.ModuleList(blocks)


def _arguments(function: Callable[..., Any], config: Config, vocabulary: int) -> dict[str, Any]:
    """Those of the offered values that its parameters name. A key that is null leaves a parameter's default."""
    offered = {"vocabulary": vocabulary, "sequence_length": config.data.length}
    offered |= {key: getattr(config.model, key) for key in _OFFERED_KEYS}
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        required = parameter.default is parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= {key: value for key, value in offered.items() if value is not None}
        elif name in offered and (required or offered[name] is not None):
            arguments[name] = offered[name]
        elif required and parameter.kind is not parameter.VAR_POSITIONAL:
            raise UsageError(
                f"model.function={config.model.function} has the parameter {name}, which needs a default. "
                f"The values that it can be given are {', '.join(offered)}."
            )
    return arguments


def _find(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    function = import_named(name, "model.function")
    if not callable(function):
        raise UsageError(f"model.function={name}: {source} has no function called {attribute}")
    return function


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is kind.forward and not nn.utils.parametrize.is_parametrized(module)


def _takes_batch(block: nn.Module) -> bool:
    return "batch" in list(inspect.signature(getattr(block, "_orig_mod", block).forward).parameters)[1:]


def call_block(block: nn.Module, value: object, batch: object) -> Any:
    return block(value, batch=batch) if _takes_batch(block) else block(value)
