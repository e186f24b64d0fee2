"""The `checkpoint` section."""

from dataclasses import dataclass

from stageloom.trainer._config.checks import check_range


@dataclass
class CheckpointConfig:
    """The `checkpoint` section."""

    every: int = 500
    keep: int = 2
    check_classes: bool = True

    def check(self) -> None:
        check_range("checkpoint.every", self.every, 0, 10**9)
        check_range("checkpoint.keep", self.keep, 1, 10**9)
