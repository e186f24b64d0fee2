"""Runs once for each document the modules that no mask can keep within one."""

import inspect
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core._context import context_group, join_tokens, split_tokens
from stageloom.models._rows.masks import LayerMask, RowMask, segments
from stageloom.models._rows.probing import Forward, names_in, set_forward
from stageloom.models._rows.rotary import fixed_length


def keep_documents_apart(root: nn.Module, *, mixers: bool) -> None:
    """These rules only choose the modules. Whether they are enough for a model is for packing.py's probe to show."""
    for module in root.modules():
        kind: Any = type(module)
        if mixers and runs_by_document(module):
            set_forward(module, _by_document(kind.forward))
        elif scaled_beyond(module):
            set_forward(module, _tables_by_document(kind))


def runs_by_document(module: nn.Module) -> bool:
    return is_convolved(module) or _counts_positions(module)


def is_convolved(module: nn.Module) -> bool:
    """Recurrent mixers begin with a short convolution too."""
    return any(isinstance(child, nn.Conv1d) and child.kernel_size[0] > 1 for child in module.children())


def calls_attention(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names_in(type(module).forward)


def scaled_beyond(module: Any) -> int | None:
    """For a rotary table whose frequencies depend on the sequence's length: up to which they do not."""
    is_table = hasattr(module, "rope_type") and hasattr(getattr(module, "config", None), "max_position_embeddings")
    return fixed_length(module.config) if is_table else None


def _counts_positions(module: nn.Module) -> bool:
    """From the row's start, as Llama 4's attention does for a scale that begins at 8,192, beyond any probe."""
    methods = (each for kind in type(module).__mro__[:-2] for each in vars(kind).values() if inspect.isfunction(each))
    return calls_attention(module) and any("arange" in names_in(method) for method in methods)


@cache
def _by_document(own: Forward) -> Forward:
    @wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        mask = next((each for each in values if isinstance(each, RowMask | LayerMask)), None)
        if mask is None or all(len(row) == 1 for row in mask.lengths):
            return own(self, *args, **kwargs)
        rows = segments(mask.lengths, mask.shape[-1])
        outputs = [
            own(self, *each[: len(args)], **dict(zip(kwargs, each[len(args) :], strict=True)))
            for each in _pieces(values, rows)
        ]
        return _joined(outputs, len(rows))

    return forward


def _pieces(value: Any, rows: list[list[int]]) -> Iterator[Any]:
    """An argument as each document would get it alone."""
    sizes = [size for row in rows for size in row]
    if isinstance(value, LayerMask):
        return map(value.alone, sizes)
    if isinstance(value, tuple) and value:
        return zip(*(_pieces(each, rows) for each in value), strict=True)
    if isinstance(value, RowMask) or not isinstance(value, Tensor):
        return iter([None if isinstance(value, RowMask) else value] * len(sizes))
    if value.shape[1:2] != (sum(rows[0]),):
        raise ValueError(f"an argument of shape {tuple(value.shape)} cannot be divided among the documents")
    return iter(torch.split(value.expand(len(rows), *value.shape[1:]).flatten(0, 1)[None], sizes, 1))


def _joined(outputs: list[Any], rows: int) -> Any:
    if isinstance(outputs[0], tuple):
        # What is not a value for each token, such as attention weights, has no meaning for the whole row.
        tokens = [each[0].shape[:2] for each in outputs]
        parts = [list(part) for part in zip(*outputs, strict=True)]
        whole = ([each.shape[:2] for each in part if each is not None and each.dim() == 3] for part in parts)
        return tuple(_joined(part, rows) if own == tokens else None for part, own in zip(parts, whole, strict=True))
    return torch.unflatten(torch.cat(outputs, 1)[0], 0, (rows, -1))


def with_whole_positions(own: Forward) -> Forward:
    """For a rotary table's forward. A context rank's own positions do not tell how long a document is."""

    @wraps(own)
    def forward(self: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (group := context_group()):
            return own(self, x, position_ids, *args, **kwargs)
        positions = join_tokens(position_ids, position_ids.shape[-1] * group.size, dim=-1)
        tables = own(self, x, positions, *args, **kwargs)
        return tuple(map(split_tokens, tables)) if isinstance(tables, tuple) else split_tokens(tables)

    return forward


@cache
def _tables_by_document(kind: Any) -> Forward:
    """transformers' module goes by the longest sequence so far. It waits for the device to learn that, as this does."""

    @with_whole_positions
    @wraps(kind.forward)
    def forward(self: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if position_ids.shape[-1] <= (scaled_beyond(self) or 0):
            return kind.forward(self, x, position_ids, *args, **kwargs)
        flat = position_ids.flatten(-2)[..., None, :]
        starts = (flat.flatten(0, -2)[0] == 0).nonzero()[:, 0].tolist()
        pieces = flat.tensor_split([start for start in starts if start], -1)
        tables = [kind(self.config).to(x.device).forward(x, piece, *args, **kwargs) for piece in pieces]
        return _joined(tables, position_ids.shape[-2])

    return forward
