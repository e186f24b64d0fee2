"""Run a function on every rank: on ranks started here through torch's elastic agent, or on torchrun's."""

import faulthandler
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch.distributed.elastic.agent.server.api import WorkerSpec

from stageloom.core import RankError, UsageError, get_backend, init_distributed
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._distributed.collectives import gather
from stageloom.trainer._launch.agent import POLL_SECONDS, Agent, RestartPolicy, wait_until_all_started
from stageloom.trainer._launch.failures import Cause, Failure, RanksFailedError
from stageloom.trainer._launch.gc_tuning import collect_only_new_objects
from stageloom.trainer._launch.rendezvous import LoopbackRendezvous
from stageloom.trainer._launch.signals import StopRequest, die_on_stop
from stageloom.trainer._launch.supervisor_group import SupervisorGroup
from stageloom.trainer._log import log, show_log

Argument = TypeVar("Argument")
Result = TypeVar("Result")

#: For the default process group, whose waits cover building the model.
_LEAST_TIMEOUT = 600.0
#: By its number, since a notebook or a progress bar replaces `sys.stderr` with an object that has none.
_STDERR = 2
_TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def launch(
    function: Callable[[Argument], Result], argument: Argument, *, ranks: int, from_script: bool = False
) -> Result:
    """Call `function(argument)` on each rank with the default process group up, and return the first rank's result."""
    if torchrun.is_rank():
        return _join_and_call(partial(function, argument), _LEAST_TIMEOUT)
    with StopRequest() as stop:
        return supervise(function, argument, ranks, RestartPolicy(SupervisorGroup(), stop), from_script=from_script)


def supervise(
    function: Callable[[Argument], Result],
    argument: Argument,
    ranks: int,
    policy: RestartPolicy,
    *,
    timeout: float = 0,
    from_script: bool = False,
) -> Result:
    """As `launch`, with restarts. Under torchrun this process supervises the one rank that it was started as.

    A user's script may have started torch's thread pools, which hang in a forked rank, and must not be run again.
    """
    inherited = {name: os.environ.get(name) for name in _TORCHRUNS} if torchrun.is_rank() else {}
    first = int(inherited.get("RANK") or 0)
    if (method := "spawn" if from_script else _start_method()) == "fork":
        get_backend()  # Imported once, and refused before any rank starts.
    with tempfile.TemporaryDirectory(prefix="stageloom-") as folder:
        scratch = Path(folder)
        work = partial(function, argument)
        if method == "spawn":
            work = partial(_call_stored, _store(work, scratch / "work.pickle"))
        spec = WorkerSpec(
            role="rank",
            local_world_size=1 if inherited else ranks,
            entrypoint=_rank_main,
            args=(work, log.level, scratch, inherited, max(timeout, _LEAST_TIMEOUT)),
            rdzv_handler=LoopbackRendezvous(),
            max_restarts=sys.maxsize,  # The policy counts them.
            monitor_interval=POLL_SECONDS,
        )
        try:
            Agent(spec, policy, scratch, method, first, skips_main=from_script).run()
        finally:
            if sys.stdout.isatty():
                # A rank that is killed cannot bring back the cursor that its progress bar hid.
                print("\x1b[?25h", end="", flush=True)
        return cast("Result", pickle.loads((scratch / f"{first}.result").read_bytes()))


def _start_method() -> str:
    """Forking saves each rank seconds of imports, but an accelerator's driver does not survive it."""
    return "fork" if sys.platform == "linux" and not get_backend().device_count() else "spawn"


def _store(work: object, path: Path) -> Path:
    """With the classes and functions that the user's script or notebook defines."""
    import cloudpickle

    with path.open("wb") as file:
        try:
            cloudpickle.dump(work, file)
        except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
            raise UsageError(
                f"each rank gets a copy of the Trainer's parts, and one cannot be pickled: {error}. Open files and "
                "connections on the rank, as in a callback's on_train_begin."
            ) from None
    return path


def _call_stored(path: Path) -> Any:
    with path.open("rb") as file:
        work = pickle.load(file)
    collect_only_new_objects()
    return work()


def _rank_main(
    work: Callable[[], object],
    log_level: int,
    scratch: Path,
    inherited: dict[str, str | None],
    timeout: float,
) -> None:
    die_on_stop()
    show_log(log_level)
    wait_until_all_started(scratch)
    for name, value in inherited.items():
        os.environ.pop(name, None)
        os.environ.update({name: value} if value else {})
    pause = 0.0
    try:
        kind, record = "result", pickle.dumps(_join_and_call(work, timeout))
    except RanksFailedError as error:
        kind, record = "failure", error.failure.to_json().encode()
        # The agent stops every rank once one exits. Give the rank at fault time to say why.
        pause = 2 if error.failure.cause == Cause.PEER else 5 * POLL_SECONDS
    sys.stdout.flush()
    file = scratch / f"{os.environ['RANK']}.partial"
    file.write_bytes(record)
    file.rename(file.with_suffix(f".{kind}"))
    time.sleep(pause)
    os._exit(kind == "failure")


def _join_and_call(work: Callable[[], Result], timeout: float) -> Result:
    if not faulthandler.is_enabled():  # Or a crash in a kernel would leave no trace.
        faulthandler.enable(_STDERR)
    collect_only_new_objects()
    try:
        init_distributed(timeout=timeout)
        get_backend().expect_varying_shapes()
        result = _call(work)
        gather(None)
        dist.destroy_process_group()
    except Exception as error:
        raise Failure.of(error).error() from None
    return result


def _call(work: Callable[[], Result]) -> Result:
    try:
        return work()
    except Exception as error:
        # A peer's report quotes the error of the rank that really ran out.
        if isinstance(error, RankError) or not get_backend().is_out_of_memory(error):
            raise
        message = f"rank {dist.get_rank()} ran out of memory"
        raise RanksFailedError(Failure(Cause.OUT_OF_MEMORY, message, time.time())) from error
