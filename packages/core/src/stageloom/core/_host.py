"""What the host and this process's cgroups allow."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def host_memory(root: Path = _ROOT) -> int:
    """The bytes that are installed, or the least that a cgroup allows."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(limit for _, limit in _memory_limits(root))])


def available_host_memory(root: Path = _ROOT) -> int:
    """The bytes that this host's processes can still take without swapping, or being killed by their cgroup.

    Cached files count as free, since the kernel can drop them. Files in shared memory do not.
    """
    rooms = [host_memory(root)]
    if (kibibytes := _figures(root / "proc/meminfo").get("MemAvailable:")) is not None:
        rooms.append(kibibytes * 1024)
    for group, limit in _memory_limits(root):
        used = read_value(group / "memory.current") or read_value(group / "memory.usage_in_bytes") or 0
        stat = _figures(group / "memory.stat")
        # In version 1, only the totals include the groups below.
        cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
        rooms.append(limit - int(used) + cached)
    return max(0, min(rooms))


def cpu_quota(root: Path = _ROOT) -> float | None:
    """The cores' worth of time that the cgroups allow."""
    quotas = []
    for group in cgroups("cpu", root):
        fields = read_value(group / "cpu.max").split() or [
            read_value(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def cgroups(controller: str, root: Path = _ROOT) -> Iterator[Path]:
    """This process's groups and their ancestors, whose limits bind it too, in both versions of the hierarchy."""
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def read_value(path: Path) -> str:
    """The text of one of the kernel's files, or "" on a system that lacks it."""
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for group in cgroups("memory", root):
        # Past memory.high a process is not killed, but it is slowed to a crawl.
        limits = (read_value(group / f"memory.{name}") for name in ("max", "high", "limit_in_bytes"))
        if found := [int(limit) for limit in limits if limit.isdigit()]:
            yield group, min(found)


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_value(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def oom_kills(root: Path = _ROOT) -> int:
    """How many processes the kernel has killed for lack of memory: in the nearest cgroup that counts, or anywhere."""
    counters = [group / f"memory.{name}" for group in cgroups("memory", root) for name in ("events", "oom_control")]
    counts = (_figures(path).get("oom_kill") for path in (*counters, root / "proc/vmstat"))
    return next((count for count in counts if count is not None), 0)
