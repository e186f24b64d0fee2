"""Where a run starts: the newest step that every rank has in memory, or its newest whole checkpoint, or another
run's, or nothing.
"""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from stageloom.core import RankError, UsageError
from stageloom.trainer._checkpoint.chunks import Record
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._checkpoint.manifest import Checkpoint, DamagedError
from stageloom.trainer._config.checks import exists, user_path
from stageloom.trainer._distributed.collectives import gather, on_all, on_first_rank, wait_for_all
from stageloom.trainer._log import log
from stageloom.trainer._run.folder import make_run_id, read_run_id
from stageloom.trainer._train.identity import (
    changed_settings,
    check_origin_fits,
    check_same_job,
    config_record,
    identify,
    result_changes,
)
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.origin import check_length, missing
from stageloom.trainer._train.recovery.buffer import Snapshot
from stageloom.trainer._train.recovery.flush import flush_snapshots
from stageloom.trainer._train.recovery.memory import HostMemory, RankMemory
from stageloom.trainer._train.recovery.moved_runs import adopt_moved_steps, meet_ranks
from stageloom.trainer._train.recovery.watchdog import Watchdog

_VISIBLE_WITHIN = 60
_PER_HOST = {"recovery.memory_dir"}


@dataclass(frozen=True)
class ResumePoint:
    """Where a rank starts, and what it holds for the whole run."""

    own: RankMemory
    #: For each rank, a name for the memory that it shares with others.
    hosts: list[str]
    watchdog: Watchdog
    stop_file: Path
    #: Whether the kernel has killed an earlier attempt of this command for lack of memory.
    was_killed: bool
    #: The config, what identifies the model and the data, the lineage, and where in another run this one began.
    about: Record
    saved: Snapshot | Checkpoint | None
    #: That of checkpoint.init_from, until the run has saved a step itself.
    origin: Checkpoint | None = None

    @property
    def previous(self) -> Snapshot | Checkpoint | None:
        """What the count of steps goes on from."""
        return self.saved or (None if self.about["config"]["checkpoint"]["reset_step"] else self.origin)

    @property
    def step(self) -> int:
        return int(self.previous.progress["step"]) if self.previous else 0

    @property
    def examples(self) -> int:
        return int((self.saved.progress if self.saved else self.about.get("origin", {})).get("examples", 0))

    @property
    def skipped(self) -> dict[str, int]:
        """What earlier runs have used of each source, before the first of `examples`."""
        return dict(self.about.get("origin", {}).get("skipped", {}))

    @property
    def steps(self) -> int:
        """train.steps, which under train.epochs depends on the batch sizes that the run has had."""
        return int(self.about["config"]["train"]["steps"])

    @property
    def is_restart(self) -> bool:
        return isinstance(self.saved, Snapshot)

    def changes(self) -> dict[str, str]:
        return changed_settings(self.saved.about["config"], self.about["config"]) if self.saved else {}

    def describe(self) -> str:
        if self.origin:
            began = f"init_from    {self.origin.folder}, with its optimizer state; the first step is {self.step + 1}"
            return "\n             ".join([began, *self.about["origin"]["notes"]])
        source = self.saved.folder if isinstance(self.saved, Checkpoint) else "host memory"
        return "\n             ".join([f"resumed      step {self.step}, from {source}", *self.changes().values()])


def open_memory(job: Job) -> HostMemory:
    """Every rank calls this."""
    folder = job.config.run.folder
    run_id, deadline = on_first_rank(partial(make_run_id, folder)), time.monotonic() + _VISIBLE_WITHIN
    while read_run_id(folder) != run_id:
        if time.monotonic() > deadline:
            raise UsageError(f"rank {dist.get_rank()} does not see rank 0's {folder}. All hosts must share run.dir.")
        time.sleep(0.2)
    return HostMemory.of(job.config, run_id)


@contextmanager
def open_start(job: Job, memory: HostMemory, *, same_plan: bool) -> Iterator[ResumePoint]:
    """Every rank enters this. Memory is used only under the same plan, since each rank holds only its own blocks."""
    try:
        with _start_in(memory, job, same_plan) as start:
            yield start
    except UsageError as error:
        # After a fault the ranks restart, and their supervisor and its reaper need the folder.
        if not isinstance(error, RankError):
            memory.remove_if_empty()
        raise
    gather(None)
    memory.remove_if_empty()


