"""Messages, and their tensors as plain bytes, so that every dtype crosses every transport."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stageloom.schedules._runtime.utils import internals

#: The dtype's name, the sizes in memory order, the permutation that restores the shape, and if it is on the host.
Layout = tuple[str, tuple[int, ...], tuple[int, ...] | None, bool]

# A name pickles much faster than a dtype.
_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Message(NamedTuple):
    """Tensors with no graph, and a small picklable description of what they are."""

    form: Any
    tensors: Sequence[Tensor]


def dense(tensor: Tensor) -> tuple[Layout, Tensor]:
    """Copies only a tensor with gaps. The order of dimensions in memory is kept: views and dropout depend on it."""
    order = None
    if internals.is_virtual_zero(tensor):
        tensor = torch.zeros_like(tensor)
    if not tensor.is_contiguous():
        # `empty_like` shows the dense layout that torch itself would give a copy.
        strides = torch.empty_like(tensor, device="meta").stride()
        dims = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
        order = tuple(dims.index(dim) for dim in range(tensor.dim()))
        tensor = tensor.permute(dims).contiguous()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return (_NAMES[tensor.dtype], tuple(tensor.shape), order, tensor.is_cpu), tensor


def size_of(layout: Layout) -> int:
    return _DTYPES[layout[0]].itemsize * math.prod(layout[1])


def device_bytes(tensor: Tensor, device: torch.device) -> Tensor:
    """A dense tensor as a channel takes it."""
    return tensor.to(device).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: Tensor) -> bytes:
    """The contents of a dense host tensor, of any dtype. `numpy()` knows only some."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def restore(layout: Layout, data: Tensor | bytes, device: torch.device) -> Tensor:
    name, shape, order, on_host = layout
    dtype = _DTYPES[name]
    if isinstance(data, bytes):
        # Into torch's own memory, whose alignment kernels' rounding can depend on.
        tensor = torch.empty(shape, dtype=dtype, device="cpu" if on_host else device)
        if data:
            ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    else:
        tensor = data.view(dtype).view(shape)
        tensor = (tensor.cpu() if on_host else tensor).detach()
    return tensor if order is None else tensor.permute(order).detach()
