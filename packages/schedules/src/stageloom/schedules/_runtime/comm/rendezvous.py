"""How the ranks of a new pipeline find each other, and learn that one of them could not start."""

from __future__ import annotations

import json
import socket
import zlib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import Backend, RankError, UsageError
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.monitor import Fault
from stageloom.schedules._runtime.parallel_dims import PIPELINE, ParallelDims


class Rendezvous:
    """The ranks' meeting. It uses only a store, so ranks outside the group or the mesh take no part."""

    def __init__(self, group: dist.ProcessGroup | None, timeout: float, mesh: DeviceMesh | None = None) -> None:
        if group is not None and mesh is not None:
            raise UsageError("pass group= for a pipeline alone, or mesh=, but not both")
        self._timeout = timeout
        if group is None and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise UsageError("group must be a process group that this rank belongs to")
        if mesh is not None:
            self.dims = ParallelDims.of(mesh)
        else:
            self.dims = (
                ParallelDims.pipeline_only(0, 1)
                if group is None
                else ParallelDims.pipeline_only(group.rank(), group.size())
            )
        #: Along this rank's pipeline.
        self.ranks = self.dims.size(PIPELINE)
        self._store: dist.Store = dist.HashStore()
        if group is not None and len(self.dims.everyone) > 1:
            store, name = group.get_group_store(), f"stageloom/{zlib.crc32(repr(self.dims.everyone).encode())}"
            # Each rank counts its own pipelines, so that the nth on one meets the nth on the others.
            self._store = dist.PrefixStore(f"{name}/{store.add(f'{name}/built/{self.dims.own}', 1)}", store)

    def refuse(self, error: Exception) -> None:
        message = f"rank {self.dims.own} could not build its Pipeline: {type(error).__name__}: {error}"
        self._store.compare_set("verdict", "", json.dumps(Fault(message, self.dims.own, isinstance(error, UsageError))))

    def connect(self, backend: Backend) -> Communicator:
        """Meet the others, and connect to them. The last to arrive, or the first to refuse, gives the verdict."""
        store, everyone, machine = self._store, self.dims.everyone, f"machine/{_machine()}"
        store.add(machine, 1)
        store.set(f"arrived/{self.dims.own}", "yes")
        if store.add("arrivals", 1) == len(everyone):
            store.set("verdict", "null")
        try:
            store.wait(["verdict"], timedelta(seconds=self._timeout))
        except RuntimeError as error:
            late = next((rank for rank in everyone if not store.check([f"arrived/{rank}"])), self.dims.own)
            message = f"rank {late} did not build its Pipeline within {self._timeout:g} s: every rank has to"
            raise RankError(message, late) from error
        if refusal := json.loads(store.get("verdict")):
            raise Fault(*refusal).error()
        return Communicator(store, self.dims, backend, self._timeout, local=store.add(machine, 0) == len(everyone))


def _machine() -> str:
    """The same for ranks that share a loopback interface. Containers may share a name and not a network."""
    with suppress(OSError):
        kernel, network = Path("/proc/sys/kernel/random/boot_id").read_text(), Path("/proc/self/ns/net").readlink()
        return f"{socket.gethostname()} {kernel.strip()} {network}"
    return socket.gethostname()
