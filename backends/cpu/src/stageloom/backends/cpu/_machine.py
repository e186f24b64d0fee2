"""The cores and memory that this process may use, and one rank's share of them."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stageloom.core._internal import available_host_memory, host_memory, read_value

if TYPE_CHECKING:
    from collections.abc import Sequence

# From this size on, glibc maps fresh pages for every allocation. Older releases take no higher limit.
_MAPPED_BYTES = 32 << 20
_SMALL_BYTES = 256 << 10
# A step that recomputes was measured to grow the heap to 1.9 times its tensors' peak.
_HEAP_OVER_TENSORS = 3


@dataclass(frozen=True)
class Share:
    """`cores` is None where the scheduler is better left free."""

    threads: int
    cores: tuple[int, ...] | None


def divide(cores: Sequence[Sequence[int]], quota: float | None, rank: int, ranks: int) -> Share:
    """One rank's share of the physical `cores`, each given as its hardware threads, under a cgroup's `quota`."""
    throttled = quota is not None and quota < len(cores)
    # Equal shares, because the thread count changes the order of sums.
    threads = max(1, int(min(len(cores), quota or len(cores))) // ranks)
    # Pinning keeps a thread pool near its cache. A lone thread gains nothing, and its messages could no longer use
    # the core of an idle rank. Under a quota, other containers run on the same cores.
    if throttled or threads == 1 or ranks == 1:
        return Share(threads, None)
    return Share(threads, tuple(cpu for core in cores[rank * threads : (rank + 1) * threads] for cpu in core))


def allowed_cpus(pid: int = 0) -> set[int]:
    with suppress(AttributeError, OSError):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def physical_cores(cpus: set[int], root: Path = Path("/")) -> list[list[int]]:
    """Groups hardware threads by core, and cores by socket."""
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(cpus):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        key = read_value(topology / "physical_package_id"), read_value(topology / "thread_siblings_list") or str(cpu)
        cores.setdefault(key, []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def pin(cpus: Sequence[int]) -> None:
    """Affinity belongs to a thread, and some are running already."""
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            os.sched_setaffinity(int(task.name), cpus)


def keep_freed_memory() -> None:
    """glibc gives freed activations back to the system, and the next microbatch faults every page in again."""
    _tune_malloc(_MAPPED_BYTES, 1 << 30)


def expect_peak(peak: int, ranks: int) -> None:
    """Where the holes in a heap would not fit, each tensor gets pages of its own, which go back when it is freed."""
    if _HEAP_OVER_TENSORS * peak > memory_share(ranks):
        _tune_malloc(_SMALL_BYTES, 8 * _SMALL_BYTES)


def _tune_malloc(mapped_from: int, trimmed_from: int) -> None:
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        x.startswith("MALLOC_") and "THRESHOLD" in x for x in os.environ
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    trim_threshold, mmap_threshold = -1, -3  # The parameters' numbers in malloc.h.
    libc = ctypes.CDLL(None)
    # Setting either one stops glibc from adapting the other, so both are set or neither.
    if libc.mallopt(mmap_threshold, mapped_from):
        libc.mallopt(trim_threshold, trimmed_from)


def return_freed_memory() -> None:
    """Until then, the host counts what glibc keeps as used."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be written whole. Faulting in small pages takes far longer than filling them."""
    if size >= _MAPPED_BYTES and (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        # Only a hint, so a refusal does not matter.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), advice)


def memory_share(ranks: int, held: int = 0) -> int:
    """What a rank's tensors can take, with the `held` bytes that they have. The processes' other memory is taken."""
    return min(host_memory() // ranks, available_host_memory() // ranks + held)


def processor_name() -> str:
    for line in read_value(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
