"""A head's logits as a sum of products, from which any slice of the vocabulary can be made alone.

A bias, a LoRA adapter and LoRA's token rows are each one more product, so a loss needs no case for them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import TensorGroup, UsageError, current_step, get_backend, weight_products
from stageloom.core.devices import Kernels, TorchKernels
from stageloom.mup import readout_multiplier
from stageloom.trainer._model.heads import HeadBlock
from stageloom.trainer._model.token_rows import rows_of

_ADAPTER = "default"
#: A loss holds several slices at once, so there are at least so many unless they would be narrower than this.
_FEWEST_SLICES, _NARROWEST = 32, 512


@dataclass(frozen=True)
class SlicedLogits:
    """`cap(scale * sum(inputs @ weight.T))`. The first product is the head's own."""

    #: Each product's inputs as [rows, width], and then its weight as [this rank's tokens, width].
    operands: tuple[Tensor, ...]
    scale: float
    soft_cap: float | None
    #: The tokens that this rank has rows for, of so many.
    tokens: range
    vocabulary: int
    #: The ranks that have the others.
    group: TensorGroup | None
    kernels: Kernels

    @classmethod
    def of(cls, head: HeadBlock, normed: Tensor) -> SlicedLogits:
        """`normed` is [rows, width]."""
        layer: Any = head.lm_head
        base = linear_of(head)
        weight, step = base.weight, current_step()
        group = step.tensor if step and len(weight) < base.out_features else None
        first = group.rank * -(-base.out_features // group.size) if group else 0
        # muP's multiplier is a hook on the module, which is never called.
        inputs = normed if (multiplier := readout_multiplier(layer)) == 1 else normed * multiplier
        inputs = inputs.to(weight.dtype).contiguous()
        if group and inputs.requires_grad:
            inputs = _SumGradient.apply(inputs, group)  # type: ignore[no-untyped-call]
        operands = [inputs, weight]
        if base.bias is not None:
            operands += [base.bias.new_ones(len(inputs), 1), base.bias[:, None]]
        if layer is not base:
            down, up = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER].weight
            low = down(layer.lora_dropout[_ADAPTER](inputs).to(down.weight.dtype))
            operands += [(low * layer.scaling[_ADAPTER]).to(up.dtype), up]
        if rows := rows_of(base):
            places = torch.tensor(rows.places).to(weight.device, non_blocking=True)
            changes = rows.values.to(weight.dtype) - weight[places.clamp(0, len(weight) - 1)]
            chosen = torch.arange(len(weight), device=weight.device)[:, None] == places
            operands += [inputs @ changes.T, chosen.to(weight.dtype)]
        kernels = products.kernels if (products := weight_products(weight)) else TorchKernels()
        tokens = range(first, first + len(weight))
        return cls(tuple(operands), head.scale, head.soft_cap, tokens, base.out_features, group, kernels)

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.operands[0].dtype, torch.float32)

    def with_operands(self, operands: Any) -> SlicedLogits:
        return replace(self, operands=tuple(each.detach() for each in operands))

    def slices(self, cut: int) -> list[range]:
        """This rank's tokens. No slice has some below `cut` and some from it on."""
        own, size = self.tokens, len(self.tokens)
        most = -(-size // (_FEWEST_SLICES * 128)) * 128
        width = max(_NARROWEST, min(most, get_backend().sliced_softmax().width(self.operands[0], size)))
        parts = range(own.start, min(own.stop, cut)), range(max(own.start, cut), own.stop)
        return [part[at : at + width] for part in parts for at in range(0, len(part), width)]

    def rows(self, tokens: range) -> slice:
        """Of the weights."""
        return slice(tokens.start - self.tokens.start, tokens.stop - self.tokens.start)

    def at(self, tokens: range) -> Tensor:
        """[rows, these tokens], in at least fp32."""
        pairs = zip(self.operands[::2], self.operands[1::2], strict=True)
        products = (self.kernels.linear(inputs, weight[self.rows(tokens)], None) for inputs, weight in pairs)
        logits = next(products).to(self.wide)
        for product in products:
            logits.add_(product)
        if self.soft_cap:
            return logits.mul_(self.scale / self.soft_cap).tanh_().mul_(self.soft_cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Of these logits, in the sum of products."""
        return (logits / self.soft_cap).square_().neg_().add_(1).mul_(self.scale) if self.soft_cap else self.scale


def linear_of(head: HeadBlock) -> Any:
    """The linear layer in it, unless a `SlicedLogits` would leave out some of what the head does."""
    layer: Any = head.lm_head
    base = getattr(layer, "base_layer", layer)
    if getattr(layer, "lora_variant", None):
        raise UsageError(
            "objective.kind=distill makes the logits a slice at a time, which DoRA on the head does not allow. "
            "Leave the head out of model.lora_targets."
        )
    kinds = type(base), type(base).__base__  # A quantized one has a class of its own.
    if not (type(base).forward is nn.Linear.forward or (nn.Linear in kinds and kinds[0].__name__ == "Linear")):
        raise UsageError(f"objective.kind=distill needs heads that are an nn.Linear, and one is a {kinds[0].__name__}")
    return base


class _SumGradient(torch.autograd.Function):
    """Each tensor rank has the gradient of its own tokens' logits."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, group: TensorGroup) -> Tensor:
        ctx.group = group
        return inputs.view_as(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum_(gradient.clone(memory_format=torch.contiguous_format)), None
