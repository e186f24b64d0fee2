"""Runs a function on real ranks, forked from a server that has already imported torch."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from stageloom.core._errors import RankError, UsageError
from stageloom.core.testing import _rank
from stageloom.core.testing._rank import Job, Outcome

if TYPE_CHECKING:
    from collections.abc import Callable

# The first backward and the first optimizer import torch._dynamo and sympy, which takes seconds.
_PRELOAD = (
    "stageloom.core.testing._server",
    "torch",
    "torch._dynamo",
    "torch.distributed.tensor",
    "stageloom.core.devices",
)
_PRELOAD_IF_USED = (
    "pytest",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.modeling_utils",
    "megatron.core.models.gpt",
)
_POLL_SECONDS = 0.05


def run_ranks(fn: Callable[..., Any], ranks: int, *args: Any, timeout: float = 60, check: bool = True) -> list[Any]:
    """Call `fn(*args)` on `ranks` processes that share a default process group, and return each one's result.

    The first exception on any rank ends them all and is raised here, with the rank's traceback as a note. With
    `check=False` the others run on, and the exception is that rank's result. A rank that died, or is stopped when the
    rest have finished, gives a `RankError`. After `timeout` seconds a `TimeoutError` shows where every rank was.

    A rank that raises exits at once. A rank that returns keeps its connections open until all have finished.
    """
    if ranks < 1:
        raise UsageError(f"run_ranks needs at least one rank, not {ranks}")
    started: list[_Rank] = []
    with tempfile.TemporaryDirectory(prefix="stageloom-ranks-") as folder:
        job = Job(cloudpickle.dumps((fn, args)), ranks, timeout, Path(folder), dict(os.environ), _test_modules())
        try:
            started.extend(_Rank(job, rank) for rank in range(ranks))
            outcomes = _gather(started, job, check)
        finally:
            for each in started:
                each.process.kill()
            for each in started:
                each.release()
    failures = [outcome for outcome in outcomes.values() if outcome.failed_at is not None]
    if check and failures:
        raise min(failures, key=lambda outcome: outcome.failed_at or 0).value
    return [outcomes[rank].value for rank in range(ranks)]


class _Rank:
    """One rank's process, as the test sees it."""

    def __init__(self, job: Job, rank: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([*_PRELOAD, *(name for name in _PRELOAD_IF_USED if name in sys.modules)])
        self.rank = rank
        self.connection: Connection
        self.connection, theirs = context.Pipe(duplex=False)
        with theirs:
            # multiprocessing passes on the working directory and sys.path itself.
            self.process = context.Process(target=_rank.main, args=(job, rank, theirs), name=f"rank{rank}")
            self.process.start()

    def read(self) -> Outcome:
        with suppress(EOFError, OSError):
            if self.connection.poll():
                outcome: Outcome = pickle.loads(self.connection.recv_bytes())
                return outcome
        self.process.join(5)
        code = self.process.exitcode or 0
        return self.lost(f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}")

    def lost(self, how: str) -> Outcome:
        # The others' errors follow from a death, so it counts as the earliest.
        return Outcome(RankError(f"rank {self.rank} {how}", self.rank), failed_at=0.0)

    def is_stopped(self) -> bool:
        with suppress(OSError):
            return Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(") ")[2].startswith("T")
        return False

    def release(self) -> None:
        self.process.join()
        self.process.close()
        self.connection.close()


def _gather(ranks: list[_Rank], job: Job, check: bool) -> dict[int, Outcome]:
    deadline = time.monotonic() + job.timeout
    outcomes: dict[int, Outcome] = {}
    while running := [each for each in ranks if each.rank not in outcomes]:
        failed = check and any(outcome.failed_at is not None for outcome in outcomes.values())
        wait([each.connection for each in running], _POLL_SECONDS)
        done = [each for each in running if not each.process.is_alive() or each.connection.poll()]
        outcomes.update({each.rank: each.read() for each in done})
        if failed:  # One more round has been read, in case the cause was reported after its effect.
            break
        if not done and all(each.is_stopped() for each in running):
            outcomes.update({each.rank: each.lost("was stopped") for each in running})
        elif not done and time.monotonic() > deadline:
            raise TimeoutError(f"the ranks did not finish in {job.timeout:g} s\n{_stacks(running, job)}")
    return outcomes


def _stacks(ranks: list[_Rank], job: Job) -> str:
    for each in ranks:
        if each.process.pid:
            with suppress(ProcessLookupError):
                os.kill(each.process.pid, signal.SIGUSR1)
    files = {each.rank: job.stack_file(each.rank) for each in ranks}
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline and not all(file.exists() and file.stat().st_size for file in files.values()):
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # A stack is written line by line.
    return "\n".join(
        f"Rank {rank}:\n{(file.exists() and file.read_text()) or 'no answer'}" for rank, file in files.items()
    )


def _test_modules() -> dict[str, str]:
    """The files of the modules that pytest has loaded. Its assertion rewriter leaves a mark in each."""
    spaces = {name: vars(module) for name, module in list(sys.modules.items()) if type(module) is type(sys)}
    return {name: space["__file__"] for name, space in spaces.items() if "@pytest_ar" in space and "__file__" in space}
