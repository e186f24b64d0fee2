"""All that needs private parts of torch or transformers: a module's own tensors and hooks, and initial values."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from stageloom.core import UsageError
from stageloom.models._nested import leaves

_SLOTS = ("_parameters", "_buffers", "_non_persistent_buffers_set")


class _Shared:
    """A reference that a copy of a block does not follow."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, _: object) -> Self:
        return self


class OwnTensors(nn.Module):
    """The parameters and buffers of a module that is around the layers, and so cannot be in a block itself."""

    def __init__(self, owner: nn.Module, path: str) -> None:
        super().__init__()
        self.path, self._owner = path, _Shared(owner)
        vars(self).update({slots: vars(owner)[slots] for slots in _SLOTS})

    def as_owner(self) -> nn.Module:
        """With these tensors, for code that goes by a module's class."""
        owner: nn.Module = copy.copy(self._owner.value)
        vars(owner).update({slots: vars(self)[slots] for slots in _SLOTS})
        return owner


def forward_hooks(module: nn.Module) -> set[int]:
    """The ids of those on it and within it."""
    return {key for each in module.modules() for key in (*each._forward_pre_hooks, *each._forward_hooks)}


def output_collectors(module: nn.Module) -> list[Any]:
    """The hooks through which transformers gathers `hidden_states`, from which a projector may take its input."""
    hooks = module._forward_hooks.values()
    return [hook for hook in hooks if getattr(hook, "__module__", None) == "transformers.utils.output_capturing"]


def strip_hooks(module: nn.Module) -> nn.Module:
    for each in module.modules():
        each._forward_pre_hooks.clear()
        each._forward_hooks.clear()
        each._compiled_call_impl = None
        vars(each).pop("forward", None)
    return module


def child_slots(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    vars(module)["_modules"] = children


def must_be_whole(layer: nn.Module) -> bool:
    """Whether it is compiled, runs twice, or has a hook that reads the gradients at both its ends."""
    has_hooks = bool(layer._backward_hooks or layer._backward_pre_hooks)
    return has_hooks or layer._compiled_call_impl is not None or getattr(layer, "gradient_checkpointing", False) is True


def is_plain(layer: nn.Module) -> bool:
    """Whether a call of it is only its class's forward."""
    return not (layer._forward_pre_hooks or layer._forward_hooks or "forward" in vars(layer) or must_be_whole(layer))


class _Touching(TorchFunctionMode):
    """Notes any use of a tensor."""

    has_touched = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_touched |= any(isinstance(leaf, Tensor) for leaf in leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))


def fills_its_children(model: nn.Module, path: str) -> bool:
    """Whether a layer on the meta device has initial values that are set from the layer, and not from its parts."""
    layer = model.get_submodule(path)
    if not all(is_meta := [each.is_meta for each in (*layer.parameters(), *layer.buffers())]):
        return any(is_meta)  # Trying would change those that have values.
    touching = _Touching()
    with touching:
        _owner(model, path)._init_weights(layer)
    return touching.has_touched


def _owner(model: nn.Module, path: str) -> PreTrainedModel:
    """The innermost model around a module."""
    parts = path.split(".")
    around = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    return next(each for each in around if isinstance(each, PreTrainedModel))


class _Reset:
    """Stands in for `reset_parameters`. Unlike a closure, it follows its module through deepcopy."""

    def __init__(self, module: nn.Module, model: PreTrainedModel) -> None:
        self._module, self._model = module, _Shared(model)

    def __call__(self) -> None:
        module = self._module
        self._model.value._init_weights(module.as_owner() if isinstance(module, OwnTensors) else module)


def _reset_adapters(layer: Any, configs: dict[str, Any]) -> None:
    """transformers would draw both halves, so that a new adapter changed the model."""
    for name, config in configs.items():
        start = getattr(config, "init_lora_weights", None)
        if config.peft_type != "LORA" or start not in (True, False, "gaussian") or config.use_dora:
            raise UsageError(
                f"the adapter {name!r} is on the meta device, and only plain LoRA can be given its initial values "
                "there. Pass Pipeline(initialize=...), or add it to a model that has its weights."
            )
        layer.reset_lora_parameters(name, start)


def initialize_as_transformers(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """A Pipeline fills a meta module through its `reset_parameters`, which transformers' modules lack."""
    paths = {module: path for path, module in model.named_modules()}
    configs: Any = next((vars(each)["peft_config"] for each in model.modules() if "peft_config" in vars(each)), {})
    for module in nn.ModuleList(blocks).modules():
        path = module.path if isinstance(module, OwnTensors) else paths.get(module)
        if path is not None and any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            vars(module)["reset_parameters"] = _Reset(module, _owner(model, path))
            added = (each for name, each in module.named_parameters() if "base_layer." not in name)
            if "base_layer" in dict(module.named_children()) and any(each.is_meta for each in added):
                vars(module)["reset_parameters"] = partial(_reset_adapters, module, configs)
