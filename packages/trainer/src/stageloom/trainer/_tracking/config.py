"""The `tracking` section."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose

#: For each tracker, what its extra installs.
_PACKAGES = {"wandb": "wandb", "mlflow": "mlflow-skinny sqlalchemy alembic"}


@dataclass
class TrackingConfig:
    """Logging to Weights & Biases and MLflow, which docs/evaluation.md describes.

    Addresses and API keys stay in those libraries' own environment variables.
    """

    #: Where to log: `wandb`, `mlflow` or both.
    to: list[str] = field(default_factory=list)
    #: W&B's project, or MLflow's experiment. Null takes `WANDB_PROJECT` or `MLFLOW_EXPERIMENT_NAME`, or else
    #: `stageloom`.
    project: str | None = None
    #: The run's name in the tracker. Null takes the name of `run.dir`.
    name: str | None = None
    #: The seconds that a tracker gets to finish once training has ended, from 1 to 500.
    timeout: float = 60

    def check(self) -> None:
        self.to = list(dict.fromkeys(choose("tracking.to", name, _PACKAGES) for name in self.to))
        check_range("tracking.timeout", self.timeout, 1, 500)
        for key in () if self.to else ("project", "name", "timeout"):
            if getattr(self, key) != getattr(TrackingConfig, key):
                raise UsageError(f"tracking.{key} has no effect without a tracker. Set tracking.to=wandb or mlflow.")

    def check_installed(self) -> None:
        for name in self.to:
            # A folder of logs with the library's name passes for a namespace package.
            if not ((spec := find_spec(name)) and spec.origin):
                raise UsageError(
                    f"tracking.to={name} needs the trainer's {name} extra, which is not installed. "
                    f"`pip install {_PACKAGES[name]}`, or leave it out."
                )
