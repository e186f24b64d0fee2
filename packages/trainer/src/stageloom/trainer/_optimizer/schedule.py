"""The learning rate of each step."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from stageloom.trainer._optimizer.config import OptimizerConfig

#: From how much of the decay has passed to how much of its height is left.
_SHAPES: dict[str, Callable[[float], float]] = {
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "linear": lambda passed: 1 - passed,
    "sqrt": lambda passed: 1 - math.sqrt(passed),
    "constant": lambda _: 1.0,
}
#: A run that has to climb back to its curve takes at least this share of its remaining steps, and so many.
_CLIMB_SHARE, _CLIMB_STEPS = 0.1, 10


class RateSchedule:
    """A warm-up, a plateau and a decay, as shares of the peak. Steps count from 1, and the last has the minimum.

    A run that resumes under another curve, as a longer one does, joins that curve from the rate that it had.
    """

    def __init__(self, config: OptimizerConfig, steps: int) -> None:
        self._steps, self._floor = steps, config.min_lr_ratio
        self._warmup = max(
            1, round(config.warmup_ratio * steps) if config.warmup_steps is None else config.warmup_steps
        )
        self._shape = _SHAPES[config.decay_shape if config.schedule == "wsd" else config.schedule]
        self._decay_from = self._warmup
        if config.schedule == "wsd":
            decay = round(config.decay_ratio * steps) if config.decay_steps is None else config.decay_steps
            self._decay_from = max(self._warmup, steps - decay)
        #: The step at which the run came to this curve from another, and its share then.
        self._joined: tuple[int, float] | None = None

    def share(self, step: int) -> float:
        if self._joined is None:
            return self._curve(step)
        start, share = self._joined
        if start < self._warmup and share > self._curve(start):
            return (
                _between(share, 1, (step - start) / (self._warmup - start))
                if step < self._warmup
                else self._curve(step)
            )
        if share > self._curve(start) > self._floor:  # What is left of the decay starts from higher up.
            return _between(self._floor, share, (self._curve(step) - self._floor) / (self._curve(start) - self._floor))
        left = max(1, self._steps - start)
        climb = min(left, max(self._warmup, _CLIMB_SHARE * left, _CLIMB_STEPS))
        return _between(share, self._curve(step), min(1, (step - start) / climb))

    def state(self, step: int) -> dict[str, Any]:
        return {"share": self.share(step), "joined": self._joined}

    def resume(self, step: int, state: Mapping[str, Any]) -> None:
        """`state` is that of `step`, perhaps under other settings."""
        self._joined = state["joined"] and (state["joined"][0], state["joined"][1])
        if not math.isclose(self.share(step), state["share"]):
            self._joined = None if math.isclose(self._curve(step), state["share"]) else (step, state["share"])

    def _curve(self, step: int) -> float:
        if step <= self._decay_from:
            return min(1, step / self._warmup)
        return _between(self._floor, 1, self._shape((step - self._decay_from) / (self._steps - self._decay_from)))


def _between(start: float, end: float, part: float) -> float:
    return start + (end - start) * part
