"""torch's elastic agent, taught why ranks fail: it restarts them after a fault, but not after a mistake."""

import logging
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

from stageloom.core._internal import oom_kills
from stageloom.trainer._launch.failures import Cause, Failure
from stageloom.trainer._launch.signals import StopRequest
from stageloom.trainer._launch.supervisor_group import SupervisorGroup
from stageloom.trainer._log import log

POLL_SECONDS = 0.05
# Counted in polls, since Ctrl-Z stops this process too. A profiler stops a rank only for moments.
_POLLS_UNTIL_STOPPED = 40
#: After a stop signal, ranks that show no sign of keeping their step for this long are killed.
_SILENT_SECONDS = 5
#: Each plan is leaner than the last, so only ranks that die before they have stored theirs come to this.
_MOST_REPLANS = 20
#: The kernel counts its kill at once, but a rank with much memory takes a while to exit.
_POLLS_TO_EXIT, _POLLS_BETWEEN_COUNTS = 1200, 20
_ALL_STARTED = "all.started"


def wait_until_all_started(scratch: Path) -> None:
    """For a rank, before it connects to the store.

    The store's thread looks up each caller's name. A rank that is forked just then inherits the resolver's lock held,
    and hangs in its own lookup.
    """
    while not (scratch / _ALL_STARTED).exists():
        time.sleep(0.002)


@dataclass(frozen=True)
class RestartPolicy:
    """What an agent does when its ranks fail."""

    supervisors: SupervisorGroup
    stop: StopRequest
    max_restarts: int = 0
    #: Why a rank exited without a word, if that is known.
    explain: Callable[[int], str | None] = lambda rank: None
    #: Ranks touch it while they put off a stop signal. Without it they are killed at once.
    stop_file: Path | None = None
    #: Tells the next ranks that these ran out of memory. They make a leaner plan or give up, so no restart is counted.
    replan: Callable[[Failure], object] | None = None


