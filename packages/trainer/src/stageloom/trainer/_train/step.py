"""One optimizer step."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stageloom.core import StageloomError, get_backend
from stageloom.precision import MasterWeights
from stageloom.schedules import Pipeline
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._objectives.reference import Reference
from stageloom.trainer._optimizer.adamw import learning_rate
from stageloom.trainer._precision.build import build_scaler
from stageloom.trainer._train.metrics import StepMetrics
from stageloom.trainer._train.schema import Config

# A dynamic scale falls from its start to its floor in fewer.
_MAX_SKIPS_IN_A_ROW = 50
_FP16_ADVICE = " fp16 ends at 65,504: use precision.dtype=bf16, or name what overflows in precision.keep_fp32."


class DivergedError(StageloomError):
    """A loss or gradient is not finite. Every rank sees the same figures, so all of them raise this together."""


def require_finite(what: str, value: float, step: int, advice: str = "") -> float:
    if not math.isfinite(value):
        raise DivergedError(
            f"the {what} is {value} at step {step}, so the run stopped before using it. "
            f"Lower optimizer.lr, or raise optimizer.warmup_ratio.{advice}"
        )
    return value


class TrainStep:
    def __init__(
        self, pipe: Pipeline, optimizer: MasterWeights, config: Config, objective: Objective, reference: Reference
    ) -> None:
        self._pipe = pipe
        self._config = config
        self._objective = objective
        self._reference = reference
        self._backend = get_backend()
        self._optimizer = optimizer
        # muP gives each group its own multiple of the rate.
        self._ratios = [group["lr"] / (config.optimizer.peak or 1) for group in optimizer.param_groups]
        self._scaler = build_scaler(config.precision)
        self._skips_in_a_row = 0

    def loss_scale(self) -> dict[str, Any] | None:
        return {**self._scaler.state_dict(), "fixed": self._config.precision.loss_scale} if self._scaler else None

    def resume(self, step: int, loss_scale: dict[str, Any] | None) -> None:
        self._pipe.step_index = step
        if self._scaler and loss_scale and loss_scale["fixed"] == self._config.precision.loss_scale:
            self._scaler.load_state_dict(loss_scale)

    def run(
        self,
        step: int,
        microbatches: list[Microbatch] | Callable[[], list[Microbatch]],
        trace: Path | None = None,
        before_update: Callable[[], object] = lambda: None,
    ) -> StepMetrics:
        """If `microbatches` is a function, the wait for it is part of the step's time."""
        start = time.perf_counter()
        microbatches = microbatches() if callable(microbatches) else microbatches
        scale = self._scaler.scale if self._scaler else None
        figures = self._backpropagate(step, microbatches, scale or 1.0, trace)
        rate = learning_rate(self._config.optimizer, step, self._config.train.steps)
        for group, ratio in zip(self._optimizer.param_groups, self._ratios, strict=True):
            group["lr"] = rate * ratio
        norm = self._update(step, before_update)
        self._optimizer.zero_grad()
        self._backend.synchronize()
        seconds = time.perf_counter() - start
        tokens = sum(sum(row) for microbatch in microbatches for row in microbatch["lengths"])
        skipped = self._scaler.skipped_steps if self._scaler else None
        return StepMetrics(step, figures.pop("loss"), norm, rate, seconds, tokens / seconds, scale, skipped, figures)

    def _backpropagate(
        self, step: int, microbatches: list[Microbatch], scale: float, trace: Path | None
    ) -> dict[str, float]:
        microbatches, objective = self._reference.attach(microbatches, "train"), self._objective
        result = self._pipe.step(microbatches, objective.loss, objective.count, loss_scale=scale, trace=trace)
        figures = {"loss": result.loss, **result.metrics}
        for name, value in figures.items():
            if name.endswith("loss"):
                require_finite(name, value, step, _FP16_ADVICE if self._scaler else "")
        return figures if result.objective == result.loss else {**figures, "total_loss": result.objective}

    def _update(self, step: int, before_update: Callable[[], object]) -> float | None:
        """Clip and step, and return the gradient's norm. None means that it overflowed fp16 and was not used."""
        overflowed = self._scaler is not None and not self._scaler.unscale_(self._optimizer)
        norm = None if overflowed else require_finite("gradient norm", self._clip(), step)
        self._skips_in_a_row = self._skips_in_a_row + 1 if overflowed else 0
        if self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW:
            fix = "Lower precision.loss_scale, or leave it out." if self._config.precision.loss_scale else _FP16_ADVICE
            raise DivergedError(
                f"the gradients overflowed in all {self._skips_in_a_row} steps up to step {step}. {fix.strip()}"
            )
        before_update()
        if self._scaler:
            self._scaler.step(self._optimizer)
        else:
            self._optimizer.step()
        return norm

    def _clip(self) -> float:
        limit = self._config.optimizer.max_grad_norm
        return self._pipe.clip_grad_norm_(limit) if limit else self._pipe.grad_norm()
