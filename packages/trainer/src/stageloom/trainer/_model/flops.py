"""The arithmetic that a training step needs, without recomputation or padding."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from stageloom.trainer._data.flat import Shape
from stageloom.trainer._model.cutting import outline_for
from stageloom.trainer._model.model import Model
from stageloom.trainer._model.quantization import forms_of
from stageloom.trainer._model.supported import EXPERTS
from stageloom.trainer._model.teacher import WithTeacher
from stageloom.trainer._model.transformer_spec import TransformerSpec

# A multiply-add is two operations. A frozen weight has no product for its own gradient.
_FORWARD, _FROZEN, _TRAINED = 2, 4, 6
_CHOSEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k")


@dataclass(frozen=True)
class TowerFlops:
    """Of one image, by how many values its pixels have. The projector is left out."""

    values_a_patch: int
    a_patch: float
    a_score: float
    #: The most patches that attend to each other, where an image is cut into tiles.
    tile: float

    def __call__(self, values: int) -> float:
        patches = values / self.values_a_patch
        return patches * (self.a_patch + self.a_score * min(patches, self.tile))


@dataclass(frozen=True)
class Flops:
    """Forward and backward, of the matrix products and attention."""

    a_token: float
    a_label: float
    #: For each query and key that it sees, by the layers' window.
    a_score: tuple[tuple[float, float], ...]
    tower: TowerFlops | None = None

    def __call__(self, shape: Shape) -> float:
        flops = self.a_token * shape.tokens + self.a_label * shape.labels
        flops += sum(map(self.tower, shape.images)) if self.tower else 0
        for window, each in self.a_score:
            for prompt, *answers in shape.groups:
                own = _scores(prompt, window)
                flops += each * (own + sum(_scores(prompt + answer, window) - own for answer in answers))
        return flops


def count_flops(model: Model) -> Flops | None:
    """Before the blocks are divided among tensor ranks. None for a model that is not transformers' decoder."""
    if not isinstance(model.spec, TransformerSpec):
        return None
    if not (teacher := WithTeacher(model).teacher):
        if not (images := outline_for(model.spec).images if model.spec.config.tower else None):
            return _count(model, model.blocks)
        return replace(_count(model, model.blocks[images.join :]), tower=_tower(model, model.blocks[: images.join]))
    own = _count(model, [*model.blocks[: -len(teacher.blocks)], model.blocks[-1].get_submodule("student_head")])
    # A live teacher has only its forward.
    theirs, share = _count(teacher, teacher.blocks), _FORWARD / _FROZEN
    scores = (*own.a_score, *((window, each * _FORWARD / _TRAINED) for window, each in theirs.a_score))
    return Flops(own.a_token + theirs.a_token * share, own.a_label + theirs.a_label * share, scores)


def _count(model: Model, blocks: list[nn.Module]) -> Flops:
    config: Any = model.module.config
    text, head = config.get_text_config(), getattr(blocks[-1], "lm_head", None)
    # As a dict, since a size that differs among the layers cannot be read as an attribute.
    sizes = text.to_dict()
    sizes |= {usual: sizes[own] for usual, own in text.attribute_map.items() if own in sizes}
    experts = next((count for key in EXPERTS if isinstance(count := sizes.get(key), int)), 0)
    chosen = next((count for key in _CHOSEN if isinstance(count := sizes.get(key), int)), experts)
    a_token = a_label = 0.0
    for module in (module for block in blocks[1:] for module in block.modules()):
        if isinstance(module, nn.Embedding):
            continue
        weights = [(p.shape, p.requires_grad) for p in module.parameters(recurse=False) if p.dim() > 1]
        for shape, trained in (*weights, *((form.shape, False) for form in forms_of(module).values())):
            share = chosen / experts if len(shape) == 3 and shape[0] == experts else 1
            flops = math.prod(shape) * share * (_TRAINED if trained else _FROZEN)
            if module is head and model.spec.head == "log_probs":
                a_label += flops
            else:
                a_token += flops
    return Flops(a_token, a_label, _attention(sizes, len(blocks) - 2))


def _tower(model: Model, blocks: list[nn.Module]) -> TowerFlops | None:
    """A frozen tower has only its forward."""
    weights = [each for each in nn.ModuleList(blocks).parameters() if each.dim() > 1]
    if len(blocks) < 2 or not weights:
        return None
    config: Any = model.module.config
    sizes, least = config.vision_config.to_dict(), _FORWARD if model.spec.config.tower == "frozen" else _FROZEN
    layers = (each for each in nn.ModuleList(blocks[1:]).parameters() if each.dim() > 1)
    a_patch = sum(each.numel() * (_TRAINED if each.requires_grad else least) for each in layers)
    # The layers that attend within small windows cost next to nothing for that.
    attending = len(sizes.get("fullatt_block_indexes") or blocks[1:])
    a_score = 2.0 * (_FORWARD if least == _FORWARD else _TRAINED) * len(weights[0]) * attending
    side, patch = sizes.get("image_size"), sizes.get("patch_size")
    tile = (side / patch) ** 2 if isinstance(side, int) and isinstance(patch, int) else math.inf
    return TowerFlops(weights[0].shape[1:].numel(), a_patch, a_score, tile)


def _attention(sizes: dict[str, Any], layers: int) -> tuple[tuple[float, float], ...]:
    heads, size = sizes.get("num_attention_heads"), sizes.get("head_dim")
    if not isinstance(heads, int):
        return ()
    width = heads * size if isinstance(size, int) else sizes.get("hidden_size", 0)
    window = sizes.get("sliding_window")
    window = window if isinstance(window, int) and window > 0 else math.inf
    kinds = sizes.get("layer_types") or ["sliding_attention"] * layers
    attending = (kind for kind in kinds if "attention" in kind and "linear" not in kind)
    windows = Counter(window if "sliding" in kind else math.inf for kind in attending)
    return tuple((window, 2.0 * _TRAINED * width * count) for window, count in windows.items())


def _scores(length: int, window: float) -> float:
    seen = min(length, window)
    return seen * (seen + 1) / 2 + (length - seen) * seen
