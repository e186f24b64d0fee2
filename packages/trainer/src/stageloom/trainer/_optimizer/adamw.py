"""AdamW and SGD for DTensors. torch's own take seconds to work out that no rank needs another's share."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from stageloom.trainer._distributed.shards import local
from stageloom.trainer._optimizer.state import state_of

_ADAMW_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "foreach", "fused")
_SGD_OPTIONS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")


class ShardAdamW(AdamW):
    """The same state and the same kernels, run on this rank's own memory. A subclass takes groups with a "method"."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in (group for group in self.param_groups if not group.get("method")):
            if updated := [parameter for parameter in group["params"] if parameter.grad is not None]:
                states = [state_of(self, parameter, group) for parameter in updated]
                adamw(
                    [local(parameter) for parameter in updated],
                    [local(parameter.grad) for parameter in updated],
                    [local(state["exp_avg"]) for state in states],
                    [local(state["exp_avg_sq"]) for state in states],
                    [local(state["max_exp_avg_sq"]) for state in states if group["amsgrad"]],
                    [state["step"] for state in states],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    **{name: group[name] for name in _ADAMW_OPTIONS},
                )
        self.update_others()
        return loss

    def others(self) -> list[tuple[Tensor, dict[str, Any]]]:
        """The parameters that AdamW leaves, with their groups, in an order that all of a stage's ranks share."""
        return [(each, group) for group in self.param_groups if group.get("method") for each in group["params"]]

    def update_others(self) -> None:
        """For a subclass."""


class ShardSGD(SGD):
    """The same for SGD. Without dampening, a momentum that starts at zero is torch's."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if updated := [parameter for parameter in group["params"] if parameter.grad is not None]:
                states = [state_of(self, parameter, group) for parameter in updated]
                sgd(
                    [local(parameter) for parameter in updated],
                    [local(parameter.grad) for parameter in updated],
                    [local(state["momentum_buffer"]) if state else None for state in states],
                    **{name: group[name] for name in _SGD_OPTIONS},
                )
        return loss
