"""What the loop tells its callbacks, and when."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from stageloom.schedules import Pipeline
    from stageloom.trainer._checkpoint.best import Best


@dataclass(kw_only=True)
class TrainerState:
    """A run, as one rank sees it."""

    #: The step that is running or has just ended, from 1. Before the first, the one that the run goes on from.
    step: int
    #: The last step that is planned.
    steps: int
    #: The figures of the last step that has ended, as in metrics.jsonl. Those added in `on_step_end` are logged too.
    metrics: dict[str, Any] = field(default_factory=dict)
    #: For each module of experts, how many of that step's tokens each expert got.
    expert_load: dict[str, list[int]] = field(default_factory=dict)
    #: The best step so far, with evaluation.best. From `on_log` it takes in the present step.
    best: Best | None = None
    rank: int
    folder: Path
    #: This rank's blocks, and their optimizer.
    pipeline: Pipeline
    optimizer: Optimizer
    #: Where all ranks write a trace of this step, if they do.
    trace: Path | None = None
    #: Whether this rank has been asked to stop, and whether all ranks have agreed to.
    stop_requested: bool = False
    stopping: bool = False

    def stop(self) -> None:
        """Finish the run after this step, on every rank, with a checkpoint and the final weights."""
        self.stop_requested = True

    @property
    def is_last_step(self) -> bool:
        return self.stopping or self.step == self.steps


class Callback:
    """Takes part in a run. Every rank has a copy, and calls it. docs/python.md describes each method."""

    def on_train_begin(self, state: TrainerState) -> None:
        """After any saved state is restored, and so again after each restart."""

    def on_step_begin(self, state: TrainerState) -> None:
        """Before the step's first forward."""

    def on_before_update(self, state: TrainerState) -> None:
        """The gradients are clipped, and the learning rate is set."""

    def on_step_end(self, state: TrainerState) -> None:
        """After the update and any evaluation, and before the step is saved."""

    def on_log(self, state: TrainerState) -> None:
        """The step's metrics are final, and all ranks know whether it is the last."""

    def on_train_end(self, state: TrainerState) -> None:
        """The final weights are saved."""

    def state_dict(self) -> Any:
        """What has to survive a restart: tensors, numbers and strings, in lists, tuples and dicts."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Takes what `state_dict` gave."""
