"""The blocks of `split` on context ranks. Only while one runs does the model have the attention of `_rows`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import TransformersKwargs

from stageloom.core import UsageError
from stageloom.core._context import context_group, join_tokens, split_tokens
from stageloom.models import _blocks
from stageloom.models._rows.attention import BACKEND, is_usual
from stageloom.models._rows.by_document import scaled_beyond, with_whole_positions
from stageloom.models._rows.masks import Lengths, Padding, RowMask
from stageloom.models._rows.packing import context_problem, study
from stageloom.models._rows.probing import is_near, on_the_side
from stageloom.models._rows.twin import Sketching, build_twin, language_class, some_tokens

#: The arguments that have a value for each token, in their second dimension.
_BY_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "position_ids")
_HARMLESS = ("num_items_in_batch", "return_dict", "is_causal")


class _Findings(NamedTuple):
    """What the twin of a model has shown."""

    problem: str | None
    #: Whether a document ends where `position_ids` jump.
    finds_documents: bool = False
    #: Whether it numbers the tokens by itself in a way that depends on the padding.
    skips_padding: bool = False


class SplitRows:
    """How context ranks share out one model's rows."""

    def __init__(self, model: PreTrainedModel, *, joins: bool) -> None:
        self._model, self.joins = model, joins
        self._config = model.config.get_text_config(decoder=True)
        self._own_attention = ""

    def __deepcopy__(self, _: object) -> Self:
        return self

    def adopt(self, blocks: Sequence[_blocks.Block]) -> Sequence[_blocks.Block]:
        for block in blocks:
            block.__class__ = Block
            vars(block)["rows"] = self
        return blocks

    @cached_property
    def _findings(self) -> _Findings:
        """In a thread of its own, which is in no step and under no mode."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_probe, copy.deepcopy(self._model.config), type(self._model)).result()

    @contextmanager
    def attending(self, block: nn.Module) -> Iterator[None]:
        modules = list(block.modules())
        if problem := self._findings.problem:
            raise self._refusal(problem)
        if any(getattr(each, "gradient_checkpointing", False) and each.training for each in modules):
            raise self._refusal("it has gradient checkpointing. Use the Pipeline's recomputation in its place")
        self._own_attention = self._config._attn_implementation or "eager"
        # A copy of a block has a copy of the config.
        configs = (self._config, *(vars(each).get("config") for each in modules))
        with ExitStack() as stack:
            for config in {id(each): each for each in configs if type(each) is type(self._config)}.values():
                stack.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
                config._attn_implementation_internal = BACKEND
            for table in filter(scaled_beyond, modules):
                stack.enter_context(_with_whole_positions(table))
            yield

    def arguments(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        """The forward's arguments for this rank's tokens."""
        given = {key: value for key, value in whole.items() if value is not None}
        known = {*inspect.signature(self._model.forward).parameters, *TransformersKwargs.__annotations__}
        mask, (rows, width), device = given.pop("attention_mask", None), _tokens(given).shape[:2], _tokens(given).device
        for key, value in (*given.items(), ("attention_mask", mask)):
            if key in (*_BY_TOKEN, "attention_mask") and value is not None:
                if value.dim() != 2 + (key == "inputs_embeds") or value.shape[1] != width:
                    raise self._refusal(f"its {key} is of shape {tuple(value.shape)}, and not [rows, tokens]")
            elif key in known and key not in _HARMLESS and (isinstance(value, Tensor) or value):
                raise self._refusal(f"the microbatch has {key}")
        if not given.get("is_causal", True):
            raise self._refusal("the microbatch sets is_causal to False")
        lengths, padding = ((width,),) * rows, None
        if mask is not None and not mask.all():
            if self._findings.skips_padding and "position_ids" not in given:
                raise self._refusal("its positions follow the padding. Put position_ids in the microbatch")
            padding = Padding(mask.bool(), self._own_attention == "eager")
        # Flash attention drops a mask that hides nothing, and looks for documents only in a lone row.
        elif "position_ids" in given and (
            rows == 1 if "flash" in self._own_attention else mask is None and self._findings.finds_documents
        ):
            lengths = _documents(given["position_ids"].expand(rows, -1))
        given.setdefault("position_ids", torch.arange(width, device=device)[None])
        real = padding.real if padding else torch.ones(rows, width, dtype=torch.bool, device=device)
        # Its other keys are for the loss function.
        own = {key: split_tokens(value) for key, value in given.items() if key in _BY_TOKEN}
        return own | {"attention_mask": RowMask.of(split_tokens(real, fill=0), lengths, None, width, padding)}

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(f"context ranks cannot split the rows of {type(self._model).__name__}, because {problem}.")


class Block(_blocks.Block):
    """Without context ranks it is as any other."""

    rows: SplitRows

    def forward(self, state: Any, batch: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Block.forward)(self, state, batch)
        if not context_group():
            return super().forward(state, batch)
        with self.rows.attending(self):
            output = super().forward(state, batch)
        if not self.is_last or not self.rows.joins:
            return output
        if output.dim() != 3:
            raise self.rows._refusal("its output is not one for each token")
        return join_tokens(output, _tokens(batch).shape[1])


@contextmanager
def _with_whole_positions(table: nn.Module) -> Iterator[None]:
    """Around any forward that the table has been given, as by a precision policy."""
    earlier, own = vars(table).get("forward"), table.forward
    vars(table)["forward"] = partial(with_whole_positions(lambda _, *args, **kwargs: own(*args, **kwargs)), table)
    try:
        yield
    finally:
        del vars(table)["forward"]
        if earlier:
            vars(table)["forward"] = earlier


def _tokens(microbatch: Mapping[str, Any]) -> Any:
    return microbatch["inputs_embeds"] if microbatch.get("input_ids") is None else microbatch["input_ids"]


def _documents(positions: Tensor) -> Any:
    starts = [[0, *(at + 1 for at, step in enumerate(row) if step != 1)] for row in positions.diff().tolist()]
    lengths: Lengths = [[b - a for a, b in zip(row, [*row[1:], positions.shape[1]], strict=True)] for row in starts]
    return lengths


def _probe(config: Any, kind: type) -> _Findings:
    if problem := context_problem(config, kind):
        return _Findings(problem)
    calls = study(config, kind).calls
    with on_the_side():
        for module, *_ in (call for call in calls if not is_usual(*call)):
            return _Findings(f"its {type(module).__name__} has a formula of its own")
        twin = build_twin(config, language_class(config, kind))
        tokens, counted = some_tokens(twin, 1, 8), torch.arange(8)[None]

        def matters(arguments: dict[str, Tensor], **more: Tensor) -> bool:
            with torch.no_grad(), Sketching():
                logits = [twin(input_ids=tokens, use_cache=False, **arguments, **each)[0] for each in ({}, more)]
            return not is_near(*logits)

        finds_documents = matters({"position_ids": counted % 4}, attention_mask=torch.ones_like(tokens))
        return _Findings(None, finds_documents, matters({"attention_mask": counted % 3 > 0}, position_ids=counted))
