"""Writes a run's checkpoints: in the background from a snapshot, or in the foreground from the device."""

import threading
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch.distributed as dist

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.manager import CheckpointManager, PartialCheckpoint, groups_to_write
from stageloom.trainer._distributed.collectives import on_all
from stageloom.trainer._train.recovery.buffer import Snapshot
from stageloom.trainer._train.recovery.watchdog import Watchdog

# How long a network file system may take to show one host's files to another.
_VISIBLE_WITHIN = 120


class SaveStatus(NamedTuple):
    """How far one rank is with the checkpoint."""

    written: bool = True
    finished: bool = True
    refusal: str | None = None


class Saver:
    """Every rank makes the same calls. No wait has a limit, since each rank's watchdog sees whether it progresses."""

    def __init__(self, checkpoints: CheckpointManager, watchdog: Watchdog) -> None:
        self._checkpoints, self._rank = checkpoints, dist.get_rank()
        self._pool = ThreadPoolExecutor(1, "stageloom-save", initializer=watchdog.follow)
        #: Writing this rank's part, and finishing the checkpoint.
        self._jobs: list[Future[None]] = []
        self._all_written, self._closed = threading.Event(), threading.Event()
        #: That of the snapshot which some rank may still be writing, or 0.
        self.step = 0

    def start(self, snapshot: Snapshot) -> None:
        self.step = snapshot.step
        self._all_written.clear()
        self._jobs = [self._pool.submit(job, snapshot) for job in (self.write_part, self._finish)]

    def stream(self, snapshot: Snapshot) -> None:
        """On the calling thread, one tensor at a time, so they may be on the device."""
        on_all(lambda: self.write_part(snapshot), patient=True)
        self._all_written.set()
        on_all(lambda: self._finish(snapshot), patient=True)

    def write_part(self, snapshot: Snapshot) -> None:
        groups = groups_to_write(snapshot.about, self._rank)
        self._partial(snapshot).add(self._rank, groups, snapshot.held(), snapshot.about, snapshot.progress)

    def status(self) -> SaveStatus:
        done = [job.done() for job in self._jobs]
        try:
            for job in self._jobs[: sum(done)]:
                job.result()
        except UsageError as error:
            return SaveStatus(refusal=str(error))
        return SaveStatus(all(done[:1]), all(done))

    def agree(self, statuses: Sequence[SaveStatus]) -> None:
        """Takes every rank's status. If one was refused, all are."""
        for status in statuses:
            if status.refusal:
                raise UsageError(status.refusal)
        if all(status.written for status in statuses):
            self._all_written.set()
        if all(status.finished for status in statuses):
            self._jobs, self.step = [], 0

    def wait(self) -> None:
        """Until the checkpoint that is being written is whole."""

        def own_status() -> SaveStatus:
            futures.wait(self._jobs if self._all_written.is_set() else self._jobs[:1])
            return self.status()

        while self._jobs:
            self.agree(on_all(own_status, patient=True))

    def release(self) -> None:
        """After a failure: wait only until this rank has no more use for the snapshot."""
        futures.wait(self._jobs[:1])
        self.step = 0

    def close(self) -> None:
        self._closed.set()
        self._pool.shutdown(wait=False)

    def _partial(self, snapshot: Snapshot) -> PartialCheckpoint:
        return self._checkpoints.partial(snapshot.about["lineage"], snapshot.step)

    def _finish(self, snapshot: Snapshot) -> None:
        partial, pause, waited = self._partial(snapshot), 0.01, 0.0
        while not self._rank and not partial.finish() and not self._closed.wait(pause := min(2 * pause, 1)):
            waited += pause if self._all_written.is_set() else 0
            if waited > _VISIBLE_WITHIN:
                raise UsageError(
                    f"the other ranks' files do not appear in {partial.path}. All hosts must share run.dir."
                )
