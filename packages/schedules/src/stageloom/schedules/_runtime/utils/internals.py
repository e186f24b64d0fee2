"""Every private part of torch that the runtime leans on. `test_internals.py` fails if one changes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, Function
from torch.autograd.graph import GradientEdge, Node, _engine_run_backward
from torch.nn.utils import clip_grad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

#: Inside it, operations on a tensor subclass skip its `__torch_function__`.
plain_tensors = torch._C.DisableTorchFunctionSubclass

#: Inside it, no dispatch mode sees the operators.
without_dispatch_modes: Callable[[], AbstractContextManager[object]] = _disable_current_modes

#: Whether `vmap` or another `torch.func` transform is running.
is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active

#: False during `autograd.grad` and `backward(inputs=...)`, which want gradients returned and not accumulated.
is_accumulating: Callable[[], bool] = torch.autograd._is_checkpoint_valid

#: The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr

#: The classes of two autograd nodes: the one at a leaf, and the one that keeps a `run_function` to call again.
AccumulateGrad: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined, unused-ignore]
ReentrantCheckpoint: type = CheckpointFunction._backward_cls  # type: ignore[attr-defined, unused-ignore]


def direct_apply(function: type[Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which only serves `torch.func` and costs as much as a product."""
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply


def run_backward(roots: Sequence[Tensor | GradientEdge], gradients: Sequence[Tensor]) -> None:
    """`torch.autograd.backward` without its Python checks, which the engine makes again."""
    _engine_run_backward(tuple(roots), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


def version(tensor: Tensor) -> int:
    """A number that grows with each in-place operation on the tensor or on a view of it."""
    return 0 if tensor.is_inference() else tensor._version


def is_virtual_zero(tensor: Tensor) -> bool:
    """Whether it is zeros that have no memory, as the gradient of `sgn` is."""
    return tensor._is_zerotensor()


def base(tensor: Tensor) -> Tensor:
    """The tensor that autograd regards this one as a view of, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def storage_users(tensor: Tensor) -> int:
    """How many tensors have this one's memory. torch also counts the storage's own Python object."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1


def shares_storage(tensor: Tensor) -> bool:
    return storage_users(tensor) > 1


def holders(tensor: Tensor) -> int:
    """Falls back once C++ has let go of this very tensor, and then of its Python object."""
    return int(tensor._use_count()) + sys.getrefcount(tensor)  # type: ignore[attr-defined, unused-ignore]


def own_gradient(tensor: Tensor) -> Tensor | None:
    """Past a subclass's `grad`, which may refuse."""
    gradient: Tensor | None = vars(torch._C.TensorBase)["grad"].__get__(tensor)
    return gradient


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_custom(node: object) -> bool:
    """Whether an autograd node runs a user's own backward."""
    return isinstance(node, BackwardCFunction)


def function_of(node: Any) -> type[Function] | None:
    """The `autograd.Function` that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


def is_older(node: Any, other: Any) -> bool:
    return bool(node._sequence_nr() < other._sequence_nr())


def nodes_since(roots: Iterable[Node | None], number: int) -> list[Node]:
    """Those that a backward from the roots would run, of the nodes from this number on."""
    nodes = [node for node in dict.fromkeys(roots) if node is not None and node._sequence_nr() >= number]
    seen = {None, *nodes}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen and child is not None and child._sequence_nr() >= number:
                seen.add(child)
                nodes.append(child)
    return nodes


def saved(node: Any, name: str) -> Any:
    """An argument that one of torch's nodes has kept. It shows a negative number as an unsigned one."""
    value = getattr(node, f"_saved_{name}")
    return tuple(map(_signed, value)) if type(value) is tuple else _signed(value)


def _signed(value: Any) -> Any:
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def output_metadata(node: Any) -> Sequence[Any]:
    """The `shape` and `dtype` of each output of the node's forward."""
    found: Sequence[Any] = node._input_metadata
    return found


def saved_places(node: Any) -> list[tuple[Any, Tensor]] | None:
    """Each tensor that the node has saved, after an object whose `register_hooks` replaces it.

    None if reading them would have an effect, as under a checkpoint's hooks, or they have been modified or freed.
    """
    found = []
    kind: type = type(node)
    try:
        for raw, name in _saved_names(kind):
            places = getattr(node, raw)
            if type(places) is not tuple:
                if places.unpack_hook is not None:
                    return None
                found.append((places, getattr(node, name)))
            elif getattr(function_of(node), "clear_saved_tensors_on_access", False):
                return None
            elif all(place.unpack_hook is None for place in places):
                found += zip(places, getattr(node, name), strict=True)
            else:
                return None
    except RuntimeError:
        return None
    return [pair for pair in found if pair[1] is not None] if found else found


@cache
def _saved_names(kind: type) -> list[tuple[str, str]]:
    if issubclass(kind, BackwardCFunction):
        return [("_raw_saved_tensors", "saved_tensors")]
    return [(name, name.removeprefix("_raw")) for name in dir(kind) if name.startswith("_raw_saved_")]


def has_function_modes() -> bool:
    return bool(torch._C._len_torch_function_stack())


def surroundings() -> tuple[int, int]:
    """How many dispatch modes are on, as in a selective checkpoint, and which backward is running, if any."""
    return torch._C._len_torch_dispatch_stack(), torch._C._current_graph_task_id()


def modes() -> tuple[int, int, bool]:
    """How many dispatch and function modes are on, and whether inference mode is."""
    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack(), torch.is_inference_mode_enabled()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`, by `torch.compile(module)`, or by `torch.compile` on its class's forward."""
    is_decorated = hasattr(getattr(type(module), "forward", None), "_torchdynamo_orig_callable")
    return is_decorated or module._compiled_call_impl is not None or "_orig_mod" in module._modules


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, unset ones included. Writing here runs no registration hook."""
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def with_buffers_of(module: nn.Module) -> nn.Module:
    """An empty module in which the other's own buffers show, also once they are replaced."""
    holder = nn.Module()
    holder._buffers, holder._non_persistent_buffers_set = module._buffers, module._non_persistent_buffers_set
    return holder


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own parameters. Writing here runs no registration hook."""
    return module._parameters


def shard_placement(dim: int, parts: int) -> Any:
    """DTensor's placement for a dimension of `parts` fused matrices, of which each rank has a share of every one."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return Shard(dim) if parts == 1 else _StridedShard(dim, split_factor=parts)


def library_of(group: Any, device: torch.device) -> Any:
    """The part of a process group that serves this device."""
    return group._get_backend(device)


def own_initializer(module: nn.Module) -> Callable[[], object] | None:
    """`reset_parameters`, which `nn.MultiheadAttention` spells with an underscore."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def before_clipping(check: Callable[[Any], Any]) -> None:
    """Pass the parameters of each call of torch's `clip_grad_norm_` through `check`.

    Callers may have imported the function already, so it is changed inside the wrapper that turns gradients off.
    """
    (cell,) = clip_grad.clip_grad_norm_.__closure__ or ()
    clip = cell.cell_contents

    def checked(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        # A trace would not follow the tensors' identities.
        run: Any = torch.compiler.disable(check) if torch.compiler.is_compiling() else check
        return clip(run(parameters), max_norm, *args, **kwargs)

    cell.cell_contents = checked


def module_of(parameters: Any) -> nn.Module | None:
    """The module whose `parameters()` gave this very generator, or the one that it draws from lazily."""
    if type(parameters) is filter:
        return module_of(parameters.__reduce__()[1][1])
    if not inspect.isgenerator(parameters):
        return None
    variables = inspect.getgeneratorlocals(parameters)
    # A generator expression keeps what it loops over as ".0".
    return (
        variables.get("self") if parameters.gi_code is nn.Module.parameters.__code__ else module_of(variables.get(".0"))
    )


def take_hooks(tensor: Tensor) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def give_hooks(tensor: Tensor, hooks: tuple[Any, Any]) -> None:
    """`swap_tensors` leaves a tensor's hooks listed on it, but attached to the data that it gave away."""
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]
