"""Keeps finished steps as snapshots in host memory, and writes checkpoints from there while training goes on."""

import json
import math
import signal
import time
import traceback
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import torch

from stageloom.core import StageloomError, get_backend
from stageloom.trainer._checkpoint.best import Best
from stageloom.trainer._checkpoint.chunks import Record
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._distributed.collectives import all_agree, on_first_rank, wait_for_all
from stageloom.trainer._launch.signals import DeferredStop
from stageloom.trainer._log import log
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.recovery.buffer import Snapshot
from stageloom.trainer._train.recovery.capacity import check_disk, claim_buffers, describe_capacity
from stageloom.trainer._train.recovery.interval import SnapshotInterval
from stageloom.trainer._train.recovery.resume import ResumePoint
from stageloom.trainer._train.recovery.saver import Saver, SaveStatus

#: How long a stop waits for a step to end. torchrun kills after 30 s, and the snapshot has still to reach the disk.
_STOP_SECONDS = 15
#: How long a rank that has failed waits for the others to notice, besides the time of a step.
_NOTICE_SECONDS = 5


class _Report(NamedTuple):
    """What each rank tells the others before an update."""

    stop: signal.Signals | None
    save: SaveStatus
    #: What the last step's snapshot has cost the loop, and what that step took without any.
    copy_seconds: float
    step_seconds: float
    #: Since the last checkpoint was begun.
    unsaved_seconds: float


