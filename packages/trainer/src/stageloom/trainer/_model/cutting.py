"""How the trainer calls a transformers model, and where that forward is cut."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stageloom.core._internal import one_thread
from stageloom.models._internal import Outline, checked_outline
from stageloom.models._rows.packing import forward_arguments
from stageloom.trainer._model.architecture import DROPOUT, config_of, empty_model, with_dropout, with_text
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.model import ModelSpec

_outlines: dict[tuple[str, bool, bool, bool], Outline] = {}
# A microbatch has these in a form of its own.
_OF_THE_TEXT = ("input_ids", "labels", "attention_mask", "position_ids", "images")


def training_settings(settings: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """The blocks add up the balancing loss themselves."""
    if config.tower:
        settings = _with_tower_dropout(settings, 0.0 if config.tower == "frozen" else config.dropout)
    return with_text(with_dropout(settings, config.dropout), {"use_cache": False, "output_router_logits": False})


def _with_tower_dropout(settings: Mapping[str, Any], rate: float | None) -> Mapping[str, Any]:
    """As for the language model, a rate also stops whole layers from being dropped."""
    if rate is None or not isinstance(tower := settings.get("vision_config"), dict):
        return settings
    own = [key for key, value in config_of(settings).vision_config.to_dict().items() if type(value) in (int, float)]
    rates = {key: float(rate) for key in own if DROPOUT.fullmatch(key)}
    rates |= {key: 0.0 for key in own if key.endswith(("layerdrop", "drop_path_rate"))}
    return {**settings, "vision_config": tower | rates}


def forward_for(head: str, *, images: bool = False) -> Callable[[Any, Mapping[str, Any]], Any]:
    return _hidden_states if head == "score" else partial(_logits, images=images)


def outline_for(spec: ModelSpec, *, halves: bool = False) -> Outline:
    settings = training_settings(spec.settings, spec.config)
    return outline_of(settings, spec.head, halves=halves, images=bool(spec.config.tower))


def outline_of(settings: Mapping[str, Any], head: str, *, halves: bool = False, images: bool = False) -> Outline:
    """Checked against the untouched model. It needs no device and no other thread, so the caller may still fork."""
    if (key := (json.dumps(settings, default=str), head == "score", halves, images)) not in _outlines:
        model = empty_model(settings, head)
        # Its layers return the most that any attention's do.
        model.config._attn_implementation = "eager"
        with one_thread():
            _outlines[key] = checked_outline(model, forward_for(head, images=images), halves=halves, images=images)
    return _outlines[key]


def _logits(model: Any, microbatch: Mapping[str, Any], *, images: bool) -> Any:
    arguments = forward_arguments(model, microbatch)
    if images:
        keys = microbatch["images"].keys if "images" in microbatch else inspect.signature(model.forward).parameters
        arguments |= {key: microbatch[key] for key in keys if key in microbatch and key not in _OF_THE_TEXT}
        if getattr(positions := microbatch.get("position_ids"), "ndim", 0) == 3:
            arguments["position_ids"] = positions
    return model(**arguments, return_dict=True).logits


def _hidden_states(model: Any, microbatch: Mapping[str, Any]) -> Any:
    return model.base_model(**forward_arguments(model, microbatch), return_dict=True)[0]
