"""The fault monitor: one thread a rank, which spreads failures, notices deaths and finds the rank that has stalled.

Each monitor is connected to a few others, and passes on whatever is news to it.
"""

from __future__ import annotations

import math
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from stageloom.core import RankError, UsageError
from stageloom.schedules._runtime.comm.connection import Connection, wait_readable

#: How long a rank allows for another's answer, or for word of a fault whose effect it has already seen.
GRACE_SECONDS = 2.0
_TICK_SECONDS, _LONGEST_SLEEP = 0.1, 3600.0
#: How often in one timeout a monitor may say that some rank is making progress.
_HEARTBEATS = 10
_FAULT, _SUSPECT, _PROGRESS, _LEAVING = range(4)


class RankUsageError(RankError, UsageError):
    """Another rank met a user's mistake, so it is one here too."""


class Fault(NamedTuple):
    """Why the pipeline has ended, as every rank reports it."""

    message: str
    rank: int
    usage: bool = False
    out_of_memory: bool = False

    def error(self) -> RankError:
        error = (RankUsageError if self.usage else RankError)(self.message, self.rank)
        error.out_of_memory = self.out_of_memory
        return error


def call_at_once(aborts: Iterable[Callable[[], None]]) -> None:
    """A device's abort may wait for kernels that only another communicator's abort can end."""
    threads = [threading.Thread(target=abort, name="stageloom-abort", daemon=True) for abort in aborts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(5 * GRACE_SECONDS)


class Activity:
    """What the main thread is doing. The monitor reads it."""

    def __init__(self) -> None:
        self.doing: object = None
        #: Whether it waits for another rank.
        self.waiting = False
        #: Whether the device has transfers queued, behind which any call may block.
        self.transfers_queued = False
        #: When it last moved on.
        self.since = time.monotonic()

    def set_waiting(self, waiting: bool) -> None:
        self.since, self.waiting = time.monotonic(), waiting

    def describe(self) -> str:
        return "outside the pipeline" if self.doing is None else f"in {self.doing}"


class _Suspect(NamedTuple):
    """A rank that may have stalled. The least is the one that waits for nobody and has stood still longest."""

    waiting: bool
    minus_seconds: float
    rank: int
    state: str


class FaultMonitor:
    """Watches one rank. After a fault, `release` frees a main thread that stays blocked, as on a device."""

    def __init__(
        self, own: int, neighbours: Mapping[int, Connection], timeout: float, release: Callable[[], None]
    ) -> None:
        self.activity = Activity()
        self.fault: Fault | None = None
        self.failed_at = math.inf
        #: Whether `release` was called. What the device has computed since then is not to be trusted.
        self.released = False
        self._own, self._timeout, self._release = own, timeout, release
        self._neighbours = dict(neighbours)
        self._writers: frozenset[Connection] = frozenset(neighbours.values())
        self._left: set[int] = set()
        self._lock = threading.Lock()
        # When any rank is last known to have moved on, and the last such moment that the neighbours were told.
        self._progress = self._progress_told = self.activity.since
        # The search for a stalled rank: when it began, who complained, the likeliest cause, and who has answered.
        self._searching_since, self._complaint = math.inf, ""
        self._suspect: _Suspect | None = None
        self._answered: set[int] = set()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="stageloom-monitor", daemon=True)
        if neighbours:
            self._woken, self._waker = socket.socketpair()
            self._waker.setblocking(False)
            self._thread.start()

    def report(self, fault: Fault) -> None:
        """Tell every rank, unless an earlier fault is known. From any thread."""
        with self._lock:
            if self.fault is None:
                self._tell(_FAULT, fault)
                self.failed_at, self.fault = time.monotonic(), fault
        self._wake()

    def report_error(self, error: BaseException, *, out_of_memory: bool) -> Fault:
        usage = isinstance(error, UsageError)
        if isinstance(error, RankError):
            fault = Fault(str(error), error.rank, usage, error.out_of_memory)
        else:
            where = f"rank {self._own} {'ran out of memory' if out_of_memory else 'failed'} {self.activity.describe()}"
            fault = Fault(f"{where}: {type(error).__name__}: {error}", self._own, usage, out_of_memory)
            error.add_note(f"stageloom: {where}")
        self.report(fault)
        return fault

    def report_lost(self, rank: int) -> None:
        where = self.activity.describe()
        self.report(Fault(f"rank {rank} died or left: rank {self._own} lost its connection {where}", rank))

    def report_timeout(self) -> None:
        """Another library's time limit has passed, so ours counts as passed too."""
        self.activity.since = -math.inf
        self._wake()

    def flush_later(self, connection: Connection) -> None:
        """Send its backlog while the main thread is busy."""
        self._writers |= {connection}
        self._wake()

    def close(self) -> None:
        if self._neighbours and not self._closing:
            self._tell(_LEAVING, None)
            self._closing = True
            self._wake()
            if self._thread is not threading.current_thread():
                self._thread.join(5 * GRACE_SECONDS)

    def _tell(self, kind: int, content: object) -> None:
        for connection in self._neighbours.values():
            connection.send((kind, content))

    def _wake(self) -> None:
        with suppress(OSError):  # It has been woken already, or has ended.
            self._waker.send(b"!")

    def _run(self) -> None:
        with self._woken, self._waker:
            while not self._closing:
                live = {rank: each for rank, each in self._neighbours.items() if not each.ended}
                sockets = [self._woken, *(each.socket for each in live.values())]
                ready = wait_readable(sockets, self._writers, min(self._check_clocks(), _LONGEST_SLEEP))
                if self._woken.fileno() in ready:
                    self._woken.recv(4096)
                for rank, connection in live.items():
                    if connection.socket.fileno() in ready:
                        self._hear(rank, connection.read())
                        if connection.ended and rank not in self._left:
                            self.report_lost(rank)
        for connection in self._neighbours.values():
            connection.close()

    def _hear(self, rank: int, messages: Iterable[tuple[int, Any]]) -> None:
        for kind, content in messages:
            if kind == _FAULT:
                self.report(content)
            elif kind == _SUSPECT:
                self._answered.add(rank)
                self._search(*content)
            elif kind == _PROGRESS:
                self._note_progress(time.monotonic() - content)
            else:
                self._left.add(rank)

    def _note_progress(self, moment: float) -> None:
        self._progress = max(self._progress, moment)
        if self._progress > self._progress_told + self._timeout / _HEARTBEATS:
            self._progress_told = self._progress
            self._tell(_PROGRESS, time.monotonic() - self._progress)  # as an age, since hosts have their own clocks

    def _search(self, complaint: str, *heard: _Suspect) -> None:
        """Join the search for a stalled rank, and pass on any better suspect."""
        activity, known = self.activity, self._suspect
        if known is None:
            self._searching_since, self._complaint = time.monotonic(), complaint
        still = time.monotonic() - activity.since
        self._suspect = min([known or _Suspect(activity.waiting, -still, self._own, activity.describe()), *heard])
        if self._suspect != known:
            self._tell(_SUSPECT, (self._complaint, self._suspect))

    def _check_clocks(self) -> float:
        """Do what has fallen due, and return the seconds until anything else can."""
        activity, now = self.activity, time.monotonic()
        if self.fault:
            if now > self.failed_at + 1.5 * GRACE_SECONDS and activity.doing is not None and not self.released:
                self.released = True
                self._release()
        elif self._suspect:
            silent = self._neighbours.keys() - self._answered - self._left
            if silent and now > self._searching_since + GRACE_SECONDS:
                self._report_stalled(min(silent), "does not answer")
            elif now > self._searching_since + 1.5 * GRACE_SECONDS:  # Word of a silent rank would be here by now.
                self._report_stalled(self._suspect.rank, f"is {self._suspect.state}")
        elif (left := self._patience(now)) > 0:
            return min(left, self._timeout / _HEARTBEATS)
        else:
            self._search(f"rank {self._own} has waited {self._timeout:g} s {activity.describe()}")
        return _TICK_SECONDS

    def _patience(self, now: float) -> float:
        """The seconds until this rank's wait is a stall. It is none while other ranks are making progress."""
        activity = self.activity
        waiting, queued, since = activity.waiting, activity.transfers_queued, activity.since  # The clock is read last.
        self._note_progress(since)
        if not (waiting or queued):
            return math.inf
        # A device's library has a time limit of its own, and would end the process without naming a rank.
        return (since if queued or since == -math.inf else self._progress) + self._timeout - now

    def _report_stalled(self, rank: int, state: str) -> None:
        advice = "If it is only slow, raise the pipeline's timeout."
        self.report(Fault(f"rank {rank} has stalled: it {state}, and {self._complaint}. {advice}", rank))
