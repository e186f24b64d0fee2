"""A model's blocks at each tensor size, made when they are first wanted."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import get_backend
from stageloom.profiler._measure.collectives import Collectives
from stageloom.schedules._internal import BlockProbe


class Probes:
    """A probe for each tensor size, shared by consecutive ranks. Every rank asks for the sizes in the same order."""

    def __init__(self, comm: Collectives, make: Callable[[DeviceMesh | None], BlockProbe]) -> None:
        self.whole = make(None)
        self._comm, self._make = comm, make
        self._split: dict[int, BlockProbe] = {}
        self._cleanup = ExitStack()

    def at(self, ways: int) -> BlockProbe:
        if ways > 1 and ways not in self._split:
            parts = [range(start, start + ways) for start in range(0, self._comm.size, ways)]
            group = self._cleanup.enter_context(self._comm.among(parts))
            kind = get_backend().device.type
            mesh = None if group is None else DeviceMesh.from_group(group, kind, mesh_dim_names=("tensor",))
            self._split[ways] = self._make(mesh)
            self._cleanup.callback(self._split[ways].close)
        return self._split.get(ways, self.whole)

    def close(self) -> None:
        """Also after running out of memory, which breaks off the tensor ranks' collectives for good."""
        self._split.clear()
        self._cleanup.close()
