"""Splits an optimizer's parameter groups by how their parameters scale."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stageloom.core import UsageError
from stageloom.mup._rules import Factors, ParameterScale, factors, suits_muon

Group = dict[str, Any]
Scales = Mapping[Tensor, tuple[str, ParameterScale]]

#: A group's learning rate over that of the group that it was split from, and that group's number, rate and names.
LR_SCALE, SOURCE = "mup_lr_scale", "mup_source"
#: torch's own, for what is not given.
DEFAULT_DECAY = {"adam": 0.0, "adamw": 0.01, "sgd": 0.0, "muon": 0.1}
DEFAULT_EPS = 1e-8
# Schedulers and Megatron keep further rates in a group.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


@dataclass(frozen=True)
class Splitter:
    """The rules by which groups are split."""

    optimizer: str
    alpha: float
    scale_weight_decay: bool
    scale_eps: bool

    def __post_init__(self) -> None:
        if self.scale_eps and self.optimizer in ("sgd", "muon"):
            raise UsageError(f"scale_eps is for Adam's epsilon, which {self.optimizer} does not have")

    def split(self, group: Group, source: int, scales: Scales) -> list[Group]:
        if LR_SCALE in group:
            raise UsageError("these groups have been scaled already, and would be scaled twice; pass the plain ones")
        if group.get("lr") is None:
            raise UsageError("muP scales the learning rate, so it needs one: pass lr=, or give each group its own")
        members: dict[Factors, list[int]] = {}
        for index, tensor in enumerate(group["params"]):
            members.setdefault(self._factors(tensor, group, scales), []).append(index)
        # Separate calls number their groups alike.
        names = zlib.crc32(" ".join(scales[tensor][0] for tensor in group["params"]).encode())
        label = {SOURCE: f"{source} at {float(group['lr']):g} of {names:08x}"}
        return [self._part(group, found, indices) | label for found, indices in members.items()]

    def _factors(self, tensor: Tensor, group: Group, scales: Scales) -> Factors:
        if tensor not in scales:
            raise UsageError(
                f"a parameter of shape {tuple(tensor.shape)} is not the model's, so muP has no rule for it. "
                "Sharding and to_empty() replace parameters: make the groups after them."
            )
        name, scale = scales[tensor]
        # torch's Muon takes no stack of experts, but another may.
        is_stack = scale.role == "hidden" and scale.stacked and len(scale.shape) == 3
        if self.optimizer == "muon" and not (suits_muon(scale) or is_stack):
            raise UsageError(f"Muon is for hidden matrices, and {name} is not one; leave it to AdamW")
        lr, decay, eps = factors(scale, self.optimizer, self.alpha, group.get("adjust_lr_fn"))
        return Factors(lr, decay if self.scale_weight_decay else 1.0, eps if self.scale_eps else 1.0)

    def _part(self, group: Group, found: Factors, indices: list[int]) -> Group:
        # Never in place: a rate may be a tensor, which every group would then share.
        part = group | {key: group[key] * found.lr for key in _RATES if group.get(key) is not None}
        part |= {key: [group[key][index] for index in indices] for key in ("params", "param_names") if key in group}
        part["weight_decay"] = group.get("weight_decay", DEFAULT_DECAY[self.optimizer]) * found.weight_decay
        if self.scale_eps:
            part["eps"] = group.get("eps", DEFAULT_EPS) * found.eps
        return part | {LR_SCALE: found.lr}


def as_groups(params: Iterable[Any]) -> list[Group]:
    """Whatever torch's optimizers take: tensors, pairs of a name and a tensor, or groups of either."""
    items: list[Any] = [params] if isinstance(params, Tensor | dict) else list(params)
    groups = items if all(isinstance(item, dict) for item in items) else [{"params": items}]
    return [_listed(group) for group in groups]


def _listed(group: Group) -> Group:
    given = group.get("params", [None])
    items = [given] if isinstance(given, Tensor) else list(given)
    tensors = [item[1] if isinstance(item, tuple) and len(item) == 2 else item for item in items]
    if not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise UsageError("params must hold parameters, named parameters, or groups with those under 'params'")
    names = {"param_names": [item[0] for item in items]} if items and isinstance(items[0], tuple) else {}
    return {**group, "params": tensors, **names}
