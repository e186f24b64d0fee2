"""Finds the first module whose numbers do not fit in 16 bits."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.precision._dtypes import dtype_name, is_half, parse_dtype
from stageloom.precision._nests import floats_in
from stageloom.precision._rule import rule_of

# A few tiny values are normal, as after a softmax. It is a fault when rounding takes this share of their sum.
_LOST = 0.1
Role = Literal["input", "parameter", "output", "gradient"]


@dataclass(frozen=True)
class RangeFault:
    """Prints as a sentence that names the fix. `gradient` is that of the module's output."""

    module: str
    kind: Literal["overflow", "underflow"]
    tensor: Role
    largest: float
    dtype: torch.dtype

    def __str__(self) -> str:
        if self.tensor == "gradient":
            fix = f"{'Lower' if self.kind == 'overflow' else 'Raise'} the loss scale."
        else:
            fix = "Add it to keep_fp32, with what follows it until the values are in range."
        return (
            f"{self.module or 'The model'}: its {self.tensor} {self.kind}s {dtype_name(self.dtype)} "
            f"(largest magnitude {self.largest:.3g}). {fix}"
        )


def find_range_fault(
    model: nn.Module, run: Callable[[], object], *, dtype: str | torch.dtype = "fp16"
) -> RangeFault | None:
    """Call `run`, and return the first place in it where a module's numbers do not fit in `dtype`, or None.

    `run` calls the model, and its backward too if gradients are to be checked. Islands are passed over. A model in
    fp32 shows both kinds of fault. One in 16 bits shows only overflow, since what has underflowed is gone.
    """
    watch = _Watch(parse_dtype(dtype, "dtype"))
    if not callable(run):
        raise UsageError("run must be a function that calls the model, such as lambda: model(x)")
    with watch.hooks:
        for path, module in model.named_modules():
            rule = rule_of(module)
            if not (rule and rule.is_island and not is_half(rule.dtype)):
                watch.attach(path, module)
        run()
    if not watch.calls:
        raise UsageError("run did not call the model or any module of it that is outside an island")
    return watch.fault


class _Watch:
    """Looks for the first value that is out of a dtype's range."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.hooks = ExitStack()
        self.fault: RangeFault | None = None
        self.calls = 0

    def attach(self, path: str, module: nn.Module) -> None:
        self.hooks.enter_context(module.register_forward_pre_hook(partial(self._before, path), prepend=True))
        self.hooks.enter_context(module.register_forward_hook(partial(self._after, path)))

    def _before(self, path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.calls += 1
        parameters = list(module.parameters(recurse=False))
        # Only a layer's activation: a container's input may be bound for an island, and a mask is infinite on purpose.
        for tensor in floats_in(args)[:1] if parameters else ():
            self._check(path, "input", tensor)
        for parameter in floats_in(parameters):
            self._check(path, "parameter", parameter)

    def _after(self, path: str, module: nn.Module, args: tuple[Any, ...], output: object) -> None:
        rule = rule_of(module)
        for tensor in floats_in(output):
            # Under a policy, what is still in fp32 here has come from an island or a table, and is not rounded.
            if not (rule and is_half(rule.dtype) and not is_half(tensor.dtype) and tensor.isfinite().all()):
                self._check(path, "output", tensor)
                if tensor.requires_grad:
                    self.hooks.enter_context(tensor.register_hook(partial(self._check, path, "gradient")))

    def _check(self, path: str, role: Role, tensor: Tensor | None) -> None:
        if self.fault or tensor is None or tensor.layout is not torch.strided or not tensor.numel():
            return
        exact = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).abs()
        rounded = exact.to(self._dtype)
        if not rounded.isfinite().all():
            self.fault = RangeFault(path, "overflow", role, float(exact.max()), self._dtype)
        elif (exact - rounded).abs().sum() > _LOST * exact.sum():
            self.fault = RangeFault(path, "underflow", role, float(exact.max()), self._dtype)
