"""All that a run has to remember of its last step, besides tensors."""

from dataclasses import dataclass
from typing import Any

from stageloom.trainer._checkpoint.best import Best
from stageloom.trainer._train.metrics import HELD_OUT, Metrics, json_figures
from stageloom.trainer._train.summary import Predictions

# These names are part of a checkpoint's format.
_OWN_METRICS = ("step", "loss", "grad_norm", "learning_rate", "step_seconds", "tokens_per_second")
_SCALE_METRICS = ("loss_scale", "skipped_steps")
_FIGURES = {
    "predicted_step_seconds": "predicted_seconds",
    "predicted_peak_bytes": "predicted_peaks",
    "measured_peak_bytes": "measured_peaks",
}
_FIRST = "first_predicted_step_seconds"


@dataclass(frozen=True)
class Progress:
    """It is saved with each step."""

    #: So that a step which was kept but not yet logged gets its line.
    metrics: Metrics
    #: Examples used so far. Step times batch would be wrong after a change of batch.
    examples: int
    loss_scale: dict[str, Any] | None
    figures: Predictions
    extra_state: dict[str, str]
    #: The time of the step before, if these ranks made it. It ties a step that has no line yet to its log.
    previous_seconds: float | None
    #: Whether a callback made this step the last.
    stopped: bool = False
    #: How far each source's order has come, for a run that starts from this one. It is only written here.
    used: dict[str, int] | None = None
    best: Best | None = None
    #: Of the schedule of rates, and of the test for spikes.
    update: dict[str, Any] | None = None

    def record(self) -> dict[str, Any]:
        others = dict(self.metrics)
        own = {name: others.pop(name, None) for name in (*_OWN_METRICS, *_SCALE_METRICS)}
        held_out = {name.removeprefix(HELD_OUT): others.pop(name) for name in list(others) if name.startswith(HELD_OUT)}
        return vars(self) | {
            "step": own["step"],
            "best": self.best and self.best._asdict(),
            "metrics": {**own, "others": others, "held_out": held_out},
            "figures": {name: getattr(self.figures, field) for name, field in _FIGURES.items()}
            | {_FIRST: self.figures.first_seconds},
        }

    @classmethod
    def read(cls, record: dict[str, Any]) -> "Progress":
        stored = record["metrics"]
        metrics = {name: stored[name] for name in _OWN_METRICS}
        metrics |= {name: stored[name] for name in _SCALE_METRICS if stored.get(name) is not None}
        named = stored.get("others", {}) | {
            HELD_OUT + name: value for name, value in stored.get("held_out", {}).items()
        }
        figures = Predictions(**{field: record["figures"][name] for name, field in _FIGURES.items()})
        figures.first_seconds = record["figures"].get(_FIRST)
        later = record.get("extra_state", {}), record.get("previous_seconds"), record.get("stopped", False)
        metrics |= json_figures(named, but=metrics)
        return cls(
            metrics,
            record["examples"],
            record["loss_scale"],
            figures,
            *later,
            best=Best.of(record),
            update=record.get("update"),
        )
