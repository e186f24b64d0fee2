"""The `optimizer` section."""

from dataclasses import dataclass, field
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._config.load import not_a_key
from stageloom.trainer._user_code import is_named

ADAMW_KEYS = ("weight_decay", "beta1", "beta2")


@dataclass
class OptimizerConfig:
    """The `optimizer` section."""

    name: str = "adamw"
    #: For a class that `name` names.
    args: dict[str, Any] = field(default_factory=dict)
    lr: float | None = None
    warmup_ratio: float = 0.05
    min_lr_ratio: float = 0.1
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    max_grad_norm: float = 1.0
    #: The Trainer's class or function, in place of what `name` names.
    given: Any = not_a_key()

    @property
    def peak(self) -> float:
        """`lr`, which a job has filled in for AdamW."""
        return self.lr or 0.0

    def check(self) -> None:
        if not is_named(self.name):
            self.name = choose("optimizer.name", self.name, ["adamw"], otherwise=", or name a class as MODULE:CLASS")
            if self.args:
                raise UsageError("optimizer.args is for a class that optimizer.name names, such as torch.optim:AdamW")
        elif key := next((k for k in ADAMW_KEYS if getattr(self, k) != getattr(OptimizerConfig, k)), None):
            raise UsageError(f"optimizer.{key} is for adamw. Give {self.name} its settings in optimizer.args.")
        for name in ("lr", "weight_decay", "max_grad_norm"):
            check_range(f"optimizer.{name}", getattr(self, name) or 0, 0)
        for name in ("warmup_ratio", "min_lr_ratio"):
            check_range(f"optimizer.{name}", getattr(self, name), 0, 1)
        for name in ("beta1", "beta2"):
            check_range(f"optimizer.{name}", getattr(self, name), 0, 0.999999)
