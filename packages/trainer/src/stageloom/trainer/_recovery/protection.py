"""Keeps each finished step in host memory, and writes checkpoints from there while training goes on."""

import json
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import torch
import torch.distributed as dist

from stageloom.core import UsageError, get_backend
from stageloom.trainer._checkpoint.chunks import Held, Record
from stageloom.trainer._checkpoint.shelf import Draft, Shelf, groups_to_write
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._config.schema import Config
from stageloom.trainer._launch.together import on_first_rank
from stageloom.trainer._recovery.resume import Start
from stageloom.trainer._recovery.slot import Slot, Snapshot

# How long a network file system may take to show one host's files to another.
_VISIBLE_WITHIN = 120


class Protection:
    """Every rank makes the same calls. `overlap` is for a device whose copies can run beside the next step."""

    def __init__(self, config: Config, state: TrainingState, about: Record, start: Start, *, overlap: bool) -> None:
        self._config, self._state, self._own = config, state, start.own
        # As a slot reads it back, so that a restarted rank can keep its slots.
        self._about = json.loads(json.dumps(about))
        self._shelf = Shelf(config.run.folder)
        self._copier = ThreadPoolExecutor(1, "stageloom-copy") if overlap else None
        self._writer = ThreadPoolExecutor(1, "stageloom-save", initializer=start.watchdog.follow)
        self._copying: Future[None] | None = None
        self._saving: Future[None] | None = None
        self._draft: Draft | None = None
        #: The snapshot that is being written to disk.
        self._busy: Snapshot | None = None
        self._all_written = threading.Event()

    def keep(self, progress: Record) -> None:
        """Called when a step has finished."""
        step, every = progress["step"], self._config.checkpoint.every
        if self._saving and self._saving.done():
            self._saving.result()
        due = step == self._config.train.steps or bool(every and step % every == 0)
        if not (due or self._config.recovery.keep_last_step):
            return
        if due:
            self.wait()
        slot = self._own.free_slot(self._busy, spare_newest=self._config.recovery.keep_last_step)
        held = self._state.held(copy_buffers=self._copier is not None)
        if self._copier:
            get_backend().synchronize()
            self._copying = self._copier.submit(self._copy_aside, slot, progress, held)
        else:
            slot.write(self._about, progress, held)
        if due:
            self.settle()
            self._save(step)

    def settle(self) -> None:
        """Wait for the copy. Call it before the collective that precedes an update, so that every rank's is whole."""
        copying, self._copying = self._copying, None
        if copying:
            copying.result()

    def catch_up(self, step: int) -> None:
        """After a restart from memory, write the checkpoint that the failure cut short."""
        every = self._config.checkpoint.every
        due = step if step == self._config.train.steps else every and step - step % every
        if step in self._own.snapshots() and on_first_rank(self._shelf.newest) < due:
            self._save(step)

    def _save(self, step: int) -> None:
        self._busy, self._draft = self._own.snapshots()[step], self._shelf.draft(self._about["lineage"], step)
        self._all_written.clear()
        self._saving = self._writer.submit(self._write, self._draft, self._busy)

    def wait(self) -> None:
        """Until the checkpoint that is being written is whole."""
        saving, self._saving = self._saving, None
        if saving is None:
            return
        if self._own.rank:
            saving.result()
        dist.barrier()
        self._all_written.set()
        saving.result()
        dist.barrier()  # Or the first rank's work would look like a stall in the next step.

    def close(self) -> None:
        self._all_written.set()
        for pool in filter(None, (self._copier, self._writer)):
            pool.shutdown(wait=False)

    def _copy_aside(self, slot: Slot, progress: Record, held: Held) -> None:
        with torch.Stream(get_backend().device):
            slot.write(self._about, progress, held)

    def _write(self, draft: Draft, snapshot: Snapshot) -> None:
        rank = self._own.rank
        draft.add(rank, groups_to_write(self._about, rank), snapshot.held(), self._about, snapshot.progress)
        self._busy = None
        pause, waited = 0.01, 0.0
        while not rank and not draft.finish():
            if waited > _VISIBLE_WITHIN:
                raise UsageError(f"the other ranks' files do not appear in {draft.path}. All hosts must share run.dir.")
            time.sleep(pause := min(2 * pause, 1))
            waited += pause * self._all_written.is_set()
