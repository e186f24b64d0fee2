"""From the `optimizer` section to a torch optimizer over master weights."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from stageloom.core import UsageError, get_backend
from stageloom.precision import MasterWeights
from stageloom.trainer._optimizer.adamw import build_adamw, decay_groups
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._user_code import blaming, import_named

Groups = list[dict[str, Any]]


def build_optimizer(
    config: OptimizerConfig, parameters: Iterable[Tensor], regroup: Callable[[Groups], Groups] = list
) -> MasterWeights:
    """`regroup` may divide AdamW's groups further, as muP does."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if config.name == "adamw":
        return MasterWeights(build_adamw(regroup(decay_groups(trained, config)), config, get_backend()))
    if not trained:  # A rank may hold only frozen blocks, and torch refuses an empty list.
        return MasterWeights(SGD([{"params": []}], lr=0))
    with blaming(what := f"optimizer.name={config.name}"):
        build = config.given or import_named(config.name, "optimizer.name")
        optimizer = build(trained, **({} if config.lr is None else {"lr": config.lr}) | config.args)
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"{what} must give a torch optimizer, not a {type(optimizer).__name__}")
    if {id(each) for group in optimizer.param_groups for each in group["params"]} != set(map(id, trained)):
        raise UsageError(
            f"{what} must optimise just the parameters that it is given, which are one rank's. "
            "To leave one out, set its requires_grad to false in the model."
        )
    return optimizer if isinstance(optimizer, MasterWeights) else MasterWeights(optimizer)


def class_name(optimizer: MasterWeights) -> str | None:
    """Of the optimizer that it wraps. None on a rank that trains nothing."""
    kind = type(vars(optimizer)["_optimizer"])
    return kind.__name__.removeprefix("Shard") if optimizer.pairs() else None
