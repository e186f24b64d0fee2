"""What an optimizer keeps for a parameter, known before it has made any of it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._optimizer.rules import rule_of

#: bitsandbytes has one scale for so many consecutive values.
BLOCK = 256
SGD_MOMENTUM, MUON_MOMENTUM = 0.9, 0.95


def sgd_momentum(config: OptimizerConfig) -> float:
    return SGD_MOMENTUM if config.momentum is None else config.momentum


def state_fields(config: OptimizerConfig, parameter: Tensor) -> dict[str, Tensor]:
    """On the meta device, under the library's own names. An optimizer of the user's is taken to be like AdamW."""
    if config.name == "sgd":
        return _fields(parameter, {"method": "sgd", "momentum": sgd_momentum(config)})
    return _fields(parameter, {"method": rule_of(parameter).method, "amsgrad": config.amsgrad})


def state_of(optimizer: torch.optim.Optimizer, parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Zeros at first. A resumed run may have other fields than it saved, as when amsgrad is turned on."""
    state: dict[str, Tensor] = optimizer.state[parameter]
    if state.keys() != set(names := _names(group)):
        fields = _fields(parameter, group)
        for name in state.keys() - names:
            del state[name]
        for name, like in ((name, like) for name, like in fields.items() if name not in state):
            if name == "step":
                state[name] = torch.zeros_like(like, device=parameter.device if group.get("fused") else "cpu")
            elif like.shape == parameter.shape:
                state[name] = torch.zeros_like(parameter, dtype=like.dtype)
            else:
                state[name] = torch.zeros_like(like, device=parameter.device)
    return state


def _names(group: Mapping[str, Any]) -> tuple[str, ...]:
    match group.get("method"):
        case "8bit":
            return "step", "state1", "state2", "absmax1", "absmax2"
        case "sgd" if not group["momentum"]:
            return ()
        case "sgd" | "muon":
            return ("momentum_buffer",)
    return "step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]


def _fields(parameter: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """A field of the parameter's shape is split as it is. Any other is whole on every rank."""
    wide = torch.promote_types(parameter.dtype, torch.float32)
    scales, codes = ((-(-parameter.numel() // BLOCK),), torch.float32), (parameter.shape, torch.uint8)
    forms = {"step": ((), torch.float32), "state1": codes, "state2": codes, "absmax1": scales, "absmax2": scales}
    found = ((name, *forms.get(name, (parameter.shape, wide))) for name in _names(group))
    return {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape, dtype in found}
