"""The process that sends a run's metrics.jsonl to one tracker, as the file grows.

It starts at the first line and leaves out what the tracker has, so a restart or an outage loses nothing. Its input is
closed when the run ends or its rank dies. Its output is lines for the run's log, and a warning starts with `!`.
"""

import fcntl
import hashlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, TypeVar

import yaml

from stageloom.trainer._run.folder import CONFIG, METRICS, TRACKING, read_run_id
from stageloom.trainer._tracking.config import TrackingConfig
from stageloom.trainer._tracking.secrets import public_settings, without_secrets
from stageloom.trainer._tracking.trackers import TRACKERS, Row, Tracker

T = TypeVar("T")

FINISHED = b"finished"
_POLL_SECONDS, _LONGEST_PAUSE = 1.0, 60.0
_ROWS_A_CALL = 100
#: These differ whenever a step is run again.
_TIMES = ("step_seconds", "tokens_per_second", "mfu")


class Sent:
    """A tracker's run and the rows that it has, in a file: the run's id, and then a step and a hash on each line."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a+")
        self.keep(None)

    def keep(self, count: int | None) -> None:
        """Forget any rows after that many."""
        self._file.seek(0)
        self.run, *lines = self._file.read().split("\n")
        lines = lines[:count]
        self._file.truncate(len("\n".join([self.run, *lines])))
        self._hashes = dict(line.partition(" ")[::2] for line in lines)
        self.count = len(lines)

    def begin(self, run: str) -> None:
        self.run = run
        self._write(run)

    def has(self, row: Row) -> bool:
        return self._hashes.get(str(row[0])) == _hash(row)

    def add(self, rows: list[Row]) -> None:
        self._hashes |= {str(row[0]): _hash(row) for row in rows}
        self.count += len(rows)
        self._write("".join(f"\n{row[0]} {_hash(row)}" for row in rows))

    def _write(self, text: str) -> None:
        self._file.write(text)
        self._file.flush()


def _hash(row: Row) -> str:
    return _digest({name: value for name, value in row[1].items() if name not in _TIMES})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def new_rows(metrics: IO[bytes]) -> Iterator[Row]:
    """The whole lines from the file's position on."""
    while (line := metrics.readline()).endswith(b"\n"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            record = json.loads(line)
            step = int(record.pop("step"))
            yield step, {name: value for name, value in record.items() if isinstance(value, int | float)}
    metrics.seek(-len(line), os.SEEK_CUR)


class Sender:
    """It tries a call that fails again, until the run has ended."""

    def __init__(self, kind: str, folder: Path, asked: TrackingConfig, notes: int) -> None:
        self._kind, self._folder, self._asked, self._notes = kind, folder, asked, notes
        self._ended, self._finished, self._last_problem = threading.Event(), False, ""

    def run(self) -> None:
        threading.Thread(target=self._wait_for_the_end, daemon=True).start()
        folder, asked = self._folder, self._asked
        run_id, name = read_run_id(folder), asked.name or folder.name
        (folder / TRACKING).mkdir(exist_ok=True)
        with (folder / METRICS).open("rb") as metrics, (folder / TRACKING / f"{self._kind}.lock").open("a") as lock:
            if not self._take_turn(lock):
                return
            config = yaml.safe_load((folder / CONFIG).read_bytes())
            tracker = self._retrying(TRACKERS[self._kind], folder, asked.project)
            # A copy of the folder has another id, and so does not write to the original's run.
            sent = Sent(folder / TRACKING / f"{self._kind}-{_digest([run_id, tracker.place])}.txt")
            if not sent.run:
                sent.begin(self._retrying(tracker.create, name))
            self._say(self._retrying(tracker.open, sent.run, name, public_settings(config)))
            sent.keep(tracker.received)
            self._follow(metrics, tracker, sent)
            tracker.close(finished=self._finished)

    def _take_turn(self, lock: IO[str]) -> bool:
        """The sender from before a restart may still be at work. After a second restart, the third's goes next."""
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.1)
                if self._ended.is_set() and not self._finished:
                    return False
            except OSError:  # Some cluster file systems have no locks.
                return True
            else:
                return True

    def _follow(self, metrics: IO[bytes], tracker: Tracker, sent: Sent) -> None:
        while True:
            is_last, unsent = self._ended.is_set(), (row for row in new_rows(metrics) if not sent.has(row))
            while rows := list(islice(unsent, _ROWS_A_CALL)):
                self._retrying(tracker.send, rows, sent.count)
                sent.add(rows)
            if is_last:
                return
            self._ended.wait(_POLL_SECONDS)

    def _retrying(self, call: Callable[..., T], *arguments: Any) -> T:
        pause = _POLL_SECONDS
        while True:
            is_last = self._ended.is_set()
            try:
                return call(*arguments)
            except Exception as error:
                if is_last:
                    raise
                self.report(error)
            self._ended.wait(pause := min(2 * pause, _LONGEST_PAUSE))

    def report(self, error: Exception) -> None:
        """Once for each kind of failure in a row, since messages may hold a time or an address in memory."""
        if self._last_problem != (kind := type(error).__name__):
            self._last_problem = kind
            self._say(f"!{kind}: {error}")

    def _say(self, text: str) -> None:
        with suppress(OSError):
            os.write(self._notes, " ".join(without_secrets(text).split())[:400].encode(errors="replace") + b"\n")

    def _wait_for_the_end(self) -> None:
        self._finished = os.read(0, len(FINISHED)) == FINISHED
        self._ended.set()
        time.sleep(self._asked.timeout)
        os.killpg(os.getpid(), signal.SIGKILL)  # With whatever the library has started.


def main(kind: str, folder: str, asked: str) -> None:
    notes = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The libraries print too.
    sender = Sender(kind, Path(folder), TrackingConfig(**json.loads(asked)), notes)
    try:
        sender.run()
    except Exception as error:
        sender.report(error)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
