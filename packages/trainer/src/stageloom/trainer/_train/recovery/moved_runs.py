"""Finds the steps that a run left in host memory before its folder was moved, copied or restored from a backup.

Neither a path nor a name tells a moved folder from an old or a diverged copy. Its log does, since a step's loss and
time are unique: a snapshot belongs to every folder whose log leads up to it.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as dist
import yaml

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._distributed.collectives import gather, on_all
from stageloom.trainer._log import log
from stageloom.trainer._run.folder import CONFIG, METRICS
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.metrics import logged_steps
from stageloom.trainer._train.recovery.buffer import Snapshot
from stageloom.trainer._train.recovery.flush import flush_snapshots
from stageloom.trainer._train.recovery.memory import HostMemory


@dataclass(frozen=True)
class _OtherMemory:
    """Memory that is not under this folder's name."""

    memory: HostMemory
    #: The steps in it that this folder's log leads up to.
    steps: set[int]
    #: Whether another folder may yet resume from it.
    is_shared: bool
    #: Where the folder of its run was.
    origin: Path


def adopt_moved_steps(config: Config, own: HostMemory, hosts: list[str], follow: Callable[[], None]) -> None:
    """Every rank calls this. The newest such step becomes a checkpoint. What no other folder needs is freed."""
    folder, looks = config.run.folder, hosts.index(hosts[dist.get_rank()]) == dist.get_rank()
    found = [each for memory in _others(config, own) if (each := _examine(memory, folder))] if looks else []
    with ExitStack() as cleanup:
        found.sort(key=lambda each: -max(each.steps, default=0))
        # A living run keeps its memory to itself.
        wanted = [each for each in found if each.steps]
        taken = [each for each in wanted if cleanup.enter_context(each.memory.abandoned())]
        # Another copy may have freed it, or its own run gone on, while we waited.
        taken = [again for each in taken if (again := _examine(each.memory, folder))]
        for turn in range(max(gather(len(taken)))):
            # The other ranks only come to the writers' meeting.
            work = partial(_write, taken[turn], CheckpointManager(folder), follow) if turn < len(taken) else meet_ranks
            on_all(work, patient=True)
    for each in found:
        if each.is_shared and (each in taken or each.origin == folder.resolve()):
            log.info(
                f"note         {each.memory.folder} holds steps for another run, whose folder is or was {each.origin}. "
                "If that run has gone, remove them to free the memory."
            )


def meet_ranks() -> bool:
    return bool(gather(None))


def _write(other: _OtherMemory, checkpoints: CheckpointManager, follow: Callable[[], None]) -> None:
    flush_snapshots(other.memory, checkpoints, meet_ranks, follow, only=other.steps, keep=other.is_shared)
    if not other.is_shared:
        other.memory.remove_if_empty()


def _others(config: Config, own: HostMemory) -> list[HostMemory]:
    """Also in the recovery.memory_dir that the run had last time."""
    folders = {config.recovery.memory_folder}
    with suppress(OSError, yaml.YAMLError):
        match yaml.safe_load((config.run.folder / CONFIG).read_bytes()):
            case {"recovery": {"memory_dir": str() | None as before}}:
                folders.add(replace(config.recovery, memory_dir=before).memory_folder)
    found = (memory for folder in sorted({each.resolve() for each in folders}) for memory in HostMemory.all_in(folder))
    return [memory for memory in found if memory.folder != own.folder.resolve()]


def _examine(memory: HostMemory, folder: Path) -> _OtherMemory | None:
    try:
        snapshots = memory.snapshots()
    except (OSError, ValueError, UsageError):  # Another run is changing it, or a newer release wrote it.
        return None
    if not snapshots:
        return None
    origin = memory.origin() or Path(snapshots[0].about["config"]["run"]["dir"]).absolute()
    if not (steps := _led_up_to(folder, snapshots)):
        return _OtherMemory(memory, steps, True, origin)
    # A backup has only the older of two steps, and the run's own folder is elsewhere.
    is_shared = max(snapshot.step for snapshot in snapshots) > max(steps) + 1
    with suppress(OSError):  # The folder has gone, or its disk has.
        if not origin.samefile(folder):
            is_shared |= max(_led_up_to(origin, snapshots), default=0) > CheckpointManager(origin).newest()
    return _OtherMemory(memory, steps, is_shared, origin)


def _led_up_to(folder: Path, snapshots: Collection[Snapshot]) -> set[int]:
    """Their steps that the log has, or would have next: a step is kept before it is logged."""
    wanted = {snapshot.step - back for snapshot in snapshots for back in (0, 1)}
    lines = {line["step"]: line for line, _ in logged_steps(folder / METRICS, max(wanted)) if line["step"] in wanted}

    def leads(snapshot: Snapshot) -> bool:
        if line := lines.get(snapshot.step):
            return all(line.get(key) == snapshot.progress["metrics"][key] for key in ("loss", "step_seconds"))
        before = snapshot.progress.get("previous_seconds")
        return before is not None and lines.get(snapshot.step - 1, {}).get("step_seconds") == before

    return {snapshot.step for snapshot in snapshots if leads(snapshot)}
