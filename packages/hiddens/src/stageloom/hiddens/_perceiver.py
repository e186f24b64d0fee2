"""A Perceiver bottleneck."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.hiddens._options import number, text, whole
from stageloom.hiddens._tensors import MASK, Values, check_width, cleared, harmless, mask_of
from stageloom.hiddens._transform import ClearingTransform

_MOST_LAYERS = 256


class PerceiverHiddenTransform(ClearingTransform):
    """`perceiver`: `hidden_steps` learnt queries read the sequence. They replace `hiddens` and `hiddens_mask`."""

    def __init__(
        self,
        hidden_size: int,
        hidden_steps: int = 32,
        *,
        num_layers: int = 1,
        num_attention_heads: int = 4,
        num_self_attention_per_cross_attention: int = 1,
        ffn_hidden_size: int | None = None,
        dropout: float = 0.0,
        name: str = "perceiver",
        input_name: str = "hiddens",
    ) -> None:
        super().__init__(name)
        self.hidden_size = width = whole("hidden_size", hidden_size)
        self.hidden_steps = whole("hidden_steps", hidden_steps)
        self.input_name = text("input_name", input_name)
        rounds, heads = whole("num_layers", num_layers, 1, 256), whole("num_attention_heads", num_attention_heads)
        self._each = whole("num_self_attention_per_cross_attention", num_self_attention_per_cross_attention, 0, 64)
        if rounds * (1 + self._each) > _MOST_LAYERS:
            raise UsageError(f"a Perceiver may have {_MOST_LAYERS} layers in all; lower num_layers")
        if width % heads:
            raise UsageError(f"num_attention_heads={heads} must divide hidden_size={width}")
        inner = 4 * width if ffn_hidden_size is None else whole("ffn_hidden_size", ffn_hidden_size)
        sizes = width, heads, inner, number("dropout", dropout, 0, 0.99), "gelu"
        self.init_hidden = nn.Parameter(torch.empty(self.hidden_steps, width))
        self.cross_attn_layers = nn.ModuleList(
            nn.TransformerDecoderLayer(*sizes, norm_first=True) for _ in range(rounds)
        )
        self.self_attn_layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, norm_first=True) for _ in range(rounds * self._each)
        )
        self.final_layernorm = nn.LayerNorm(width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.init_hidden)

    @property
    def input_names(self) -> list[str]:
        return [self.input_name, MASK]

    @property
    def replaced_names(self) -> list[str]:
        return ["hiddens", MASK]

    def _transform(self, inputs: Values, batch_data: Any = None) -> Values:
        tokens, mask = cleared(inputs, self.input_name).to(self.init_hidden.dtype), mask_of(inputs)
        check_width(tokens, self.input_name, self.hidden_size)
        is_real = mask.any(1, keepdim=True)
        # An empty example reads its own zeros, since attention over nothing is NaN. It stays empty.
        padding = ~mask & is_real
        latents = self.init_hidden[:, None].expand(-1, len(mask), -1)
        layers = list(self.self_attn_layers)
        for at, reading in enumerate(self.cross_attn_layers):
            update = reading(latents, tokens, memory_key_padding_mask=padding)
            for layer in layers[at * self._each : (at + 1) * self._each]:
                update = layer(update)
            latents = latents + update
        latent_mask = is_real.repeat(1, self.hidden_steps).to(inputs[MASK].dtype)
        return {"hiddens": harmless(self.final_layernorm(latents)), MASK: latent_mask}
