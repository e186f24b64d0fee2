"""Where a rank is in a mesh of pipeline, data and tensor ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import UsageError, get_backend

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

#: Gathers across several axes go in this order on every rank.
TENSOR, DATA, PIPELINE = AXES = ("tensor", "data", "pipeline")
_SPELLINGS = {"tp": TENSOR, "dp": DATA, "pp": PIPELINE} | {axis: axis for axis in AXES}


@dataclass(frozen=True)
class Grid:
    """Ranks go by their numbers in the default group or, without a mesh, in the pipeline's group."""

    own: int
    everyone: tuple[int, ...]
    #: For each axis, the ranks that differ from this one along it alone, and this one.
    lines: Mapping[str, tuple[int, ...]]
    mesh: DeviceMesh | None = None
    #: Each axis's dimension in the mesh, if it has one.
    dims: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def line(cls, rank: int, ranks: int) -> Grid:
        everyone = tuple(range(ranks))
        return cls(rank, everyone, {TENSOR: (rank,), DATA: (rank,), PIPELINE: everyone})

    @classmethod
    def of(cls, mesh: DeviceMesh) -> Grid:
        if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
            raise UsageError("mesh must be a DeviceMesh that this rank belongs to")
        names = mesh.mesh_dim_names or ()
        dims = {_SPELLINGS[name]: dim for dim, name in enumerate(names) if name in _SPELLINGS}
        if len(dims) != mesh.ndim:
            raise UsageError(
                f"the mesh's dimensions must be named 'pipeline', 'data' or 'tensor', and they are {names or None}. "
                "Pass mesh_dim_names to init_device_mesh."
            )
        if mesh.device_type != (kind := get_backend().device.type):
            raise UsageError(f"the mesh is of {mesh.device_type} devices, and the backend's are {kind}")
        own = dist.get_rank()
        lines: dict[str, tuple[int, ...]] = dict.fromkeys(AXES, (own,))
        for axis, dim in dims.items():
            lines[axis] = tuple(_through(mesh, [dim]).tolist())
            if axis != PIPELINE and list(lines[axis]) != dist.get_process_group_ranks(mesh.get_group(dim)):
                raise UsageError(f"the mesh's ranks must rise along its {axis} dimension, and they are {lines[axis]}")
        return cls(own, tuple(sorted(mesh.mesh.flatten().tolist())), lines, mesh, dims)

    def size(self, axis: str) -> int:
        return len(self.lines[axis])

    def index(self, axis: str) -> int:
        return self.lines[axis].index(self.own)

    def group(self, axis: str) -> ProcessGroup | None:
        """None where this rank is alone."""
        return self.mesh.get_group(self.dims[axis]) if self.mesh is not None and self.size(axis) > 1 else None

    @cached_property
    def stage_mesh(self) -> DeviceMesh:
        """The ranks that run this rank's blocks. Tensor comes first, since replicas shard what it has left a rank."""
        if self.mesh is None:
            raise LookupError("a pipeline without a mesh has no DTensors")
        axes = [axis for axis in (TENSOR, DATA) if self.size(axis) > 1]
        kept = [self.dims[axis] for axis in axes]
        ranks = _through(self.mesh, kept)
        groups = [self.mesh.get_group(dim) for dim in kept]
        return DeviceMesh.from_group(
            groups if len(groups) > 1 else groups[0],
            self.mesh.device_type,
            (ranks if kept == sorted(kept) else ranks.T).contiguous(),
            mesh_dim_names=tuple(axes),
        )


def _through(mesh: DeviceMesh, dims: list[int]) -> Tensor:
    """The ranks that differ from this one only along these dimensions."""
    place: list[int] = list(mesh.get_coordinate() or ())
    return mesh.mesh[tuple(slice(None) if dim in dims else at for dim, at in enumerate(place))]
