"""A layer's experts as grouped products, whose weight gradients can wait for the W."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stageloom.core import UsageError, get_backend, weight_products
from stageloom.core._internal import is_experts as is_experts
from stageloom.core._internal import refuse_create_graph
from stageloom.core.devices import Groups, Kernels, TorchKernels

#: On indices that are known to be sorted, one for each row and with weights of 1: their `Groups`.
SORTED = "_sorted_groups"


def expert_linear(inputs: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Each row times the matrix of its own expert, as `F.linear` would. The weight's gradient waits for the W.

    `inputs` is [rows, in], `weight` is [experts, out, in], and `experts` has a number for each row.
    """
    if (inputs.dim(), weight.dim()) != (2, 3) or experts.numel() != len(inputs) or inputs.shape[1] != weight.shape[2]:
        raise UsageError(
            "expert_linear takes [rows, in], [experts, out, in] and an expert for each row, not "
            f"{list(inputs.shape)}, {list(weight.shape)} and {list(experts.shape)}"
        )
    if groups := vars(experts).get(SORTED):
        return _grouped_linear(inputs, weight, groups, False)
    numbers, order, groups = _sort(experts, len(weight))
    if len(numbers) and (numbers[0] < 0) | (numbers[-1] >= len(weight)):
        raise UsageError(f"expert_linear was given an expert outside the {len(weight)} that the weight has")
    inverse = inverted(order)
    return permute(_grouped_linear(permute(inputs, order, inverse), weight, groups, False), inverse, order)


def run_experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The forward of transformers' experts interface. Each token's parts are summed in a fixed order."""
    first = "gate_up_proj" if self.has_gate else "up_proj"
    weights = {name: getattr(self, name) for name in (first, "down_proj")}  # Reading may compute them.

    def run(rows: Tensor, experts: Tensor, groups: Groups) -> Tensor:
        def project(name: str, rows: Tensor) -> Tensor:
            output = _grouped_linear(rows, weights[name], groups, self.is_transposed)
            if self.has_bias:  # A look-up's gradient is summed in a fixed order, and an index's is not.
                output = output + functional.embedding(experts, getattr(self, f"{name}_bias")).to(output.dtype)
            return output

        inner = project(first, rows)
        return project("down_proj", self._apply_gate(inner) if self.has_gate else self.act_fn(inner))

    if groups := vars(top_k_index).get(SORTED):
        return run(hidden_states, top_k_index.flatten(), groups).to(hidden_states.dtype)
    experts, order, groups = _sort(top_k_index, len(weights[first]))
    inverse = inverted(order)
    outputs = run(permute(hidden_states, order, inverse, top_k_index.shape[1]), experts, groups)
    return combine(outputs, top_k_weights, order, inverse).to(hidden_states.dtype)


def permute(rows: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
    """`rows.repeat_interleave(copies, 0)[order]`, with a backward that gathers too."""
    permuted: Tensor = _Permute.apply(rows, order, inverse, copies)  # type: ignore[no-untyped-call]
    return permuted


def inverted(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def combine(rows: Tensor, weights: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """[tokens, width]: each token's weighted sum of its k `rows`, which are in `order`. `weights` is [tokens, k]."""
    sums: Tensor = _Combine.apply(rows, weights.to(rows.dtype), order, inverse)  # type: ignore[no-untyped-call]
    return sums


def _sort(indices: Tensor, count: int) -> tuple[Tensor, Tensor, Groups]:
    experts, order = indices.flatten().sort(stable=True)
    numbers = torch.arange(count, device=experts.device)
    return experts, order, Groups(torch.searchsorted(experts, numbers, right=True, out_int32=True))


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.index_select(0, *ctx.saved_tensors)
        return gradient if ctx.copies == 1 else gradient.unflatten(0, (-1, ctx.copies)).sum(1), None, None, None


class _Combine(torch.autograd.Function):
    """Both ways, it gathers the rows once and scales them in place."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, order)
        return rows.index_select(0, inverse).view(*weights.shape, rows.shape[1]).mul_(weights[..., None]).sum(1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("The experts' weighted sum", "Use transformers' eager experts.")
        rows, weights, order = ctx.saved_tensors
        spread, for_weights = gradient.to(weights.dtype).index_select(0, order // weights.shape[1]), None
        if rows is not None:
            for_weights = (spread * rows).sum(1).index_select(0, inverted(order)).view(weights.shape)
        return spread.mul_(weights.flatten().index_select(0, order)[:, None]), for_weights, None, None


def _grouped_linear(rows: Tensor, weights: Tensor, groups: Groups, transposed: bool) -> Tensor:
    kind, dtype = rows.device.type, weights.dtype
    if torch.is_autocast_enabled(kind) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    with torch.autocast(kind, enabled=False):
        output: Tensor = _GroupedLinear.apply(rows.to(dtype), weights, groups, transposed)  # type: ignore[no-untyped-call]
    return output


@cache
def _default_kernels(device_type: str) -> Kernels:
    backend = get_backend()
    return backend.kernels({}) if backend.device.type == device_type else TorchKernels()


class _GroupedLinear(torch.autograd.Function):
    """Each group of rows times its own matrix. `weights` is [groups, out, in], or transposed [groups, in, out]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, groups: Groups, transposed: bool) -> Tensor:
        products = weight_products(weights)
        kernels = products.kernels if products else _default_kernels(rows.device.type)
        data, trained = weights.detach(), ctx.needs_input_grad[1]
        ctx.save_for_backward(rows if trained else None, data)
        # Only a parameter is held here, so that recomputation can free what a parametrization has made.
        ctx.call = weights if products else None, products, kernels, groups, transposed
        return kernels.grouped_linear(rows, (data.mT if transposed else data).to(rows.dtype), groups)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("The experts' grouped product", "Use transformers' eager experts.")
        rows, data = ctx.saved_tensors
        weights, products, kernels, groups, transposed = ctx.call
        for_rows = for_weights = None
        with torch.autocast(data.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                matrices = (data if transposed else data.mT).to(gradient.dtype)
                for_rows = kernels.grouped_linear(gradient, matrices, groups)
            if rows is not None:
                factors = (rows.detach(), gradient) if transposed else (gradient, rows.detach())

                def add(into: Tensor) -> None:
                    kernels.add_grouped_weight_gradient(into, *factors, groups)

                if not (products and products.defer(weights, add)):
                    add(for_weights := torch.zeros_like(data))
        return for_rows, for_weights, None, None
