"""The `tracking` section."""

from dataclasses import dataclass, field
from importlib.util import find_spec

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose

#: For each tracker, what its extra installs.
_PACKAGES = {"wandb": "wandb", "mlflow": "mlflow-skinny sqlalchemy alembic"}


@dataclass
class TrackingConfig:
    """The `tracking` section. Addresses and keys stay in the libraries' own environment variables."""

    to: list[str] = field(default_factory=list)
    project: str | None = None
    name: str | None = None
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
