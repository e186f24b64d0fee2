"""Code on a share of the tokens must treat each token alone, so it gives the same when they come in another order.

The two orders run on one rank in a wide type, and so a difference counts that would pass for rounding in a step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stageloom.schedules._runtime.parallel.tensor_tokens import Tokens
from stageloom.schedules._runtime.utils import pytree

_REPEATS, _ROUNDINGS, _LEAST_TOLERANCE = 3, 32, 1e-11
#: A device may round the operands of these to TF32, depending on their sizes.
_PRODUCTS, _TF32 = ("linear", "matmul", "mm", "einsum", "conv"), 2.0**-10


class Reordered(TorchFunctionMode):
    """One unsplit forward of a block. As a mode, it notes the coarsest rounding of a share."""

    def __init__(self, usual: Reordered | None = None, dtype: torch.dtype | None = None, *, shuffles: bool = False):
        """With `usual`, shares are of `dtype`, and the modules that gather take and give what they did there."""
        super().__init__()
        self.usual, self.dtype, self.shuffles = usual, dtype, shuffles
        self.scattered: list[Tensor] = []
        self.gathered: list[Tensor] = []
        #: For each token of a share, its place in the row.
        self.order = torch.empty(0, device="cpu")
        self._sizes: set[int] = set()
        self._eps = torch.finfo(dtype).eps if dtype else 0.0

    def tokens(self, axis: Any, rows: int, length: int, whole: Iterable[Tensor]) -> Tokens:
        self.order = torch.arange(length, device="cpu")
        if self.shuffles:  # Some come twice, for code that reads their number, or takes their mean.
            drawn = torch.randperm(length + _REPEATS, generator=torch.Generator().manual_seed(0), device="cpu")
            self.order = drawn % length
            self._sizes = {len(drawn), rows * len(drawn)}
        return _AllTokens(self, axis, rows, length, whole)

    def differs_from(self, ordered: Reordered, again: Reordered, least_eps: float) -> bool:
        """`again` had other random numbers."""
        tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * max(self._eps, least_eps))
        for found, *both in zip(self.gathered, ordered.gathered, again.gathered, strict=True):
            expected, repeated = (each[:, self.order.to(each.device)].nan_to_num(0, 0, 0) for each in both)
            size, noise, gap = (
                float(each.abs().max()) if each.numel() else 0
                for each in (expected, repeated - expected, found.nan_to_num(0, 0, 0) - expected)
            )
            if gap > tolerance * size + _ROUNDINGS * noise:
                return True
        return False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point() and not self._sizes.isdisjoint(result.shape):
            # A table of positions may be made in a narrow type. It is no rounding of a share.
            if any(each.is_floating_point() and each.itemsize > result.itemsize for each in pytree.tensors_in(args)):
                self._eps = max(self._eps, torch.finfo(result.dtype).eps)
            is_product = any(word in getattr(func, "__name__", "") for word in _PRODUCTS)
            if is_product and result.dtype is torch.float32:
                self._eps = max(self._eps, _TF32)
        return result


class _AllTokens(Tokens):
    """A share that has every token of the row."""

    def __init__(self, run: Reordered, axis: Any, rows: int, length: int, whole: Iterable[Tensor]) -> None:
        super().__init__(axis, rows, length, whole)
        self._run, self._own = run, len(run.order)

    def gather(self, share: Tensor) -> Tensor:
        run = self._run
        run.gathered.append(share.clone())
        return (run.usual.gathered[len(run.gathered) - 1] if run.usual else share).clone()

    def _share_of(self, whole: Tensor, *, sums: bool) -> Tensor:
        run = self._run
        run.scattered.append(run.usual.scattered[len(run.scattered)] if run.usual else whole.clone())
        return run.scattered[-1][:, run.order.to(whole.device)].to(run.dtype or whole.dtype)
