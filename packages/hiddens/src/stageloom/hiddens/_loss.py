"""The base of every loss: it masks, reduces and weights."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.hiddens._options import UnknownNameError, number
from stageloom.hiddens._schedule import WeightSchedule, schedule_from
from stageloom.hiddens._tensors import MASK, Values, finite_padding, mask_of, shape_of, wide
from stageloom.hiddens._transform import require

ScheduleOption = WeightSchedule | Mapping[str, Any] | None


class BaseHiddenLoss(nn.Module):
    """Override `_input_names`, and `_loss`, whose "loss" is [batch, sequence], or [batch] for one an example.

    Inputs are always [sequence, batch, hidden] here. Other entries of the result are diagnostics.
    """

    #: Whether an example's loss depends on the others. Such a loss sees one microbatch, so its size matters.
    couples_examples = False
    #: For an entry that is a mean over some examples only, the entry that marks those.
    _counted_by: Mapping[str, str] = MappingProxyType({})

    def __init__(self, loss_weight: float = 1.0, name: str = "", *, weight_schedule: ScheduleOption = None) -> None:
        super().__init__()
        self.name = name
        self.loss_weight = number("loss_weight", loss_weight)
        self.weight_schedule = schedule_from(weight_schedule)
        #: "mean" or "sum", over the examples. A HiddensModule sets it.
        self.reduction = "mean"

    @property
    def input_names(self) -> list[str]:
        return [*self._input_names(), MASK]

    def loss(self, inputs: Mapping[str, Any], batch_data: Any = None) -> Values:
        """`loss` for each example, `weighted_loss` for all, `weight_loss`, and diagnostics with zeros for padding."""
        names = self.input_names
        require(self, names, inputs)
        mask = mask_of(inputs)
        found = self._loss(self._prepared(inputs, names), batch_data=batch_data)
        if not isinstance(found, Mapping) or "loss" not in found:
            raise UnknownNameError(f"{type(self).__name__}._loss must return a dict with 'loss' in it")
        results = _masked(found, mask)
        lengths = mask.sum(1)
        losses = results["loss"] = self._by_example(results["loss"], lengths, mask)
        total = losses.sum()
        weight = total.new_full((), self.loss_weight)
        if self.weight_schedule is not None:
            weight = weight * self.weight_schedule.factor(total.dtype)
        share = weight / lengths.count_nonzero().clamp_(min=1) if self.reduction == "mean" else weight
        return {**results, "weighted_loss": total * share, "weight_loss": weight}

    def extra_repr(self) -> str:
        return f"name={self.name!r}, loss_weight={self.loss_weight:g}" + ", sees one microbatch" * self.couples_examples

    def _by_example(self, losses: object, lengths: Tensor, mask: Tensor) -> Tensor:
        if isinstance(losses, Tensor) and losses.shape == mask.shape:
            return wide(losses).sum(1) / lengths.clamp(min=1)
        if isinstance(losses, Tensor) and losses.shape == lengths.shape:
            return torch.where(lengths > 0, wide(losses), 0)
        raise UsageError(
            f"the loss of {type(self).__name__} is {shape_of(losses)} and {MASK} is {shape_of(mask)}. "
            "Both must be [batch, sequence], or the loss [batch]."
        )

    def _prepared(self, inputs: Mapping[str, Any], names: list[str]) -> Values:
        return finite_padding(inputs, names)

    def _input_names(self) -> list[str]:
        return []

    def _loss(self, inputs: Values, batch_data: Any = None) -> Values:
        raise NotImplementedError(f"{type(self).__name__} must define _loss(inputs, batch_data=None)")


class ClearingLoss(BaseHiddenLoss):
    """A loss that knows its inputs' layouts, and so clears their padding itself."""

    def _prepared(self, inputs: Mapping[str, Any], names: list[str]) -> Values:
        return dict(inputs)


def _masked(entries: Mapping[str, Any], mask: Tensor) -> Values:
    """With zeros for padding. A tensor that is there under two names is masked once."""
    done: dict[Tensor, Tensor] = {}
    found = dict(entries)
    for key, value in entries.items():
        if isinstance(value, Tensor) and value.shape == mask.shape and value.is_floating_point():
            if value not in done:
                done[value] = torch.where(mask, value, 0.0)
            found[key] = done[value]
    return found
