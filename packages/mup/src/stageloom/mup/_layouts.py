"""What the axes of a module's parameters mean, and how the module draws them."""

import math
from typing import NamedTuple

from torch import nn

from stageloom.mup._readout import MuReadout
from stageloom.mup._rules import BaseShape

TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
TORCH_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)
RECURRENT = (nn.RNNBase, nn.RNNCellBase)


class Owner(NamedTuple):
    """A module that holds a parameter, and the name that it has there."""

    path: str
    module: nn.Module
    own: str
    #: Whether the module chooses among experts.
    routes: bool


class Layout(NamedTuple):
    """Which of a weight's axes are its outputs and its inputs."""

    fan_out: int | None
    fan_in: int | None
    #: The first axis counts experts, and is no fan even if it grows.
    stacked: bool = False


def is_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or type(module).__name__.endswith("Embedding")


def is_layer(module: nn.Module) -> bool:
    """Whether its weight multiplies its first argument."""
    return isinstance(module, (*TORCH_LAYERS, MuReadout)) or type(module).__name__.endswith(("Linear", "Conv1D"))


def is_router(module: nn.Module, name: str, parent: nn.Module | None) -> bool:
    beside_experts = name in ("gate", "router") and isinstance(getattr(parent, "experts", None), nn.Module)
    return beside_experts or type(module).__name__.endswith("Router")


def layout_of(owner: Owner, base: BaseShape, transposed: bool) -> Layout:
    module, axes = owner.module, len(base)
    of_experts = not is_layer(module) and "expert" in f"{owner.path} {type(module).__name__} {owner.own}".lower()
    if owner.routes:
        return Layout(None, 1 if axes > 1 else None, stacked=True)
    if axes < 2:
        return Layout(0 if axes else None, None)
    if of_experts and "bias" in owner.own:
        return Layout(axes - 1, None, stacked=True)
    stacked = axes == 3 and not is_layer(module) and not isinstance(module, nn.Bilinear)
    stacked = stacked and (of_experts or (base[1] is not None and base[2] is not None))
    transposed = (
        transposed
        or isinstance(module, TRANSPOSED_CONVOLUTIONS)
        or type(module).__name__ == "Conv1D"
        or getattr(module, "is_transposed", False) is True
        or (is_embedding(module) and owner.own == "weight")
    )
    first, second = (1, 2) if stacked else (0, 1)
    return Layout(second, first, stacked) if transposed else Layout(first, second, stacked)


def default_fan(owner: Owner) -> tuple[str, slice | int] | None:
    """torch draws this parameter uniformly within 1 / sqrt(fan). The fan is read from these axes of that parameter."""
    if isinstance(owner.module, (*TORCH_LAYERS, MuReadout)) and owner.own in ("weight", "bias"):
        return "weight", slice(1, None)
    if isinstance(owner.module, RECURRENT) and not getattr(owner.module, "proj_size", 0):
        return ("weight_hh_l0" if isinstance(owner.module, nn.RNNBase) else "weight_hh"), 1
    return None


def product(sizes: tuple[int, ...], axes: slice | int) -> int:
    return math.prod(sizes[axes]) if isinstance(axes, slice) else sizes[axes]


def stated_stds(model: nn.Module) -> list[float]:
    """transformers and Megatron draw with one standard deviation at every width. Embeddings may have a second."""
    for module in model.modules():
        config = vars(module).get("config")
        for key in ("initializer_range", "init_method_std"):
            if isinstance(std := getattr(config, key, None), float):
                second = getattr(config, "embedding_init_method_std", None)
                return [std, second] if isinstance(second, float) else [std]
    return []
