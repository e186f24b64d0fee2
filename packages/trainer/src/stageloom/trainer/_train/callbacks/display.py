"""A progress bar on a terminal, and plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from stageloom.trainer._log import log
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.metrics import HELD_OUT, Metrics

_SECONDS_BETWEEN_LINES = 5
_STEPS_AVERAGED = 200
_ACCURACIES = ("rewards/accuracies", "accuracy")
#: A mix of more sources would fill the screen.
_MOST_SOURCES = 8


class _Bar(Progress):
    """With the figures below it, where a narrow terminal wraps them and hides none."""

    figures = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield Text(self.figures)


class Display(Callback):
    """For the first rank."""

    def __init__(self, steps: int, unit: str, epochs: Callable[[int], float], console: Console | None = None) -> None:
        """`epochs` gives how many have passed when a step ends."""
        self._steps, self._unit, self._epochs = steps, unit, epochs
        self._console = console or Console()
        columns = (BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        # No refresh thread: it would take time from the rank in the middle of a step.
        self._bar = _Bar(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=steps)
        self._step_ends: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._last_shown = 0.0

    def on_log(self, state: TrainerState) -> None:
        self.show(state.metrics)

    def show(self, metrics: Metrics) -> None:
        now = time.monotonic()
        self._step_ends.append(now)
        figures, left = self._figures(metrics), f"{self._time_left(metrics)} left"
        status = f"{figures}  {left}"
        position = f"step {metrics['step']:>{len(str(self._steps))}}/{self._steps}"
        interval = 0.1 if self._console.is_interactive else _SECONDS_BETWEEN_LINES
        due = now - self._last_shown >= interval or metrics["step"] in (1, self._steps)
        held_out = {key.removeprefix(HELD_OUT): value for key, value in metrics.items() if key.startswith(HELD_OUT)}
        if "loss" in held_out:
            log.info(f"{position}  {status}  {_describe_held_out(held_out)}")
        elif not due:
            return
        elif self._console.is_interactive:
            self._bar.figures = figures
            self._bar.start()
            self._bar.update(self._task, completed=metrics["step"], description=left, refresh=True)
        else:
            log.info(f"{position}  {status}")
        self._last_shown = now

    def on_train_end(self, state: TrainerState) -> None:
        self.close()

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _figures(self, metrics: Metrics) -> str:
        norm = "none" if metrics["grad_norm"] is None else f"{metrics['grad_norm']:.3g}"
        text = f"loss {metrics['loss']:.4f}  lr {metrics['learning_rate']:.2e}  grad norm {norm}"
        text += f"  epoch {self._epochs(metrics['step']):.3f}  {metrics['tokens_per_second']:,.0f} {self._unit}/s"
        text += f"  MFU {metrics['mfu']:.1%}" if "mfu" in metrics else ""
        skipped = metrics.get("skipped_steps", 0) + metrics.get("skipped_spikes", 0)
        return text + (f"  {skipped} skipped" if skipped else "")

    def _time_left(self, metrics: Metrics) -> timedelta:
        # From the clock, not from the steps' own times, so that evaluations count.
        ends = self._step_ends
        pace = (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else metrics["step_seconds"]
        return timedelta(seconds=round(pace * (self._steps - metrics["step"])))


def _describe_held_out(figures: Metrics) -> str:
    text = f"held-out loss {figures['loss']:.4f}"
    # One source may get worse while their mean gets better.
    sources = [f"{name.removeprefix('loss/')} {figures[name]:.4f}" for name in figures if name.startswith("loss/")]
    text += f" ({', '.join(sources)})" if 1 < len(sources) <= _MOST_SOURCES else ""
    # Beside a teacher the loss is a divergence, and this is what compares with another run's.
    text += f", next-token loss {figures['nll_loss']:.4f}" if figures.get("nll_loss") is not None else ""
    return text + "".join(f", accuracy {figures[name]:.1%}" for name in _ACCURACIES if figures.get(name) is not None)
