"""A model's settings at another width or depth. Every other width of it grows in proportion."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.model import ModelSpec, Size

_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "n_inner", "d_ff")


def resized_section(config: ModelConfig, size: Size) -> ModelConfig:
    if not config.function and size.width % (2 * size.heads):
        raise UsageError(f"a Llama of width {size.width} cannot have {size.heads} heads of an even size")
    shared, inner, decoder = config.num_key_value_heads, config.intermediate_size, config.num_decoder_layers
    return replace(
        config,
        hidden_size=size.width,
        num_attention_heads=size.heads,
        num_hidden_layers=size.layers,
        num_key_value_heads=shared and _shared_heads(shared, config.num_attention_heads, size.heads),
        intermediate_size=inner and _in_proportion(inner, config.hidden_size, size.width),
        num_decoder_layers=decoder and _in_proportion(decoder, config.num_hidden_layers, size.layers),
    )


def resized_settings(spec: ModelSpec, size: Size) -> dict[str, Any]:
    """Its config.json."""
    settings, own = spec.settings, spec.transformers_config()
    width, heads = own.hidden_size, own.num_attention_heads
    head_size = getattr(own, "head_dim", None) or width // heads
    new_size, rest = divmod(head_size * size.width * heads, width * size.heads)
    if rest or size.width % size.heads or (new_size % 2 and own.model_type not in ("gpt2", "t5")):
        raise UsageError(f"this model cannot have a width of {size.width} with {size.heads} heads of an even size")
    changes: dict[str, Any] = {"hidden_size": size.width, "num_attention_heads": size.heads}
    changes |= {key: _in_proportion(n, width, size.width) for key in _INNER_WIDTHS if (n := getattr(own, key, None))}
    if shared := getattr(own, "num_key_value_heads", None):
        changes |= {"num_key_value_heads": _shared_heads(shared, heads, size.heads), "head_dim": new_size}
    if own.is_encoder_decoder:
        decoder = _in_proportion(own.num_decoder_layers, own.num_layers, size.layers)
        changes |= {"head_dim": new_size, "num_decoder_layers": decoder}
    if scalar := getattr(own, "query_pre_attn_scalar", None):
        changes["query_pre_attn_scalar"] = _in_proportion(scalar, head_size, new_size)
    if size.layers != own.num_hidden_layers:
        changes["num_hidden_layers"] = size.layers
        if kinds := getattr(own, "layer_types", None):
            changes["layer_types"] = list(islice(cycle(kinds), size.layers))
    kept = {key: value for key, value in settings.items() if key not in changes}
    return kept | {own.attribute_map.get(key, key): value for key, value in changes.items()}


def _in_proportion(value: int, old: int, new: int) -> int:
    return max(1, round(value * new / old))


def _shared_heads(shared: int, old: int, new: int) -> int:
    return max(count for count in range(1, _in_proportion(shared, old, new) + 1) if new % count == 0)
