"""A T5 as pipeline blocks. They hold transformers' own modules.

The first layer of each stack makes the position bias, which travels on with the hidden state. The latent and its mask
travel beside them through the decoder.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from stageloom.hiddens import HiddensBlock, HiddensModule
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._latent.data import PairMicrobatch
from stageloom.trainer._model.heads import HeadBlock

Encoding = tuple[Tensor, Tensor | None]
#: The hidden state, the position bias, the latent at the decoder's width, and the latent's mask.
Decoding = tuple[Tensor, Tensor | None, Tensor, Tensor]


class SourceEmbedding(nn.Module):
    """The encoder's first block."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.shared, self.dropout = model.shared, model.encoder.dropout

    def forward(self, microbatch: PairMicrobatch) -> Encoding:
        return self.dropout(self.shared(microbatch["source_ids"])), None


class EncoderLayer(nn.Module):
    """One of the encoder's layers."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.attention, self.feed_forward = block.layer

    def forward(self, state: Encoding, batch: PairMicrobatch) -> Encoding:
        hidden, bias = state
        bias = _position_bias(self.attention, hidden) if bias is None else bias
        scores = bias.where(batch["source_mask"][:, None, None], -torch.inf)
        return self.feed_forward(_attend(self.attention, self.attention.SelfAttention, hidden, None, scores)), bias


class LatentBlock(nn.Module):
    """From the encoder's output to what the decoder attends to."""

    def __init__(self, model: Any, hiddens: HiddensModule, projection: nn.Module) -> None:
        super().__init__()
        self.norm, self.dropout = model.encoder.final_layer_norm, model.encoder.dropout
        self.bottleneck, self.projection = HiddensBlock(hiddens), projection

    def forward(self, state: Encoding, batch: PairMicrobatch) -> tuple[Tensor, Tensor]:
        latent, mask = self.bottleneck((self.dropout(self.norm(state[0])), batch["source_mask"]), batch)
        return self.projection(latent), mask > 0


class TargetEmbedding(nn.Module):
    """The decoder's first block."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.shared, self.dropout = model.shared, model.decoder.dropout
        self._start = model.config.decoder_start_token_id

    def forward(self, latent: tuple[Tensor, Tensor], batch: PairMicrobatch) -> Decoding:
        inputs = batch["input_ids"].clone()
        inputs[:, 0] = self._start
        return self.dropout(self.shared(inputs)), None, *latent


class DecoderLayer(nn.Module):
    """One of the decoder's layers."""

    def __init__(self, block: Any, *, is_last: bool) -> None:
        super().__init__()
        self.attention, self.cross_attention, self.feed_forward = block.layer
        self._is_last = is_last

    def forward(self, state: Decoding) -> Decoding | Tensor:
        hidden, bias, latent, mask = state
        if bias is None:
            bias = _position_bias(self.attention, hidden)
        hidden = _attend_causally(self.attention, hidden, bias)
        hidden = _attend(
            self.cross_attention, self.cross_attention.EncDecAttention, hidden, latent, mask[:, None, None]
        )
        output: Tensor = self.feed_forward(hidden)
        return output if self._is_last else (output, bias, latent, mask)


class AheadLayer(nn.Module):
    """For multi-token prediction: a decoder's layer without cross-attention, since its input has read the latent."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.attention, _, self.feed_forward = block.layer

    def forward(self, hidden: Tensor) -> Tensor:
        bias = _position_bias(self.attention, hidden)
        output: Tensor = self.feed_forward(_attend_causally(self.attention, hidden, bias))
        return output


class ScaledHead(HeadBlock):
    """T5 shrinks the input of a head that is tied."""

    def __init__(self, model: Any) -> None:
        super().__init__(nn.Sequential(model.decoder.final_layer_norm, model.decoder.dropout), model.lm_head)
        self._scale: float = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1.0

    def forward(self, hidden: Tensor, batch: Microbatch) -> Tensor:
        output = super().forward(hidden, batch)
        return output if "labels" in batch else output * self._scale

    def log_probs(self, normed: Tensor, labels: Tensor, host_labels: NDArray[np.int64], z_loss: float = 0) -> Tensor:
        return super().log_probs(normed * self._scale, labels, host_labels, z_loss)


def _position_bias(layer: Any, hidden: Tensor) -> Tensor:
    bias: Tensor = layer.SelfAttention.compute_bias(hidden.shape[1], hidden.shape[1], device=hidden.device)
    return bias.contiguous()


def _attend_causally(layer: Any, hidden: Tensor, bias: Tensor) -> Tensor:
    """Padding is on the right, so the causal mask hides it."""
    causal = torch.ones(bias.shape[2:], dtype=torch.bool, device=bias.device).tril()
    return _attend(layer, layer.SelfAttention, hidden, None, bias.where(causal, -torch.inf))


def _attend(layer: Any, attention: Any, hidden: Tensor, latent: Tensor | None, mask: Tensor) -> Tensor:
    """One residual branch. T5 does not scale its scores."""
    normed = layer.layer_norm(hidden)
    read = normed if latent is None else latent
    query = attention.q(normed)
    heads = (
        part.to(query.dtype).unflatten(2, (attention.n_heads, -1)).transpose(1, 2)
        for part in (query, attention.k(read), attention.v(read))
    )
    mask = mask.to(query.dtype) if mask.is_floating_point() else mask
    dropout = attention.dropout if attention.training else 0.0
    mixed = scaled_dot_product_attention(next(heads), next(heads), next(heads), mask, dropout, scale=1.0)
    output: Tensor = hidden + layer.dropout(attention.o(mixed.transpose(1, 2).flatten(2)))
    return output
