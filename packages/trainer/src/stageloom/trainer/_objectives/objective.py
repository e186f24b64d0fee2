"""The base of every objective, a user's too. It imports no torch, so that data is prepared without it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stageloom.trainer._data.config import Task

if TYPE_CHECKING:
    from torch import Tensor, nn

    from stageloom.precision import Policy
    from stageloom.schedules import Pipeline
    from stageloom.trainer._data.base import Split
    from stageloom.trainer._data.batches import TrainingBatches
    from stageloom.trainer._model.model import Model, ModelSpec
    from stageloom.trainer._precision.config import PrecisionConfig

SplitName = Literal["train", "held_out"]
RECORDS = ("text", "answers", "pairs")


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What an objective may use before the first step, while the pipeline still holds the initial weights."""

    pipeline: Pipeline
    model: ModelSpec
    precision: PrecisionConfig
    batches: TrainingBatches
    steps: int
    held_out: Split | None
    #: Where it may keep files. None for a check or a sweep.
    folder: Path | None
    #: pipeline.timeout, for a pipeline of its own.
    timeout: float = 600.0
    #: The steps before it have been trained.
    first_step: int = 1
    #: A check's, in place of `precision` and of any other dtype.
    policy: Policy | None = None


class Objective:
    """What a run minimises. A subclass needs only `loss`. docs/python.md describes each member."""

    #: What files are read for: every token of a "text", the "answers" to prompts, or "pairs" of answers.
    records = "text"
    #: What the last block gives: the model's own "output", each label's "log_probs", or a "score" for each row.
    head = "output"
    dropout = True
    #: "token" divides the step's sum by its count, and "microbatch" averages the microbatches' means.
    reduction = "token"
    #: Whether `loss` and `count` also take a microbatch that is one flat row.
    takes_flat_rows = False
    #: How many `add_blocks` returns.
    extra_blocks = 0
    #: The default learning rates for pretrained weights: all of them, and adapters.
    tuning_rates = (2e-5, 2e-4)

    def loss(self, output: Any, microbatch: Any) -> tuple[Tensor, Tensor | int]:
        """The summed loss and its count. Other losses and metrics go through `add_loss` and `add_metric`."""
        raise NotImplementedError

    def count(self, microbatch: Any) -> Mapping[str, int] | int | None:
        """The count that `loss` will give, or that under "loss" beside the other losses'. None if it is not known."""
        return None

    def add_blocks(self, model: Model) -> Sequence[nn.Module]:
        """Blocks to go before the model's last. They are trained and saved with it."""
        return ()

    def unsplit(
        self, model: Model, blocks: Sequence[nn.Module], microbatches: Sequence[Any]
    ) -> Callable[[], float] | None:
        """For `check`: a function that adds a step's gradients to the whole model's, and gives the step's loss.

        With None, the blocks and `loss` are run in plain autograd.
        """
        return None

    def state_dict(self) -> Any:
        """What has to survive a restart: tensors, numbers and strings, in lists, tuples and dicts."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Takes what `state_dict` gave."""

    def describe(self) -> str:
        return type(self).__name__

    @property
    def writes_weights(self) -> bool:
        """Whether the weights may change between two updates, as they may in any user's code."""
        return not type(self).__module__.startswith("stageloom.")

    def task(self, kind: str) -> Task:
        return Task(kind, self.records, scored=self.head == "score")

    def for_model(self, model: ModelSpec) -> Objective:
        """Refuse a model that it cannot train, before any rank starts."""
        return self

    @property
    def teacher_blocks(self) -> int:
        """How many blocks `attach_teacher` adds."""
        return 0

    def attach_teacher(self, model: Model, policy: Policy, *, is_given: bool) -> None:
        """Once the model is scaled and cast, since neither is for its teacher unless the policy `is_given`."""

    def running(self, context: RunContext) -> AbstractContextManager[object]:
        """Every rank enters this before the first step, and before any weights are restored."""
        return nullcontext()

    def prepare(self, microbatches: list[Any], split: SplitName) -> list[Any]:
        """This replica's microbatches of a step, with what `loss` needs added. Every rank calls this, between steps."""
        return microbatches

    def counts(self, microbatch: Any) -> Mapping[str, int]:
        """`count` by name, and empty if it is not known."""
        found = self.count(microbatch)
        return {} if found is None else found if isinstance(found, Mapping) else {"loss": found}
