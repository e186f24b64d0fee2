"""The last block of a run that distils."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.schedules import split_tokens, sum_tokens
from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._model.heads import HeadBlock
from stageloom.trainer._model.sliced_logits import SlicedLogits, linear_of
from stageloom.trainer._objectives.divergences import Divergence, TopK, distillation_losses

#: In a microbatch, a cached teacher's `TopK` as arrays on the host, with a row for each label in order.
TOKENS, LOG_PROBS = "teacher_tokens", "teacher_log_probs"


class DistillHead(nn.Module):
    """Gives the summed losses of `distillation_losses`. Without labels, it is the student's head."""

    is_fused = True

    def __init__(self, student: nn.Module, teacher: Any, divergence: Divergence, k: int) -> None:
        """`teacher` is its head, or None if the microbatches have its `k` likeliest tokens."""
        super().__init__()
        if not isinstance(student, HeadBlock):
            raise UsageError(
                "objective.kind=distill makes the logits a slice at a time, so model.function must end with a plain "
                "nn.Linear that has no bias and no hooks"
            )
        for head in filter(None, (student, teacher)):
            linear_of(head)
        student.gives_hidden = True
        self.student_head, self.teacher_head, self.divergence, self._k = student, teacher, divergence, k

    @property
    def lm_head(self) -> nn.Module:
        return self.student_head.lm_head

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.teacher_head:
            self.teacher_head.eval()
        return self

    def forward(self, state: Any, batch: Any) -> Any:
        if "labels" not in batch:
            return self.student_head(state, batch=batch)
        hidden, theirs = state if self.teacher_head else (state, None)
        normed = self.student_head(hidden, batch=batch)
        positions, places = _labelled(batch["host_labels"])
        index = _on_device(positions, normed)
        student = SlicedLogits.of(self.student_head, normed.flatten(0, 1).index_select(0, index))
        teacher: SlicedLogits | TopK
        if self.teacher_head:
            with torch.no_grad():
                teacher = labelled_logits(self.teacher_head, theirs, batch, index)
        else:
            tokens, log_probs = self._cached(batch, places)
            log_probs = _on_device(log_probs, normed).to(student.wide).log_softmax(1)
            teacher = TopK(_on_device(tokens, normed).long(), log_probs)
        labels = split_tokens(batch["labels"], fill=IGNORED).flatten()[index]
        return sum_tokens(distillation_losses(student, teacher, labels, self.divergence).sum(1))

    def _cached(self, batch: Any, places: NDArray[np.int64]) -> tuple[Any, Any]:
        if TOKENS in batch:
            return batch[TOKENS][places], batch[LOG_PROBS][places]
        # A microbatch that is only measured has none.
        return np.tile(np.arange(self._k), (len(places), 1)), np.zeros((len(places), self._k + 1), np.float32)


def labelled_logits(head: HeadBlock, state: Any, batch: Any, index: Tensor | None = None) -> SlicedLogits:
    normed = head(state, batch=batch)
    index = _on_device(_labelled(batch["host_labels"])[0], normed) if index is None else index
    return SlicedLogits.of(head, normed.flatten(0, 1).index_select(0, index))


def _labelled(labels: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where this context rank's labels are among its own tokens, and where among all the labels."""
    counted = labels != IGNORED
    places = np.where(counted, counted.cumsum().reshape(labels.shape) - 1, -1)
    own = split_tokens(torch.from_numpy(places), fill=-1).flatten().numpy()
    return np.flatnonzero(own >= 0), own[own >= 0]


def _on_device(values: Any, beside: Tensor) -> Tensor:
    return torch.from_numpy(values).to(beside.device, non_blocking=True)
