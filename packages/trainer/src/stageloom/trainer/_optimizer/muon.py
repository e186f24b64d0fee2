"""torch's Muon for matrices that are sharded, split or stacked, with AdamW for the other parameters."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stageloom.trainer._distributed.shards import local
from stageloom.trainer._optimizer.adamw import ShardAdamW
from stageloom.trainer._optimizer.exchange import Overlap, plan_rounds
from stageloom.trainer._optimizer.rules import whole_shape
from stageloom.trainer._optimizer.state import state_of

#: Keller Jordan's, which are torch's defaults.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


class Muon(ShardAdamW):
    """Each matrix is orthogonalised whole, once, by one of `ranks`. They all build this together, and step together."""

    def __init__(self, groups: list[dict[str, Any]], ranks: dist.ProcessGroup | None, **options: Any) -> None:
        super().__init__(groups, **options)
        matrices = {number: parameter for number, (parameter, _) in enumerate(self.others())}
        self._rounds = plan_rounds(matrices, ranks, lambda shape: shape[0] if len(shape) == 2 else 1, iteration_flops)

    def update_others(self) -> None:
        members = self.others()
        for parameter, group in members:
            if parameter.grad is not None:
                momentum = state_of(self, parameter, group)["momentum_buffer"]
                local(momentum).lerp_(local(parameter.grad), 1 - group["momentum"])

        def direction(overlap: Overlap) -> Tensor:
            parameter, group = members[overlap.part.tensor]
            if parameter.grad is None:  # The other ranks still wait for it.
                return torch.zeros_like(overlap.in_shard(parameter))
            momentum = overlap.in_shard(self.state[parameter]["momentum_buffer"])
            return overlap.in_shard(parameter.grad).lerp(momentum, group["momentum"]) if group["nesterov"] else momentum

        # The iteration is in bf16, so nothing is lost by sending that.
        for each in self._rounds:
            wholes = each.gather(direction, torch.bfloat16)
            for part, whole in wholes.items():
                wholes[part] = orthogonalize(whole, members[part.tensor][1]["ns_steps"])
            for overlap, update in each.scatter(wholes, torch.bfloat16):
                parameter, group = members[overlap.part.tensor]
                if parameter.grad is not None:
                    rate = group["lr"] * _rate_factor(parameter.shape, group["adjust_lr_fn"])
                    overlap.in_shard(parameter).mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Newton-Schulz on one matrix or on each of a stack, which it overwrites. It rounds where torch's Muon does."""
    is_tall, add_product = (
        matrices.shape[-2] > matrices.shape[-1],
        torch.addmm if matrices.dim() == 2 else torch.baddbmm,
    )
    wide = matrices.mT if is_tall else matrices
    wide.div_(torch.linalg.vector_norm(wide, dim=(-2, -1), keepdim=True).clamp(min=_LEAST_NORM))
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = add_product(wide, add_product(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), wide, beta=_LINEAR)
    return wide.mT if is_tall else wide


def iteration_flops(shape: Sequence[int]) -> float:
    """Of one step of the iteration."""
    short, long = sorted(shape[-2:])
    return math.prod(shape[:-2]) * 2.0 * short * short * (2 * long + short)


def as_dear_as_whole(group: dict[str, Any]) -> dict[str, Any]:
    """For timing a tensor rank's shares of matrices, which are cheaper than its share of the work on whole ones."""
    if group.get("method") != "muon":
        return group
    shapes = [(each.shape, whole_shape(each)) for each in group["params"]]
    due = sum(iteration_flops(whole) * own.numel() / whole.numel() for own, whole in shapes)
    return group | {"ns_steps": round(group["ns_steps"] * due / (sum(iteration_flops(own) for own, _ in shapes) or 1))}


def _rate_factor(shape: Sequence[int], rule: str) -> float:
    rows, columns = shape[-2:]
    return 0.2 * math.sqrt(max(rows, columns)) if rule == "match_rms_adamw" else math.sqrt(max(1, rows / columns))
