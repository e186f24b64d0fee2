"""The `Backend` protocol on the host's own cores."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from stageloom.backends.cpu import _machine
from stageloom.backends.cpu._channel import open_channel
from stageloom.backends.cpu._kernels import build_kernels
from stageloom.backends.cpu._memory import MemoryTracker
from stageloom.backends.cpu._operators import CpuOperators
from stageloom.backends.cpu._tuning import tune, typical_shapes
from stageloom.core._internal import cpu_quota, host_memory
from stageloom.core.devices._internal import check_local_rank, local_layout, seed_host

if TYPE_CHECKING:
    from collections.abc import Collection
    from contextlib import AbstractContextManager

    from torch._C._distributed_c10d import Store

    from stageloom.core.devices import Channel, Kernels, Mark, MemoryMeter

_CPU = torch.device("cpu")


class _Moment:
    """A time by the host's clock."""

    __slots__ = ("_seconds",)

    def __init__(self) -> None:
        self._seconds = time.perf_counter()

    def seconds_since(self, earlier: Mark) -> float:
        return self._seconds - cast("_Moment", earlier)._seconds


class CpuBackend(CpuOperators):
    """Ranks share the machine's cores and memory, and talk over gloo."""

    name = "cpu"
    priority = 0
    process_group_backend = "gloo"
    dtypes = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

    def __init__(self) -> None:
        self._cpus = _machine.allowed_cpus()
        self._local_ranks: int | None = None
        self._pinned = False
        self._memory = MemoryTracker()

    @property
    def device(self) -> torch.device:
        return _CPU

    @property
    def _sharers(self) -> int:
        return self._local_ranks or (local_layout() or (0, 1))[1]

    def unavailable(self) -> str | None:
        return None

    def describe(self) -> str:
        cores = len(_machine.physical_cores(self._cpus))
        return f"{_machine.processor_name()}, {cores} core{'s' * (cores != 1)}, {host_memory() / 2**30:.0f} GiB"

    def claim(self, local_rank: int, local_ranks: int) -> None:
        check_local_rank(local_rank, local_ranks)
        self._local_ranks = local_ranks
        _machine.keep_freed_memory()
        if os.environ.get("OMP_NUM_THREADS"):
            return
        cores, quota = _machine.physical_cores(self._cpus), cpu_quota()
        if self._cpus < _machine.allowed_cpus(os.getppid()):
            # The launcher has narrowed this rank's mask already, so the cores in it are the rank's own.
            share = _machine.divide(cores, quota and quota / local_ranks, 0, 1)
        else:
            share = _machine.divide(cores, quota, local_rank, local_ranks)
        if share.cores or self._pinned:
            _machine.pin(share.cores or sorted(self._cpus))
        self._pinned = share.cores is not None
        torch.set_num_threads(share.threads)

    def synchronize(self) -> None:
        """Operators have finished when they return."""

    def mark(self) -> Mark:
        return _Moment()

    def seed(self, seed: int) -> None:
        seed_host(seed)

    def random_state(self) -> tuple[Tensor, ...]:
        return (torch.default_generator.get_state(),)

    def set_random_state(self, state: tuple[Tensor, ...]) -> None:
        torch.default_generator.set_state(state[0])

    def track_memory(self) -> AbstractContextManager[MemoryMeter]:
        return self._memory.track()

    def memory_capacity(self) -> int:
        with self.track_memory() as meter:
            return _machine.memory_share(self._sharers, meter.live)

    def expect_memory(self, peak: int) -> None:
        _machine.expect_peak(peak, self._sharers)

    def release_memory(self) -> None:
        _machine.return_freed_memory()

    def is_out_of_memory(self, error: BaseException) -> bool:
        if isinstance(error, MemoryError | torch.OutOfMemoryError):
            return True
        return isinstance(error, RuntimeError) and any(x in str(error) for x in ("DefaultCPUAllocator", "bad_alloc"))

    def open_channel(self, store: Store, *, sending: bool, timeout: float) -> Channel:
        return open_channel(store, self._memory, sending=sending, timeout=timeout)

    def tune_kernels(self, dtypes: Collection[torch.dtype]) -> dict[str, str]:
        shapes = dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(dtypes, ())
        return dict(sorted(each for dtype in shapes for each in tune(dtype, typical_shapes(shapes[dtype])).items()))

    def kernels(self, choices: Mapping[str, str]) -> Kernels:
        return build_kernels(choices)
