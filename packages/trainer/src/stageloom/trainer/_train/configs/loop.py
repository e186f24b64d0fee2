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
    """The length of the run, and its batch sizes."""

    #: Optimizer steps. The data is repeated as often as they need, shuffled anew for each epoch.
    steps: int = 1000
    # `count_steps` turns it into steps.
    #: Passes over the data, such as 3 or 0.5, in place of `train.steps`. Either one on the command line replaces the
    #: other in the file. The run starts by turning it into whole steps, rounded up, and stores those. A resume at
    #: another global batch counts the examples that are left.
    epochs: float | None = None
    #: Rows in a step, or pairs, over all replicas. The microbatches of a step are its gradient accumulation.
    global_batch: int = 16
    # `read_job` fills it in where the examples cannot be regrouped.
    #: Rows or pairs in a microbatch. The last microbatch is short if this does not divide the global batch. With null
    #: or `auto`, the [planner chooses](docs/batching.md#their-number-and-size). A step has at most 4,096 microbatches.
    micro_batch: int | None = None
    #: [Callbacks](docs/python.md#callbacks) by name, each with its `class` and that class's arguments.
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
    """Evaluation on held-out data, which docs/evaluation.md describes."""

    #: Steps between evaluations on held-out data. The last step is always evaluated, and 0 means only that step.
    every: int = 100
    #: About how many tokens are held out from the end of the data, or of each source, at most a tenth of it. Held-out
    #: data that is named is used whole. 0 turns evaluation off.
    tokens: int = 65_536
    #: The held-out figure by which [the best checkpoint](docs/evaluation.md#the-best-checkpoint) is kept, such as
    #: `loss` or `accuracy`.
    best: str | None = None
    #: `min` or `max`. Null goes by the figure's name.
    direction: str | None = None
    #: [Stop](docs/evaluation.md#stopping-early) after this many evaluations in a row with no gain in that figure, or
    #: else in the loss. 0 never stops.
    patience: int = 0
    #: A gain must be larger than this to count for `patience`.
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
    """Text that the model generates, to show how training goes."""

    #: The most tokens that the model writes when training ends. A reward model writes none.
    tokens: int = 0
    #: The text that the model continues. After training on chats, it is the user's message.
    prompt: str = "The "
    #: 0 takes the likeliest token each time.
    temperature: float = 0.7
    #: Steps between [samples](docs/evaluation.md#samples) during training. It needs `sample.tokens`.
    every: int = 0

    def check(self) -> None:
        check_range("sample.tokens", self.tokens, 0, 100_000)
        check_range("sample.temperature", self.temperature, 0)
        check_range("sample.every", self.every, 0, 10**9)
        if self.every and not self.tokens:
            raise UsageError("sample.every needs sample.tokens, which is how many the model writes, such as 100")
        if not self.prompt:
            raise UsageError("sample.prompt is empty; give the model at least one character to continue")
