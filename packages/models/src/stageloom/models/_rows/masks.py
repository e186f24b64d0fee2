"""Attention masks that know their documents on the host, and become dense only if something reads them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import masking_utils

from stageloom.core import UsageError

#: Of each row's documents, without its padding.
Lengths = Sequence[Sequence[int]]
#: One row's lengths in groups, each a prompt and then its answers. None where no prompt is shared.
Shared = tuple[tuple[int, ...], ...] | None

_KEEP_THE_ROWS = frozenset(("to", "contiguous", "detach", "clone", "bool", "long", "view", "reshape"))
_KEEP_THE_ROWS |= {"eq", "__eq__", "__getitem__"}
_ASK_FOR_FACTS = frozenset(("__get__", "size", "dim", "numel", "is_floating_point", "is_complex", "__hash__"))


def segments(lengths: Lengths, width: int) -> list[list[int]]:
    """Each row's documents, and then its padding as one more."""
    return [[size for size in (*row, width - sum(row)) if size] for row in lengths]


def real_tokens(lengths: Lengths, width: int, device: torch.device) -> Tensor:
    """[rows, width], False on the padding."""
    ends = np.array([sum(row) for row in lengths])
    return torch.from_numpy(np.arange(width) < ends[:, None]).to(device, non_blocking=True)


def positions_in(lengths: Lengths, width: int, shared: Shared) -> NDArray[np.int64]:
    """[rows, width]. They restart with each document and with the padding. An answer's go on from its prompt's."""
    sizes = [size for row in segments(lengths, width) for size in row]
    firsts = [group[0] if index else 0 for group in shared for index in range(len(group))] if shared else 0
    starts = np.cumsum([0, *sizes[:-1]])
    positions: NDArray[np.int64] = np.arange(sum(sizes), dtype=np.int64) + np.repeat(firsts - starts, sizes)
    return positions.reshape(-1, width)


class Padding(NamedTuple):
    """A caller's own padding mask, for rows that context ranks split."""

    #: [rows, whole width]
    real: Tensor
    #: A query that sees no key has the mean of the values in eager attention, and otherwise zeros.
    is_eager: bool

    def visible(self, window: int | None) -> Tensor:
        """[rows, 1, queries, keys]"""
        width = self.real.shape[1]
        near = self.real.new_ones(width, width).tril_().triu_(1 - (window or width))
        return near & self.real[:, None, None]


class RowMask(Tensor):
    """The `attention_mask` of a model's forward: its real tokens, with the documents' lengths attached."""

    lengths: Lengths
    shared: Shared
    #: Where context ranks split the rows: their whole width, which `lengths` describes.
    whole: int | None
    padding: Padding | None

    @classmethod
    def of(
        cls, real: Tensor, lengths: Lengths, shared: Shared, whole: int | None = None, padding: Padding | None = None
    ) -> "RowMask":
        mask = real.as_subclass(cls)
        mask.lengths, mask.shared, mask.whole, mask.padding = lengths, shared, whole, padding
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "all" and len(args) == 1 and not kwargs:
            # Asked to learn whether the mask may be dropped. It may not, and the host need not wait to know that.
            return torch.tensor(False, device="cpu")
        output = _plainly(func, args, kwargs)
        if name == "cumsum" and (*args[1:], (kwargs or {}).get("dim"))[0] in (1, -1) and _is_packed(mask := args[0]):
            # ALiBi's positions. Counted from the row's start, 16 bits would round a later document's away.
            counts = positions_in(mask.lengths, output.shape[1], mask.shared) + 1
            return torch.from_numpy(counts).to(output, non_blocking=True)
        if name in _KEEP_THE_ROWS and isinstance(args[0], cls) and output.shape == args[0].shape:
            return cls.of(output, args[0].lengths, args[0].shared, args[0].whole, args[0].padding)
        return output


