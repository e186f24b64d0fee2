"""One optimizer step."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stageloom.core import StageloomError, UsageError, get_backend
from stageloom.precision import MasterWeights
from stageloom.schedules import Pipeline
from stageloom.trainer._data.batching import Microbatches
from stageloom.trainer._model.model import Model
from stageloom.trainer._mup.scaling import scale_groups
from stageloom.trainer._optimizer.build import build_optimizer
from stageloom.trainer._optimizer.schedule import RateSchedule
from stageloom.trainer._optimizer.spikes import SpikeTest
from stageloom.trainer._precision.build import build_scaler
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.metrics import Metrics, json_figures
from stageloom.trainer._train.pipeline.mesh import stage_group
from stageloom.trainer._train.pipeline.planned import PlannedPipeline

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


def optimizer_for(job: Job, model: Model, pipe: Pipeline) -> MasterWeights:
    regroup, stage = partial(scale_groups, model, pipe), partial(stage_group, job.config.parallel)
    return build_optimizer(job.config.optimizer, pipe.parameters(), regroup, stage)


class TrainStep:
    """Backpropagates, unscales, clips and updates. Every rank builds it, and makes the same calls."""

    def __init__(self, job: Job, model: Model, pipe: PlannedPipeline) -> None:
        self._pipe, self._objective = pipe, job.objective
        self._peak = job.config.parallel.ranks * pipe.peak.flops if pipe.peak else 0
        self._precision, self._backend = job.config.precision, get_backend()
        self.optimizer = optimizer_for(job, model, pipe)
        rates = self._rates()
        self._config = job.config.optimizer
        if self._config.lr is None:  # A user's optimizer has brought its own.
            self._config = replace(self._config, lr=max(pipe.gather(max(rates))))
        # Each group keeps its multiple of the rate, such as muP's.
        self._ratios = [rate / (self._config.peak or 1) for rate in rates]
        self._schedule, factor = RateSchedule(self._config, job.config.train.steps), self._config.spike_factor
        self._spikes = None if factor is None else SpikeTest(factor, self._config.spike_window)
        self._scaler, self._skips_in_a_row = build_scaler(self._precision), 0
        self._untrained = _parameters_of(self._objective, but=set(pipe.parameters()))
        self._frozen = {name: each for name, each in pipe.named_parameters() if not each.requires_grad}
        self._last_rates = rates

    def loss_scale(self) -> dict[str, Any] | None:
        return {**self._scaler.state_dict(), "fixed": self._precision.loss_scale} if self._scaler else None

    def state(self, step: int) -> dict[str, Any]:
        """What decides the later steps' rates, and which of them are skipped."""
        return {"rate": self._schedule.state(step), "spikes": self._spikes and self._spikes.state()}

    def resume(self, step: int, loss_scale: dict[str, Any] | None, state: dict[str, Any] | None = None) -> None:
        """Release 0.1.0 saved no `state`, and a run that counts its steps anew takes none."""
        self._pipe.step_index = step
        if state and step:
            self._schedule.resume(step, state["rate"])
            if self._spikes and state["spikes"]:
                self._spikes.resume(state["spikes"])
        if self._scaler and loss_scale and loss_scale["fixed"] == self._precision.loss_scale:
            self._scaler.load_state_dict(loss_scale)

    def run(
        self,
        step: int,
        microbatches: Microbatches | Callable[[], Microbatches],
        trace: Path | None = None,
        before_update: Callable[[], object] = lambda: None,
    ) -> Metrics:
        """If `microbatches` is a function, the wait for it is part of the step's time."""
        start = time.perf_counter()
        microbatches = microbatches() if callable(microbatches) else microbatches
        self._pipe.flops = microbatches.flops
        scale = self._scaler.scale if self._scaler else None
        figures = self._backpropagate(step, microbatches, scale or 1.0, trace)
        self._refuse_lost_changes()
        rate = self._config.peak * self._schedule.share(step)
        for group, ratio in zip(self.optimizer.param_groups, self._ratios, strict=True):
            if group.get("lr") is not None:
                group["lr"] = rate * ratio
        scheduled = max(self._rates())
        norm = self._update(step, before_update)
        self._last_rates = self._rates()
        rate *= max(self._last_rates) / scheduled if scheduled else 1  # A callback may have scaled it.
        self.optimizer.zero_grad()
        self._backend.synchronize()

        seconds = time.perf_counter() - start
        metrics = {
            "step": step,
            "loss": figures["loss"],
            "grad_norm": norm,
            "learning_rate": rate,
            "step_seconds": seconds,
        }
        metrics["tokens_per_second"] = microbatches.tokens / seconds
        if self._peak:
            metrics["mfu"] = microbatches.flops / seconds / self._peak
        if self._scaler:
            metrics |= {"loss_scale": scale, "skipped_steps": self._scaler.skipped_steps}
        if self._spikes:
            metrics["skipped_spikes"] = self._spikes.skipped
        return metrics | json_figures(figures, but=metrics)

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]

    def _refuse_lost_changes(self) -> None:
        if name := next((name for name, each in self._frozen.items() if each.requires_grad), None):
            raise UsageError(
                f"{name} was unfrozen during the run, and the optimizer does not have it. Leave it trainable from the "
                "start, and set its grad to None in on_before_update until its time comes."
            )
        if self._rates() != self._last_rates:
            raise UsageError(
                "a callback has changed the optimizer's rates or groups, and the schedule sets the rates anew on each "
                "step. Change them in on_before_update, on every step."
            )

    def _backpropagate(self, step: int, microbatches: list[Any], scale: float, trace: Path | None) -> dict[str, float]:
        objective, microbatches = self._objective, self._objective.prepare(microbatches, "train")
        count = objective.counts if objective.counts(microbatches[0]) else None
        result = self._pipe.step(microbatches, objective.loss, count, loss_scale=scale, trace=trace)
        if name := next((name for name, tensor in self._untrained.items() if tensor.grad is not None), None):
            raise UsageError(
                f"{type(objective).__name__}.{name} gets a gradient, and only the blocks are trained. Put it in a "
                "block, such as one from add_blocks, or use it under torch.no_grad()."
            )
        figures = {"loss": result.loss, **result.metrics}
        for name, value in figures.items():
            if name.endswith("loss"):
                require_finite(name, value, step, _FP16_ADVICE if self._scaler else "")
        return figures if result.objective == result.loss else {**figures, "total_loss": result.objective}

    def _update(self, step: int, before_update: Callable[[], object]) -> float | None:
        """Clip and step, and return the gradient's norm. None means that it was not finite, and was not used."""
        overflowed = self._scaler is not None and not self._scaler.unscale_(self.optimizer)
        norm = math.inf if overflowed else self._clip()
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        is_stuck = self._skips_in_a_row >= _MAX_SKIPS_IN_A_ROW
        if not overflowed and (is_stuck or not self._spikes):
            require_finite("gradient norm", norm, step)
        if is_stuck:
            fix = "Lower precision.loss_scale, or leave it out." if self._precision.loss_scale else _FP16_ADVICE
            raise DivergedError(
                f"the gradients overflowed in all {self._skips_in_a_row} steps up to step {step}. {fix.strip()}"
            )
        before_update()
        if is_spike := bool(self._spikes and not overflowed and self._spikes.is_spike(norm)):
            self.optimizer.zero_grad()
        if self._scaler:  # It has to hear of every step. Without gradients, the optimizer changes nothing.
            self._scaler.step(self.optimizer)
        elif not is_spike:
            self.optimizer.step()
        return norm if math.isfinite(norm) else None

    def _clip(self) -> float:
        limit = self._config.max_grad_norm
        return self._pipe.clip_grad_norm_(limit) if limit else self._pipe.grad_norm()


def _parameters_of(holder: object, but: set[nn.Parameter]) -> dict[str, Tensor]:
    """Those in its attributes, with no gradient left from earlier work."""
    found = dict(holder.named_parameters()) if isinstance(holder, nn.Module) else {}
    for name, value in vars(holder).items():
        found |= dict(value.named_parameters(name)) if isinstance(value, nn.Module) else {name: value}
    own = {
        name: p for name, p in found.items() if isinstance(p, Tensor) and p.is_leaf and p.requires_grad and p not in but
    }
    for parameter in own.values():
        parameter.grad = None
    return dict(own)
