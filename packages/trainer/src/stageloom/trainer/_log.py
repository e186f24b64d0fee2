"""The trainer's logger. The first rank's notes go to the standard output, and any rank's warnings to the error."""

import logging
import os
import sys
from contextlib import suppress

from stageloom.trainer._text import printable

log = logging.getLogger("stageloom.trainer")


class _Handler(logging.Handler):
    """It looks the stream up for each record, since the progress bar replaces it to keep below the text."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        if stream is sys.stderr or os.environ.get("RANK", "0") == "0":
            encoding = getattr(stream, "encoding", None) or "utf-8"
            with suppress(OSError):  # After a hang-up there is no terminal.
                text = printable(self.format(record)).encode(encoding, "backslashreplace").decode(encoding)
                print(text, file=stream, flush=True)


def show_log(level: int = logging.NOTSET) -> None:
    """Unless the program has given this logger a level or a handler of its own."""
    log.setLevel(log.level or level or logging.INFO)
    if not log.handlers:
        log.addHandler(_Handler())
        log.propagate = False


def show_status(text: str, *, else_print: bool = False) -> None:
    """On a terminal, a line that the next one replaces."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True)
    elif else_print:
        print(text, file=sys.stderr, flush=True)
