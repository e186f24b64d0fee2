"""The signals that ask a run to stop."""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class StopRequest:
    """Notes the first such signal and interrupts nothing, so that a second cannot cut the last save short."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        # Under nohup a hang-up is ignored, and has to stay so.
        heeded = [stop for stop in STOP_SIGNALS if signal.getsignal(stop) != signal.SIG_IGN]
        if threading.current_thread() is threading.main_thread():
            self._before = {stop: signal.signal(stop, self._note) for stop in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for stop, handler in self._before.items():
            signal.signal(stop, handler)

    def _note(self, number: int, _: object) -> None:
        self.signal = self.signal or signal.Signals(number)


class DeferredStop(StopRequest):
    """For a rank that would lose steps if it died at once. It dies `patience` seconds after the signal at the latest.

    A thread keeps that time, since Python's handlers do not run while the main thread waits for a device or a peer.
    It touches `heartbeat` meanwhile, so that the supervisor waits.
    """

    def __init__(self, heartbeat: Path) -> None:
        super().__init__()
        self._heartbeat, self.patience = heartbeat, 0.0

    def __enter__(self) -> Self:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._wakeup_before = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        self._closed = threading.Event()
        super().__enter__()
        for stop in self._before:
            signal.siginterrupt(stop, False)  # A library's system calls go on.
        threading.Thread(target=self._watch, name="stageloom-stop", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        signal.set_wakeup_fd(self._wakeup_before)
        self._closed.set()
        self._writer.close()
        self.deliver()

    def deliver(self) -> None:
        """Let the signal act now, if this process has had one."""
        if stop := self.signal:
            signal.signal(stop, self._before[stop])
            signal.raise_signal(stop)

    def _watch(self) -> None:
        with self._reader:
            while (number := self._reader.recv(1)) and number[0] not in self._before:
                pass
            if number:
                self._note(number[0], None)
                arrived = time.monotonic()
                while not self._closed.wait(0.05):
                    if time.monotonic() - arrived > self.patience:
                        os._exit(128 + number[0])
                    with suppress(OSError):
                        self._heartbeat.touch()


def die_on_stop() -> None:
    """For a rank. Python's handlers would not run while it waits for a message.

    SIGINT is also what torch sends when the agent dies.
    """
    for stop in STOP_SIGNALS:
        if stop == signal.SIGINT or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.SIG_DFL)
