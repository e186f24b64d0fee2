"""Each step's figures, in metrics.jsonl and TensorBoard."""

import json
import math
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from stageloom.core import UsageError
from stageloom.trainer._files import write_whole
from stageloom.trainer._run.folder import METRICS, TENSORBOARD

_FLUSH_SECONDS = 5
_REPLAYED = 500


#: A line of metrics.jsonl. `grad_norm` is from before clipping, and None if it was not finite and was skipped.
Metrics = dict[str, Any]
HELD_OUT = "held_out_"


def json_figures(figures: Mapping[str, Any], but: Container[str] = ()) -> Metrics:
    """JSON has no NaN, and a model's own metric must not replace one of the trainer's, which are in `but`."""

    def plain(name: object, value: Any) -> object:
        try:
            number = value if value is None or isinstance(value, int | str) else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"the metric {name} must be one number, not a {type(value).__name__}") from None
        return None if isinstance(number, float) and not math.isfinite(number) else number

    return {str(name): plain(name, value) for name, value in figures.items() if name not in but}


class MetricsLog:
    """A resumed log ends at `last`, the step that the run goes on from."""

    def __init__(self, folder: Path, last: Metrics | None = None) -> None:
        path = folder / METRICS
        if path.exists() and path.stat().st_nlink > 1:  # A copy made of hard links shares it with the original.
            write_whole(path, path.read_bytes())
        # Unbuffered, so that a line is one write and a kill never leaves half of it.
        self._file = path.open("ab", buffering=0)
        length, recent = _lines_until(path, last["step"] if last else 0)
        self._file.truncate(length)
        threading.excepthook = partial(_unless_disk_error, threading.excepthook)
        purge = recent[0]["step"] if recent else last["step"] if last else None
        self._board = SummaryWriter(folder / TENSORBOARD, flush_secs=_FLUSH_SECONDS, purge_step=purge)
        for record in recent:
            self._plot(record)
        if last and not (recent and recent[-1]["step"] == last["step"]):
            self.write(last)

    def write(self, record: Metrics) -> None:
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        while line:  # A disk that fills up takes part of a write, and refuses the next.
            line = line[self._file.write(line) :]
        self._plot(record)

    def close(self) -> None:
        self._file.close()
        with suppress(OSError):  # A full disk has been reported already, and a resumed run fills the gap.
            self._board.close()

    def _plot(self, record: Mapping[str, Any]) -> None:
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                self._board.add_scalar(key, value, record["step"])


def _unless_disk_error(hook: Callable[[threading.ExceptHookArgs], object], failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's thread would print an error that its next call raises anyway."""
    if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
        hook(failure)


def logged_steps(path: Path, last: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line up to that step, with the place where it ends."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            try:
                if (record := json.loads(line))["step"] > last or not line.endswith(b"\n"):
                    return
            except (ValueError, KeyError, TypeError):
                continue
            yield record, file.tell()


def _lines_until(path: Path, step: int) -> tuple[int, list[dict[str, Any]]]:
    """The length of the log up to that step, and its last lines, which TensorBoard may have lost in a kill."""
    lines = deque(logged_steps(path, step), maxlen=_REPLAYED)
    length, recent = lines[-1][1] if lines else 0, [record for record, _ in lines]
    seconds = accumulate(record.get("step_seconds", 0) for record in reversed(recent))
    return length, recent[-1 - sum(total < 2 * _FLUSH_SECONDS for total in seconds) :]
