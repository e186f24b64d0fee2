"""All that a run has to remember of its last step, besides tensors."""

from dataclasses import dataclass
from typing import Any

from stageloom.trainer._train.metrics import StepMetrics
from stageloom.trainer._train.summary import Predictions

# From each stored name, which is part of a checkpoint's format, to its field. A new one needs a default there.
_METRICS = {
    "step": "step",
    "loss": "loss",
    "grad_norm": "grad_norm",
    "learning_rate": "learning_rate",
    "step_seconds": "step_seconds",
    "tokens_per_second": "tokens_per_second",
    "loss_scale": "loss_scale",
    "skipped_steps": "skipped_steps",
    "others": "others",
    "held_out": "held_out",
}
_FIGURES = {
    "predicted_step_seconds": "predicted_seconds",
    "predicted_peak_bytes": "predicted_peaks",
    "measured_peak_bytes": "measured_peaks",
}


@dataclass(frozen=True)
class Progress:
    #: The reduced losses, so that a step which was kept but not yet logged gets its line.
    metrics: StepMetrics
    #: Examples used so far. Step times batch would be wrong after a change of batch.
    examples: int
    loss_scale: dict[str, Any] | None
    figures: Predictions
    #: What modules keep besides tensors.
    extra_state: dict[str, str]
    #: The time of the step before, if these ranks made it. It ties a step that has no line yet to its log.
    previous_seconds: float | None

    def record(self) -> dict[str, Any]:
        return {
            "step": self.metrics.step,
            "metrics": {name: getattr(self.metrics, field) for name, field in _METRICS.items()},
            "examples": self.examples,
            "loss_scale": self.loss_scale,
            "figures": {name: getattr(self.figures, field) for name, field in _FIGURES.items()},
            "extra_state": self.extra_state,
            "previous_seconds": self.previous_seconds,
        }

    @classmethod
    def read(cls, record: dict[str, Any]) -> "Progress":
        metrics, figures = (
            {field: stored[name] for name, field in fields.items() if name in stored}
            for stored, fields in ((record["metrics"], _METRICS), (record["figures"], _FIGURES))
        )
        later = record.get("extra_state", {}), record.get("previous_seconds")
        return cls(StepMetrics(**metrics), record["examples"], record["loss_scale"], Predictions(**figures), *later)
