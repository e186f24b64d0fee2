"""A progress bar on a terminal, and plain lines elsewhere."""

import time
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from stageloom.trainer._text import printable
from stageloom.trainer._train.metrics import StepMetrics

_SECONDS_BETWEEN_LINES = 5
_STEPS_AVERAGED = 200
_ACCURACIES = ("rewards/accuracies", "accuracy")


class Display:
    def __init__(self, steps: int, console: Console | None = None) -> None:
        self._steps = steps
        self._console = console or Console()
        columns = (BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        # No refresh thread: it would take time from the rank in the middle of a step.
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=steps)
        self._step_ends: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._last_shown = 0.0

    def say(self, text: str) -> None:
        encoding = self._console.encoding
        self._console.out(printable(text).encode(encoding, "backslashreplace").decode(encoding), highlight=False)

    def show(self, metrics: StepMetrics) -> None:
        now = time.monotonic()
        self._step_ends.append(now)
        status = f"loss {metrics.loss:.4f}  {metrics.tokens_per_second:,.0f} tokens/s  {self._time_left(metrics)} left"
        status += f"  {metrics.skipped_steps} skipped" if metrics.skipped_steps else ""
        position = f"step {metrics.step:>{len(str(self._steps))}}/{self._steps}"
        interval = 0.1 if self._console.is_interactive else _SECONDS_BETWEEN_LINES
        due = now - self._last_shown >= interval or metrics.step in (1, self._steps)
        if held_out := metrics.held_out:
            accuracy = "".join(f", accuracy {held_out[name]:.1%}" for name in _ACCURACIES if name in held_out)
            self.say(f"{position}  {status}  held-out loss {held_out['loss']:.4f}{accuracy}")
        elif not due:
            return
        elif self._console.is_interactive:
            self._bar.start()
            self._bar.update(self._task, completed=metrics.step, description=status, refresh=True)
        else:
            self.say(f"{position}  {status}")
        self._last_shown = now

    def end_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _time_left(self, metrics: StepMetrics) -> timedelta:
        # From the clock, not from the steps' own times, so that evaluations count.
        ends = self._step_ends
        pace = (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else metrics.step_seconds
        return timedelta(seconds=round(pace * (self._steps - metrics.step)))
