"""The head's product and its log-softmax, fused, over one slice of the vocabulary at a time.

The forward keeps a running maximum and sum for each row, as flash attention does. Beside them it sums the rows of the
weight, each times its token's probability. That is the input's gradient but for one factor a row, so the backward
has only to scale it. The weight's gradient is the only part that a pipeline can defer. It needs the logits'
exponentials, which are either kept or, as the block's first saving, made again with the same bits.

The log of the softmax's denominator, for a z-loss, has the gradient of the label's logit less that of its
log-probability. So it changes the factors, and adds no product.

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

from stageloom.core import TensorGroup, get_backend, weight_products
from stageloom.core._internal import refuse_create_graph
from stageloom.core.devices import Kernels, TorchKernels
from stageloom.core.devices._internal import SlicedSoftmax
from stageloom.trainer._model.token_rows import TokenRows


def label_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    soft_cap: float | None = None,
    group: TensorGroup | None = None,
    rows: TokenRows | None = None,
    *,
    with_log_z: bool = False,
) -> Tensor:
    """`log_softmax(hidden @ weight.T)` at each row's label, in at least fp32. `hidden` is [rows, width].

    With a `group`, `weight` is this rank's rows, and the labels count from the first of them. `rows` take the place
    of some of the weight's. `with_log_z` gives [2, rows], with each row's log-sum-exp second.
    """
    kind, dtype = hidden.device.type, weight.dtype
    if torch.is_autocast_enabled(kind) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(kind)
    with torch.autocast(kind, enabled=False):
        hidden = hidden.to(dtype).contiguous()
        wanted = torch.is_grad_enabled() and hidden.requires_grad
        values, places = rows or (None, ())
        products = weight_products(weight) if torch.is_grad_enabled() and weight.requires_grad and not rows else None
        keeps = products is not None and products.keeps_for_weight()
        options = soft_cap, wanted, keeps, group, places, with_log_z
        output: Tensor = _LabelLogProbs.apply(hidden, weight, values, labels, *options)  # type: ignore[no-untyped-call]
    return output


@dataclass(frozen=True)
class _Head:
    """One call's operands, detached."""

    hidden: Tensor
    weight: Tensor
    labels: Tensor
    soft_cap: float | None
    kernels: Kernels
    rows: TokenRows | None = None

    def replaced(self, tokens: range) -> list[tuple[int, int]]:
        """Each of `rows` that is among these tokens, and its place among them."""
        places = enumerate(self.rows.places if self.rows else ())
        return [(at, place - tokens.start) for at, place in places if place in tokens]

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.hidden.dtype, torch.float32)

    @property
    def softmax(self) -> SlicedSoftmax:
        backend = get_backend()
        return backend.sliced_softmax() if backend.device == self.hidden.device else SlicedSoftmax()

    @property
    def width(self) -> int:
        return self.softmax.width(self.hidden, len(self.weight))

    def slices(self) -> Iterator[tuple[slice, Tensor]]:
        """Consecutive tokens, and their rows of the weight."""
        width = self.width
        for start in range(0, len(self.weight), width):
            tokens = slice(start, start + width)
            replaced = self.replaced(range(len(self.weight))[tokens])
            weight = self.weight[tokens].to(self.hidden.dtype, copy=bool(replaced))
            if self.rows:
                for at, place in replaced:
                    weight[place] = self.rows.values[at]
            yield tokens, weight

    def first_top(self) -> Tensor:
        return self.hidden.new_full((len(self.hidden), 1), torch.finfo(self.wide).min, dtype=self.wide)

    def logits(self, tokens: slice, weight: Tensor) -> tuple[Tensor, Tensor]:
        """A slice's, and the place of each row's label among them."""
        return self.kernels.linear(self.hidden, weight, None), (self.labels - tokens.start)[:, None]


