"""The ways in which the CPU can compute a linear layer's three products."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from stageloom.backends.cpu._machine import use_huge_pages
from stageloom.backends.cpu._torch_private import onednn_linear, onednn_supports
from stageloom.core.devices import TorchKernels
from stageloom.core.devices._internal import check_choices

if TYPE_CHECKING:
    from collections.abc import Mapping

    from stageloom.core.devices import Groups

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
PRODUCTS = ("linear", "input_gradient", "weight_gradient")

# A oneDNN call costs about 12 microseconds more than torch's, which a product of fewer multiplications cannot repay.
# The weight gradient also pays for a transposition and a separate sum, and few rows cannot repay packing the weight.
SMALL, _FEW_ROWS = 2_000_000, 8
# A result of so few columns, as LoRA's B has, fills one vector. Its transpose takes a third less time.
_NARROW = 16


class _Blas(TorchKernels):
    """torch's products. BLAS clears a new result in a pass of its own, and a low-rank product can take its place."""

    def lora_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.linear(low, up, bias).addmm_(inputs, weight.t())

    def lora_input_gradient(self, gradient: Tensor, weight: Tensor, low: Tensor, down: Tensor) -> Tensor:
        return torch.mm(low, down).addmm_(gradient, weight)

    def add_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        if into.shape[1] <= _NARROW and len(into) >= 16 * _NARROW:
            into.add_(torch.mm(inputs.t(), gradient).t())
        else:
            super().add_weight_gradient(into, gradient, inputs)


class _OneDnn(TorchKernels):
    """The products through oneDNN."""

    def __init__(self) -> None:
        self._product = onednn_linear()

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = inputs.shape[0]
        if rows * weight.numel() < SMALL or rows < _FEW_ROWS or not _dense(weight):
            return torch.nn.functional.linear(inputs, weight, bias)
        return self._product(inputs, weight, None if bias is None else bias.contiguous(), "none", [], "")

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        rows = gradient.shape[0]
        if rows * weight.numel() < SMALL or rows < _FEW_ROWS or not _dense(weight):
            return torch.mm(gradient, weight)
        return self._product(gradient, weight.t(), None, "none", [], "")

    def add_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        rows = gradient.shape[0]
        if rows * into.numel() < 4 * SMALL or rows < 4 * _FEW_ROWS:
            TorchKernels.add_weight_gradient(self, into, gradient, inputs)
            return
        if not into.is_contiguous():
            into, gradient, inputs = into.t(), inputs, gradient
        into.add_(self._product(_transposed(gradient), inputs.contiguous().t(), None, "none", [], ""))


class _Widened(TorchKernels):
    """Computes a 16-bit product in float32, for processors that have no instructions for it."""

    def __init__(self, inner: TorchKernels) -> None:
        self._inner = inner

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wide = self._inner.linear(inputs.float(), weight.float(), None if bias is None else bias.float())
        return wide.to(inputs.dtype)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return self._inner.input_gradient(gradient.float(), weight.float()).to(gradient.dtype)

    def lora_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
        bias = None if bias is None else bias.float()
        return self._inner.lora_linear(inputs.float(), weight.float(), bias, low.float(), up.float()).to(inputs.dtype)

    def lora_input_gradient(self, gradient: Tensor, weight: Tensor, low: Tensor, down: Tensor) -> Tensor:
        wide = self._inner.lora_input_gradient(gradient.float(), weight.float(), low.float(), down.float())
        return wide.to(gradient.dtype)

    def add_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        self._inner.add_weight_gradient(into, gradient.float(), inputs.float())


class PlainKernels(_Blas):
    """torch's products, into gradients on huge pages."""

    def new_gradient(self, weight: Tensor) -> Tensor:
        gradient = torch.empty_like(weight, dtype=weight.grad_dtype)
        use_huge_pages(gradient.data_ptr(), gradient.nbytes)
        return gradient.zero_()


