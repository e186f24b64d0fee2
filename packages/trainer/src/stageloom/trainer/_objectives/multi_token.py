"""Multi-token prediction, as in DeepSeek-V3: depth k reads token i + k at position i, and predicts the one after."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from stageloom.core import UsageError, add_loss
from stageloom.schedules import split_tokens, sum_tokens
from stageloom.trainer._config.checks import check_range
from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._model.model import Model
from stageloom.trainer._objectives.config import MTP_WEIGHT

Batch = Mapping[str, Any]


class MultiTokenLoss(NamedTuple):
    """The losses of the tokens further ahead."""

    #: What to add to the main loss: the weight times the average of the depths' means.
    loss: Tensor
    #: Each depth's summed cross-entropy, and its number of targets.
    totals: Tensor
    counts: Tensor


class Depth(nn.Module):
    """What one depth owns."""

    def __init__(self, layer: nn.Module, width: int, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.embedding_norm = norm()
        self.hidden_norm = norm()
        self.projection = nn.Linear(2 * width, width, bias=False)
        self.layer = layer
        self.norm = norm()
        self._passes_batch = "batch" in list(inspect.signature(layer.forward).parameters)[1:]

    def forward(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        joined = self.projection(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=-1))
        output: Tensor = self.norm(self.layer(joined, batch=batch) if self._passes_batch else self.layer(joined))
        return output


class MultiTokenPrediction(nn.Module):
    """One depth for each of `layers`. It does not own the embedding and the head, which it shares with the model.

    This is DeepSeek-V3's form. With `h_0` the last layer's output before the final norm, depth k at position i is
    `h_k = norm(layer(projection([norm(embedding(token[i + k])), norm(h_{k-1})])))`, and the head predicts
    `token[i + k + 1]` from it. Each depth is averaged over its own targets. The modules are in `depths`.

    A batch is a mapping with `input_ids` and `labels`, both [rows, positions]. `labels[r, i]` is the token that
    follows `input_ids[r, i]`, or -100. Packed rows also have `position_ids`, which restart with each document.

    Args:
        layers: Causal layers of the model's width. One whose `forward` has a `batch` parameter gets the batch.
        width: The model's hidden size.
        norm: Makes one norm. The default is torch's RMS norm.
        weight: What the average of the depths' losses is multiplied by.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module],
        width: int,
        *,
        norm: Callable[[], nn.Module] | None = None,
        weight: float = MTP_WEIGHT,
    ) -> None:
        super().__init__()
        check_range("weight", weight, 0)
        self.depths = nn.ModuleList(Depth(layer, width, norm or (lambda: nn.RMSNorm(width, 1e-6))) for layer in layers)
        if not self.depths:
            raise UsageError("layers is empty; give one for each depth")
        self._weight = weight

    def forward(
        self, hidden: Tensor, batch: Batch, embedding: Callable[[Tensor], Tensor], head: Callable[[Tensor], Tensor]
    ) -> MultiTokenLoss:
        """`hidden` is the last layer's output, before the final norm. `head` turns a normed state into logits."""
        sums = []
        for depth, module in enumerate(self.depths, 1):
            hidden, labels = _advance(module, depth, hidden, batch, embedding)
            sums.append(_cross_entropy(head(hidden), labels))
        totals, counts = map(torch.stack, zip(*sums, strict=True))
        return MultiTokenLoss(self._weight * (totals / counts.clamp(min=1)).mean(), totals, counts)

    def blocks(self, embedding: nn.Module, head: nn.Module) -> list[nn.Module]:
        """A Pipeline block for each depth, to go between the last layer and the block with the final norm."""
        return [MultiTokenBlock(self, depth, embedding, head) for depth in range(1, len(self.depths) + 1)]

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        """The number of targets of the main loss and of each depth. It serves as a Pipeline's `count_fn`."""
        return count_targets(batch["labels"], batch.get("position_ids"), len(self.depths))


