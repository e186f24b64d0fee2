"""Multipliers on a module's input or output. They are numbers on the module, so they follow it through any copy."""

from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.mup._layouts import TORCH_LAYERS, TRANSPOSED_CONVOLUTIONS
from stageloom.mup._readout import MuReadout

_INPUT, _OUTPUT = "mup_input_multiplier", "mup_output_multiplier"


def readout_multiplier(module: nn.Module) -> float:
    """What multiplies this module's input, or 1. For a fused loss, which reads the weight and never calls it."""
    return module._multiplier() if isinstance(module, MuReadout) else float(vars(module).get(_INPUT, 1.0))


def multiply_input(module: nn.Module, value: float) -> None:
    if isinstance(module, MuReadout):
        module._width_multiplier, module._is_scaled = value, True
    elif _INPUT in vars(module):
        setattr(module, _INPUT, value)
    elif value != 1:
        setattr(module, _INPUT, value)
        plain = (kind.forward for kind in TORCH_LAYERS if kind not in TRANSPOSED_CONVOLUTIONS)
        if type(module).forward in plain:
            module.register_forward_pre_hook(_scale_only_input)
        else:
            module.register_forward_pre_hook(_scale_first_input, with_kwargs=True)


def multiply_output(module: nn.Module, value: float) -> None:
    if _OUTPUT in vars(module):
        setattr(module, _OUTPUT, value)
    elif value != 1:
        setattr(module, _OUTPUT, value)
        module.register_forward_hook(_scale_output)


def clear(module: nn.Module) -> None:
    """What an earlier scaling left."""
    for name in (_INPUT, _OUTPUT):
        if name in vars(module):
            setattr(module, name, 1.0)


# TorchScript compiles this hook, and wants the module unannotated.
def _scale_only_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():  # noqa: SIM102
        if not len(inputs):
            raise UsageError("pass a readout's input by position, so that its multiplier can be applied")
    return (inputs[0] * module.mup_input_multiplier,)


def _scale_first_input(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (args[0] * module.mup_input_multiplier, *args[1:]), kwargs
    key = next(key for key, value in kwargs.items() if isinstance(value, Tensor) and key not in ("weight", "bias"))
    return args, {**kwargs, key: kwargs[key] * module.mup_input_multiplier}


def _scale_output(module: Any, _: object, output: Any) -> Any:
    value = module.mup_output_multiplier
    if isinstance(output, Tensor):
        return output * value
    if not isinstance(output, tuple | list) or not isinstance(output[0], Tensor):
        raise UsageError(f"a residual branch must return a tensor first, and {type(module).__name__} does not")
    first, *rest = output
    # Megatron returns a layer's bias beside its output, to be added later.
    if rest and isinstance(rest[0], Tensor) and rest[0].shape == first.shape[-1:]:
        rest[0] = rest[0] * value
    return getattr(type(output), "_make", type(output))([first * value, *rest])
