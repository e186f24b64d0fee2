"""How many snapshots the hosts can afford. Training comes first, and snapshots take what it leaves."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch.distributed as dist

from stageloom.core import UsageError, get_backend
from stageloom.core._internal import available_host_memory
from stageloom.core.devices import HostCopier
from stageloom.schedules._internal import format_bytes, usable_memory
from stageloom.trainer._checkpoint.chunks import Record
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._distributed.collectives import gather, on_all, on_first_rank, wait_for_all
from stageloom.trainer._text import counted
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.recovery.buffer import NoRoomError, buffer_size
from stageloom.trainer._train.recovery.interval import describe_interval
from stageloom.trainer._train.recovery.resume import ResumePoint

#: With two, a failure in the middle of a copy leaves the snapshot before it whole.
_BUFFERS = 2
#: Of the free memory, what snapshots may take even when the plan fills the rest. An adapter's fit in it.
_ALWAYS_SPARED = 0.01
#: NCCL and the CPU backend's channels use shared memory too, and take theirs later.
_LEFT_IN_THE_FOLDER, _LEFT_SHARE = 2 * 2**30, 0.2
#: For the metrics and the peaks of a step, whose size is not known before it.
_PROGRESS_BYTES, _PROGRESS_BYTES_A_RANK = 64 * 2**10, 64


@dataclass(frozen=True)
class SnapshotCapacity:
    """What every rank has claimed."""

    buffers: int
    #: Of one snapshot, on the host that has the least room.
    size: int = 0
    #: Why there are not more buffers.
    reason: str = ""
    pinned: bool = False


def claim_buffers(
    config: Config,
    pipe: PlannedPipeline,
    state: TrainingState,
    about: Record,
    start: ResumePoint,
    copier: HostCopier,
    flush: Callable[[], None] | None,
) -> SnapshotCapacity:
    """Every rank calls this. The pages are allocated, and pinned if the device can.

    `flush` saves the snapshot that the run started from, and is called if that is to lose its buffer.
    """
    size = buffer_size(about, state.chunks_to_keep(), _PROGRESS_BYTES + _PROGRESS_BYTES_A_RANK * dist.get_world_size())
    wait_for_all()  # A rank may still be reading another's buffer, or a checkpoint.
    if not config.recovery.keep_last_step:
        capacity = SnapshotCapacity(0, reason="recovery.keep_last_step is false")
    else:
        capacity = min(gather(_affordable(pipe, state, start, size)), key=lambda each: (each.buffers, -each.size))

    def reserve(buffers: int) -> bool | str:
        try:
            return start.own.reserve(buffers, size, copier)
        except NoRoomError as error:  # Another program has taken it since, or there is a quota.
            return str(error)

    while True:
        if flush and not capacity.buffers:
            flush()
        outcomes = on_all(partial(reserve, capacity.buffers), patient=True)
        if not (refusal := next((each for each in outcomes if isinstance(each, str)), None)):
            return replace(capacity, pinned=all(outcomes))
        capacity = SnapshotCapacity(capacity.buffers - 1, capacity.size, refusal)


def _affordable(pipe: PlannedPipeline, state: TrainingState, start: ResumePoint, size: int) -> SnapshotCapacity:
    """For this rank's host. Buffers that are there already count as free."""
    layout, growth = pipe.prediction.layout, 0
    if not get_backend().device_count():
        peak = pipe.prediction.peak_bytes[dist.get_rank() // (layout.replicas * layout.tensor)]
        growth = max(0, peak - state.live_bytes() - pipe.teacher_bytes())
    everyones = gather((size, start.own.size, growth))
    here = (each for each, host in zip(everyones, start.hosts, strict=True) if host == start.hosts[dist.get_rank()])
    size, held, growth = map(sum, zip(*here, strict=True))
    free, folder = available_host_memory() + held, start.own.folder
    usage = shutil.disk_usage(folder)
    in_memory = int(max(0 if start.was_killed else usable_memory(free) - growth, _ALWAYS_SPARED * free))
    in_folder = int(max(0, usage.free + held - min(_LEFT_IN_THE_FOLDER, _LEFT_SHARE * usage.total)))
    if in_memory < in_folder:
        reason = f"the host has {format_bytes(in_memory)} of memory to spare"
        reason += ", since the kernel has killed a rank" if start.was_killed else ""
    else:
        reason = f"{folder.parent} has {format_bytes(in_folder)} to spare. Enlarge it, or set recovery.memory_dir"
    return SnapshotCapacity(min(_BUFFERS, min(in_memory, in_folder) // size), size, reason)


def check_disk(checkpoints: CheckpointManager, state: TrainingState) -> None:
    """With no buffer, nothing would hold a step that the disk refuses. Every rank calls this."""
    written = (chunk for chunk in state.chunks_to_keep() if state.groups[chunk.group][0] == dist.get_rank())
    size = sum(gather(sum(math.prod(chunk.sizes) * chunk.dtype.itemsize for chunk in written)))
    total, free = on_first_rank(lambda: ((usage := shutil.disk_usage(checkpoints.folder)).total, usage.free))
    if total and free < size:  # Some mounted services report no size at all.
        raise UsageError(
            f"a checkpoint takes {format_bytes(size)}, and {checkpoints.folder} has {format_bytes(free)} free. "
            "Make room there, or move the run's folder to a larger disk."
        )


def describe_capacity(capacity: SnapshotCapacity, config: Config, interval: int) -> str:
    lines = [f"{capacity.buffers} of {format_bytes(capacity.size)} on a host" if capacity.buffers else "none"]
    if capacity.buffers and get_backend().device_count():
        lines[0] += ", pinned" if capacity.pinned else ", which cannot be pinned, so each copy blocks"
    if capacity.buffers < _BUFFERS:
        needs = f"one takes {format_bytes(capacity.size)}, and " if capacity.size and not capacity.buffers else ""
        lines[0] += f": {needs}{capacity.reason}"
    if capacity.buffers:
        lines.append(describe_interval(interval))
    if capacity.buffers < _BUFFERS:
        most = counted(min(config.checkpoint.every or config.train.steps, config.train.steps), "step")
        fault = "a fault during a copy" if capacity.buffers else "a fault"
        lines.append(f"{fault} goes back to the last checkpoint, and can cost {most}")
    return "snapshots    " + "\n             ".join(lines)
