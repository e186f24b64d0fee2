"""Padding, layout and precision, as every transform and loss treats them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError

MASK = "hiddens_mask"
Values = dict[str, Any]
# Set on a tensor whose padded positions were computed from zeros, so that it is not cleared a second time.
_HARMLESS = "_harmless_padding"


def mask_of(values: Mapping[str, Any]) -> Tensor:
    """[batch, sequence], true where a position is real."""
    mask = values[MASK]
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        raise UsageError(f"{MASK} must be a tensor of shape [batch, sequence], not {shape_of(mask)}")
    return mask if mask.dtype is torch.bool else mask > 0


def shape_of(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def harmless(tensor: Tensor) -> Tensor:
    setattr(tensor, _HARMLESS, True)
    return tensor


def cleared(values: Mapping[str, Any], name: str, axes: int = 3) -> Tensor:
    """A [sequence, batch, ...] entry with zeros for its padding. A product with the mask would keep a NaN."""
    tensor = checked(values, name, axes)
    return tensor if getattr(tensor, _HARMLESS, False) else _zeroed(tensor, mask_of(values))


def checked(values: Mapping[str, Any], name: str, axes: int = 3) -> Tensor:
    tensor, mask = values[name], values[MASK]
    if not isinstance(tensor, Tensor) or tensor.dim() != axes or tensor.shape[1::-1] != getattr(mask, "shape", None):
        raise UsageError(
            f"{name} is {shape_of(tensor)} and {MASK} is {shape_of(mask)}, where {name} must be "
            f"[sequence, batch{', hidden' * (axes == 3)}] and the mask [batch, sequence]. "
            "If your activations have the batch first, set batch_first."
        )
    return tensor


def _zeroed(tensor: Tensor, mask: Tensor, layer: nn.Module | None = None) -> Tensor:
    """The tensor, or the layer's output for it, with zeros for padding. No gradient passes there, not even a NaN."""
    is_harmless = getattr(tensor, _HARMLESS, False)
    if not tensor.is_cpu or torch.compiler.is_compiling():
        keep = _beside(mask, tensor)
        if layer is not None:
            tensor = in_memory_order(layer, tensor if is_harmless else torch.where(keep, tensor, 0))
        return harmless(torch.where(keep, tensor, 0))
    # On the host `where` is slow, and looking at values waits for nothing.
    if tensor.stride(0) < tensor.stride(1):
        turned = tensor.transpose(0, 1)
        return harmless(_zeroed(harmless(turned) if is_harmless else turned, mask.T, layer).transpose(0, 1))
    rows, padding = tensor.flatten(0, 1), mask.t().logical_not().flatten().nonzero().view(-1)
    # Finite padding adds nothing to a weight's gradient once its outputs are zeroed, so only they need be.
    if len(padding) and (layer is None or not (is_harmless or _stays_finite(rows))):
        rows = rows.index_fill(0, padding, 0)
    if layer is not None:
        rows = layer(rows).index_fill_(0, padding, 0) if len(padding) else layer(rows)
    return harmless(rows.unflatten(0, tensor.shape[:2]))


def _stays_finite(rows: Tensor) -> bool:
    """Autocast may yet overflow a finite value."""
    return not torch.is_autocast_enabled(rows.device.type) and math.isfinite(rows.detach().sum())


def finite_padding(values: Mapping[str, Any], names: Iterable[str]) -> Values:
    """For a user's class, whose layouts are only a convention: no finite value is changed."""
    found = dict(values)
    if MASK not in values:
        return found
    mask = mask_of(values)
    for name in names:
        tensor = values[name]
        fits = name != MASK and isinstance(tensor, Tensor) and tensor.dim() > 1 and tensor.shape[1::-1] == mask.shape
        if fits and tensor.is_floating_point() and not getattr(tensor, _HARMLESS, False):
            found[name] = torch.where(_beside(mask, tensor) | tensor.isfinite(), tensor, 0)
    return found


def _beside(mask: Tensor, tensor: Tensor) -> Tensor:
    # The result of `where` takes the layout of its condition.
    keep = mask.T.contiguous() if tensor.stride(0) >= tensor.stride(1) else mask.contiguous().T
    return keep.view(keep.shape + (1,) * (tensor.dim() - 2))


def swapped(values: Mapping[str, Any]) -> Values:
    """From one layout to the other. Entries that were one tensor still are."""
    views: dict[int, Tensor] = {}
    found = dict(values)
    for name, tensor in values.items():
        if name != MASK and isinstance(tensor, Tensor) and tensor.dim() > 1:
            if id(tensor) not in views:
                view = tensor.transpose(0, 1)
                views[id(tensor)] = harmless(view) if getattr(tensor, _HARMLESS, False) else view
            found[name] = views[id(tensor)]
    return found


def in_memory_order(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """For a function of each position. Products and random draws are slow on a transposed view."""
    if tensor.stride(0) >= tensor.stride(1):
        return function(tensor)
    return function(tensor.transpose(0, 1)).transpose(0, 1)


def project(layer: nn.Linear | None, values: Mapping[str, Any], name: str, width: int) -> Tensor:
    """The layer's output for an entry, or without a layer the entry: in at least fp32, with zeros for padding."""
    tensor = checked(values, name)
    check_width(tensor, name, width)
    if layer is None:
        return wide(cleared(values, name))
    return wide(_zeroed(tensor.to(layer.weight.dtype), mask_of(values), layer))


def check_width(tensor: Tensor, name: str, width: int) -> None:
    if tensor.shape[-1] != width:
        raise UsageError(f"hidden_size is {width}, and its input {name} is {tensor.shape[-1]} wide; make them agree")


def wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    kind = tensor.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def example_means(values: Tensor, mask: Tensor) -> Tensor:
    """From [batch, sequence] to each example's mean over its real positions. An empty one gives zero."""
    return torch.where(mask, values, 0).sum(1) / mask.sum(1).clamp(min=1)


def pooled(values: Mapping[str, Any], name: str) -> Tensor:
    """[batch, hidden]: each example's mean over its real positions."""
    mask = mask_of(values)
    real = torch.where(mask.T[..., None], wide(cleared(values, name)), 0)
    return real.sum(0) / mask.sum(1, keepdim=True).clamp(min=1)


def from_batch(batch_data: Any, key: str, rows: int, axes: int) -> Tensor:
    if not isinstance(batch_data, Mapping) or key not in batch_data:
        has = f", and it has {', '.join(map(str, batch_data))}" if isinstance(batch_data, Mapping) else ""
        raise UsageError(f"batch_data must be a mapping with {key!r} in it{has}")
    tensor = batch_data[key]
    if not isinstance(tensor, Tensor) or tensor.dim() != axes or len(tensor) != rows:
        wanted = f"[{rows}{', hidden' * (axes == 2)}]"
        raise UsageError(f"batch_data[{key!r}] must be a tensor of shape {wanted}, not {shape_of(tensor)}")
    return tensor
