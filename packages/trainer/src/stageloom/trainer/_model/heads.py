"""The last block: a language-model head, or a reward model's score."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stageloom.core import TensorGroup, UsageError, add_loss, current_step
from stageloom.models._internal import Block
from stageloom.mup import readout_multiplier
from stageloom.schedules import join_tokens, split_tokens, sum_tokens
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._model.log_probs import label_log_probs
from stageloom.trainer._model.token_rows import rows_of

Z_LOSS = "z_loss"


class HeadBlock(nn.Module):
    """Gives each label's log-probability. Without labels, it gives the logits of each row's last position.

    Under context ranks, each head takes a rank's tokens and gives what it would for the whole rows.
    """

    #: Whether with labels it stops before its product, for a loss that needs more than their log-probabilities.
    gives_hidden = False
    #: The weight of the mean squared log-sum-exp of the logits, which the block adds as a loss.
    z_loss = 0.0

    def __init__(self, norm: nn.Module, lm_head: nn.Linear, soft_cap: float | None = None, scale: float = 1) -> None:
        super().__init__()
        self.norm = norm
        self.lm_head = lm_head
        self.soft_cap, self.scale = soft_cap, scale

    def forward(self, hidden: Tensor, batch: Microbatch) -> Tensor:
        if "labels" in batch and self.gives_hidden:
            return cast("Tensor", self.norm(hidden))
        if "labels" in batch:
            return self.log_probs(self.norm(hidden), batch["labels"], batch["host_labels"], self.z_loss)
        return self.logits(last_positions(hidden, batch))

    @property
    def is_fused(self) -> bool:
        """The fused loss has no bias, and an adapter or a subclass's forward acts only if its module is called."""
        return type(self.lm_head).forward is nn.Linear.forward and self.lm_head.bias is None

    def logits(self, hidden: Tensor, *, is_normed: bool = False) -> Tensor:
        logits = at_least_fp32(self._product(hidden if is_normed else self.norm(hidden)))
        logits = logits if self.scale == 1 else logits * self.scale
        return torch.tanh(logits / self.soft_cap) * self.soft_cap if self.soft_cap else logits

    def _product(self, normed: Tensor) -> Tensor:
        """Whole on every tensor rank."""
        logits: Tensor = self.lm_head(normed.to(self.lm_head.weight.dtype))
        if not (group := self._group()):
            return logits
        vocabulary = self.lm_head.out_features
        own = nn.functional.pad(logits, (0, -(-vocabulary // group.size) - logits.shape[-1]))
        # Every rank has the same loss, so each needs the gradient of its own share alone.
        shares = [own if rank == group.rank else share for rank, share in enumerate(group.stack(own.detach()))]
        return torch.cat(shares, -1)[..., :vocabulary]

    def log_probs(self, normed: Tensor, labels: Tensor, host_labels: NDArray[np.int64], z_loss: float = 0) -> Tensor:
        """[rows, T], with zero where the label is IGNORED. Those positions cost nothing."""
        if not self.is_fused:
            return own_log_probs(self.logits(normed, is_normed=True), labels, z_loss)
        own_host = split_tokens(torch.tensor(host_labels), fill=IGNORED).numpy() if _is_split() else host_labels
        own = self._fused_log_probs(normed, _own_labels(normed, labels), own_host, z_loss)
        return join_tokens(own, labels.shape[1])

    def _fused_log_probs(self, normed: Tensor, labels: Tensor, host_labels: NDArray[np.int64], z_loss: float) -> Tensor:
        # muP's multiplier is a hook on the module, which the fused loss never calls.
        if (multiplier := readout_multiplier(self.lm_head) * self.scale) != 1:
            normed = normed * multiplier
        group = self._group()
        first = group.rank * -(-self.lm_head.out_features // group.size) if group else 0

        def score(rows: Tensor, labels: Tensor) -> Tensor:
            head = self.lm_head
            found = label_log_probs(
                rows, head.weight, labels, self.soft_cap, group, rows_of(head), with_log_z=bool(z_loss)
            )
            if z_loss:
                _add_z_loss(found[1], z_loss)
            return found[0] if z_loss else found

        rows, flat = normed.flatten(0, 1), labels.flatten() - first if first else labels.flatten()
        counted = np.flatnonzero(host_labels != IGNORED)
        if len(counted) == len(flat):
            return score(rows, flat).view(labels.shape)
        index = _on_device(counted, rows)
        found = score(rows.index_select(0, index), flat[index])
        return found.new_zeros(len(flat)).index_copy(0, index, found).view(labels.shape)

    def _group(self) -> TensorGroup | None:
        """The ranks that share the vocabulary, if this one has only some of it."""
        step = current_step()
        return step.tensor if step and len(self.lm_head.weight) < self.lm_head.out_features else None


class LogitsHead(HeadBlock):
    """Gives every position's logits, whole on every tensor rank."""

    def forward(self, hidden: Tensor, batch: Microbatch) -> Tensor:
        return _whole_rows(self.logits(hidden), batch)


class ScoreBlock(nn.Module):
    """Gives one score an answer, read at its last real position."""

    def __init__(self, norm: nn.Module, score: nn.Linear) -> None:
        super().__init__()
        self.norm = norm
        self.score = score

    def forward(self, hidden: Tensor, batch: Microbatch) -> Tensor:
        scores: Tensor = self.score(self.norm(last_positions(hidden, batch)).to(self.score.weight.dtype))
        return scores[:, 0]


class ModelHead(HeadBlock):
    """A transformers model's last block. It goes by the model's own logits unless they are a `Readout` of its head."""

    def __init__(self, block: Block, *, whole: bool) -> None:
        """With `whole` it gives every position's logits, as `LogitsHead` does."""
        path, readout = block.cut.outline.head, block.cut.outline.readout
        head: Any = None if path is None else block.part(path)
        super().__init__(nn.Identity(), head, *((readout.soft_cap, readout.scale) if readout else ()))
        self.block, self._path, self._whole, self._is_simple = block, path, whole, bool(readout) and not whole

    @property
    def is_fused(self) -> bool:
        return self._is_simple and super().is_fused

    def forward(self, hidden: Any, batch: Microbatch) -> Tensor:
        record = self.block.record(batch, hidden)
        if self._is_simple:
            return super().forward(self.block.run(hidden, record, until=self._path), batch)
        instead = {self._path: self._product} if self._path and self._group() else {}
        logits = at_least_fp32(self.block.run(hidden, record, instead=instead))
        if self._whole:
            return _whole_rows(logits, batch)
        return (
            own_log_probs(logits, batch["labels"], self.z_loss) if "labels" in batch else last_positions(logits, batch)
        )


class ModelScore(ScoreBlock):
    """The same, after the last block of a transformers model's body."""

    def __init__(self, block: Block, score: nn.Linear) -> None:
        super().__init__(nn.Identity(), score)
        self.block = block

    def forward(self, hidden: Any, batch: Microbatch) -> Tensor:
        return super().forward(self.block(hidden, batch=batch), batch)


def own_log_probs(logits: Tensor, labels: Tensor, z_loss: float = 0) -> Tensor:
    own = _own_labels(logits, labels)
    if z_loss:
        _add_z_loss(logits.logsumexp(-1).where(own != IGNORED, 0), z_loss)
    losses = nn.functional.cross_entropy(logits.flatten(0, 1), own.flatten(), ignore_index=IGNORED, reduction="none")
    return join_tokens(-losses.view(own.shape), labels.shape[1])


def _add_z_loss(log_z: Tensor, weight: float) -> None:
    add_loss(Z_LOSS, sum_tokens(log_z.square().sum()), weight=weight)


def last_positions(values: Tensor, batch: Microbatch) -> Tensor:
    if "lengths" not in batch:
        return values[:, -1]
    width = batch["input_ids"].shape[1] if _is_split() else values.shape[1]
    ends = np.array([sum(lengths) for lengths in batch["lengths"]]) + np.arange(len(values)) * width
    lasts = (batch["spans"][:, 1] if "spans" in batch else ends) - 1
    if not _is_split():  # The check of split rows compares what is summed.
        return sum_tokens(values.flatten(0, 1).index_select(0, _on_device(lasts, values)))
    own = _own_labels(values, torch.arange(len(values) * width).view(-1, width)).flatten().numpy()
    matches = lasts[:, None] == own
    found = values.flatten(0, 1).index_select(0, _on_device(matches.argmax(1), values))
    return sum_tokens(found.where(_on_device(matches.any(1, keepdims=True), values), 0))


def _is_split() -> bool:
    return bool((step := current_step()) and step.context)


def _own_labels(values: Tensor, labels: Tensor) -> Tensor:
    own = split_tokens(labels, fill=IGNORED)
    if own is not labels and values.shape[:2] != own.shape:
        raise UsageError(
            f"under parallel.context the head takes this rank's tokens, as {tuple(own.shape)}, and it is given "
            f"{tuple(values.shape[:2])}. The first block must take them with stageloom.schedules.split_tokens."
        )
    return own


def _whole_rows(own: Tensor, batch: Microbatch) -> Tensor:
    return join_tokens(own, batch["input_ids"].shape[1] if _is_split() else 0)


def at_least_fp32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _on_device(index: Any, beside: Tensor) -> Tensor:
    return torch.from_numpy(index).to(beside.device, non_blocking=True)