class InMemoryCheckpointer:
    """Every rank makes the same calls, and only its main thread touches the device.

    With no room for a snapshot, checkpoints are streamed from the device.
    """

    def __init__(
        self,
        config: Config,
        pipe: PlannedPipeline,
        state: TrainingState,
        about: Record,
        start: ResumePoint,
        last_step: int,
        *,
        may_write: bool,
    ) -> None:
        self._config, self._pipe, self._state, self._start, self._last_step = config, pipe, state, start, last_step
        # As a buffer reads it back, so that a restarted rank can keep its buffers.
        self._about = json.loads(json.dumps(about))
        self._own, self._copier = start.own, get_backend().host_copier()
        self._checkpoints = CheckpointManager(config.run.folder)
        self._saver = Saver(self._checkpoints, start.watchdog)
        self._interval = SnapshotInterval(config.recovery.snapshot_every)
        self._stop, self._stopping, self._cleanup = DeferredStop(start.stop_file), False, ExitStack()
        #: The last finished step, while the device still holds it and nothing else does.
        self._unkept: Snapshot | None = None
        #: A user's code may write to the weights before the update, and a live reference does.
        self._may_write = may_write
        #: Of the unkept step's weights, if so.
        self._fingerprint: list[torch.Tensor] = []
        self._kept_step = start.step
        #: When the last checkpoint was begun, and whether checkpoint.minutes asks for the next.
        self._saved_at, self._is_late = time.monotonic(), False
        #: Whether the last checkpoint that was begun is of a best step.
        self._saves_best = False
        self._copy_seconds = self._waited_seconds = self._step_seconds = 0.0
        #: From one update to the next, evaluations included.
        self._longest_seconds, self._updated_at = 0.0, time.perf_counter()

    def __enter__(self) -> Self:
        """Claims the room, so that a lack of it shows before the first step."""
        config, start = self._config, self._start
        self._name = on_first_rank(lambda: uuid.uuid4().hex)
        self._cleanup.callback(self._saver.close)
        # After a restart from memory, the step may be in no checkpoint.
        is_unsaved = on_first_rank(self._checkpoints.newest) < start.step
        restored = self._own.snapshots().get(start.step) if is_unsaved else None
        flush = partial(self._saver.stream, restored) if restored else None
        capacity = claim_buffers(config, self._pipe, self._state, self._about, start, self._copier, flush)
        self._buffers = capacity.buffers
        if not capacity.buffers and start.step < self._last_step:
            check_disk(self._checkpoints, self._state)
        if not start.is_restart or capacity.buffers < 2:
            log.info(describe_capacity(capacity, config, self._interval.steps))
        # Write the checkpoint that the failure cut short.
        every = config.checkpoint.every
        due = start.step if start.step == self._last_step else every and start.step - start.step % every
        # The clock starts again with the ranks, and must not put the checkpoint off for ever.
        due = start.step if restored and (config.checkpoint.minutes or _is_best(restored.progress)) else due
        if restored and on_first_rank(self._checkpoints.newest) < due:
            self._save(restored)
        self._cleanup.enter_context(self._stop)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        with self._cleanup:
            if error is None:
                self._stop.patience = 0
                self._saver.wait()
                self._own.free()
            elif isinstance(error, Exception):
                with suppress(Exception):  # The first error is the one to report.
                    self._keep_after(error)

    def before_update(self) -> None:
        """Once this returns, every rank's snapshot is whole, so the one before it may be overwritten."""
        begun = time.perf_counter()
        self._copier.wait()
        now = time.perf_counter()
        self._longest_seconds, self._updated_at = max(self._longest_seconds, now - self._updated_at), now
        self._waited_seconds = now - begun
        copied, self._copy_seconds = self._copy_seconds and self._copy_seconds + self._waited_seconds, 0.0
        own = _Report(self._stop.signal, self._saver.status(), copied, self._step_seconds, self._unsaved_seconds())
        reports, minutes = self._pipe.gather(own), self._config.checkpoint.minutes or math.inf
        self._saver.agree([report.save for report in reports])
        # One clock decides. A disk that is still busy with the last checkpoint is not waited for.
        self._is_late = reports[0].unsaved_seconds >= 60 * minutes and not self._saver.step
        self._stopping = any(report.stop for report in reports)
        if copied := max(report.copy_seconds for report in reports):
            self._interval.add(copied, max(report.step_seconds for report in reports))
        self._unkept, self._fingerprint = None, []

    def keep(self, progress: Record, *, is_last: bool) -> None:
        """Called when a step has finished."""
        step, every = progress["step"], self._config.checkpoint.every
        due = is_last or self._is_late or _is_best(progress) or bool(every and step % every == 0)
        # From here on the run does without the one that it started from, which may be pruned.
        due |= bool(self._start.origin and (every or self._config.checkpoint.minutes)) and step == self._start.step + 1
        self._step_seconds = progress["metrics"]["step_seconds"] - self._waited_seconds
        finished = self._unkept = Snapshot(self._about, progress, self._state.capture())
        if self._stopping or (due and not self._buffers):
            self._stop.patience = math.inf
        if due or (self._stopping and (self._buffers == 1 or self._is_saving_best())):
            self._saver.wait()
        is_time = step - self._kept_step >= self._interval.steps and not self._is_saving_best()
        if self._buffers and (due or self._stopping or is_time):
            self._copy(finished, wait=due or self._stopping or self._may_write)
        elif due or self._stopping:
            self._unkept = None
            self._saver.stream(finished)
            self._saved_at = time.monotonic()
        self._fingerprint = self._state.fingerprint() if self._unkept and self._may_write else []
        if self._stopping:
            wait_for_all()
            self._stop.deliver()
        elif due and self._buffers:
            self._save(self._own.snapshots()[step])
        self._stop.patience = self._patience()

    def _save(self, snapshot: Snapshot) -> None:
        self._saver.start(snapshot)
        self._saved_at, self._saves_best = time.monotonic(), _is_best(snapshot.progress)

    def _unsaved_seconds(self) -> float:
        return time.monotonic() - self._saved_at

    def _is_saving_best(self) -> bool:
        """No later step is kept meanwhile. A restart from one would name a best step that never reached the disk."""
        return self._saves_best and bool(self._saver.step)

    def _copy(self, finished: Snapshot, *, wait: bool) -> None:
        """A checkpoint's buffer stays as it is on every rank until all have written, so a fault can go back to it."""
        if buffer := self._own.oldest_buffer(but=self._saver.step):
            begun = time.perf_counter()
            with self._pipe.deadline():
                buffer.write(finished.about, finished.progress, finished.held())
                if wait:
                    self._copier.wait()
            self._copy_seconds = time.perf_counter() - begun
            self._unkept, self._kept_step = None, finished.step

    def _patience(self) -> float:
        """How long a stop signal may wait for the next step to end."""
        if not self._buffers:
            return _STOP_SECONDS + 3 * self._longest_seconds
        return _STOP_SECONDS if self._buffers == 1 or self._interval.steps > 1 or self._saver.step else 0

    def _keep_after(self, error: Exception) -> None:
        """A mistake, divergence or a lack of memory leaves the weights whole until the update. A crash may not."""
        trusted = isinstance(error, StageloomError) or get_backend().is_out_of_memory(error)
        finished = self._unkept if trusted and not self._is_saving_best() else None
        if finished:
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            # Closing the pipeline tells the other ranks, but shards cannot be placed once its groups have gone.
            finished = replace(finished, held=partial(list, finished.held()))
            self._pipe.__exit__(type(error), error, error.__traceback__)
        if trusted:
            with self._pipe.deadline():
                self._copier.wait()
                if finished and self._may_write:
                    is_intact = all(map(torch.equal, self._fingerprint, self._state.fingerprint()))
                    finished = finished if is_intact else None
        patience = _NOTICE_SECONDS + min(self._longest_seconds, self._config.pipeline.timeout)
        if not all_agree(self._name, finished.step if finished else None, patience) or not finished:
            return
        self._stop.patience = math.inf
        try:
            with self._pipe.deadline():
                get_backend().synchronize()
            if self._buffers == 1:
                self._saver.release()
            if self._buffers:
                self._copy(finished, wait=True)
            else:
                self._saver.write_part(finished)
        finally:
            wait_for_all()  # The first rank to exit has the others killed.


def _is_best(progress: Record) -> bool:
    return (best := Best.of(progress)) is not None and best.step == progress["step"]
