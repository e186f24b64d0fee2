"""Ranks that meet inside a block must run as many microbatches. One that has fewer repeats some, with no weight."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel_dims import EXPERT, Axis
from stageloom.schedules._runtime.utils import pytree


def filled(own: list[Any], comm: Communicator, axis: Axis = EXPERT) -> list[Any]:
    """`own`, and then fillers up to the largest number along the axis. A rank that has none borrows one."""
    counts = comm.gather("counting the microbatches", len(own), axis)
    most, last = max(counts), own[-1:]
    if most and not min(counts):
        lender = counts.index(most)
        lent = _copy(last, "cpu") if comm.dims.index(axis) == lender else None
        borrowed = comm.gather("lending a microbatch", lent, axis)[lender]
        last = last or list(borrowed or ())
    return own + [_copy(last[0], None) for _ in range(most - len(own))]


def _copy(microbatch: Any, device: str | None) -> Any:
    """A block may write to it. It wants the same gradients, which must not run into the caller's graph again."""
    copies: dict[int, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        own = tensor.detach().to(None if tensor.is_meta else device, copy=True).requires_grad_(tensor.requires_grad)
        return copies.setdefault(id(tensor), own)

    return pytree.map_tensors(copy, microbatch)
