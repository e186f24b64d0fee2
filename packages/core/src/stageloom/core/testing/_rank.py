"""What happens inside one rank of `run_ranks`."""

from __future__ import annotations

import faulthandler
import gc
import importlib.util
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import cloudpickle

from stageloom.core._distributed import loopback_interface
from stageloom.core._errors import RankError
from stageloom.core._selection import get_backend

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from pathlib import Path


@dataclass(frozen=True)
class Job:
    """What each of a test's ranks is to run."""

    call: bytes
    ranks: int
    timeout: float
    folder: Path
    environment: dict[str, str]
    test_modules: dict[str, str]

    def stack_file(self, rank: int) -> Path:
        return self.folder / f"stack{rank}"


@dataclass(frozen=True)
class Outcome:
    """A rank's result, or its exception and the time of it."""

    value: Any
    failed_at: float | None = None


def main(job: Job, rank: int, connection: Connection) -> None:
    gc.freeze()  # A collection would touch, and so copy, every page shared with the server.
    gc.set_threshold(700)  # Python's own, which the server raised.
    orphaned = threading.Thread(target=_exit_with_parent, name="run_ranks", daemon=True)
    orphaned.start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, job.stack_file(rank).open("w"), all_threads=True)
    failed = False
    try:
        _join(job, rank)
        function, arguments = _Unpickler(job).load()
        report = cloudpickle.dumps(Outcome(function(*arguments)))
    except BaseException as error:
        failed, report = True, _report_failure(error, rank)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    connection.send_bytes(report)
    if failed:
        os._exit(1)
    orphaned.join()  # Leaving would close sockets that slower ranks are still reading.


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _join(job: Job, rank: int) -> None:
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(job.environment, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=loopback_interface())
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks)))
    torch.set_num_threads(1)
    backend = get_backend()
    backend.claim(rank, job.ranks)
    store = dist.FileStore(str(job.folder / "store"), job.ranks)  # type: ignore[attr-defined, unused-ignore]
    limit = timedelta(seconds=job.timeout + 60)  # The parent's limit comes first, because it reports the stacks.
    dist.init_process_group(backend.process_group_backend, store=store, rank=rank, world_size=job.ranks, timeout=limit)
    dist.all_reduce(torch.zeros(1))  # No rank may fail while another is still connecting to it.


def _report_failure(error: BaseException, rank: int) -> bytes:
    now = time.monotonic()
    note = f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    error.add_note(note)
    if isinstance(error, Exception):  # A SystemExit or KeyboardInterrupt must not end the parent.
        with suppress(Exception):
            report: bytes = cloudpickle.dumps(Outcome(error, now))
            pickle.loads(report)  # Many exceptions can be pickled but not rebuilt.
            return report
    return pickle.dumps(Outcome(RankError(note, rank), now))


class _Unpickler(pickle.Unpickler):
    """Loads test modules from their files, as pytest did: their names need not be importable."""

    def __init__(self, job: Job) -> None:
        super().__init__(io.BytesIO(job.call))
        self._files = job.test_modules

    def find_class(self, module: str, name: str) -> Any:
        if module in self._files and module not in sys.modules:
            try:
                importlib.import_module(module)
            except ImportError:
                _import_file(module, self._files[module])
        return super().find_class(module, name)


def _import_file(name: str, path: str) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec and spec.loader:
        # Unpickling also imports the top-level package.
        sys.modules.setdefault(top := name.partition(".")[0], type(sys)(top))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
