"""The `checkpoint` section."""

from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, user_path
from stageloom.trainer._run.saved import saved_steps


@dataclass
class CheckpointConfig:
    """Checkpoints on disk. docs/recovery.md describes saving and resuming."""

    #: Steps between checkpoints. The last step always has one. With 0, the only other is written when the run is
    #: stopped.
    every: int = 500
    #: Also [save by the clock](docs/evaluation.md#saving-by-the-clock), this long after the last checkpoint.
    minutes: float | None = None
    #: How many checkpoints are kept. An old one is removed only once a newer one is whole.
    #: [The best](docs/evaluation.md#the-best-checkpoint) stays as well.
    keep: int = 2
    #: False resumes a `model.function` run although a module's class has another name, as after a library renames it.
    #: Weights' names and shapes must still match.
    check_classes: bool = True
    #: Another run's folder, or one of its `checkpoints/step-N`, that a new run
    #: [starts from](docs/recovery.md#starting-from-another-run) with its optimizer state.
    init_from: str | None = None
    #: With `init_from`, count from step 1 with a new warm-up. Otherwise the steps count on, and `train.steps` is the
    #: total.
    reset_step: bool = False

    def origin(self, run: Path) -> Path | None:
        """The checkpoint that `init_from` means. None once `run` has its own, so the other may then be removed."""
        if not self.init_from or saved_steps(run):
            return None
        return next((each.resolve() for each in saved_steps(user_path(self.init_from))), None)

    def check(self) -> None:
        check_range("checkpoint.every", self.every, 0, 10**9)
        if self.minutes is not None:
            check_range("checkpoint.minutes", self.minutes, 1e-6, 1e6)
        check_range("checkpoint.keep", self.keep, 1, 10**9)
        if self.init_from is not None and not self.init_from.strip():
            raise UsageError("checkpoint.init_from is empty; name a run's folder, or leave it out")
        if self.reset_step and not self.init_from:
            raise UsageError("checkpoint.reset_step needs checkpoint.init_from")