class LayerMask(Tensor):
    """What a layer gets in place of transformers' additive [rows, 1, T, T] mask. Any use of its values builds that."""

    lengths: Lengths
    shared: Shared
    whole: int | None
    padding: Padding | None
    #: The arguments of transformers' mask interface.
    options: dict[str, Any]
    #: Where the mask is plainly causal: the stretches that attend within themselves, and the window.
    causal: tuple[Lengths, int | None] | None
    #: Once it has been read it may have been written to, and only `dense` tells what it holds.
    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("detach", "contiguous") or (name == "__getitem__" and _takes_all(*args)):
            return args[0]
        if name in _ASK_FOR_FACTS and not isinstance(fact := _plainly(func, args, kwargs), Tensor):
            return fact
        return func(*_read(args), **{key: _read(value) for key, value in (kwargs or {}).items()})

    @cached_property
    def dense(self) -> Tensor:
        if self.whole:
            raise UsageError("parallel.context cannot split this model's rows, because it reads its attention mask")
        rule = self._after_prompts(self.shared) if self.shared else self._within_documents()
        changes: dict[str, Any] = {"mask_function": rule, "allow_is_bidirectional_skip": False}
        mask: Tensor = masking_utils.eager_mask(**self.options | changes)
        return mask

    def _within_documents(self) -> Any:
        lengths, window = self.causal or (self.lengths, None)
        rule = self.options["mask_function"] if window or not self.causal else masking_utils.causal_mask_function
        numbers = np.stack([np.repeat(np.arange(len(row)), row) for row in segments(lengths, self.shape[-1])])
        within = torch.from_numpy(numbers).to(self.device, non_blocking=True)
        return masking_utils.and_masks(rule, masking_utils.packed_sequence_mask_function(within))

    def _after_prompts(self, shared: tuple[tuple[int, ...], ...]) -> Any:
        """The model's rule goes by position. A key is seen from its own stretch, and a prompt's from its group too."""
        stops = np.cumsum(self.lengths[0])
        ends = np.cumsum([len(group) for group in shared])
        stops[[0, *ends[:-1]]] = stops[ends - 1]
        both = np.stack([positions_in(self.lengths, self.shape[-1], shared)[0], np.repeat(stops, self.lengths[0])])
        positions, seen_until = torch.from_numpy(both).to(self.device, non_blocking=True)

        def rule(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
            is_near = self.options["mask_function"](row, head, positions[query], positions[key])
            return is_near & (key <= query) & (query < seen_until[key])

        return rule

    def alone(self, length: int) -> Tensor | None:
        """The same kind of mask, for one document."""
        return layer_mask(None, **self.options | {"batch_size": 1, "q_length": length, "kv_length": length})


def layer_mask(attention_mask: Tensor | None = None, **options: Any) -> Tensor | None:
    """transformers' mask interface. A caller's own padding mask, or a cache, gets the usual dense mask."""
    rows, width = options["batch_size"], options["q_length"]
    if width != options["kv_length"] or not isinstance(attention_mask, RowMask | None):
        dense: Tensor | None = masking_utils.eager_mask(attention_mask=attention_mask, **options)
        return dense
    # NaN, so that code which reads it behind torch's back cannot go unnoticed.
    blank = torch.full((), torch.nan, dtype=options["dtype"], device=options["device"])
    mask = blank.expand(rows, 1, width, width).as_subclass(LayerMask)
    mask.lengths = ((width,),) * rows if attention_mask is None else attention_mask.lengths
    mask.options, mask.shared = options, None if attention_mask is None else attention_mask.shared
    mask.whole, mask.padding = (
        (None, None) if attention_mask is None else (attention_mask.whole, attention_mask.padding)
    )
    mask.causal = _causal(options["mask_function"], options.get("local_size"), mask.lengths, mask.shared)
    return mask


def _causal(rule: Any, size: int | None, lengths: Lengths, shared: Shared) -> tuple[Lengths, int | None] | None:
    if rule is masking_utils.causal_mask_function:
        return lengths, None
    if size and _same(rule, masking_utils.sliding_window_causal_mask_function(size)):
        return lengths, size
    if size and not shared and _same(rule, masking_utils.chunked_causal_mask_function(size, torch.empty(0))):
        return [[min(size, each - at) for each in row for at in range(0, each, size)] for row in lengths], None
    return None


def _same(rule: Any, known: Any) -> bool:
    """Whether two closures are the same code over the same values. A tensor is the left padding, which no row has."""
    if isinstance(known, tuple):
        return isinstance(rule, tuple) and len(rule) == len(known) and all(map(_same, rule, known))
    if not callable(known):
        return isinstance(known, Tensor) or bool(rule == known)
    if getattr(rule, "__code__", None) is not known.__code__:
        return False
    return _same(*(tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (rule, known)))


def _is_packed(mask: Any) -> bool:
    return isinstance(mask, RowMask) and any(len(row) > 1 for row in mask.lengths)


def _read(value: Any) -> Any:
    if isinstance(value, LayerMask):
        value.was_read = True
        return value.dense
    return type(value)(map(_read, value)) if type(value) in (list, tuple) else value


def _takes_all(mask: Tensor, index: Any) -> bool:
    are_slices = isinstance(index, tuple) and all(isinstance(each, slice) or each is ... for each in index)
    return are_slices and _plainly(Tensor.__getitem__, (mask, index), None).shape == mask.shape


def _plainly(func: Any, args: Any, kwargs: Any) -> Any:
    return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
