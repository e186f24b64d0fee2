"""The trainer, from Python: docs/python.md. Names are imported on first use, so that `--help` is quick."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stageloom.trainer._objectives.objective import Objective
    from stageloom.trainer._train.callback import Callback, TrainerState
    from stageloom.trainer._train.configs.load import load_config
    from stageloom.trainer._train.trainer import Trainer

__all__ = ["Callback", "Objective", "Trainer", "TrainerState", "load_config"]
_HOMES = {"Objective": "_objectives.objective", "Trainer": "_train.trainer", "load_config": "_train.configs.load"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, '_train.callback')}"), name)
