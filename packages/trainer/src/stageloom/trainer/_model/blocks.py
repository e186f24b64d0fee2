"""The embedding and the layers as pipeline blocks. They hold transformers' own modules."""

from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import add_loss
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._model.attention import Documents
from stageloom.trainer._model.experts import BALANCING_LOSS, balancing_loss, load_of, real_tokens, recording
from stageloom.trainer._model.rotary import fixed_length, tables_by_document

#: The hidden state, and the experts' load in the layers so far.
Routed = tuple[Tensor, Tensor]


class EmbeddingBlock(nn.Module):
    """Looks up a microbatch's tokens."""

    def __init__(self, embed_tokens: nn.Module) -> None:
        super().__init__()
        self.embed_tokens = embed_tokens

    def forward(self, microbatch: Microbatch) -> Tensor:
        hidden: Tensor = self.embed_tokens(microbatch["input_ids"])
        return hidden


class PositionEmbeddingBlock(nn.Module):
    """GPT-2 learns its positions."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.wte, self.wpe, self.drop = body.wte, body.wpe, body.drop

    def forward(self, microbatch: Microbatch) -> Tensor:
        tokens = self.wte(microbatch["input_ids"])
        hidden: Tensor = self.drop(tokens + self.wpe(_positions(microbatch, tokens)))
        return hidden


class LayerBlock(nn.Module):
    """A decoder layer, with its positions and its documents' ends."""

    def __init__(self, layer: nn.Module, rotary_emb: nn.Module | None, layer_type: str | None) -> None:
        """Gemma 3 has a rotary table for each `layer_type`."""
        super().__init__()
        self.layer = layer
        self.rotary_emb = rotary_emb
        self._rotary_arguments = [layer_type] if layer_type else []
        self._fixed_length = None if rotary_emb is None else fixed_length(rotary_emb.config)

    def forward(self, hidden: Tensor, batch: Microbatch) -> Tensor:
        documents = Documents(batch["lengths"] if "position_ids" in batch else None)
        options: dict[str, object] = {"attention_mask": documents}
        if self._fixed_length and hidden.shape[1] > self._fixed_length:
            lengths = batch.get("lengths") or ((),)
            options["position_embeddings"] = tables_by_document(
                self.rotary_emb, hidden, lengths, self._rotary_arguments
            )
        elif self.rotary_emb is not None:
            options["position_embeddings"] = self.rotary_emb(hidden, _positions(batch, hidden), *self._rotary_arguments)
        output: Tensor = self.layer(hidden, **options)
        return output


class ExpertsBlock(nn.Module):
    """A layer of a mixture of experts. The balancing loss pools all layers, so each hands the load on to the last."""

    def __init__(self, block: LayerBlock, *, top_k: int, weight: float, is_last: bool) -> None:
        super().__init__()
        self.block = block
        self._top_k, self._weight, self._is_last = top_k, weight, is_last

    def forward(self, hidden: Tensor | Routed, batch: Microbatch) -> Tensor | Routed:
        hidden, load = hidden if isinstance(hidden, tuple) else (hidden, None)
        with recording(self.block) as routings:
            output: Tensor = self.block(hidden, batch)
        for routing in routings:
            own = load_of(routing, real_tokens(batch["lengths"], hidden) if "lengths" in batch else None)
            load = own if load is None else load + own
        if load is None or not self._is_last:
            return output if load is None else (output, load)
        add_loss(BALANCING_LOSS, balancing_loss(load, self._top_k), weight=self._weight, mean="microbatch")
        return output


def _positions(batch: Microbatch, hidden: Tensor) -> Tensor:
    if "position_ids" in batch:
        return batch["position_ids"]
    return torch.arange(hidden.shape[1], device=hidden.device)[None]
