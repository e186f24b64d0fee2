"""The `run` section."""

from dataclasses import dataclass
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, user_path


@dataclass
class RunConfig:
    """Where a run is kept, and how it repeats. docs/training.md lists the files of a run."""

    #: The folder that the run writes to and resumes from.
    dir: str = "runs/default"
    #: Sets the initial weights and the order of samples, which are the same in every layout.
    seed: int = 0
    #: Write a Perfetto trace of the third step after the run starts or resumes, beside its simulation.
    trace: bool = False
    #: Use only kernels that [repeat to the bit](docs/recovery.md#the-same-losses) on an accelerator. They are slower.
    deterministic: bool = False

    @property
    def folder(self) -> Path:
        return user_path(self.dir)

    def check(self) -> None:
        if not self.dir.strip():
            raise UsageError("run.dir is empty; name a folder for the results")
        check_range("run.seed", self.seed, 0, (1 << 32) - 1)
