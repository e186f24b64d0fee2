"""Real messages and all-reduces among the ranks, and what a step costs however small it is."""

from __future__ import annotations

import socket
import statistics
import time
from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stageloom.core import get_backend
from stageloom.profiler._measure.collectives import Collectives
from stageloom.profiler._network import Link, LinkPoint, Network
from stageloom.schedules import Pipeline
from stageloom.schedules._internal import measure_messages

_REPEATS = 5
_EMPTY_STEPS = 7
#: A step through a longer pipeline would say no more, and its errors in the hops' times would add up.
LONGEST_PIPELINE = 16


def host_name() -> str:
    return socket.gethostname()


def measure_network(comm: Collectives, sizes: Sequence[int]) -> Network:
    """Rank 0's link to a rank on its own machine and to one on another, where there are such ranks."""
    hosts = comm.gather(host_name())
    near = [rank for rank, host in enumerate(hosts) if host == hosts[0]]
    far = [rank for rank, host in enumerate(hosts) if host != hosts[0]]
    return Network(
        # On one machine, the ranks may be fewer than a node's devices.
        devices_per_node=len(near) if far else None,
        within_node=_link(comm, near, sizes) if len(near) > 1 else None,
        between_nodes=_link(comm, [0, far[0]], sizes) if far else None,
    )


def _link(comm: Collectives, ranks: list[int], sizes: Sequence[int]) -> Link:
    # A device's communicator keeps its buffers until its group is destroyed, and a run has no use for the world's.
    passing = comm.size == dist.get_world_size() and dist.get_backend(comm.group) != dist.Backend.GLOO
    with comm.among([ranks]) if passing or len(ranks) < comm.size else nullcontext(comm.group) as group:
        found = comm.each(lambda: _times(group, len(ranks), sizes) if comm.rank in ranks else ([], []))
    messages, reductions = found[0]
    return Link(
        tuple(
            LinkPoint(size=size, transfer=transfer, overhead=overhead, all_reduce=reduction)
            for size, (transfer, overhead), reduction in zip(sizes, messages, reductions, strict=True)
        )
    )


def _times(
    group: dist.ProcessGroup | None, ranks: int, sizes: Sequence[int]
) -> tuple[list[tuple[float, float]], list[float]]:
    """All-reduces are timed on all these ranks, at sizes whose ring hops are those of two ranks at `sizes`."""
    backend, messages = get_backend(), measure_messages(sizes, group=group)
    found = []
    # Ranks that share a device have only gloo, and their sums pass through the host.
    by_host = dist.get_backend(group) == dist.Backend.GLOO
    for size in sizes:
        data = torch.zeros(max(1, size * ranks // 8), dtype=torch.float32, device=backend.device)
        times = []
        for _ in range(1 + _REPEATS):
            start = backend.mark()
            dist.all_reduce(summed := data.cpu() if by_host else data, group=group)
            if summed is not data:
                data.copy_(summed)
            times.append(backend.mark().seconds_since(start))
        found.append(statistics.median(times[1:]) / (ranks - 1))
    return messages, found


class _Scale(nn.Module):
    """A block that does almost nothing, to time an empty step."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, value: Tensor) -> Tensor:
        return self.gain * value


def empty_step_seconds(comm: Collectives) -> float:
    """One microbatch through a trivial block on each rank, with the gradient's norm."""
    ranks = min(comm.size, LONGEST_PIPELINE)
    with comm.among([range(ranks)]) if ranks < comm.size else nullcontext(comm.group) as group:
        own = _empty_step(group, ranks) if comm.rank < ranks else 0.0
    return statistics.median(comm.gather(own)[:ranks])


def _empty_step(group: dist.ProcessGroup | None, ranks: int) -> float:
    sample, times = [torch.ones(1)], []
    with Pipeline([_Scale() for _ in range(ranks)], "1f1b", group=group, kernels={}, seed=0) as pipe:
        for _ in range(_EMPTY_STEPS):
            start = time.perf_counter()
            pipe.step(sample, lambda output, _: (output.sum(), 1), lambda _: 1)
            pipe.grad_norm()
            times.append(time.perf_counter() - start)
    return statistics.median(times)
