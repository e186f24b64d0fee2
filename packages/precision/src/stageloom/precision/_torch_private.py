"""Every private part of torch that this package leans on. `test_torch_private.py` fails if one changes."""

from typing import Any

import torch
from torch import Tensor


def version(tensor: Tensor) -> int | None:
    """A number that grows with each in-place operation on the tensor. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def traced_writes(tensor: Tensor) -> tuple[bool, bool]:
    """For torch.compile, which hides versions: whether the graph so far writes to a tensor, and whether it made it."""
    from torch._dynamo.comptime import comptime

    comptime(_look)
    written, is_made = _seen()
    return written, is_made


def is_same(first: object, second: object) -> bool:
    """`first is second`, which torch.compile refuses for some containers."""
    if not torch.compiler.is_compiling() or (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first is second
    if type(first) in (bool, int, float, str):
        return type(first) is type(second) and first == second
    from torch._dynamo.comptime import comptime

    comptime(_compare)
    return bool(_seen())


#: What `comptime` calls runs while the graph is traced, and can return nothing.
_looks: list[Any] = []


def _look(context: Any) -> None:
    tensor = context.get_local("tensor")
    _looks.append((tensor.as_fake()._version > 0, tensor.as_proxy().node.op != "placeholder"))


def _compare(context: Any) -> None:
    first, second = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
        for name in ("first", "second")
    )
    _looks.append(first is second or (first.source is not None and first.source == second.source))


def _seen() -> Any:
    return _looks.pop()


# As `torch.compiler.assume_constant_result` does, which would import the compiler.
vars(_seen)["_dynamo_marked_constant"] = True


def innermost_mode() -> object:
    """The `TorchFunctionMode` that was entered last, or None."""
    return torch.overrides._get_current_function_mode()
