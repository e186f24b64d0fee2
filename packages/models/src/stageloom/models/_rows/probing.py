"""Showing that two functions compute the same, and giving one module another forward."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, update_wrapper
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core._internal import one_thread

Forward = Callable[..., Any]
#: Small inputs show an epsilon, and large ones a clamp.
SCALES = (1e-3, 1.0, 1e4)
# transformers computes parts of a float64 model in fp32.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-5, 0.05


@contextmanager
def on_the_side() -> Iterator[None]:
    """On the host and from a fixed seed, so that every rank finds the same, and the caller's state is untouched."""
    with (
        torch.inference_mode(False),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        one_thread(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def is_near(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def agree(own: Forward, ours: Forward, inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()) -> bool:
    """In the output, and in the gradient of each input and weight that requires one. Drawing a number disagrees."""
    leaves = [each for each in (*inputs, *weights) if each.requires_grad]
    state, tolerance = torch.get_rng_state(), _TOLERANCE if inputs[0].itemsize > 2 else _TOLERANCE_IN_16_BITS
    try:
        expected, found = (function(*(each.clone() for each in inputs)) for function in (own, ours))
        if not torch.equal(state, torch.get_rng_state()) or not is_near(found, expected, tolerance):
            return False
        direction = torch.randn_like(expected)
        gradients = (torch.autograd.grad(each, leaves, direction) if leaves else () for each in (found, expected))
        return all(map(is_near, *gradients))
    except Exception:  # Whatever cannot run on these inputs is not the function that we took it for.
        return False


def sample(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.float64) * scale).requires_grad_()


def stand_in(module: nn.Module, parts: Mapping[str, nn.Module | nn.Parameter]) -> Any:
    """A copy in training mode with these children and parameters, whose own are left where they are."""
    memo: dict[int, Any] = {id(getattr(module, name)): part for name, part in parts.items()}
    shared = [*module.parameters(), *module.buffers(), getattr(module, "config", None)]
    return copy.deepcopy(module, {id(each): each for each in shared} | memo).train()


def settings_of(module: nn.Module) -> Hashable:
    """Modules that are equal in this compute the same function of their weights."""
    values = {name: value for name, value in vars(module).items() if name != "layer_idx" and not name.startswith("_")}
    plain = [(name, id(value) if name == "config" else repr(value)) for name, value in values.items()]
    shapes = [(name, weight.shape) for name, weight in module.named_parameters(recurse=False)]
    return type(module), *plain, *shapes, *((name, settings_of(child)) for name, child in module.named_children())


def set_forward(module: nn.Module, forward: Forward) -> None:
    """By subclassing, so that a precision pattern such as LlamaRMSNorm still matches."""
    kind: type = type(module)
    module.__class__ = _subclass(kind, forward)


@cache
def _subclass(kind: type, forward: Forward) -> type:
    return type(kind.__name__, (kind,), {"forward": forward})


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that its code mentions."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def global_of(function: Any, name: str) -> Any:
    return inspect.unwrap(function).__globals__[name]


def with_global(function: Any, name: str, value: object) -> Forward:
    """A copy of a function, and of its decorators, for which one global is another. Its module is not changed."""
    scope, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        changed = CellType(with_global(inner, name, value))
        cells = tuple(changed if cell.cell_contents is inner else cell for cell in cells or ())
    else:
        scope = scope | {name: value}
    made = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(made, function)
