import os
import platform
import resource

import pytest
import torch

from stageloom.backends.cpu import CpuBackend, _backend, _machine
from stageloom.backends.cpu._machine import Share, divide
from stageloom.core._internal import cpu_quota
from stageloom.core.testing import run_ranks

EIGHT_CORES = [[core, core + 8] for core in range(8)]


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("quota", "rank", "ranks", "share"),
    [
        (None, 0, 1, Share(8, None)),
        (None, 1, 2, Share(4, (4, 12, 5, 13, 6, 14, 7, 15))),
        (None, 2, 3, Share(2, (4, 12, 5, 13))),
        (None, 7, 8, Share(1, None)),
        (None, 19, 20, Share(1, None)),
        (4.5, 0, 2, Share(2, None)),
        (0.5, 0, 1, Share(1, None)),
    ],
)
def test_shares(quota, rank, ranks, share):
    assert divide(EIGHT_CORES, quota, rank, ranks) == share


def test_hardware_threads_are_grouped_by_core_and_socket(tmp_path):
    for cpu in range(8):
        topology = f"sys/devices/system/cpu/cpu{cpu}/topology"
        write(
            tmp_path,
            {
                f"{topology}/physical_package_id": str(cpu % 2),
                f"{topology}/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}",
            },
        )
    assert _machine.physical_cores({0, 1, 2, 3, 4, 5, 6}, tmp_path) == [[0, 4], [2, 6], [1, 5], [3]]
    assert _machine.physical_cores({0, 1}, tmp_path / "no topology") == [[0], [1]]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/cpu.max": "250000 100000",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "sys/fs/cgroup/job/memory.max": "max",
            "sys/fs/cgroup/job/step/memory.max": "4096",
        },
        {
            "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "4096",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits(tmp_path, files):
    assert cpu_quota(tmp_path) is None
    write(tmp_path, files)
    assert (cpu_quota(tmp_path), _machine.host_memory(tmp_path)) == (2.5, 4096)


@pytest.mark.parametrize(
    ("own", "parents", "threads", "expected"),
    [(8, 8, "", (4, [(4, 5, 6, 7)])), (8, 8, "3", (1, [])), (3, 8, "", (3, []))],
    ids=["divided", "the user's thread count", "the launcher's mask"],
)
def test_claiming(own, parents, threads, expected):
    def claim():
        pins = []
        _machine.allowed_cpus = lambda pid=0: set(range(parents if pid else own))
        _machine.physical_cores = lambda cpus: [[cpu] for cpu in sorted(cpus)]
        _backend.cpu_quota, _machine.pin = lambda: None, pins.append
        os.environ["OMP_NUM_THREADS"] = threads
        CpuBackend().claim(1, 2)
        return torch.get_num_threads(), pins

    assert run_ranks(claim, 1) == [expected]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system has no affinity")
def test_pinning_reaches_threads_that_are_already_running():
    cpu = max(os.sched_getaffinity(0))

    def pin():
        _machine.pin([cpu])
        return [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]  # noqa: PTH208

    (masks,) = run_ranks(pin, 1)
    assert len(masks) > 1
    assert all(mask == {cpu} for mask in masks)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
@pytest.mark.parametrize("users_own", [False, True])
def test_a_rank_reuses_freed_pages_unless_the_user_has_tuned_malloc(monkeypatch, users_own):
    def faults_in_the_last_round():
        for _ in range(6):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            buffers = [bytearray(b"x") * 2**20 for _ in range(64)]
            del buffers
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    if users_own:
        monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "131072")
    (faults,) = run_ranks(faults_in_the_last_round, 1)
    assert (faults > 16) == users_own


def test_ranks_divide_the_memory_even_if_they_never_claim(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(_machine, "available_host_memory", lambda: 2**32)
    monkeypatch.setattr(_machine, "host_memory", lambda: 2**40)
    backend = CpuBackend()
    with backend.track_memory() as meter:
        assert 2**30 <= backend.memory_capacity() <= 2**30 + meter.live
