"""The `checkpoint` section."""

from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, user_path
from stageloom.trainer._run.saved import saved_steps


@dataclass
class CheckpointConfig:
    """The `checkpoint` section."""

    every: int = 500
    minutes: float | None = None
    keep: int = 2
    check_classes: bool = True
    #: Another run's folder, or one of its checkpoints.
    init_from: str | None = None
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
