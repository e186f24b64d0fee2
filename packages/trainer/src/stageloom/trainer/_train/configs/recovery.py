"""The `recovery` section."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, user_path


@dataclass
class RecoveryConfig:
    """The `recovery` section."""

    max_restarts: int = 3
    keep_last_step: bool = True
    snapshot_every: int | None = None
    memory_dir: str | None = None

    @property
    def memory_folder(self) -> Path:
        if self.memory_dir:
            return user_path(self.memory_dir).absolute()
        return Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())

    def check(self) -> None:
        check_range("recovery.max_restarts", self.max_restarts, 0, 10**6)
        if self.snapshot_every is not None:
            check_range("recovery.snapshot_every", self.snapshot_every, 1, 10**9)
        if self.memory_dir is not None and not self.memory_dir.strip():
            raise UsageError("recovery.memory_dir is empty; name a folder, or leave it out")
