"""From the `optimizer` section to a torch optimizer over master weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import SGD, AdamW, Optimizer

from stageloom.core import UsageError, get_backend
from stageloom.precision import MasterWeights
from stageloom.trainer._hub import import_bitsandbytes
from stageloom.trainer._optimizer.adamw import ShardAdamW, ShardSGD
from stageloom.trainer._optimizer.adamw_8bit import AdamW8bit
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._optimizer.muon import Muon
from stageloom.trainer._optimizer.rules import Rule, rule_of
from stageloom.trainer._optimizer.state import MUON_MOMENTUM, sgd_momentum
from stageloom.trainer._user_code import blaming, import_named

Groups = list[dict[str, Any]]


def build_optimizer(
    config: OptimizerConfig,
    parameters: Iterable[Tensor],
    regroup: Callable[[Groups], Groups] = list,
    stage: Callable[[], dist.ProcessGroup | None] = lambda: None,
) -> MasterWeights:
    """`regroup` may divide a built-in optimizer's groups further, as muP does.

    `stage` gives the ranks that hold the same blocks as this one, for an optimizer that shares out its work.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not config.is_built_in:
        return _users_own(config, trained)
    groups = regroup(_groups(config, trained))
    if config.name == "sgd":
        return MasterWeights(ShardSGD(groups, config.peak, sgd_momentum(config), nesterov=bool(config.nesterov)))
    options = {"lr": config.peak, "betas": (config.beta1, config.beta2), "amsgrad": config.amsgrad}
    options |= get_backend().adamw_options()
    if config.name == "adamw":
        is_plain = not (config.amsgrad or any(isinstance(parameter, DTensor) for parameter in trained))
        return MasterWeights((AdamW if is_plain else ShardAdamW)(groups, **options))  # type: ignore[arg-type]
    if config.name == "muon":
        return MasterWeights(Muon(groups, stage(), **options))
    return MasterWeights(AdamW8bit(groups, stage(), **options))


def _groups(config: OptimizerConfig, trained: list[Tensor]) -> Groups:
    """Matrices decay, and the norms' gains do not."""
    shared = {"lr": config.peak} | ({"method": "sgd"} if config.name == "sgd" else {"eps": config.eps})
    usual = [
        {"params": [each for each in trained if each.ndim >= 2], "weight_decay": config.weight_decay, **shared},
        {"params": [each for each in trained if each.ndim < 2], "weight_decay": 0.0, **shared},
    ]
    groups = _by_rule(usual)
    for group in (group for group in groups if group.get("method") == "muon"):
        group["lr"] *= config.muon_lr_scale
        group["momentum"] = MUON_MOMENTUM if config.momentum is None else config.momentum
        group |= {
            "nesterov": config.nesterov is not False,
            "ns_steps": config.ns_steps,
            "adjust_lr_fn": config.adjust_lr,
        }
    return groups


def _by_rule(groups: Groups) -> Groups:
    split = []
    for group in groups:
        members = defaultdict(list)
        for index, parameter in enumerate(group["params"]):
            members[rule_of(parameter)].append(index)
        if members.keys() <= {Rule()}:
            split.append(group)
            continue
        for rule, indices in members.items():
            own = {key: [group[key][at] for at in indices] for key in ("params", "param_names") if key in group}
            changes = {
                "lr": None if rule.lr_scale == 1 else (group.get("lr") or 0) * rule.lr_scale,
                "weight_decay": rule.weight_decay,
                "method": rule.method or None,
            }
            split.append(group | own | {key: value for key, value in changes.items() if value is not None})
    return split


def _users_own(config: OptimizerConfig, trained: list[Tensor]) -> MasterWeights:
    if not trained:  # A rank may hold only frozen blocks, and torch refuses an empty list.
        return MasterWeights(SGD([{"params": []}], lr=0))
    with blaming(what := f"optimizer.name={config.name}"):
        if config.name.startswith(("bitsandbytes.", "bitsandbytes:")):
            import_bitsandbytes()
        build = config.given or import_named(config.name, "optimizer.name")
        optimizer = build(trained, **({} if config.lr is None else {"lr": config.lr}) | config.args)
    if not isinstance(optimizer, Optimizer):
        raise UsageError(f"{what} must give a torch optimizer, not a {type(optimizer).__name__}")
    if type(optimizer).__module__.startswith("bitsandbytes.") and any(isinstance(each, DTensor) for each in trained):
        raise UsageError(
            f"{what} cannot update weights that are split or sharded. Use optimizer.name=adamw-8bit, which can, or "
            "parallel.tensor=1, parallel.expert=1 and parallel.shard=none."
        )
    if {id(each) for group in optimizer.param_groups for each in group["params"]} != set(map(id, trained)):
        raise UsageError(
            f"{what} must optimise just the parameters that it is given, which are one rank's. "
            "To leave one out, name it in optimizer.frozen."
        )
    for key, option in (("lr_scales", "lr"), ("weight_decays", "weight_decay")):
        if getattr(config, key) and any(group.get(option) is None for group in optimizer.param_groups):
            raise UsageError(f"optimizer.{key} sets `{option}` in the optimizer's groups, and {what} has none")
    optimizer.param_groups[:] = _by_rule(optimizer.param_groups)
    return optimizer if isinstance(optimizer, MasterWeights) else MasterWeights(optimizer)


def class_name(optimizer: MasterWeights) -> str | None:
    """Of the optimizer that it wraps. None on a rank that trains nothing."""
    kind = type(vars(optimizer)["_optimizer"])
    return kind.__name__.removeprefix("Shard") if optimizer.pairs() else None
