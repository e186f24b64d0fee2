"""tracking.to. The loop never calls a tracker's library, so one that fails or hangs cannot hold up a step."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Self

from stageloom.trainer._log import log
from stageloom.trainer._run.folder import TRACKING
from stageloom.trainer._tracking import sender
from stageloom.trainer._tracking.config import TrackingConfig
from stageloom.trainer._train.callback import Callback, TrainerState

_DYING_SECONDS = 5


class Tracking(Callback):
    """Starts a sender for each tracker, and prints what they say. Leaving it waits for them, unless the run failed."""

    def __init__(self, config: TrackingConfig, folder: Path, *, is_restart: bool) -> None:
        self._config, self._folder, self._is_restart = config, folder.resolve(), is_restart
        self._senders: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def on_train_begin(self, state: TrainerState) -> None:
        if not (state.metrics or self._is_restart):  # Another run in the same folder.
            shutil.rmtree(self._folder / TRACKING, ignore_errors=True)
        self.start()

    def start(self) -> None:
        command, pipe = [sys.executable, "-P", "-m", sender.__name__], subprocess.PIPE
        for name in self._config.to:
            arguments = [*command, name, str(self._folder), json.dumps(asdict(self._config))]
            try:
                # In a session of its own, so that it can close the tracker's run after this rank is killed.
                self._senders[name] = process = subprocess.Popen(
                    arguments, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
                )
            except OSError as error:
                log.warning(f"warning      {name} could not be started, and training goes on: {error.strerror}")
                continue
            assert process.stdout
            os.set_blocking(process.stdout.fileno(), False)

    def on_log(self, state: TrainerState) -> None:
        for name, process in list(self._senders.items()):
            if process.poll() is None:
                _print_notes(name, process)
            else:
                _end(name, self._senders.pop(name), 0)

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        for process in self._senders.values():
            assert process.stdin
            with suppress(OSError), process.stdin:
                process.stdin.write(b"" if error else sender.FINISHED)
        deadline = time.monotonic() + self._config.timeout
        for name, process in () if error else self._senders.items():
            _end(name, process, deadline - time.monotonic())


def _print_notes(name: str, process: subprocess.Popen[bytes]) -> None:
    assert process.stdout
    for line in (process.stdout.read(1 << 16) or b"").decode(errors="replace").splitlines():
        if line.startswith("!"):
            log.warning(f"warning      {name} has failed, which does not affect training. {line[1:]}")
        else:
            log.info(f"{name:13}{line}")


def _end(name: str, process: subprocess.Popen[bytes], seconds: float) -> None:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        with suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(_DYING_SECONDS)
    _print_notes(name, process)
    if process.returncode != 0:
        why = "within tracking.timeout" if process.returncode in (None, -signal.SIGKILL) else "before it failed"
        log.warning(f"warning      {name} did not get every step {why}. The same command sends the rest.")
