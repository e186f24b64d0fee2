"""A user's own blocks as a model."""

import inspect
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.schedules import split_tokens
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._model.blocks import EmbeddingBlock
from stageloom.trainer._model.heads import (
    HeadBlock,
    LogitsHead,
    ScoreBlock,
    at_least_fp32,
    last_positions,
    own_log_probs,
)
from stageloom.trainer._model.model import Model, ModelSpec

_SEQUENCE_STYLES = ("sequence", "gather", "gather_reduce")


class CustomModel(Model):
    """On tokens, a plain embedding first and a plain linear layer last get the trainer's own blocks around them."""

    def __init__(self, spec: ModelSpec, own: nn.Sequential | nn.ModuleList, *, packs: bool) -> None:
        self.spec, self.module, self._name, self._packs = spec, own, spec.config.function or "", packs
        if spec.head == "score":
            own[-1] = self._score(own[-1])
        first, *middle, last = self._own = list(own)
        if isinstance(first, nn.Embedding) and first.num_embeddings < spec.vocabulary:
            raise UsageError(
                f"{self._name} embeds {first.num_embeddings:,} tokens of a vocabulary of {spec.vocabulary:,}"
            )
        if not any(parameter.requires_grad for parameter in own.parameters()):
            raise UsageError(f"{self._name} has no parameter that requires a gradient, so there is nothing to train")
        embeds = spec.vocabulary and _is_plain(first, nn.Embedding)
        self.blocks = [EmbeddingBlock(first) if embeds else first, *middle, self._last(last)]

    def run_documents(self, documents: Sequence[Tensor], images: object = ()) -> tuple[list[Tensor], Tensor | float]:
        batches = ({"input_ids": document[None], "lengths": ((len(document),),)} for document in documents)
        outputs = (run_blocks([self.blocks[0], *self._own[1:]], batch) for batch in batches)
        return [output[0, -1, 0] if self.spec.head == "score" else output[0] for output in outputs], 0.0

    def tensor_plan(self, given: Mapping[str, str], *, sequence: bool = False) -> Mapping[str, str]:
        without = {pattern: style for pattern, style in given.items() if style not in _SEQUENCE_STYLES}
        if sequence and without == given:
            raise UsageError(
                "parallel.sequence does not know which of model.function's blocks treat each token alone. Say so in "
                "parallel.tensor_plan, as in *.norm:sequence,*.attention:gather."
            )
        if self.spec.head == "output" and not isinstance(self.blocks[-1], LogitsHead):
            last = next(name for name, module in self.module.named_children() if module is self._own[-1])
            names = [name for name, _ in self._own[-1].named_modules(prefix=last)]
            styles = [style for name in names for pattern, style in given.items() if fnmatchcase(name, pattern)]
            if [style for style in styles if style in ("column", "row")][-1:] == ["column"]:
                raise UsageError(
                    "parallel.tensor_plan ends the last block with a column, so the loss would see only a share of "
                    "the output. Make that nn.Linear a block of its own."
                )
        return given if sequence else without

    def describe(self) -> str:
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        blind = self._packs and _is_plain(self._own[0], nn.Embedding) and not any(map(_takes_batch, self._own))
        note = ". No block takes `batch`, so documents packed into one row see each other" if blind else ""
        return f"{self._name}: {len(self.blocks)} blocks, {parameters:,} parameters{note}"

    def record(self) -> dict[str, Any]:
        return {"head": "score" if self.spec.head == "score" else "lm", "function": self._name}

    def _score(self, last: nn.Module) -> nn.Module:
        if not isinstance(last, nn.Linear):
            raise UsageError(f"a reward model replaces the last block, so {self._name} must end with an nn.Linear")
        return nn.Linear(last.in_features, 1, bias=False, device=last.weight.device)

    def _last(self, last: Any) -> nn.Module:
        if self.spec.head == "score":
            return ScoreBlock(nn.Identity(), last)
        if self.spec.head == "output":
            return LogitsHead(nn.Identity(), last) if _is_plain(last, nn.Linear) else last
        if isinstance(last, nn.Linear) and last.out_features < self.spec.vocabulary:
            raise UsageError(
                f"{self._name} gives {last.out_features:,} logits for a vocabulary of {self.spec.vocabulary:,}"
            )
        if _is_plain(last, nn.Linear) and last.bias is None and not last._forward_hooks | last._forward_pre_hooks:
            return HeadBlock(nn.Identity(), last)
        return LogProbsBlock(last, self.spec.vocabulary)


class LogProbsBlock(nn.Module):
    """A user's last block, which gives every logit, made to give what `HeadBlock` does."""

    z_loss = 0.0

    def __init__(self, block: nn.Module, vocabulary: int) -> None:
        super().__init__()
        self.block = block
        self._vocabulary = vocabulary

    def forward(self, hidden: object, batch: Microbatch) -> Tensor:
        logits = call_block(self.block, hidden, batch)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != split_tokens(batch["input_ids"]).shape:
            raise UsageError("the last block of model.function must return logits, as [rows, length, vocabulary]")
        if logits.shape[-1] < self._vocabulary:
            raise UsageError(
                f"the last block of model.function gives {logits.shape[-1]:,} logits for a vocabulary of "
                f"{self._vocabulary:,}. With tensor ranks, only a plain nn.Linear without a bias can be a column head."
            )
        if "labels" not in batch:
            return at_least_fp32(last_positions(logits, batch))
        return own_log_probs(at_least_fp32(logits), batch["labels"], self.z_loss)


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    forward = getattr(type(module), "forward", None)  # A scripted module's class has none.
    return forward is kind.forward and not nn.utils.parametrize.is_parametrized(module)


def _takes_batch(block: nn.Module) -> bool:
    return "batch" in list(inspect.signature(getattr(block, "_orig_mod", block).forward).parameters)[1:]


def call_block(block: nn.Module, value: object, batch: object) -> Any:
    return block(value, batch=batch) if _takes_batch(block) else block(value)


def run_blocks(blocks: Sequence[nn.Module], microbatch: object) -> Any:
    """As a Pipeline calls them, in plain autograd."""
    value = microbatch
    for block in blocks:
        value = call_block(block, value, microbatch)
    return value