@contextmanager
def _start_in(memory: HostMemory, job: Job, same_plan: bool) -> Iterator[ResumePoint]:
    config, checkpoints = job.config, CheckpointManager(job.config.run.folder)
    identity, lineage = on_first_rank(lambda: (identify(job), uuid.uuid4().hex[:12]), patient=True)
    about: Record = {"config": config_record(config), "identity": identity, "lineage": lineage}
    with ExitStack() as cleanup:
        own = _claim(memory)
        cleanup.callback(lambda: own.close())
        watchdog = cleanup.enter_context(Watchdog(memory.stack_file(own.rank), config.pipeline.timeout))
        memory.note_origin(config.run.folder)
        hosts, was_killed = gather(memory.name()), any(gather(memory.kill_file.exists()))
        adopt_moved_steps(config, memory, hosts, watchdog.follow)
        common = _common_snapshot(own, job, checkpoints) if same_plan else None
        saved: Snapshot | Checkpoint | None = common and memory.whole(common, own.rank)
        if saved is None and any(gather(memory.ranks())):
            own.close()
            gather(None)
            on_all(partial(flush_snapshots, memory, checkpoints, meet_ranks, watchdog.follow), patient=True)
            own = _claim(memory)
        on_first_rank(checkpoints.tidy, patient=True)
        saved = saved or _newest_whole(checkpoints)
        origin = _open_origin(job, about) if config.checkpoint.init_from and not saved else None
        if saved:
            about["config"] = _config_from(saved.progress, job)
            about |= {key: value for key, value in saved.about.items() if key == "origin"}
            check_same_job(saved.about, about["config"], identity, config.run.folder)
            if (step := saved.progress["step"]) > (steps := about["config"]["train"]["steps"]):
                raise UsageError(
                    f"{config.run.folder} holds a run at step {step}, past train.steps={steps}. "
                    "Raise train.steps to go on with it, or start a new run with run.dir=..."
                )
        if isinstance(saved, Snapshot):
            about["lineage"] = saved.about["lineage"]
        own.keep_only(saved.step if isinstance(saved, Snapshot) else 0)
        yield ResumePoint(own, hosts, watchdog, memory.stop_file, was_killed, about, saved, origin)
        own.free()


def _claim(memory: HostMemory) -> RankMemory:
    while not (own := memory.claim(dist.get_rank(), wait=True)):
        pass  # The folder was removed while we waited.
    return own


def _open_origin(job: Job, about: Record) -> Checkpoint:
    """Adds to `about` where the run begins. The other run may be going on, so nothing of it is tidied or set aside."""
    named = str(job.config.checkpoint.init_from)
    folder = on_first_rank(lambda: job.origin or user_path(named))
    origin = _verified(folder)
    if isinstance(origin, str):
        if not on_first_rank(partial(exists, folder)):
            raise missing(named, folder)
        raise UsageError(f"{origin}. Name another step in checkpoint.init_from.")
    was, progress = origin.about, origin.progress
    notes = check_origin_fits(was, about["config"], about["identity"], folder)
    # A setting that only the other run's command line had would otherwise go back to its default unseen.
    changes = changed_settings(was["config"], about["config"])
    notes += [words for key, words in changes.items() if result_changes([key], by_token=True)]
    counts_on, examples, skipped = not job.config.checkpoint.reset_step, 0, dict[str, int]()
    if was["config"]["run"]["seed"] == job.config.run.seed:  # Another gives another order.
        skipped = progress.get("used") or {was["identity"]["data"]: progress["examples"]}
        if counts_on and was["identity"]["data"] == about["identity"]["data"]:
            examples, skipped = progress["examples"], was.get("origin", {}).get("skipped", {})
    batches = job.batches(torch.device("cpu"), offset=examples, skipped=skipped)
    notes.insert(0, batches.describe_start(job.data.unit))
    step = progress["step"] if counts_on else 0
    about["config"] = _config_from({"step": step, "examples": examples}, job)
    check_length(
        folder, step, about["config"]["train"]["steps"] if not job.examples or job.examples > examples else step
    )
    about["origin"] = {"named": named, "checkpoint": str(folder), "step": step, "examples": examples}
    about["origin"] |= {"skipped": skipped, "notes": notes}
    return origin


def _config_from(progress: Record, job: Job) -> Record:
    """The config's record. Epochs are a number of examples, and the saved steps may have had another batch size."""
    record = config_record(job.config)
    if job.examples:
        left = (job.examples - progress["examples"]) / job.config.train.global_batch
        record["train"]["steps"] = max(1, progress["step"] + math.ceil(round(left, 6)))
    return record


def _common_snapshot(own: RankMemory, job: Job, checkpoints: CheckpointManager) -> Snapshot | None:
    usable = {
        (step, snapshot.about["lineage"]): snapshot
        for step, snapshot in own.snapshots().items()
        if step >= checkpoints.newest()
        and changed_settings(snapshot.about["config"], _config_from(snapshot.progress, job)).keys() <= _PER_HOST
    }
    common = set.intersection(*gather(set(usable)))
    return usable[max(common)] if common else None


def _verified(folder: Path) -> Checkpoint | str:
    """Or what is wrong with it. The ranks divide the work."""
    problem = None
    try:
        checkpoint = Checkpoint.read(folder)
        checkpoint.verify(slice(dist.get_rank(), None, dist.get_world_size()))
    except DamagedError as error:
        problem = str(error)
    wait_for_all()
    if problem := next(filter(None, gather(problem)), None):
        return f"{folder} is damaged: {problem}"
    return checkpoint


def _newest_whole(checkpoints: CheckpointManager) -> Checkpoint | None:
    damaged = {}
    for step in on_first_rank(checkpoints.steps):
        if isinstance(checkpoint := _verified(checkpoints.path(step)), str):
            damaged[step] = checkpoint
            continue
        for bad, message in damaged.items():
            moved = on_first_rank(partial(checkpoints.set_aside, bad))
            log.info(f"warning      {message}. It is now {moved.name}, and step {step} is used.")
        return checkpoint
    if damaged:
        raise UsageError(
            f"{'. '.join(damaged.values())}. No checkpoint is whole: restore one, or start a new run with run.dir=..."
        )
    return None
