"""torch's collectives along one axis of the mesh, with waits that another rank's failure can end."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stageloom.core.devices import Accelerator
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.monitor import GRACE_SECONDS
from stageloom.schedules._runtime.parallel_dims import Axis
from stageloom.schedules._runtime.utils import internals

T = TypeVar("T")
_MOMENT = timedelta(milliseconds=50)
_NEVER_SENT = 0x5EED
# Newer releases of torch warn about the older names.
_all_gather: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter: Callable[..., Any] = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Pending(NamedTuple):
    """A collective that has started. Its tensors must be left alone until `AxisGroup.wait` returns."""

    #: None if it is known to have finished.
    work: Any
    on_host: bool
    copy_back: Callable[[], object] | None = None
    then: Callable[[], object] | None = None


class AxisGroup:
    """The process group along one axis. Its ranks must start the same collectives in the same order."""

    def __init__(self, comm: Communicator, axis: Axis) -> None:
        dims = comm.dims
        self.rank, self.size, self.group = dims.index(axis), dims.size(axis), dims.group(axis)
        self._comm, self._axis, self.backend = comm, axis, comm.backend
        self._counting = False
        #: How many times experts' results that have a backward have come back along it.
        self.returns = 0
        if self.group is None:
            return
        comm.on_failure.append(self._sever)
        if self.group is not dist.group.WORLD and hasattr(self.group, "set_timeout"):
            # For the waits that we cannot end: a device's, and those of a block that uses the group itself.
            self.group.set_timeout(timedelta(seconds=min(comm.timeout + 4 * GRACE_SECONDS, 2e6)))

    def start_sum(self, tensor: Tensor) -> Pending:
        return self._start(dist.all_reduce, tensor)

    def start_gather(self, into: Tensor, own: Tensor) -> Pending:
        """`into` is flat, and `size` times as long as `own`."""
        return self._start(_all_gather, into, own)

    def start_broadcast(self, tensor: Tensor, source: int) -> Pending:
        return self._start(partial(dist.broadcast, group_src=source), tensor.view(-1).view(torch.uint8))

    def start_scatter(self, into: Tensor, shares: Tensor) -> Pending:
        """Sum the flat `shares`, and keep this rank's. They may be overwritten."""
        if not self.on_host(shares.device):
            return self._start(_reduce_scatter, into, shares)
        if self.size == 2 and shares.is_cpu:  # They swap halves, which is half the traffic of a sum.
            halves, sizes = shares.view(2, -1), [len(into) * (rank != self.rank) for rank in range(2)]
            swap = self.start_all_to_all(into, halves[1 - self.rank], sizes, sizes)
            return swap._replace(then=lambda: into.add_(halves[self.rank]))
        # gloo's own is this with one more copy, and a wait on it cannot be ended.
        shares = shares.cpu()
        return self.start_sum(shares)._replace(then=lambda: into.copy_(shares.view(self.size, -1)[self.rank]))

    def start_all_to_all(self, into: Tensor, own: Tensor, incoming: list[int], outgoing: list[int]) -> Pending:
        """The sizes count rows, from and to each rank."""
        swap = partial(dist.all_to_all_single, output_split_sizes=incoming, input_split_sizes=outgoing)
        return self._start(swap, into, own)

    def wait(self, pending: Pending) -> None:
        """On a device it is the stream that waits."""
        if not pending.on_host:
            with self._comm.waiting():
                pending.work.wait()
        elif pending.work is not None:
            self._comm.wait_for_collective(partial(_finished, pending.work))
        if pending.copy_back:
            pending.copy_back()
        if pending.then:
            pending.then()

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1 and tensor.numel():
            self.wait(self.start_sum(tensor))
        return tensor

    @contextmanager
    def counting_bytes(self) -> Iterator[None]:
        """gloo's thread keeps tensors a moment longer, which skews sizes. Inside, each collective outwaits it."""
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty((self.size, *tensor.shape))
        if self.size == 1 or not tensor.numel():
            return stacked.copy_(tensor)
        self.wait(self.start_gather(stacked.view(-1), tensor.contiguous().view(-1)))
        return stacked

    @torch.no_grad()
    def take_first(self, tensor: Tensor) -> None:
        """Overwrite it with the first rank's."""
        if self.size > 1 and tensor.numel() and tensor.layout is torch.strided:
            dense = tensor.detach().contiguous()
            self.wait(self.start_broadcast(dense, 0))
            if not tensor.is_contiguous() and self.rank:
                tensor.copy_(dense)

    def gather_objects(self, tag: str, value: T) -> list[T]:
        """A small picklable value from each rank. This waits for their hosts, and not for a device."""
        return self._comm.gather(tag, value, self._axis)

    def on_host(self, device: torch.device) -> bool:
        """Whether gloo runs the collectives of this device's tensors."""
        return device.type == "cpu" or dist.get_backend(self.group) == dist.Backend.GLOO

    def _start(self, collective: Callable[..., Any], result: Tensor, *inputs: Tensor) -> Pending:
        on_host, copy_back = self.on_host(result.device), None
        if on_host and not result.is_cpu:  # Ranks that share a device have only gloo, which may not know that device.
            staged = torch.empty_like(result, device="cpu") if inputs else result.cpu()
            result, inputs, copy_back = staged, tuple(each.cpu() for each in inputs), partial(result.copy_, staged)
        self._comm.activity.transfers_queued |= not on_host
        tensors = (result, *inputs) if self._counting and on_host else ()
        holders = sum(map(internals.holders, tensors))
        with self._comm.waiting():
            work = collective(result, *inputs, group=self.group, async_op=True)
        if tensors:
            self._comm.wait_for_collective(partial(_finished, work))
            work, deadline = None, time.monotonic() + _MOMENT.total_seconds()
            while sum(map(internals.holders, tensors)) > holders and time.monotonic() < deadline:
                time.sleep(0)
        return Pending(work, on_host, copy_back)

    def _sever(self) -> None:
        """End the collectives in flight, which would otherwise keep this process from exiting."""
        group: Any = self.group
        backend = self.backend
        with suppress(RuntimeError):
            if isinstance(backend, Accelerator) and not self.on_host(backend.device):
                backend.module.set_device(backend.device)  # This is not the main thread.
                backend.abort(internals.library_of(group, backend.device))  # The group's own does nothing on HCCL.
            else:
                group.abort()
        with suppress(RuntimeError):  # gloo's abort does nothing, but an expired receive closes all of its sockets
            peer = (self.rank + 1) % self.size
            group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))


def _finished(work: Any) -> bool:
    """Unlike a message's, a collective's wait may expire and be repeated."""
    try:
        work.wait(_MOMENT)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True
