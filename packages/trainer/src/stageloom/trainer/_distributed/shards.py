"""What a rank holds of a tensor, and where that lies in the unsplit one."""

from itertools import product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stageloom.core._collectives import for_collective


class Shard(NamedTuple):
    """A rectangular part of a tensor that this rank holds."""

    #: Where its first element is in the unsplit tensor.
    offsets: tuple[int, ...]
    #: A plain view of the live memory. It need not be contiguous.
    values: Tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's memory, as one plain tensor without a graph."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def pieces(tensor: Tensor) -> list[Shard]:
    """Two ranks' pieces of one tensor are the same or do not overlap. A rank may have none."""
    values = local(tensor)
    if not isinstance(tensor, DTensor):
        return [Shard((0,) * tensor.dim(), values)]
    runs = [[range(size)] for size in tensor.shape]
    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        dim: int = placement.dim  # type: ignore[attr-defined]
        [whole] = runs[dim]
        # A fused matrix is cut into its parts first, and each rank has a share of every part.
        parts = int(getattr(placement, "split_factor", 1))
        runs[dim] = [
            _chunk(_chunk(whole, part, parts), mesh.get_local_rank(axis), mesh.size(axis)) for part in range(parts)
        ]
    found = []
    for chosen in product(*map(enumerate, runs)):
        view = values
        for dim, (at, run) in enumerate(chosen):
            view = view.narrow(dim, sum(map(len, runs[dim][:at])), len(run))
        if view.numel():
            found.append(Shard(tuple(run.start for _, run in chosen), view))
    return found


def region(unsplit: Tensor, piece: Shard) -> Tensor:
    """The view of a whole tensor that a piece stands for."""
    return unsplit[tuple(slice(at, at + size) for at, size in zip(piece.offsets, piece.values.shape, strict=True))]


def whole(tensor: Tensor) -> Tensor:
    """The unsplit tensor. Every rank that holds some of a DTensor calls this."""
    if not isinstance(tensor, DTensor) or all(placement.is_replicate() for placement in tensor.placements):
        return local(tensor)
    unsplit = local(tensor).new_zeros(tensor.shape)
    for piece in pieces(tensor):
        region(unsplit, piece).copy_(piece.values)
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():  # As bytes, so that every bit survives.
            unsplit = for_collective(unsplit, group := tensor.device_mesh.get_group(axis))
            dist.all_reduce(unsplit.view(torch.uint8), group=group)
    return unsplit.to(tensor.device)


def _chunk(run: range, index: int, count: int) -> range:
    """As `torch.chunk` cuts: the last shares may be short or empty."""
    size = -(-len(run) // count)
    return run[index * size : (index + 1) * size]