class _Chosen(PlainKernels):
    """Sends each product to the path that was chosen for its dtype."""

    def __init__(self, choices: Mapping[str, str]) -> None:
        self._plain = TorchKernels()
        self._linear, self._input_gradient, self._weight_gradient = (
            {dtype: paths(dtype)[choices.get(f"{name}.{product}", "torch")] for dtype, name in DTYPES.items()}
            for product in PRODUCTS
        )

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._linear.get(inputs.dtype, self._plain).linear(inputs, weight, bias)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return self._input_gradient.get(gradient.dtype, self._plain).input_gradient(gradient, weight)

    def lora_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor) -> Tensor:
        return self._linear.get(inputs.dtype, self._plain).lora_linear(inputs, weight, bias, low, up)

    def lora_input_gradient(self, gradient: Tensor, weight: Tensor, low: Tensor, down: Tensor) -> Tensor:
        return self._input_gradient.get(gradient.dtype, self._plain).lora_input_gradient(gradient, weight, low, down)

    def add_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor) -> None:
        self._weight_gradient.get(gradient.dtype, self._plain).add_weight_gradient(into, gradient, inputs)

    def grouped_linear(self, inputs: Tensor, weights: Tensor, groups: Groups) -> Tensor:
        """A group takes some of its neighbours' rows to reach a usual number, and their results are left out."""
        output = inputs.new_empty(groups.rows[-1][1].stop if groups.rows else 0, weights.shape[1])
        for group, rows in groups.rows:
            count = rows.stop - rows.start
            taken = min(count + -count % _grain(count), len(inputs))
            first = min(rows.start, len(inputs) - taken)
            part = self.linear(inputs[first : first + taken], weights[group], None)
            output[rows] = part[rows.start - first : rows.stop - first]
        return output

    def add_grouped_weight_gradient(self, into: Tensor, gradient: Tensor, inputs: Tensor, groups: Groups) -> None:
        """The few rows beyond a usual number have a product of their own."""
        for group, rows in groups.rows:
            count = rows.stop - rows.start
            cut = rows.stop - count % _grain(count)
            for part in (slice(rows.start, cut), slice(cut, rows.stop)):
                if part.start < part.stop:
                    self.add_weight_gradient(into[group], gradient[part], inputs[part])


def _grain(rows: int) -> int:
    """What a usual number of rows is a multiple of.

    oneDNN compiles a kernel for each new shape, which can take as long as an expert's product, and an expert's rows
    change with every microbatch.
    """
    return max(16, 1 << rows.bit_length() >> 5)


def paths(dtype: torch.dtype) -> dict[str, TorchKernels]:
    """The paths that this processor has for `dtype`, simplest first."""
    found: dict[str, TorchKernels] = {"torch": _Blas()}
    if onednn_supports(dtype):
        found["onednn"] = _OneDnn()
    if dtype is not torch.float32:
        found |= {f"{name}-float32": _Widened(inner) for name, inner in paths(torch.float32).items()}
    return found


def build_kernels(choices: Mapping[str, str]) -> TorchKernels:
    offered = {f"{name}.{product}": list(paths(dtype)) for dtype, name in DTYPES.items() for product in PRODUCTS}
    check_choices("cpu", choices, offered)
    return PlainKernels() if set(choices.values()) <= {"torch"} else _Chosen(choices)


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.t().contiguous()`. Shuffling one pixel's channels is the same move, but torch has vectorised it."""
    if not matrix.is_contiguous():
        return matrix.t()
    (rows, columns), size = matrix.shape, matrix.numel()
    pixel = matrix.as_strided((1, size, 1, 1), (size, 1, size, size))
    return torch.channel_shuffle(pixel, rows).view(columns, rows)


def _dense(matrix: Tensor) -> bool:
    """oneDNN has only a reference loop for other strides."""
    return matrix.is_contiguous() or matrix.stride() == (1, matrix.shape[0])
