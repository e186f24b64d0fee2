"""Ends a rank that hangs, even when no other rank is left to notice."""

import faulthandler
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

#: Loading and saving may wait this long for a disk or a peer. It is more than the process group's limit.
_LEAST_IDLE_SECONDS = 600
_MARGIN_SECONDS = 5
_LOOK_EVERY_SECONDS = 1
_FRAMES_SHOWN = 8


class Watchdog:
    """Work of a known size has a deadline. Any other may take as long as it likes, while it uses the processor.

    The timer is a C thread, so it also works when the hang holds the interpreter's lock.
    """

    def __init__(self, stack_file: Path, timeout: float) -> None:
        self._stack_file, self._timeout = stack_file, timeout
        self._clocks: list[int] = []
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._has_deadline = False
        self._thread = threading.Thread(target=self._look, name="stageloom-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._file = self._stack_file.open("wb")
        self.follow()
        self._allow_idling()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()
        self._file.close()

    def follow(self) -> None:
        """Count the calling thread's work as progress."""
        clock_of = getattr(time, "pthread_getcpuclockid", lambda _: time.CLOCK_PROCESS_CPUTIME_ID)
        self._clocks.append(clock_of(threading.get_ident()))

    @contextmanager
    def deadline(self, expected_seconds: float) -> Iterator[None]:
        """Longer than the pipeline's own limit, whose message says more. Inside another, that one holds."""
        if self._has_deadline:
            yield
            return
        with self._lock:
            self._has_deadline = True
            self._end_after(self._timeout + 10 * expected_seconds)
        try:
            yield
        finally:
            self._has_deadline = False
            self._allow_idling()

    def _allow_idling(self) -> None:
        with self._lock:
            if not self._has_deadline:
                self._end_after(max(self._timeout, _LEAST_IDLE_SECONDS))

    def _end_after(self, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds + _MARGIN_SECONDS, file=self._file, exit=True)

    def _look(self) -> None:
        before = None
        while not self._closed.wait(_LOOK_EVERY_SECONDS):
            worked = []
            for clock in self._clocks:
                with suppress(OSError):  # Its thread has ended.
                    worked.append(time.clock_gettime_ns(clock))
            if worked != before:
                self._allow_idling()
            before = worked


def explain_hang(stack_file: Path) -> str | None:
    """What to say of a rank that its watchdog ended. The main thread's stack comes last."""
    try:
        text = stack_file.read_text("utf-8", "replace")
        stack_file.unlink()
    except OSError:
        return None
    frames = "\n".join(text.strip().rpartition("\n\n")[2].partition("first):\n")[2].splitlines()[:_FRAMES_SHOWN])
    advice = "If it is only slow, raise pipeline.timeout."
    return f"hung. {advice} It was at (most recent call first):\n{frames}" if text else None
