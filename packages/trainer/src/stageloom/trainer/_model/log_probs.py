"""The head's product and its log-softmax, fused, over one slice of the vocabulary at a time.

The forward keeps a running maximum and sum for each row, as flash attention does. Beside them it sums the rows of the
weight, each times its token's probability. That is the input's gradient but for one factor a row, so the backward
has only to scale it. The weight's gradient needs the logits again, and is the only part that a pipeline can defer.

The label's own logit is kept out of the sums. Its probability can be so near 1 that the rest would round away.

With the vocabulary split among tensor ranks, each sweeps its own share. They exchange two numbers a row in the
forward, and sum the input's gradient in the backward.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from stageloom.core import TensorGroup, weight_products
from stageloom.core._internal import refuse_create_graph
from stageloom.core.devices import Kernels, TorchKernels

# Few slices mean few kernel launches, and narrow ones stay in a CPU's cache.
_MOST_SLICES = 48
_NARROWEST = 512


def label_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, soft_cap: float | None = None, group: TensorGroup | None = None
) -> Tensor:
    """`log_softmax(hidden @ weight.T)` at each row's label, in at least fp32. `hidden` is [rows, width].

    With a `group`, `weight` is this rank's rows, and the labels count from the first of them.
    """
    kind, dtype = hidden.device.type, weight.dtype
    if torch.is_autocast_enabled(kind) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    with torch.autocast(kind, enabled=False):
        hidden = hidden.to(dtype).contiguous()
        wanted = torch.is_grad_enabled() and hidden.requires_grad
        output: Tensor = _LabelLogProbs.apply(hidden, weight, labels, soft_cap, wanted, group)  # type: ignore[no-untyped-call]
    return output


@dataclass(frozen=True)
class _Head:
    """One call's operands, detached."""

    hidden: Tensor
    weight: Tensor
    labels: Tensor
    soft_cap: float | None
    kernels: Kernels

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.hidden.dtype, torch.float32)

    def slices(self) -> Iterator[_Slice]:
        width = max(_NARROWEST, -(-len(self.weight) // (_MOST_SLICES * 64)) * 64)
        for start in range(0, len(self.weight), width):
            yield _Slice(self, slice(start, start + width))


class _Slice:
    """The logits of consecutive tokens, for every row."""

    def __init__(self, head: _Head, tokens: slice) -> None:
        self.tokens = tokens
        self.weight = head.weight[tokens].to(head.hidden.dtype)
        self.logits = head.kernels.linear(head.hidden, self.weight, None).to(head.wide)
        self._slope = None
        if head.soft_cap:
            squashed = self.logits.div_(head.soft_cap).tanh_()
            self._slope = 1 - squashed * squashed
            squashed.mul_(head.soft_cap)
        offsets = (head.labels - tokens.start)[:, None]
        self._columns = offsets.clamp(0, len(self.weight) - 1)
        self.has_label = offsets == self._columns

    def swap_labels(self, values: Tensor | float) -> Tensor:
        """Put `values` where a row's label is in this slice, and return what was there."""
        earlier = self.logits.gather(1, self._columns)
        self.logits.scatter_(1, self._columns, torch.where(self.has_label, values, earlier))
        return earlier

    def as_gradient(self) -> Tensor:
        """What has been written over the logits, taken back through the soft cap, for a product."""
        return (self.logits if self._slope is None else self.logits.mul_(self._slope)).to(self.weight.dtype)


class _LabelLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        cap: float | None,
        wanted: bool,
        group: TensorGroup | None,
    ) -> Tensor:
        products = weight_products(weight)
        head = _Head(hidden.detach(), weight.detach(), labels, cap, products.kernels if products else TorchKernels())
        own, others, direction = _sweep(head, group, with_direction=wanted)
        trained = ctx.needs_input_grad[1]
        ctx.save_for_backward(hidden if trained else None, head.weight, labels, own, others, direction)
        ctx.call = weight, products, cap, head.kernels, hidden.dtype, group
        return logsigmoid(own - others)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("The fused head", "Compute the logits yourself.")
        hidden, data, labels, own, others, direction = ctx.saved_tensors
        weight, products, cap, kernels, dtype, group = ctx.call
        # The gradient of the label's logit. The other tokens share its negative, in proportion to their probability.
        factor = gradient[:, None] * torch.sigmoid(others - own)
        for_hidden = None
        if direction is not None:
            for_hidden = (group.sum_(direction * factor) if group else direction * factor).to(dtype)
        if hidden is None:
            return for_hidden, None, None, None, None, None
        add = partial(_add_weight_gradient, _Head(hidden.detach(), data, labels, cap, kernels), others, factor)
        if products and products.defer(weight, add):
            return for_hidden, None, None, None, None, None
        for_weight = torch.zeros_like(data, dtype=weight.grad_dtype)
        with torch.autocast(data.device.type, enabled=False):
            add(for_weight)
        return for_hidden, for_weight, None, None, None, None


def _sweep(head: _Head, group: TensorGroup | None, *, with_direction: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The label's logit, the log-sum-exp of the others, and the gradient of their difference for the input."""
    column = partial(head.hidden.new_full, (len(head.hidden), 1), dtype=head.wide)
    own, total, top = column(torch.nan), column(0), column(torch.finfo(head.wide).min)
    mixed = torch.zeros_like(head.hidden, dtype=head.wide) if with_direction else None
    for part in head.slices():
        own = torch.where(part.has_label, part.swap_labels(-torch.inf), own)
        earlier, top = top, torch.maximum(top, part.logits.amax(1, keepdim=True))
        shrink = earlier.sub_(top).exp_()
        total = torch.addcmul(part.logits.sub_(top).exp_().sum(1, keepdim=True), total, shrink)
        if mixed is not None:
            torch.addcmul(head.kernels.input_gradient(part.as_gradient(), part.weight), mixed, shrink, out=mixed)
    others = top + total.log()
    rows = head.labels.clamp(0, len(head.weight) - 1) if group else head.labels
    if group:
        elsewhere = (rows != head.labels)[:, None]
        ranks = group.stack(torch.stack([own.masked_fill(elsewhere, -torch.inf), others]))
        own, others = ranks[:, 0].amax(0), ranks[:, 1].logsumexp(0)
        total = (others - top).exp_()
    if mixed is None:
        return own, others, None
    toward = head.weight[rows].to(head.hidden.dtype).to(head.wide)
    if group:
        toward.masked_fill_(elsewhere, 0)
    if head.soft_cap:
        toward.mul_(1 - (own / head.soft_cap).square())
    return own, others, toward.sub_(mixed.div_(total))


def _add_weight_gradient(head: _Head, others: Tensor, factor: Tensor, into: Tensor) -> None:
    against = -factor
    for part in head.slices():
        part.logits.sub_(others).exp_().mul_(against)
        part.swap_labels(factor)
        head.kernels.add_weight_gradient(into[part.tokens], part.as_gradient(), head.hidden)
