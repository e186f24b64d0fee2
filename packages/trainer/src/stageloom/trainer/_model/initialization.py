"""Gives one module's own tensors their values, from a checkpoint or from scratch."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.models._rows.probing import on_the_side
from stageloom.trainer._model.architecture import rebuilt
from stageloom.trainer._model.keys import StoredModel
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.own_values import fill, own_tensors
from stageloom.trainer._model.weights import WeightFiles

# Kept on the modules, since wrapping, LoRA and copying all change a module's name or identity.
_PATH, _STORED = "_untouched_path", "_stored_names"
_MEASURED = 0.02
#: A prime, so that the rows which repeat these values still differ.
_DRAWN = 262_139
_SMALL = 1 << 16


def is_pretrained(module: nn.Module) -> bool:
    return _STORED in vars(module)


class Initializer:
    """For `Pipeline(initialize=)`, which has seeded the generators from the module's name."""

    def __init__(self, model: Any, checkpoint: WeightFiles | None) -> None:
        self._kind, self._config = type(model), copy.deepcopy(model.config)
        self.stored = StoredModel(self._untouched, checkpoint) if checkpoint else None
        for path, module in model.named_modules():
            vars(module)[_PATH] = path
            names = {own: f"{path}.{own}".removeprefix(".") for own in own_tensors(module)}
            if stored := {own: name for own, name in names.items() if self.stored and name in self.stored}:
                vars(module)[_STORED] = stored

    @torch.no_grad()
    def __call__(self, name: str, module: nn.Module) -> None:
        stored, left = vars(module).get(_STORED, {}), {}
        for own, tensor in own_tensors(module).items():
            if self.stored and own in stored:
                _load(tensor, stored[own], self.stored)
            else:
                left[own] = tensor
        for own in self._draw(name, module, left):
            raise _no_rule(self._kind, f"{name}.{own}")

    @torch.no_grad()
    def randomly(self, name: str, module: nn.Module) -> None:
        """Values that are only good for measuring: matrices are drawn on the device, and nothing is read."""
        left = own_tensors(module)
        for own, parameter in module.named_parameters(recurse=False):
            if parameter.dim() > 1:
                _draw_quickly(left.pop(own))
        for own in self._draw(name, module, left):
            left[own].fill_(1)

    @cached_property
    def _untouched(self) -> Any:
        return rebuilt(self._kind, self._config)

    def _draw(self, name: str, module: nn.Module, tensors: dict[str, Tensor]) -> list[str]:
        return fill(self._untouched, vars(module).get(_PATH), name, module, tensors) if tensors else []


def initializer_for(model: Any, spec: ModelSpec) -> Initializer:
    """Call it on the untouched model, before anything wraps or renames a module."""
    return Initializer(model, spec.checkpoint)


@torch.no_grad()
def check_can_draw(model: Any, within: str) -> None:
    """Tries each kind of module at this path of an untouched model. Large matrices would take long, and have rules."""
    kinds = {
        (type(module), *own_tensors(module)): (path, module)
        for path, module in model.get_submodule(within).named_modules(prefix=within)
    }
    with on_the_side():
        for path, module in kinds.values():
            own = own_tensors(module).items()
            small = {name: torch.empty_like(each, device="cpu") for name, each in own if each.numel() <= _SMALL}
            for name in fill(model, path, path, module, small) if small else ():
                raise _no_rule(type(model), f"{path}.{name}")


def _no_rule(kind: type, name: str) -> UsageError:
    return UsageError(
        f"transformers has no rule for the initial values of {name}, so a {kind.__name__} cannot start from scratch, "
        "nor be given more layers. Start from weights that save_pretrained wrote."
    )


def _draw_quickly(tensor: Tensor) -> None:
    """On the host, drawing an embedding takes longer than measuring it."""
    first, *rest = tensor.view(-1).split(_DRAWN) if tensor.is_cpu and tensor.is_contiguous() else [tensor]
    drawn = first.uniform_(-_MEASURED, _MEASURED)
    for part in rest:
        part.copy_(drawn[: len(part)])


def _load(tensor: Tensor, name: str, stored: StoredModel) -> None:
    tensor.copy_(stored.read(name))
    # A buffer may hold an infinity on purpose, as a limit that is off.
    if isinstance(tensor, nn.Parameter) and tensor.numel() and not torch.stack(torch.aminmax(tensor)).isfinite().all():
        advice = " Use precision.dtype=bf16 if it overflows." if tensor.dtype is torch.float16 else ""
        raise UsageError(
            f"{stored.key(name)} in {stored.files.folder} has values that are not finite in {tensor.dtype}.{advice}"
        )
