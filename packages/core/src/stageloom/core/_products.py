"""How an operator of your own shares a pipeline's kernels, in-place accumulation and split backward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from stageloom.core._backend import Kernels


class WeightProducts(Protocol):
    """What runs the products of a weight matrix while a pipeline's step lasts."""

    @property
    def kernels(self) -> Kernels:
        """The pipeline's kernels."""

    def defer(self, weight: Tensor, add: Callable[[Tensor], None]) -> bool:
        """In a backward, offer `add(into)`, which adds this call's gradient of `weight` to `into` in place.

        It is called once, now or in the schedule's W, with autograd and autocast off. `into` may have a wider dtype
        than `weight`. False means that it will not be called, and the backward must return the gradient as usual.
        """

    def keeps_for_weight(self) -> bool:
        """In a forward, whether to keep what only `add` reads, and could make again with the same bits.

        Asking offers that as the block's first saving.
        """

    def product(self, inputs: Tensor, run: Callable[[bool], Tensor]) -> Tensor:
        """In a forward, `run(unread)` for a product of `inputs`.

        `unread` says that this is a recomputation, in which the result may be zeros. All else must be saved as ever.
        """


def weight_products(weight: Tensor) -> WeightProducts | None:
    """None outside a pipeline's step, and for a tensor that is not a local block's matrix or stack of matrices."""
    products: WeightProducts | None = weight.__dict__.get("_products")
    return products


def is_experts(module: object) -> bool:
    """Whether it goes through transformers' experts interface, which gives it these flags."""
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "config"))
