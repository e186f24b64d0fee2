"""The axes that a mesh can have, and where a rank is along them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import UsageError, get_backend


@dataclass(frozen=True, eq=False)
class Axis:
    """A kind of parallelism, and what the ranks along it have in common."""

    #: A mesh's dimension goes by either.
    name: str
    short_name: str
    same_blocks: bool
    same_microbatches: bool


#: Gathers across several axes, and the dimensions of a DTensor, go in this order on every rank.
TENSOR, DATA, PIPELINE = AXES = (
    Axis("tensor", "tp", same_blocks=True, same_microbatches=True),
    Axis("data", "dp", same_blocks=True, same_microbatches=False),
    Axis("pipeline", "pp", same_blocks=False, same_microbatches=True),
)
#: Their ranks copy or shard one stage's weights, and meet in torch's collectives.
STAGE_AXES = tuple(axis for axis in AXES if axis.same_blocks)
#: Their ranks each have a part of the step's counts and losses.
REPLICA_AXES = tuple(axis for axis in AXES if not axis.same_microbatches)
#: Their ranks all compute the same losses, so the first one's count.
LOCKSTEP_AXES = tuple(axis for axis in STAGE_AXES if axis.same_microbatches)
_BY_NAME = {name: axis for axis in AXES for name in (axis.name, axis.short_name)}


@dataclass(frozen=True)
class ParallelDims:
    """A rank's place in the mesh. Ranks go by their numbers in the default group or, with no mesh, the pipeline's."""

    own: int
    everyone: tuple[int, ...]
    #: For each axis, the ranks that differ from this one along it alone, and this one.
    group_ranks: Mapping[Axis, tuple[int, ...]]
    mesh: DeviceMesh | None = None
    #: Each axis's dimension in the mesh, if it has one.
    mesh_dims: Mapping[Axis, int] = field(default_factory=dict)

    @classmethod
    def pipeline_only(cls, rank: int, ranks: int) -> ParallelDims:
        everyone = tuple(range(ranks))
        return cls(rank, everyone, {axis: everyone if axis is PIPELINE else (rank,) for axis in AXES})

    @classmethod
    def of(cls, mesh: DeviceMesh) -> ParallelDims:
        if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
            raise UsageError("mesh must be a DeviceMesh that this rank belongs to")
        names = mesh.mesh_dim_names or ()
        mesh_dims = {_BY_NAME[name]: dim for dim, name in enumerate(names) if name in _BY_NAME}
        if len(mesh_dims) != mesh.ndim:
            *others, last = (repr(axis.name) for axis in reversed(AXES))
            raise UsageError(
                f"the mesh's dimensions must be named {', '.join(others)} or {last}, and they are {names or None}. "
                "Pass mesh_dim_names to init_device_mesh."
            )
        if mesh.device_type != (kind := get_backend().device.type):
            raise UsageError(f"the mesh is of {mesh.device_type} devices, and the backend's are {kind}")
        own = dist.get_rank()
        group_ranks: dict[Axis, tuple[int, ...]] = dict.fromkeys(AXES, (own,))
        for axis, dim in mesh_dims.items():
            group_ranks[axis] = tuple(_through(mesh, [dim]).tolist())
            if axis.same_blocks and list(group_ranks[axis]) != dist.get_process_group_ranks(mesh.get_group(dim)):
                raise UsageError(
                    f"the mesh's ranks must rise along its {axis.name} dimension, and they are {group_ranks[axis]}"
                )
        return cls(own, tuple(sorted(mesh.mesh.flatten().tolist())), group_ranks, mesh, mesh_dims)

    def size(self, *axes: Axis) -> int:
        return math.prod(len(self.group_ranks[axis]) for axis in axes)

    def index(self, axis: Axis) -> int:
        return self.group_ranks[axis].index(self.own)

    def group(self, axis: Axis) -> dist.ProcessGroup | None:
        """None where this rank is alone."""
        return self.mesh.get_group(self.mesh_dims[axis]) if self.mesh is not None and self.size(axis) > 1 else None

    @property
    def stage_axes(self) -> list[Axis]:
        """Those along which other ranks run this rank's blocks."""
        return [axis for axis in STAGE_AXES if self.size(axis) > 1]

    @cached_property
    def stage_mesh(self) -> DeviceMesh:
        """The ranks that run this rank's blocks. Tensor comes first, since replicas shard what it has left a rank."""
        if self.mesh is None:
            raise LookupError("a pipeline without a mesh has no DTensors")
        kept = [self.mesh_dims[axis] for axis in self.stage_axes]
        ranks = _through(self.mesh, kept)
        groups = [self.mesh.get_group(dim) for dim in kept]
        return DeviceMesh.from_group(
            groups if len(groups) > 1 else groups[0],
            self.mesh.device_type,
            ranks.permute([sorted(kept).index(dim) for dim in kept]).contiguous(),
            mesh_dim_names=tuple(axis.name for axis in self.stage_axes),
        )


def _through(mesh: DeviceMesh, mesh_dims: list[int]) -> Tensor:
    """The ranks that differ from this one only along these dimensions."""
    place: list[int] = list(mesh.get_coordinate() or ())
    return mesh.mesh[tuple(slice(None) if dim in mesh_dims else at for dim, at in enumerate(place))]