class MultiTokenBlock(nn.Module):
    """Hands the last layer's output on unchanged, and beside it its own state if another depth follows."""

    def __init__(self, owner: MultiTokenPrediction, depth: int, embedding: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.module = owner.depths[depth - 1]
        self.head = head
        self._depth = depth
        self._is_deepest = depth == len(owner.depths)
        self._weight = owner._weight / len(owner.depths)

    def forward(self, state: Any, batch: Batch) -> Any:
        if "labels" not in batch:
            return state
        trunk, hidden = (state, state) if self._depth == 1 else state
        hidden, labels = _advance(self.module, self._depth, hidden, batch, self.embedding)
        add_loss(loss_name(self._depth), *self.summed_loss(hidden, labels, batch), weight=self._weight)
        return trunk if self._is_deepest else (trunk, hidden)

    def summed_loss(self, hidden: Tensor, labels: Tensor, batch: Batch) -> tuple[Tensor, Tensor | int]:
        return _cross_entropy(self.head(hidden), labels)


def loss_name(depth: int) -> str:
    return f"mtp_{depth}_loss" if depth else "loss"


def count_targets(labels: Tensor, positions: Tensor | None, depths: int) -> dict[str, Tensor]:
    return {loss_name(depth): (labels_ahead(labels, positions, depth) != IGNORED).sum() for depth in range(depths + 1)}


def labels_ahead(labels: Tensor, positions: Tensor | None, depth: int) -> Tensor:
    return _ahead(labels, positions, depth, IGNORED)


def _ahead(values: Tensor, positions: Tensor | None, depth: int, fill: int) -> Tensor:
    """`values` from `depth` places to the right, and `fill` where that is past the end of the document."""
    ahead = pad(values, (0, depth), value=fill)[:, depth:].contiguous()
    if positions is None:
        return ahead
    return ahead.masked_fill(_ahead(positions, None, depth, -1) != positions + depth, fill)


def _advance(
    module: nn.Module, depth: int, hidden: Tensor, batch: Batch, embedding: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """This depth's normed state, which is of a context rank's own tokens, and the whole rows' labels."""
    tokens, labels, positions = batch["input_ids"], batch["labels"], batch.get("position_ids")
    if tokens.shape != labels.shape or tokens.ndim != 2 or split_tokens(tokens).shape != hidden.shape[:-1]:
        raise UsageError(
            f"input_ids {tuple(tokens.shape)} and labels {tuple(labels.shape)} must be [rows, positions], "
            f"and the hidden state {tuple(hidden.shape)} must be [rows, positions, width]"
        )
    # A filled position has no label, and a causal layer lets no labelled one see it.
    embedded = embedding(split_tokens(_ahead(tokens, positions, depth, 0)))
    return module(hidden, embedded, batch), labels_ahead(labels, positions, depth)


def _cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    wide = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    total = cross_entropy(wide, split_tokens(labels, fill=IGNORED).flatten(), ignore_index=IGNORED, reduction="sum")
    return sum_tokens(total), (labels != IGNORED).sum()


class SharedHeadBlock(MultiTokenBlock):
    """Scores through the model's own last block, which works in chunks and applies its soft cap or scale."""

    head: Any
    profile_label = "multi-token layer"

    def summed_loss(self, hidden: Tensor, labels: Tensor, batch: Batch) -> tuple[Tensor, int]:
        host_labels = labels_ahead(*on_host(batch), self._depth).numpy()
        return -self.head.log_probs(hidden, labels, host_labels).sum(), int((host_labels != IGNORED).sum())


def on_host(microbatch: Batch) -> tuple[Tensor, Tensor | None]:
    """The labels and the positions, without waiting for the device."""
    labels = torch.tensor(microbatch["host_labels"])
    if "position_ids" not in microbatch:
        return labels, None
    positions = torch.zeros_like(labels)
    for row, lengths in zip(positions, microbatch["lengths"], strict=True):
        row[: sum(lengths)] = torch.cat([torch.arange(length) for length in lengths])
    return labels, positions


def add_depths(model: Model, depths: int, weight: float) -> list[nn.Module]:
    """A block for each depth, so that the planner can spread them over the ranks like any layer."""
    parts = model.parts()
    with torch.device("meta"):
        layers = [parts.new_layer() for _ in range(depths)]
        model.add("mtp", mtp := MultiTokenPrediction(layers, parts.width, norm=parts.new_norm, weight=weight))
    return [SharedHeadBlock(mtp, depth + 1, parts.embedding, model.blocks[-1]) for depth in range(depths)]
