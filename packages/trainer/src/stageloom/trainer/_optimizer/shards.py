"""AdamW for DTensors. torch's own takes seconds to work out that no rank needs another's share."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW
from torch.optim.adamw import adamw

from stageloom.trainer._distributed.shards import local

_OPTIONS = ("lr", "weight_decay", "eps", "amsgrad", "maximize", "foreach", "fused")


class ShardAdamW(AdamW):
    """The same state and the same kernels, run on this rank's own memory."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if updated := [parameter for parameter in group["params"] if parameter.grad is not None]:
                states = [self._state_of(parameter, group) for parameter in updated]
                adamw(
                    [local(parameter) for parameter in updated],
                    [local(parameter.grad) for parameter in updated],
                    [local(state["exp_avg"]) for state in states],
                    [local(state["exp_avg_sq"]) for state in states],
                    [],
                    [state["step"] for state in states],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    **{name: group[name] for name in _OPTIONS},
                )
        return loss

    def _state_of(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device if group["fused"] else "cpu")
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return state
