"""A microbatch as the arguments of a model's own forward, under which each document runs as if alone.

    use_backend_operators(model)
    logits = model(**forward_arguments(model, microbatch)).logits

The documents travel in `attention_mask`, and in the masks that the model makes of it (masks.py). Hand those to the
layers as they are: they are tensors, and a copy through another process or a plain tensor loses the documents.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from stageloom.core import UsageError
from stageloom.core._context import split_tokens
from stageloom.models._rows.attention import beyond_kernels, goes_by_mask, own_attention, register_attention, unread
from stageloom.models._rows.by_document import (
    calls_attention,
    is_convolved,
    keep_documents_apart,
    runs_by_document,
    scaled_beyond,
)
from stageloom.models._rows.masks import LayerMask, Lengths, RowMask, layer_mask, positions_in, real_tokens
from stageloom.models._rows.probing import is_near, on_the_side, settings_of
from stageloom.models._rows.rotary import context_of
from stageloom.models._rows.twin import Sketching, build_twin, language_class, some_tokens

_WATCHED = "stageloom_watched"
# Rounding grows over a deep twin's layers.
_TOLERANCE = 1e-4
# Odd, so that a model which pools pairs or fours of tokens is found out.
_LENGTH = 7
_PADDED, _PACKED = ((_LENGTH,), (_LENGTH,)), ((_LENGTH, _LENGTH), (_LENGTH,))
# The first document's prompt with three answers, of which the outer two are its own, and then the second document.
_PROMPT, _BETWEEN = 3, 13
_SHARED = ((_PROMPT, _LENGTH - _PROMPT, _BETWEEN, _LENGTH - _PROMPT), (_LENGTH,))
_SPLIT_WIDTH, _SPLIT_RANKS = 2 * _LENGTH + 2, 2
_OPERANDS = ("query", "key", "value", "attention_mask")

#: A call of the attention interface: the module, the shapes of its query, key and value, and its other arguments.
Call = tuple[nn.Module, list[torch.Size], dict[str, Any]]


@dataclass(frozen=True)
class Packing:
    """How a model is told of its documents."""

    #: Why a row cannot hold several, if it cannot.
    problem: str | None
    #: Whether it gets a `RowMask`. Otherwise transformers finds the documents from their positions.
    masked: bool = False
    #: False where the model's own forward lets padding change a document's logits.
    pads: bool = True
    #: In rows longer than this, the rotary tables have to know where the padding begins.
    scaled_beyond: int | None = None
    #: Whether answers can share a prompt. With `scaled_beyond`, a prompt and an answer must be no longer than that.
    shares: bool = False
    #: The most tokens in a row of several documents. Attention outside the interface may keep a table of that size.
    widest: int | None = None


@dataclass(frozen=True)
class Study:
    """What a model's twin has shown."""

    packing: Packing
    #: One of each kind.
    calls: list[Call] = field(default_factory=list)


_UNSTUDIED = Packing("it has not been given the backend's operators")


