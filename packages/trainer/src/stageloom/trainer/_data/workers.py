"""Forked processes that work on batches, with the results in order."""

import math
import os
import pickle
import signal
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from stageloom.core import UsageError
from stageloom.core._internal import cpu_quota

T = TypeVar("T")
R = TypeVar("R")

#: Forking would cost more than it saves on so few.
_FIRST_BATCHES = 4
#: Of batches that are being worked on. One record may be a quarter of this.
_MOST_BYTES = 256 << 20
_THREADS = "TOKENIZERS_PARALLELISM"


def usable_cores() -> int:
    """Only on Linux is it safe to fork."""
    if sys.platform != "linux":
        return 1
    cores = len(os.sched_getaffinity(0))
    return min(cores, math.ceil(cpu_quota() or cores))


def map_in_order(
    work: Callable[[T], R], batches: Iterable[T], workers: int, may_fork: Callable[[], bool]
) -> Generator[R, None, None]:
    """As `map`, also in which error comes first. Close it to end the workers.

    A worker is a copy of this process, and holds one batch at a time. Another starts only if all are busy.
    """
    started: list[_Worker] = []
    busy: deque[_Worker] = deque()
    remaining, failure = enumerate(batches), None
    try:
        while True:
            try:
                number, batch = next(remaining)
            except StopIteration:
                break
            except UsageError as error:  # An earlier batch may hold an earlier mistake.
                failure = error
                break
            message = _pickled(batch) if workers > 1 and number >= _FIRST_BATCHES and may_fork() else None
            done = []
            while busy and (
                message is None
                or len(busy) >= workers
                or busy[0].has_finished()
                or sum(each.load for each in busy) > _MOST_BYTES
            ):
                done.append(busy.popleft().result())
            if message and len(busy) == len(started):
                try:
                    _start(work, started)
                except OSError:  # The system allows no more.
                    workers = len(started)
                    done += [busy.popleft().result() for _ in range(len(busy))]
            if idle := message and next((each for each in started if each not in busy), None):
                idle.send(message)
                busy.append(idle)
            yield from done
            if not idle:
                yield work(batch)
        while busy:
            yield busy.popleft().result()
        if failure:
            raise failure
    finally:
        for worker in started:
            worker.end()


def _pickled(batch: object) -> bytes | None:
    with suppress(RecursionError):  # JSON can be nested deeper than pickle follows.
        return pickle.dumps(batch)
    return None


class _Worker:
    def __init__(self, pid: int, connection: Connection) -> None:
        self._pid, self.connection, self.load = pid, connection, 0

    def send(self, message: bytes) -> None:
        self.load = len(message)
        with suppress(OSError):  # `result` says that it has gone.
            self.connection.send_bytes(message)

    def has_finished(self) -> bool:
        return self.connection.poll()

    def result(self) -> Any:
        try:
            result = self.connection.recv()
        except (EOFError, OSError):
            raise UsageError(
                f"process {self._pid} died while it was tokenising, perhaps for lack of memory. "
                "Run the command again, with fewer processes in data.workers."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def end(self) -> None:
        self.connection.close()
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _start(work: Callable[[Any], Any], started: list[_Worker]) -> None:
    ours, theirs = Pipe()
    # A terminal sends Ctrl-C to the workers too. They keep it blocked, and this process ends them.
    blocked, threads = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT]), os.environ.get(_THREADS)
    os.environ[_THREADS] = "false"  # A tokenizer's threads do not survive a fork.
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # No other thread's lock is used.
            pid = os.fork()
        if not pid:
            _serve(work, theirs, [ours, *(each.connection for each in started)])
        started.append(_Worker(pid, ours))
    finally:
        theirs.close()
        del os.environ[_THREADS]
        os.environ.update({} if threads is None else {_THREADS: threads})
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _serve(work: Callable[[Any], Any], own: Connection, parents: list[Connection]) -> NoReturn:
    """Only the parent keeps the other end open, so a worker ends with it, however that ends."""
    try:
        for connection in parents:
            connection.close()
        while True:
            batch = own.recv()
            try:
                result = work(batch)
            except Exception as error:
                result = error
            own.send(result)
    finally:
        os._exit(0)
