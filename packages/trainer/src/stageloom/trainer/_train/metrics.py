"""Each step's figures, in metrics.jsonl and TensorBoard."""

import json
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from stageloom.trainer._files import write_whole
from stageloom.trainer._run.folder import METRICS, TENSORBOARD

_FLUSH_SECONDS = 5
_REPLAYED = 500


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    #: Before clipping. None if the gradients overflowed and the step was skipped.
    grad_norm: float | None
    learning_rate: float
    step_seconds: float
    tokens_per_second: float
    loss_scale: float | None = None
    skipped_steps: int | None = None
    #: The objective's other losses and metrics.
    others: Mapping[str, float] = field(default_factory=dict)
    #: The loss and those, on the held-out examples. Empty on a step with no evaluation.
    held_out: Mapping[str, float] = field(default_factory=dict)

    def record(self) -> dict[str, float | None]:
        record = {key: value for key, value in vars(self).items() if value is not None or key == "grad_norm"}
        named = {**record.pop("others"), **{f"held_out_{key}": value for key, value in record.pop("held_out").items()}}
        # JSON has no NaN, and a model's own metric must not replace the trainer's.
        return record | {
            key: value if math.isfinite(value) else None for key, value in named.items() if key not in record
        }


class MetricsLog:
    """A resumed log ends at `last`, the step that the run goes on from."""

    def __init__(self, folder: Path, last: StepMetrics | None = None) -> None:
        path = folder / METRICS
        if path.exists() and path.stat().st_nlink > 1:  # A copy made of hard links shares it with the original.
            write_whole(path, path.read_bytes())
        # Unbuffered, so that a line is one write and a kill never leaves half of it.
        self._file = path.open("ab", buffering=0)
        length, recent = _lines_until(path, last.step if last else 0)
        self._file.truncate(length)
        threading.excepthook = partial(_unless_disk_error, threading.excepthook)
        purge = recent[0]["step"] if recent else last and last.step
        self._board = SummaryWriter(folder / TENSORBOARD, flush_secs=_FLUSH_SECONDS, purge_step=purge)
        for record in recent:
            self._plot(record)
        if last and not (recent and recent[-1]["step"] == last.step):
            self.write(last)

    def write(self, metrics: StepMetrics) -> None:
        record = metrics.record()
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
