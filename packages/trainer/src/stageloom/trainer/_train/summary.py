"""What the simulator predicted, beside what the run measured."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median

from stageloom.core import get_backend
from stageloom.profiler import Plan
from stageloom.trainer._checkpoint.best import Best
from stageloom.trainer._distributed.collectives import gather
from stageloom.trainer._train.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class Summary:
    """summary.json."""

    version: int = 1
    backend: str
    steps: int
    loss: float
    held_out_loss: float | None
    #: With evaluation.best: that step, and its figure.
    best_step: int | None = None
    best_value: float | None = None
    #: As the first steps have corrected it, and as the profile gave it.
    predicted_step_seconds: float
    first_predicted_step_seconds: float
    measured_step_seconds: float
    predicted_peak_bytes: list[int]
    measured_peak_bytes: list[int]


@dataclass
class Predictions:
    """The plan's figures. They hold for as long as it does, so they are saved with each step."""

    predicted_seconds: float
    predicted_peaks: list[int]
    measured_peaks: list[int] = field(default_factory=list)
    #: None in what an older release saved, which never corrected it.
    first_seconds: float | None = None

    @classmethod
    def of(cls, plan: Plan, seconds: float) -> "Predictions":
        return cls(seconds, _peaks(plan), first_seconds=seconds)


def _peaks(plan: Plan) -> list[int]:
    return [peak for peak in plan.peak_bytes for _ in range(plan.layout.replicas * plan.layout.tensor)]


class StepMeter:
    """Counts memory on one step, names another to trace, and times the rest. Counting and tracing slow a step."""

    def __init__(self, steps: range, figures: Predictions, *, trace: bool) -> None:
        self._steps, self.figures = steps, figures
        # The optimizer's state exists from the end of the first step.
        self._counted_step = None if figures.measured_peaks else min(steps.start + 1, steps.stop - 1)
        self.traced_step = min(steps.start + 2, steps.stop - 1) if trace else None
        self._seconds, self._updated = array("d"), True
        self._disturbed = {steps.start, self._counted_step, self.traced_step}
        figures.first_seconds = figures.first_seconds or figures.predicted_seconds

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Entered on every rank."""
        if step != self._counted_step:
            yield
            return
        with get_backend().track_memory() as memory:
            yield
            peak = memory.peak
        self.figures.measured_peaks = gather(peak)

    def add(self, seconds: float, *, updated: bool) -> None:
        self._seconds.append(seconds)
        self._updated = updated

    def steady_seconds(self, step: int) -> float | None:
        """Of the step that has just ended, unless it was the first, was counted or traced, or skipped its update."""
        return None if step in self._disturbed or not self._updated else self._seconds[-1]

    def count_again(self, step: int, plan: Plan) -> None:
        """A new schedule starts at this step."""
        self._counted_step, self.figures.predicted_peaks, self.figures.measured_peaks = step, _peaks(plan), []
        self._disturbed.add(step)

    def summarize(self, last: Metrics, best: Best | None = None) -> Summary:
        """The first step warms up, and stands in only when a run is too short to have another."""
        steady = [time for step, time in enumerate(self._seconds, self._steps.start) if step not in self._disturbed]
        return Summary(
            backend=get_backend().name,
            steps=last["step"],
            loss=last["loss"],
            held_out_loss=last.get("held_out_loss"),
            best_step=best.step or None if best else None,
            best_value=best.value if best else None,
            predicted_step_seconds=self.figures.predicted_seconds,
            first_predicted_step_seconds=self.figures.first_seconds or self.figures.predicted_seconds,
            measured_step_seconds=median(steady or self._seconds[:1] or [last["step_seconds"]]),
            predicted_peak_bytes=self.figures.predicted_peaks,
            measured_peak_bytes=self.figures.measured_peaks,
        )
