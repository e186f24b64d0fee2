"""Cross-entropy over logits that are split by vocabulary, without gathering them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from stageloom.core import TensorGroup, UsageError, current_step
from stageloom.core._internal import refuse_create_graph


def split_cross_entropy(logits: Tensor, labels: Tensor, vocabulary: int, *, ignore_index: int = -100) -> Tensor:
    """Each label's loss, in at least fp32, and zero where it is ignored. For a `loss_fn` or a block.

    `logits` is `[..., this rank's share of the vocabulary]`, from a head with the style "column". Two numbers a
    position pass between the ranks. With the whole vocabulary it is torch's `cross_entropy`.
    """
    if logits.shape[:-1] != labels.shape:
        raise UsageError(f"logits {tuple(logits.shape)} must have one more dimension than labels {tuple(labels.shape)}")
    rows = logits.reshape(-1, logits.shape[-1]).to(torch.promote_types(logits.dtype, torch.float32))
    if logits.shape[-1] == vocabulary:
        losses = torch.nn.functional.cross_entropy(rows, labels.flatten(), ignore_index=ignore_index, reduction="none")
        return losses.view(labels.shape)
    step = current_step()
    group = step.tensor if step else None
    share = -(-vocabulary // group.size) if group else 0
    if group is None or len(range(vocabulary)[group.rank * share :][:share]) != logits.shape[-1]:
        raise UsageError(
            f"there are {logits.shape[-1]} logits, which is neither a vocabulary of {vocabulary} nor this rank's share"
        )
    ignored = labels.flatten() == ignore_index
    own = labels.flatten() - group.rank * share
    split: Tensor = _CrossEntropy.apply(rows, own, ignored, group)  # type: ignore[no-untyped-call]
    return split.view(labels.shape)


class _CrossEntropy(Function):
    """Vocabulary-parallel cross-entropy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignored: Tensor, group: TensorGroup) -> Tensor:
        columns = labels.clamp(0, logits.shape[1] - 1)
        here = columns == labels
        # A label that no rank has gives an infinite loss.
        own = logits.gather(1, columns[:, None])[:, 0].masked_fill(~here, -torch.inf)
        ranks = group.stack(torch.stack([own, logits.logsumexp(1)]))
        total = ranks[:, 1].logsumexp(0)
        ctx.save_for_backward(logits, total, columns, here, ignored)
        return (total - ranks[:, 0].amax(0)).masked_fill(ignored, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("split_cross_entropy", "Leave the head whole.")
        logits, total, columns, here, ignored = ctx.saved_tensors
        slopes = (logits - total[:, None]).exp_().scatter_add_(1, columns[:, None], -here[:, None].to(logits.dtype))
        return slopes.mul_(gradient.masked_fill(ignored, 0)[:, None]), None, None, None
