"""A classifier on the latent."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from stageloom.core import UsageError
from stageloom.hiddens._loss import ClearingLoss, ScheduleOption
from stageloom.hiddens._options import text, whole
from stageloom.hiddens._tensors import Values, check_width, from_batch, mask_of, pooled, wide

_UNLABELLED = -100


class ClassifierHiddenLoss(ClearingLoss):
    """`classifier`: the cross-entropy of a linear head on the pooled latent, which is `hidden_size` wide.

    `batch_data[labels_key]` has a class for each example. One with a negative class adds nothing.
    """

    _counted_by = MappingProxyType({"accuracy": "labelled"})

    def __init__(
        self,
        hidden_size: int,
        num_classes: int,
        loss_weight: float = 1.0,
        name: str = "classifier",
        *,
        labels_key: str = "class_labels",
        input_name: str = "z",
        weight_schedule: ScheduleOption = None,
    ) -> None:
        super().__init__(loss_weight, name, weight_schedule=weight_schedule)
        self.hidden_size, self.num_classes = whole("hidden_size", hidden_size), whole("num_classes", num_classes, 2)
        self.labels_key, self.input_name = text("labels_key", labels_key), text("input_name", input_name)
        self.head = nn.Linear(self.hidden_size, self.num_classes)

    def _input_names(self) -> list[str]:
        return [self.input_name]

    def _loss(self, inputs: Values, batch_data: Any = None) -> Values:
        latents = pooled(inputs, self.input_name)
        check_width(latents, self.input_name, self.hidden_size)
        logits = wide(self.head(latents.to(self.head.weight.dtype)))
        labels = from_batch(batch_data, self.labels_key, len(logits), 1)
        if labels.is_floating_point():
            raise UsageError(f"batch_data[{self.labels_key!r}] must hold whole numbers, not {labels.dtype}")
        is_labelled = (labels >= 0) & mask_of(inputs).any(1)
        labels = labels.long().where(is_labelled, _UNLABELLED)
        # Only on the host, where looking at values waits for nothing.
        if labels.is_cpu and not torch.compiler.is_compiling() and (labels >= self.num_classes).any():
            raise UsageError(
                f"batch_data[{self.labels_key!r}] has the class {int(labels.max())}, and num_classes is "
                f"{self.num_classes}. Number the classes from 0, or raise num_classes."
            )
        return {
            "loss": cross_entropy(logits, labels, ignore_index=_UNLABELLED, reduction="none"),
            "accuracy": (logits.argmax(1) == labels).sum() / is_labelled.sum().clamp(min=1),
            "labelled": is_labelled,
        }
