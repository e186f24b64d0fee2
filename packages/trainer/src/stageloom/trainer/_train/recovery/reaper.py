"""Saves and frees a host's memory if the run's own processes are all killed before they can."""

import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._run.folder import LOCK, read_run_id
from stageloom.trainer._train.recovery.flush import flush_snapshots
from stageloom.trainer._train.recovery.memory import HostMemory

# A shell does the waiting, since it takes next to no memory. Every value is an argument, never part of the script.
_WAIT = 'while kill -0 "$1" && [ -d "$2" ]; do sleep 1; done; [ -d "$2" ] && shift 2 && exec "$@"'
#: Orphaned ranks may take long to give back their devices.
_PATIENCE_SECONDS = 120


@contextmanager
def reaper(owner: int, memory: HostMemory, run: Path, run_id: str) -> Iterator[None]:
    """It acts when the process `owner` has gone, unless this block ends first."""
    # A descriptor follows the run's folder if that is renamed.
    folder, quiet = os.open(run, os.O_RDONLY), subprocess.DEVNULL
    work = [sys.executable, "-P", "-m", __name__, str(memory.folder), str(folder), run_id]
    command = ["/bin/sh", "-c", _WAIT, "stageloom-reaper", str(owner), str(memory.folder), *work]
    with subprocess.Popen(
        command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True, pass_fds=[folder]
    ) as process:
        os.close(folder)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):  # With its `sleep`, which would keep the run's disk busy.
                os.killpg(process.pid, signal.SIGKILL)


def _sweep(memory: HostMemory, run: Path, run_id: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        is_late = time.monotonic() > deadline
        # In the order in which a run takes them, so that neither waits for the other.
        with _sharing(run) as is_free, ExitStack() as cleanup:
            if (is_free or is_late) and cleanup.enter_context(memory.abandoned()):
                # A run that holds the folder for this long has gone on without the step.
                if is_free and read_run_id(run) == run_id:
                    flush_snapshots(memory, CheckpointManager(run), meet=lambda: False)
                return _free(memory)
        if is_late or not memory.folder.exists():
            return None  # A new run has taken it over.
        time.sleep(0.5)


@contextmanager
def _sharing(run: Path) -> Iterator[bool]:
    """Whether no run holds the folder. Every host's reaper may share its lock, and a new run waits for them."""
    with ExitStack() as cleanup:
        is_free = True
        try:
            fcntl.flock(cleanup.enter_context((run / LOCK).open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # The folder may have gone, and some cluster file systems have no locks.
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _free(memory: HostMemory) -> None:
    for rank in memory.ranks():
        if own := memory.claim(rank, wait=False):
            own.free()
    memory.remove_if_empty()


if __name__ == "__main__":
    os.fchdir(int(sys.argv[2]))
    _sweep(HostMemory(Path(sys.argv[1])), Path(), sys.argv[3])