def forward_arguments(model: nn.Module, microbatch: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing here waits for the device. Without `lengths`, each row is one document.

    In a step with context ranks they are for this rank's tokens, and the mask knows the whole rows.
    """
    return _arguments(getattr(model, "stageloom_packing", _UNSTUDIED), microbatch)


def _arguments(
    packing: Packing, microbatch: Mapping[str, Any], split: Callable[..., Tensor] = split_tokens
) -> dict[str, Any]:
    tokens = microbatch["input_ids"]
    (rows, width), device = tokens.shape, tokens.device
    lengths = microbatch.get("lengths") or ((width,),) * rows
    arguments: dict[str, Any] = {"input_ids": split(tokens), "use_cache": False}
    whole = None if arguments["input_ids"] is tokens else width
    if whole and not packing.masked:
        raise UsageError("parallel.context cannot split the rows of a model that does not take our attention masks")
    is_packed = any(len(row) > 1 for row in lengths)
    if is_packed and packing.problem:
        raise UsageError(f"this model takes one document a row, because {packing.problem}. Set data.packing=false.")
    if is_packed and width > (packing.widest or width):
        raise UsageError(f"this model takes at most {packing.widest} tokens in a row of documents, and not {width}")
    if shared := microbatch.get("shared"):
        _check_shared(packing, shared, lengths, width)
    if is_packed and "position_ids" in microbatch:
        arguments["position_ids"] = split(microbatch["position_ids"])
    elif is_packed or whole or width > (packing.scaled_beyond or width):
        positions = torch.from_numpy(positions_in(lengths, width, shared))
        arguments["position_ids"] = split(positions).to(device, non_blocking=True)
    if packing.masked:
        arguments["attention_mask"] = RowMask.of(
            split(real_tokens(lengths, width, device), fill=0), lengths, shared, whole
        )
    elif not is_packed and any(sum(row) < width for row in lengths):
        if not packing.pads:
            raise UsageError("padding changes this model's logits, so a microbatch must be one row of one document")
        arguments["attention_mask"] = real_tokens(lengths, width, device).long()
    return arguments


def _check_shared(packing: Packing, shared: Lengths, lengths: Lengths, width: int) -> None:
    if not packing.shares:
        raise UsageError("this model's answers cannot share a prompt, so each needs a copy of it in the microbatch")
    if [[size for group in shared for size in group]] != list(map(list, lengths)) or sum(lengths[0]) != width:
        raise UsageError(
            f"a microbatch's shared={shared} must group its lengths={lengths}, and fill one row of {width}"
        )
    longest = max((prompt + max(answers) for prompt, *answers in shared if answers), default=0)
    if longest > (packing.scaled_beyond or longest):
        raise UsageError(
            f"beyond {packing.scaled_beyond} tokens this model's rotary tables depend on an answer's length, so a "
            f"prompt cannot be shared by one that takes it to {longest}"
        )


def study(config: Any, kind: type | None = None) -> Study:
    """Runs documents through a twin alone, padded and packed. With no gradient and no device, it can precede a fork."""
    try:
        with _probing(config, kind) as probe:
            return probe.study()
    except Exception as error:  # The model keeps its own attention then, and is right without us.
        return Study(Packing(f"its forward could not be probed ({_brief(error)})"))


def context_problem(config: Any, kind: type | None = None) -> str | None:
    """Why context ranks cannot split its rows, if they cannot. This too can precede a fork."""
    try:
        with _probing(config, kind) as probe:
            return probe.context_problem()
    except Exception as error:
        return f"its forward fails on a part of a row ({_brief(error)})"


@contextmanager
def _probing(config: Any, kind: type | None) -> Iterator["_Probe"]:
    register_attention()
    try:
        with on_the_side(), torch.no_grad():
            yield _Probe(config, language_class(config, kind))
    finally:
        AttentionInterface.register(_WATCHED, own_attention)  # Lets go of the twin.
        AttentionMaskInterface.register(_WATCHED, layer_mask)


class _UnreadError(Exception):
    """Names an argument that a layer means for a kernel other than its eager attention."""


class _Probe:
    """A twin, two documents, and the logits that each has alone."""

    def __init__(self, config: Any, kind: Any) -> None:
        self._twin = build_twin(config, kind)
        self._documents = some_tokens(self._twin, 2, _LENGTH)
        self._alone = self._logits({"input_ids": self._documents, "use_cache": False})
        self._calls: dict[object, Call] = {}
        self._alters_masks, self._is_causal = False, True
        #: The class of a module that has run once for each document.
        self._mixer: str | None = None
        self._masks: list[Any] = []
        self._beyond = min(filter(None, map(scaled_beyond, self._twin.modules())), default=None)

    def study(self) -> Study:
        modules = list(self._twin.modules())
        keep_documents_apart(self._twin, mixers=False)
        pads, beyond = not self._problem(_PADDED, masked=False), self._beyond
        # Attention that does not use the interface would lose its fused kernel under another name.
        if self._twin._supports_sdpa and not any(calls_attention(each) or is_convolved(each) for each in modules):
            return Study(Packing(self._problem(_PACKED, masked=False), False, pads, beyond, widest=self._context()))
        AttentionInterface.register(_WATCHED, self._watch)
        AttentionMaskInterface.register(_WATCHED, self._mask)
        self._twin.config.get_text_config(decoder=True)._attn_implementation = _WATCHED
        keep_documents_apart(self._twin, mixers=True)
        for module in filter(runs_by_document, modules):  # Text never reaches those of an audio tower.
            module.register_forward_hook(lambda mixer, *_: setattr(self, "_mixer", type(mixer).__name__))
        if problem := self._problem(_PADDED, masked=True):
            return Study(Packing(problem, False, pads, beyond))
        # What a layer adds to the mask may depend on lengths that no probe reaches.
        problem = "its layers alter their masks" if self._alters_masks else self._problem(_PACKED, masked=True)
        shares, widest = not problem and self._shares(), None if self._calls else self._context()
        return Study(Packing(problem, True, True, beyond, shares, widest), list(self._calls.values()))

    def context_problem(self) -> str | None:
        """A rank's tokens run alone, and each attention call is answered from the whole rows' run. If every call asks
        what that run did, and the logits are its too, then nothing else looks along a row.
        """
        packing = self.study().packing
        if self._mixer:
            return f"its {self._mixer} looks along a row itself, as a convolution, a recurrence or a count of positions"
        if not self._calls:
            return "its attention does not go through transformers' interface with a mask of ours"
        if packing.problem:
            return packing.problem
        asked: list[tuple[Tensor, ...]] = []
        problems: list[str] = []

        def attend(take: Any, module: nn.Module, *args: Any, **options: Any) -> Any:
            query, key, value, mask = (*args, *(options.pop(name) for name in _OPERANDS[len(args) :]))
            if take is None:
                if problem := beyond_kernels(query, key, value, mask, options):
                    problems.append(f"its {type(module).__name__} {problem}")
                asked.append((query, key, value, own_attention(module, query, key, value, mask, **options)[0]))
                return asked[-1][-1].clone(), None
            *operands, output = next(answers)
            if not all(map(_is_near, (query, key, value), (take(each, dim=2) for each in operands))):
                problems.append(f"something before its {type(module).__name__} looks along a row")
            return take(output), None

        microbatch = {"input_ids": some_tokens(self._twin, 2, _SPLIT_WIDTH), "lengths": _PACKED}
        AttentionInterface.register(_WATCHED, partial(attend, None))
        whole = self._logits(_arguments(packing, microbatch))
        for rank in range(_SPLIT_RANKS):
            take, answers = partial(_every_nth, rank), iter(asked)
            AttentionInterface.register(_WATCHED, partial(attend, take))
            if not problems and not _is_near(self._logits(_arguments(packing, microbatch, take)), take(whole)):
                problems.append("something besides its attention looks along a row")
        return next(iter(problems), None)

    def _context(self) -> int | None:
        sizes = self._twin.config.get_text_config(decoder=True)
        has_positions = (getattr(sizes, "max_position_embeddings", None) or 0) > 0
        return context_of(sizes) if has_positions else getattr(sizes, "max_seq_len", None)

    def _shares(self) -> bool:
        """Code that reads a mask, or counts tokens, may have a window or a scale that no probe reaches."""
        if not self._calls or not all(goes_by_mask(module, options) for module, _, options in self._calls.values()):
            return False
        if self._mixer or not all(isinstance(each, LayerMask) and not each.was_read for each in self._masks):
            return False
        first, second = self._documents
        tokens = torch.cat([first, some_tokens(self._twin, 1, _BETWEEN)[0], first[_PROMPT:], second])
        microbatch = {"input_ids": tokens[None], "lengths": (sum(_SHARED, ()),), "shared": _SHARED}
        try:
            (logits,) = self._logits(_arguments(Packing(None, True, shares=True), microbatch))
        except Exception:  # It does without.
            return False
        found = torch.cat([logits[:_LENGTH], logits[_LENGTH + _BETWEEN :]])
        expected = torch.cat([self._alone[0], self._alone[0, _PROMPT:], self._alone[1]])
        return self._is_causal and is_near(found, expected, _TOLERANCE)

    def _mask(self, *args: Any, **options: Any) -> Any:
        self._masks.append(mask := layer_mask(*args, **options))
        return mask

    def _watch(self, module: nn.Module, *args: Any, **options: Any) -> Any:
        query, key, value, mask = (*args, *(options.pop(name) for name in _OPERANDS[len(args) :]))
        if names := unread(module, options):
            raise _UnreadError(names[0])
        if isinstance(mask, LayerMask) and not mask.was_read:
            self._is_causal &= mask.causal is not None
            self._calls.setdefault(settings_of(module), (module, [query.shape, key.shape, value.shape], options))
        else:
            self._alters_masks = True
        return own_attention(module, query, key, value, mask, **options)

    def _problem(self, lengths: tuple[tuple[int, ...], ...], *, masked: bool) -> str | None:
        first, second = self._documents
        tokens = torch.stack([torch.cat([first, second, first[:3]]), torch.cat([second, first, first[:3]])])
        try:
            packing = Packing(None, masked, True, self._beyond)
            logits = self._logits(_arguments(packing, {"input_ids": tokens, "lengths": lengths}))
        except _UnreadError as error:
            return f"its attention is given {error}, which our operators do not know"
        except Exception as error:
            return f"its forward fails on such a row ({_brief(error)})"
        near = partial(is_near, tolerance=_TOLERANCE)
        is_same = near(logits[:, :_LENGTH], self._alone)
        if len(lengths[0]) > 1:
            is_same = is_same and near(logits[0, _LENGTH : 2 * _LENGTH], self._alone[1])
        return None if is_same else "a document's logits depend on the rest of its row"

    def _logits(self, arguments: dict[str, Any]) -> Tensor:
        with Sketching():
            logits: Tensor = self._twin(**arguments, return_dict=True).logits
        return logits


def _every_nth(rank: int, whole: Tensor, dim: int = 1, fill: object = None) -> Tensor:
    return whole.index_select(dim, torch.arange(rank, _SPLIT_WIDTH, _SPLIT_RANKS))


def _is_near(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and is_near(found, expected, _TOLERANCE)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]