class _LabelLogProbs(torch.autograd.Function):
    """The head's product and its cross-entropy, a slice at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        values: Tensor | None,
        labels: Tensor,
        cap: float | None,
        wanted: bool,
        keeps: bool,
        group: TensorGroup | None,
        places: tuple[int, ...],
        with_log_z: bool,
    ) -> Tensor:
        products = weight_products(weight)
        kernels = products.kernels if products else TorchKernels()
        ctx.rows = rows = None if values is None else TokenRows(values.detach(), places)
        head = _Head(hidden.detach(), weight.detach(), labels, cap, kernels, rows)
        kept: list[Tensor] = []
        own, others, tops, toward, away = _sweep(head, group, kept if keeps else None, with_direction=wanted)
        direction = None if toward is None or away is None else away.neg_().add_(toward)
        trained = any(ctx.needs_input_grad[1:3])
        for_hidden = direction, toward if with_log_z else None
        ctx.save_for_backward(hidden if trained else None, head.weight, labels, own, others, tops, *for_hidden, *kept)
        ctx.call = weight, products, cap, head.kernels, hidden.dtype, group
        log_probs = logsigmoid(own - others)[:, 0]
        return torch.stack([log_probs, torch.logaddexp(own, others)[:, 0]]) if with_log_z else log_probs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("The fused head", "Compute the logits yourself.")
        hidden, data, labels, own, others, tops, direction, toward, *kept = ctx.saved_tensors
        weight, products, cap, kernels, dtype, group = ctx.call
        gradient, lift = (gradient[0] - gradient[1], gradient[1, :, None]) if gradient.dim() == 2 else (gradient, None)
        # The gradient of the label's logit, but for `lift`. The other tokens share its negative, by their probability.
        factor = gradient[:, None] * torch.sigmoid(others - own)
        for_hidden = None
        if direction is not None:
            for_hidden = direction * factor if lift is None else (direction * factor).addcmul_(toward, lift)
            for_hidden = (group.sum_(for_hidden) if group else for_hidden).to(dtype)
        rest = (None,) * 7
        if hidden is None:
            return for_hidden, None, None, *rest
        head = _Head(hidden.detach(), data, labels, cap, kernels, ctx.rows)
        if ctx.rows:  # The weight is frozen then.
            with torch.autocast(data.device.type, enabled=False):
                return for_hidden, None, _rows_gradient(head, ctx.rows, own, others, factor, lift), *rest
        add = partial(_add_weight_gradient, head, kept, tops, own, others, factor, lift)
        if products and products.defer(weight, add):
            return for_hidden, None, None, *rest
        for_weight = torch.zeros_like(data, dtype=weight.grad_dtype)
        with torch.autocast(data.device.type, enabled=False):
            add(for_weight)
        return for_hidden, for_weight, None, *rest


def _sweep(
    head: _Head, group: TensorGroup | None, kept: list[Tensor] | None, *, with_direction: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The label's logit, the log-sum-exp of the others, each slice's shift, and the input's gradient of each of the
    first two. `kept` gets each slice's numerators.
    """
    top = head.first_top()
    mixed = torch.zeros_like(head.hidden, dtype=head.wide) if with_direction else None
    softmax, figures = head.softmax, []
    for tokens, weight in head.slices():
        part = softmax.numerators(*head.logits(tokens, weight), top, head.soft_cap)
        if mixed is not None:
            if tokens.start and part.top is not top:
                mixed.mul_((top - part.top).exp_())
            head.kernels.add_weight_gradient(mixed, part.values.t(), weight)  # mixed += values @ weight
        if kept is not None:
            kept.append(part.values)
        top = part.top
        figures.append((top, part.total, part.own))
        del part  # Or two slices would exist at once.
    tops, totals, owns = (torch.cat(each, 1) for each in zip(*figures, strict=True))
    total = totals.mul_((tops - top).exp_()).sum(1, keepdim=True)
    others = top + total.log()
    rows = head.labels.clamp(0, len(head.weight) - 1)
    elsewhere = (rows != head.labels)[:, None]
    own = owns.gather(1, rows[:, None] // head.width).masked_fill_(elsewhere, -torch.inf if group else torch.nan)
    if group:
        ranks = group.stack(torch.stack([own, others]))
        own, others = ranks[:, 0].amax(0), ranks[:, 1].logsumexp(0)
        total = (others - top).exp_()
    if mixed is None:
        return own, others, tops, None, None
    toward = head.weight[rows if group else head.labels].to(head.hidden.dtype)
    if head.rows:
        for at, place in head.replaced(range(len(head.weight))):
            toward = torch.where((rows == place)[:, None], head.rows.values[at].to(toward), toward)
    toward = toward.to(head.wide)
    if group:
        toward.masked_fill_(elsewhere, 0)
    if head.soft_cap:
        toward.mul_(1 - (own / head.soft_cap).square())
    return own, others, tops, toward, mixed.div_(total)


def _numerators_again(head: _Head, tops: Tensor) -> Iterator[Tensor]:
    softmax = head.softmax
    for at, (tokens, weight) in enumerate(head.slices()):
        top = tops[:, at - 1 : at] if at else head.first_top()
        yield softmax.numerators(*head.logits(tokens, weight), top, head.soft_cap).values


def _add_weight_gradient(
    head: _Head,
    kept: list[Tensor],
    tops: Tensor,
    own: Tensor,
    others: Tensor,
    factor: Tensor,
    lift: Tensor | None,
    into: Tensor,
) -> None:
    """A slice's gradient is its numerators times one number a row. They leave out the labels, which come last."""
    slices = iter(kept) if kept else _numerators_again(head, tops)
    shares = (tops - others).exp_().mul_(-factor).split(1, 1)
    for rows, share in zip(into.split(head.width), shares, strict=True):
        factors = [next(slices), head.hidden]
        # The input is the smaller one to scale, but in fp16 a loss scale times its outliers would overflow.
        at = 0 if head.hidden.dtype is torch.float16 else 1
        factors[at] = torch.mul(factors[at], share, out=torch.empty_like(factors[at]))
        head.kernels.add_weight_gradient(rows, *factors)
        del factors
    labels = head.labels.clamp(0, len(into) - 1)
    factor = (factor if lift is None else factor + lift) * (labels == head.labels)[
        :, None
    ]  # Another tensor rank has the rest.
    if head.soft_cap:
        factor.mul_(1 - (own / head.soft_cap).square())
    head.kernels.add_embedding_gradient(into, head.hidden * factor, labels)


def _rows_gradient(
    head: _Head, rows: TokenRows, own: Tensor, others: Tensor, factor: Tensor, lift: Tensor | None
) -> Tensor:
    """Zeros for the rows that another tensor rank has."""
    gradient = torch.zeros_like(rows.values, dtype=head.wide)
    for at, place in head.replaced(range(len(head.weight))):
        alone = _Head(head.hidden, rows.values[at : at + 1], head.labels - place, head.soft_cap, head.kernels)
        for tokens, weight in alone.slices():
            part = head.softmax.gradient(*alone.logits(tokens, weight), others, factor, head.soft_cap)
            head.kernels.add_weight_gradient(gradient[at : at + 1], part, head.hidden)
        if lift is not None:
            slope = 1 - (own / head.soft_cap).square() if head.soft_cap else 1
            gradient[at] += (head.hidden * (lift * slope * (head.labels == place)[:, None])).sum(0)
    return gradient
