"""The `train`, `evaluation` and `sample` sections."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._user_code import is_named

_MAX_MICROBATCHES = 4096
USUAL_MICRO_BATCH = 4
#: The words in a figure's name that say which way is better.
_BETTER = {"min": {"loss", "perplexity", "error"}, "max": {"accuracy", "accuracies", "margin", "margins"}}


@dataclass
class TrainConfig:
    """The `train` section."""

    steps: int = 1000
    #: In place of `steps`. `count_steps` turns it into them.
    epochs: float | None = None
    global_batch: int = 16
    #: None leaves it to the planner. `read_job` fills it in where the examples cannot be regrouped.
    micro_batch: int | None = None
    #: By name, each with its `class` and that class's arguments.
    callbacks: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The examples in a microbatch or, where the planner chooses, the fewest that it may."""
        return self.rows_for(_MAX_MICROBATCHES)

    @property
    def microbatches(self) -> int:
        return -(-self.global_batch // self.rows)

    def rows_for(self, microbatches: int) -> int:
        """The examples in a microbatch, if the planner wants a step to have so many."""
        chosen = -(-self.global_batch // min(microbatches, _MAX_MICROBATCHES))
        return min(self.micro_batch or chosen, self.global_batch)

    def count_steps(self, examples: int) -> None:
        if self.epochs is not None:
            self.steps, self.epochs = max(1, math.ceil(round(self.epochs * examples / self.global_batch, 6))), None
            self.check()

    def check(self) -> None:
        check_range("train.steps", self.steps, 1, 10**9)
        if self.epochs is not None:
            check_range("train.epochs", self.epochs, 1e-6, 1e6)
        check_range("train.global_batch", self.global_batch, 1, 1 << 20)
        if self.micro_batch is not None:
            check_range("train.micro_batch", self.micro_batch, 1, 1 << 20)
        for name, entry in self.callbacks.items():
            if not (isinstance(entry, dict) and is_named(str(entry.get("class")))):
                raise UsageError(
                    f"train.callbacks.{name} must name its class, as in `{name}: {{class: FILE.py:CLASS}}`"
                )
        if self.microbatches > _MAX_MICROBATCHES:
            raise UsageError(
                f"a step would have {self.microbatches:,} microbatches, and the limit is {_MAX_MICROBATCHES:,}. "
                "Raise train.micro_batch, or lower train.global_batch."
            )


@dataclass
class EvaluationConfig:
    """The `evaluation` section."""

    every: int = 100
    tokens: int = 65_536
    #: The figure by which the best step is kept.
    best: str | None = None
    direction: str | None = None
    patience: int = 0
    min_delta: float = 0.0

    @property
    def figure(self) -> str | None:
        """A run that stops early keeps its best step too. transformers calls the held-out loss `eval_loss`."""
        return re.sub(r"^(held_out|eval)_", "", self.best) if self.best else "loss" if self.patience else None

    def seeks_highest(self) -> bool:
        words = set(re.split(r"[^a-z]+", str(self.figure).lower()))
        found = [self.direction] if self.direction else [way for way, known in _BETTER.items() if words & known]
        if len(found) != 1:
            raise UsageError(
                f"evaluation.best={self.best} must name a held-out figure, such as loss or accuracy. "
                "For one whose name does not say which way is better, set evaluation.direction to min or max."
            )
        return found[0] == "max"

    def check(self) -> None:
        check_range("evaluation.every", self.every, 0, 10**9)
        check_range("evaluation.tokens", self.tokens, 0, 10**12)
        check_range("evaluation.patience", self.patience, 0, 10**9)
        check_range("evaluation.min_delta", self.min_delta, 0)
        self.direction = self.direction and choose("evaluation.direction", self.direction, _BETTER)
        if self.min_delta and not self.patience:
            raise UsageError("evaluation.min_delta has no effect without evaluation.patience")
        if self.direction and not self.figure:
            raise UsageError("evaluation.direction has no effect without evaluation.best")
        if self.figure:
            self.seeks_highest()
        if self.figure and not (self.every and self.tokens):
            raise UsageError(
                f"evaluation.{'best' if self.best else 'patience'} compares the evaluations of several steps, so "
                f"evaluation.{'tokens' if self.every else 'every'} must be more than 0"
            )


@dataclass
class SampleConfig:
    """The `sample` section."""

    tokens: int = 0
    prompt: str = "The "
    temperature: float = 0.7
    every: int = 0

    def check(self) -> None:
        check_range("sample.tokens", self.tokens, 0, 100_000)
        check_range("sample.temperature", self.temperature, 0)
        check_range("sample.every", self.every, 0, 10**9)
        if self.every and not self.tokens:
            raise UsageError("sample.every needs sample.tokens, which is how many the model writes, such as 100")
        if not self.prompt:
            raise UsageError("sample.prompt is empty; give the model at least one character to continue")
