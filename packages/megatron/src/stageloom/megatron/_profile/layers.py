"""The kinds of layer that a model has, and the model that has one of each."""

from __future__ import annotations

import copy
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from stageloom.core import UsageError

_UNPIPELINED = {
    "pipeline_model_parallel_size": 1,
    "virtual_pipeline_model_parallel_size": None,
    "pipeline_model_parallel_layout": None,
    "num_layers_in_first_pipeline_stage": None,
    "num_layers_in_last_pipeline_stage": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}
#: With these, a layer's input is not the embedding's output, or a layer does not run alone.
_NOT_A_CHAIN = ("enable_mhc_connections", "wide_residual", "moe_shortcut_connection", "moe_num_hash_layers")
_WORDS = {"window_attn_skip_freq": "sliding", "linear_attention_freq": "linear", "moe_layer_freq": "expert"}
_SYMBOLS = {"M": "Mamba", "*": "attention", "-": "MLP", "E": "expert"}


@dataclass(frozen=True)
class Layers:
    """A model's layers, by kind."""

    #: Each layer's label, and those labels once each.
    kinds: list[str]
    distinct: list[str]
    #: The config of a model with only the distinct layers and no pipeline, and a hybrid model's pattern for it.
    config: Any
    pattern: str | None
    #: The whole hybrid model's, without its stages.
    whole_pattern: str | None


def layers_of(config: Any, args: Namespace) -> Layers:
    if found := [name for name in _NOT_A_CHAIN if getattr(config, name, None)]:
        raise UsageError(f"with {found[0]} a layer cannot be measured alone, so this model cannot be profiled")
    given = getattr(args, "hybrid_layer_pattern", None) or getattr(args, "hybrid_override_pattern", None)
    whole = given.replace("|", "") if given else None
    symbols, slash, multi_token = (whole or "").partition("/")
    if (config.mtp_num_layers or slash) and config.pipeline_model_parallel_size > 1:
        raise UsageError("Megatron builds multi-token layers on the last stage only, so profile with pipeline size 1")
    if whole and len(symbols) != config.num_layers:
        raise UsageError(f"the hybrid layer pattern has {len(symbols)} layers, and the config {config.num_layers}")
    marks = _marks(config, hybrid=bool(whole))
    words = [[_WORDS[name] for name in marks if marks[name][index]] for index in range(config.num_layers)]
    for each, symbol in zip(words, symbols, strict=False):
        each[:] = [*(each if symbol == "*" else ()), _SYMBOLS.get(symbol, symbol)]
    kinds = [" ".join([*each, "layer"]) for each in words]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    shallow = copy.copy(config)
    vars(shallow).update(_UNPIPELINED, num_layers=len(firsts))
    vars(shallow).update({name: [each[index] for index in firsts] for name, each in marks.items()})
    if config.recompute_granularity == "full":  # the profiler prices that itself
        shallow.recompute_granularity = None
    pattern = whole and "".join(symbols[index] for index in firsts) + slash + multi_token
    return Layers(kinds, [kinds[index] for index in firsts], shallow, pattern, whole)


def _marks(config: Any, hybrid: bool) -> dict[str, list[int]]:
    """For each setting that tells layers apart, a 1 for each layer that it marks. Megatron also takes a period."""
    used = {
        "window_attn_skip_freq": config.window_size,
        "linear_attention_freq": not hybrid,
        "moe_layer_freq": config.num_moe_experts and not hybrid,
    }
    marks = {}
    for name in _WORDS:
        if used[name] and (value := getattr(config, name, None)) is not None:
            indices = range(config.num_layers)
            if isinstance(value, int):
                value = [i % value == 0 if name == "moe_layer_freq" else (i + 1) % value != 0 for i in indices]
            marks[name] = [int(value[index]) for index in indices]
    return marks
