"""The `run` section."""

from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, user_path


@dataclass
class RunConfig:
    """The `run` section."""

    dir: str = "runs/default"
    seed: int = 0
    trace: bool = False
    deterministic: bool = False

    @property
    def folder(self) -> Path:
        return user_path(self.dir)

    def check(self) -> None:
        if not self.dir.strip():
            raise UsageError("run.dir is empty; name a folder for the results")
        check_range("run.seed", self.seed, 0, (1 << 32) - 1)
