"""The `recovery` section."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, user_path


@dataclass
class RecoveryConfig:
    """Restarts after a fault. docs/recovery.md says what happens after each kind of failure."""

    #: How often one command restarts its ranks.
    max_restarts: int = 3
    #: Keep [snapshots](docs/recovery.md#snapshots) of the training state in host memory, if there is room. Without them
    #: a fault goes back to the last checkpoint, and training waits while a checkpoint is written.
    keep_last_step: bool = True
    #: Steps between snapshots. Null is the fewest at which they take at most 3% of the time.
    snapshot_every: int | None = None
    #: Where snapshots are kept. Null is `/dev/shm`.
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
