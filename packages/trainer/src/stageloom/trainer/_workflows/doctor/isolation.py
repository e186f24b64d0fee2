"""Runs a check in a process of its own, so that a crash or a hang is one more result."""

import faulthandler
import os
import pickle
import resource
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import psutil  # type: ignore[import-untyped, unused-ignore]

from stageloom.trainer._files import write_whole
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

_OUTPUT_BYTES = 50_000
_STACK_SECONDS = 2


def run_apart(module: str, request: Request, timeout: float) -> Result:
    """Call the module's `check`. The caller has no threads and has not touched a device, so it is safe to fork.

    multiprocessing would wait at exit for a process that is stuck in a driver, which no signal ends.
    """
    output, answer = request.folder / "output", request.folder / "result"
    output.touch()
    sys.stdout.flush()
    if not (pid := os.fork()):
        try:
            _main(module, request, output, answer)
        finally:
            os._exit(int(not answer.exists()))
    process, status = psutil.Process(pid), None
    try:
        status = int(process.wait(timeout))
    except psutil.TimeoutExpired:
        _print_stacks(process)
    finally:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        with suppress(psutil.Error):
            process.kill()
            process.wait(5)
    if answer.exists():
        result: Result = pickle.loads(answer.read_bytes())
    elif status is None:
        result = Result(Status.FAIL, f"it did not finish in {timeout:g} s (on a slow machine, raise --timeout)")
    else:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        result = Result(Status.FAIL, f"its process {how}")
    if result.status is not Status.FAIL:
        return result
    text = output.read_bytes()
    if len(text) > _OUTPUT_BYTES:  # Whole lines, since the report would not know half a secret.
        text = text[-_OUTPUT_BYTES:].partition(b"\n")[2]
    return replace(result, output=text.decode(errors="replace"))


def _print_stacks(check: psutil.Process) -> None:
    """One at a time, or they would interleave. The rest are stopped meanwhile, so that none reacts to a death."""
    with suppress(OSError, psutil.Error):
        os.killpg(check.pid, signal.SIGSTOP)
        for process in reversed([check, *check.children(recursive=True)]):
            with suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) == check.pid:
                    process.send_signal(signal.SIGABRT)
                    process.resume()
                    deadline = time.monotonic() + _STACK_SECONDS
                    while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                        time.sleep(0.01)


def _main(module: str, request: Request, output: Path, answer: Path) -> None:
    os.setsid()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(2)
    # On an accelerator ranks are spawned, and inherit only the environment.
    os.environ.update(PYTHONFAULTHANDLER="1", PYTHONUNBUFFERED="1")
    os.environ.update(STAGELOOM_CACHE=str(request.folder.parent / "cache"), HF_HUB_OFFLINE="1")
    try:
        result = import_module(module).check(request)
    except Exception as error:
        traceback.print_exc()
        ours = type(error).__module__.startswith("stageloom")
        result = Result(Status.FAIL, ("" if ours else f"{type(error).__name__}: ") + str(error).partition("\n")[0])
    sys.stdout.flush()
    write_whole(answer, pickle.dumps(result))