class Agent(LocalElasticAgent):
    """A rank leaves `RANK.failure` or `RANK.result` in `scratch` before it exits."""

    def __init__(
        self,
        spec: WorkerSpec,
        policy: RestartPolicy,
        scratch: Path,
        start_method: str,
        first_rank: int,
        *,
        skips_main: bool,
    ) -> None:
        # The agent would log each failure again, with tracebacks of its own, and take over the signals.
        for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
            for known in (name, *(known for known in logging.root.manager.loggerDict if known.startswith(name))):
                logging.getLogger(known).setLevel(logging.CRITICAL)
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ""
        super().__init__(spec, DefaultLogsSpecs(str(scratch)), start_method=start_method)
        self._policy, self._scratch, self._first_rank = policy, scratch, first_rank
        self._skips_main = skips_main
        self._ranks: dict[int, multiprocessing.process.BaseProcess | None] = {}
        self._stopped_for: Counter[int] = Counter()
        self._restarts = self._replans = self._kills = self._polls = 0
        #: The kernel's recent counts of its kills. It counts those of other programs too.
        self._oom_kills: deque[int] = deque(maxlen=_POLLS_TO_EXIT // _POLLS_BETWEEN_COUNTS)
        #: When the ranks were told to stop.
        self._told: float | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        for record in (*self._scratch.glob("*.failure"), *self._scratch.glob("*.result")):
            record.unlink()
        (self._scratch / _ALL_STARTED).unlink(missing_ok=True)
        self._oom_kills.clear()
        self._oom_kills.append(oom_kills())
        with _without_main() if self._skips_main else nullcontext():
            pids: dict[int, Any] = super()._start_workers(worker_group)
        (self._scratch / _ALL_STARTED).touch()
        living = {process.pid: process for process in multiprocessing.active_children()}
        self._ranks = {self._first_rank + local: living.get(pid) for local, pid in pids.items()}
        self._stopped_for.clear()
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        supervisors = self._policy.supervisors
        own = [failure for rank in self._ranks if (failure := self._failure_of(rank))]
        self._polls += 1
        if not self._polls % _POLLS_BETWEEN_COUNTS:
            self._oom_kills.append(oom_kills())
        # Read last: a signal to the whole group may have ended a rank just now.
        stop = self._policy.stop.signal
        if not own and not supervisors.has_failed() and (not stop or self._ranks_defer(stop)):
            finished = all(map(self._has_result, self._ranks)) and supervisors.has_finished()
            nothing = {worker.global_rank: None for worker in worker_group.workers}
            return RunResult(WorkerState.SUCCEEDED if finished else WorkerState.HEALTHY, nothing)
        self._kill()
        said = [Failure.from_json(record.read_text()) for record in self._scratch.glob("*.failure")]
        failure = supervisors.agree(
            [Failure(Cause.SIGNAL, f"Stopped by {stop.name}.", signal=stop)] if stop else own + said
        )
        if failure.cause.is_memory and self._policy.replan and self._replans < _MOST_REPLANS:
            self._replans += 1
            # Another program may have taken the host's memory for a moment.
            self._kills += (killed := failure.cause == Cause.OOM_KILL)
            if supervisors.leads:
                self._policy.replan(replace(failure, may_repeat=killed and self._kills <= self._policy.max_restarts))
            return RunResult(WorkerState.FAILED)
        if not failure.cause.passes or self._restarts == self._policy.max_restarts:
            raise self._last_words(failure).error()
        self._restarts += 1
        if supervisors.leads:
            log.warning(f"restart {self._restarts} of {self._policy.max_restarts}: {failure.message}")
        return RunResult(WorkerState.FAILED)

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        # torch would ask politely and wait 30 s, which a stopped rank sits out. Nothing in a rank needs saving.
        self._kill()
        super()._shutdown(*args, **kwargs)

    def _kill(self) -> None:
        for process in filter(None, self._ranks.values()):
            process.kill()

    def _has_result(self, rank: int) -> bool:
        return (self._scratch / f"{rank}.result").exists()

    def _ranks_defer(self, stop: signal.Signals) -> bool:
        """Pass the signal on, and say whether to wait for the ranks. They die of it when their step is kept."""
        if self._policy.stop_file is None:
            return False
        if self._told is None:
            self._told = time.time()
            for process in self._ranks.values():
                if process and process.pid and process.exitcode is None:
                    # The others would show a traceback or dump core in a rank that is still importing.
                    os.kill(process.pid, stop if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN else signal.SIGTERM)
        heard = self._told
        with suppress(OSError):
            heard = max(heard, self._policy.stop_file.stat().st_mtime)
        return time.time() - heard < _SILENT_SECONDS

    def _failure_of(self, rank: int) -> Failure | None:
        process = self._ranks[rank]
        status = process.exitcode if process else 1
        if self._has_result(rank):
            return None
        if status is None:
            self._stopped_for[rank] = self._stopped_for[rank] + 1 if process and _is_stopped(process.pid) else 0
            stopped = self._stopped_for[rank] >= _POLLS_UNTIL_STOPPED
            return Failure(Cause.CRASH, f"rank {rank} was stopped by a signal, and hangs") if stopped else None
        if (record := self._scratch / f"{rank}.failure").exists():
            return Failure.from_json(record.read_text())
        if status == -signal.SIGKILL and oom_kills() > self._oom_kills[0]:
            return Failure(Cause.OOM_KILL, f"rank {rank} ran out of memory, and the kernel killed it")
        return Failure(Cause.CRASH, f"rank {rank} {self._policy.explain(rank) or _describe_exit(status)}")

    def _last_words(self, failure: Failure) -> Failure:
        if failure.cause.passes and self._restarts:
            failure = replace(failure, message=f"{failure.message}\nAll {self._restarts} restarts are used up.")
        return replace(failure, agreed=True)


@contextmanager
def _without_main() -> Iterator[None]:
    """A spawned rank would run the user's script again. What it needs of that script is pickled by value."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _is_stopped(pid: int | None) -> bool:
    """Without /proc, the other ranks' time limit notices. A debugger's stop is "t", and is left alone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] == b"T"
    return False


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", which often means that the machine ran out of memory" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
