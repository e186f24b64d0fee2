"""transformers' T5: its settings, its weights in a checkpoint, and its initial values."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import T5Config, T5ForConditionalGeneration
from transformers.models.t5.modeling_t5 import T5LayerNorm

from stageloom.core import UsageError
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.drawing import draw_normal
from stageloom.trainer._model.weights import WeightFiles

SHARED, HEAD = "shared.weight", "lm_head.weight"
#: The modules that a run adds to the T5.
HIDDENS, PROJECTION = "hiddens", "latent_projection"
_FLOATS = ("F64", "F32", "F16", "BF16")
# The first T5 checkpoints hold a table that no release of transformers reads.
_OBSOLETE = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def scratch_settings(config: ModelConfig, vocabulary: int, end: int) -> dict[str, Any]:
    return {
        "model_type": "t5",
        "vocab_size": vocabulary,
        "d_model": config.hidden_size,
        "d_kv": config.hidden_size // config.num_attention_heads,
        "d_ff": config.intermediate_size or 4 * config.hidden_size,
        "num_layers": config.num_hidden_layers,
        "num_decoder_layers": config.num_decoder_layers or config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        "tie_word_embeddings": config.tie_word_embeddings,
        "scale_decoder_outputs": config.tie_word_embeddings,
        **dict.fromkeys(("decoder_start_token_id", "pad_token_id", "eos_token_id"), end),
    }


def empty_t5(settings: Mapping[str, Any]) -> Any:
    """On the meta device. transformers always ties the head, and parts it again as it loads one that differs."""
    with torch.device("meta"):
        model: Any = T5ForConditionalGeneration(T5Config.from_dict(copy.deepcopy(dict(settings))))
        model.config.scale_decoder_outputs = settings["scale_decoder_outputs"]
        shared = model.encoder.embed_tokens.weight = model.decoder.embed_tokens.weight = model.shared.weight
        model.lm_head.weight = shared if settings["tie_word_embeddings"] else nn.Parameter(torch.empty_like(shared))
    return model


def add_projection(model: nn.Module, latent_size: int, width: int) -> nn.Module:
    """What brings a latent to the decoder's width."""
    projection = nn.Identity() if latent_size == width else nn.Linear(latent_size, width, device="meta")
    model.add_module(PROJECTION, projection)
    return projection


def stored_keys(model: nn.Module, checkpoint: WeightFiles) -> dict[str, str]:
    """The checkpoint's key for each parameter. A tied one may be stored under any of its names."""
    spellings: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        spellings.setdefault(parameter, []).append(name)
    keys, where = {}, f"the weights in {checkpoint.folder}"
    for tensor, names in spellings.items():
        key = next((name for name in names if name in checkpoint.entries), None)
        if key is None:
            raise UsageError(f"{where} lack {names[0]}. Check that they are a whole T5, with every shard there.")
        entry = checkpoint.entries[key]
        if entry.dtype not in _FLOATS or entry.shape != tensor.shape:
            raise UsageError(
                f"{where} have {key} as {entry.dtype} of shape {list(entry.shape)}, "
                f"and their config calls for floats of shape {list(tensor.shape)}"
            )
        keys[names[0]] = key
    known = {_OBSOLETE, *(name for names in spellings.values() for name in names)}
    if left := [key for key in checkpoint.entries if key not in known and key.startswith(("encoder.", "decoder."))]:
        raise UsageError(f"{where} have {left[0]}, for which their config has no place")
    return keys


def draw_initial(name: str, module: nn.Module, parameter: Tensor, sizes: Any) -> None:
    """T5's own rule, in which the queries start small in place of scaling the attention. Drawn on the host."""
    shape = parameter.shape
    if isinstance(module, T5LayerNorm):
        parameter.fill_(1)
    elif name.endswith(".bias") or ".lora_B." in name:
        parameter.zero_()
    elif ".lora_A." in name:  # As peft draws it.
        parameter.copy_(torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5))
    else:
        draw_normal(module, parameter, initial_std(name, shape, sizes))


def initial_std(name: str, shape: Sequence[int], sizes: Any) -> float:
    if name.endswith(".q.weight"):
        std = (sizes.d_model * sizes.d_kv) ** -0.5
    elif name.endswith(".relative_attention_bias.weight"):
        std = sizes.d_model**-0.5
    elif name == SHARED or (name == HEAD and sizes.scale_decoder_outputs):
        std = 1.0
    else:
        std = shape[1] ** -0.5
    return float(std)


def t5_targets(model: nn.Module, wanted: Sequence[str]) -> list[str]:
    """For LoRA."""
    from stageloom.trainer._model.lora import choose_targets  # peft takes seconds to import.

    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear) and ".block." in path]
    return choose_targets(linear, wanted)
