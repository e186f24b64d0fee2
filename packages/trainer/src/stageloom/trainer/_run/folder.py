"""The run's folder. One run holds it at a time, and an earlier run's files are moved aside, never overwritten."""

import fcntl
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from stageloom.core import UsageError
from stageloom.trainer._files import write_whole

CONFIG = "config.resolved.yaml"
SCHEDULE = "schedule.json"
KERNELS = "kernels.json"
PREDICTION = "prediction.json"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
TRACE = "trace.json"
REPORT = "report.html"
SAMPLE = "sample.txt"
SAMPLES = "samples"
TRACKING = "tracking"
TENSORBOARD = "tensorboard"
WEIGHTS = "weights"
CHECKPOINTS = "checkpoints"
TOKENIZER = "tokenizer"
REVISIONS = "revisions.json"
LOCK = ".lock"
_RUN_ID = f"{CHECKPOINTS}/.run-id"
_STAMP = f"{CHECKPOINTS}/.run-stamp"
#: Not one of the outputs: it stays for the next run, which checks it.
REFERENCE_CACHE = "reference.cache"
_OUTPUTS = (
    *(SCHEDULE, KERNELS, PREDICTION, METRICS, SUMMARY, TRACE, REPORT),
    *(SAMPLE, SAMPLES, TENSORBOARD, WEIGHTS, CONFIG),
)


def check_writable(folder: Path) -> None:
    """Refuse a folder that cannot be made or written to, without making it."""
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    if not existing.is_dir():
        raise _unusable(folder, f"{existing} is a file")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise _unusable(folder, f"{existing} is not writable")


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Make the folder and lock it. The lock goes with the process, however that ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK).open("a+")
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    with lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            while not _locked(lock, fcntl.LOCK_EX):
                # Only reapers share the lock, while they save a killed run's last step.
                if not _locked(lock, fcntl.LOCK_SH):
                    raise _unusable(folder, "another run is writing to it")
                fcntl.flock(lock, fcntl.LOCK_UN)
                time.sleep(0.2)
        yield


def _locked(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def make_run_id(folder: Path) -> str:
    """It ties what ranks keep in memory to this folder's run, and not to a later one in the same place."""
    try:
        if not read_run_id(folder):
            (folder / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
            (folder / _RUN_ID).write_text(uuid.uuid4().hex)
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    return read_run_id(folder)


def renew_run_id(folder: Path) -> str:
    """A copy gets a new one, so a backup that takes the original's place is not taken for the original.

    The stamp has the time at which the id's file last changed, which no tool can copy, and the folder's place.
    """
    make_run_id(folder)
    file, stamp = folder / _RUN_ID, folder / _STAMP
    try:
        before = stamp.read_bytes() if stamp.exists() else b""
        changed, _, place = os.fsdecode(before).partition(" ")
        is_elsewhere = place and os.path.realpath(place) != os.path.realpath(folder)
        if is_elsewhere and os.path.realpath(Path(place, _RUN_ID)) == os.path.realpath(file):
            raise UsageError(
                f"{folder} shares its checkpoints with {place} through a symbolic link, so each run would remove "
                "the other's. Copy the files themselves, as `cp -rL` does."
            )
        if before and changed != str(file.stat().st_ctime_ns):
            write_whole(file, uuid.uuid4().hex.encode())
        if before != (now := os.fsencode(f"{file.stat().st_ctime_ns} {folder.resolve()}")):
            write_whole(stamp, now)
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    return read_run_id(folder)


def read_run_id(folder: Path) -> str:
    try:
        return (folder / _RUN_ID).read_text("ascii", "ignore").strip()
    except OSError:
        return ""


def set_aside(folder: Path, names: Iterable[str] = _OUTPUTS) -> Path | None:
    """Move an earlier run's files to `earlier/N`, and return that folder. Other files stay where they are."""
    found = [folder / name for name in names if os.path.lexists(folder / name)]
    metrics = folder / METRICS
    if not (folder / WEIGHTS).exists() and not (metrics.exists() and metrics.stat().st_size):
        return None  # That run finished no step.
    target = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
    target.mkdir(parents=True)
    for path in found:
        path.rename(target / path.name)
    return target


def write_json(path: Path, record: Mapping[str, object]) -> None:
    """Readers see the whole file or none of it."""
    write_whole(path, json.dumps(record, indent=2).encode() + b"\n")


def _unusable(folder: Path, reason: str | None) -> UsageError:
    return UsageError(f"run.dir {folder} cannot be used: {reason}. Choose another with run.dir=...")
