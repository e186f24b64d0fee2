"""A model that is trained on images: its tower, its projector and its language model, and its positions."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from stageloom.core import UsageError
from stageloom.models._internal import Outline
from stageloom.trainer._model.architecture import empty_model, towers
from stageloom.trainer._model.config import PARTS, ModelConfig
from stageloom.trainer._model.cutting import outline_for
from stageloom.trainer._model.lora_plan import plan_lora
from stageloom.trainer._model.model import ModelSpec

S = TypeVar("S", bound=ModelSpec)


def with_parts(config: ModelConfig) -> ModelConfig:
    """With what is done to each part filled in."""
    usual = ("frozen", "frozen", "lora") if config.lora_rank else ("frozen", "full", "full")
    defaults = zip(PARTS, usual if config.is_pretrained else ("full",) * 3, strict=True)
    ways: dict[str, Any] = {part: getattr(config, part) or way for part, way in defaults}
    config = replace(config, **ways)
    config.check_parts()
    return config


def with_images(spec: S) -> S:
    """With its tower's blocks, and its parts' paths."""
    outline, model = outline_for(spec), empty_model(spec.settings, spec.head)
    assert outline.images
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and outline.part_of(name) in PARTS:
            raise UsageError(f"{name} is a batch norm, so an image's features would depend on its microbatch")
    config = replace(spec.config, parts=_paths(model, outline))
    if config.lora_rank:
        plan_lora(model, config)
    return replace(spec, config=config, blocks=spec.blocks + len(outline.images.layers) + bool(outline.images.join))


def freeze_parts(model: nn.Module, config: ModelConfig) -> None:
    """Adapters then freeze all that they do not train."""
    for part, paths in (config.parts or {}).items():
        for name, parameter in model.named_parameters():
            if any(f"{name}.".startswith(f"{path}.") for path in paths):
                parameter.requires_grad_(getattr(config, part) == "full")


def _paths(model: nn.Module, outline: Outline) -> dict[str, tuple[str, ...]]:
    """Each part's outermost modules, and its parameters that are in none of them. A tower for audio is in no part."""
    apart = towers(model)

    def part_of(name: str) -> str | None:
        part = outline.part_of(name)
        return part if part in PARTS else None if name in apart else PARTS[-1]

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, str | None]]:
        if len(parts := {part_of(name) for name, _ in module.named_parameters(path)}) == 1:
            yield path, parts.pop()
            return
        yield from ((name, part_of(name)) for name, _ in module.named_parameters(path, recurse=False))
        for name, child in module.named_children():
            yield from walk(f"{path}.{name}".lstrip("."), child)

    found = list(walk("", model))
    return {part: tuple(path for path, own in found if own == part) for part in PARTS}


class RopePositions:
    """The positions that the model's own `get_rope_index` gives a document, where they have several axes."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._owner: Any = next(
            (m for m in empty_model(settings, "lm").modules() if hasattr(m, "get_rope_index")), None
        )

    def __bool__(self) -> bool:
        return self._owner is not None

    def __call__(self, tokens: NDArray[np.int64], inputs: Mapping[str, NDArray[Any]]) -> NDArray[np.int64]:
        taken = inspect.signature(self._owner.get_rope_index).parameters
        given = {key: torch.tensor(each) for key, each in inputs.items() if key in taken}
        positions: torch.Tensor = self._owner.get_rope_index(input_ids=torch.tensor(tokens[None]), **given)[0]
        if positions.is_floating_point():
            raise UsageError("its positions are not whole numbers")
        return positions[:, 0].numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return RopePositions, (self._settings,)
