"""The products of linear layers and embeddings, as torch computes them by default."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


class TorchKernels:
    """The `Kernels` protocol in plain torch, for any device."""

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(inputs, weight, bias)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(gradient, weight)

    def new_gradient(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight, dtype=weight.grad_dtype)

    def add_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        if into.dtype is gradient.dtype:
            into.addmm_(gradient.t(), inputs)
        else:
            into.add_(torch.mm(gradient.t(), inputs))

    def add_embedding_gradient(self, into: Tensor, gradient: Tensor, indices: Tensor) -> None:
        # On the host index_put_'s threads race. On an accelerator it sorts the indices, and index_add_ uses atomics.
        if into.is_cpu:
            into.index_add_(0, indices, gradient.to(into.dtype))
        else:
            into.index_put_((indices,), gradient.to(into.dtype), accumulate=True)
