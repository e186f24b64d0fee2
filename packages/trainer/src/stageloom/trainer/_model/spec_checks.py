"""What a named model cannot do that its run asks for, found before any rank starts."""

from collections.abc import Iterator, Mapping
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._model.architecture import DROPOUT, empty_model, towers
from stageloom.trainer._model.cutting import outline_of, training_settings
from stageloom.trainer._model.initialization import check_can_draw
from stageloom.trainer._model.model import ModelSpec


def check_spec(spec: ModelSpec, *, adds_layers: bool) -> None:
    config = spec.config
    for key, value in _leaves(config.overrides):
        if DROPOUT.fullmatch(key) and config.dropout not in (None, value):
            raise UsageError(
                f"model.overrides sets {key}, and model.dropout={config.dropout} would take its place. "
                "Set model.dropout=null to use the config's rates."
            )
    if not (config.from_scratch or adds_layers):
        return
    model = empty_model(spec.settings, spec.head)
    if config.from_scratch and towers(model) and not config.tower:
        raise UsageError(
            f"model.name={config.name} is multimodal, and from scratch nothing would train its towers. Give it data "
            "with images, or name a folder whose config.json is the text_config of this one."
        )
    last = outline_of(training_settings(spec.settings, config), spec.head).layers[-1]
    check_can_draw(model, "" if config.from_scratch else last)


def _leaves(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in overrides.items():
        yield from _leaves(value) if isinstance(value, Mapping) else [(str(key), value)]
