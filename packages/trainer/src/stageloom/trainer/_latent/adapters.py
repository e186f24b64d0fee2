"""LoRA on a T5's layers. The hiddens module and its projection are added afterwards, so they train in full."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.lora import adapt, choose_targets, lora_record
from stageloom.trainer._model.model import ModelSpec


class Adapters:
    def __init__(self, model: nn.Module, spec: ModelSpec, config: ModelConfig) -> None:
        self._spec, self._config = spec, config
        self._settings = adapt(model, t5_targets(model, config.lora_targets), config)

    def record(self) -> dict[str, Any]:
        return lora_record(self._spec, self._config, self._settings)


def t5_targets(model: nn.Module, wanted: Sequence[str]) -> list[str]:
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear) and ".block." in path]
    return choose_targets(linear, wanted)
