"""How the trainer calls a transformers model, and where that forward is cut."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from stageloom.core._internal import one_thread
from stageloom.models._internal import Outline, checked_outline
from stageloom.models._rows.packing import forward_arguments
from stageloom.trainer._model.architecture import empty_model, with_dropout, with_text
from stageloom.trainer._model.config import ModelConfig

_outlines: dict[tuple[str, bool, bool], Outline] = {}


def training_settings(settings: Mapping[str, Any], config: ModelConfig) -> dict[str, Any]:
    """The blocks add up the balancing loss themselves."""
    return with_text(with_dropout(settings, config.dropout), {"use_cache": False, "output_router_logits": False})


def forward_for(head: str) -> Callable[[Any, Mapping[str, Any]], Any]:
    return _hidden_states if head == "score" else _logits


def outline_of(settings: Mapping[str, Any], head: str, *, halves: bool = False) -> Outline:
    """Checked against the untouched model. It needs no device and no other thread, so the caller may still fork."""
    if (key := (json.dumps(settings, default=str), head == "score", halves)) not in _outlines:
        model = empty_model(settings, head)
        # Its layers return the most that any attention's do.
        model.config._attn_implementation = "eager"
        with one_thread():
            _outlines[key] = checked_outline(model, forward_for(head), halves=halves)
    return _outlines[key]


def _logits(model: Any, microbatch: Mapping[str, Any]) -> Any:
    return model(**forward_arguments(model, microbatch), return_dict=True).logits


def _hidden_states(model: Any, microbatch: Mapping[str, Any]) -> Any:
    return model.base_model(**forward_arguments(model, microbatch), return_dict=True)[0]
