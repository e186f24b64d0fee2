"""Scaling with the number of residual layers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from stageloom.core import UsageError
from stageloom.mup._names import listed


@dataclass(frozen=True)
class Depth:
    """Where a model's residual layers are, and how they scale.

    Args:
        layers: The name of the list of layers, such as "model.layers".
        branches: The modules of a layer whose outputs are added to the residual stream, such as ["self_attn", "mlp"].
        alpha: Branches are multiplied by ratio ** -alpha. 1 is CompleteP, and 0.5 is Depth-muP.
        ratio: The whole model's layers over the base model's. By default both are counted.
        shrunk: Weights that the model draws smaller by the square root of its depth, as GPT-2 does. That is undone.
    """

    layers: str
    branches: Sequence[str]
    _: KW_ONLY
    alpha: float = 1.0
    ratio: float | None = None
    shrunk: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "branches", listed(self.branches))
        object.__setattr__(self, "shrunk", listed(self.shrunk))
        if not self.branches:
            raise UsageError("Depth needs branches: the modules whose outputs a layer adds to the residual stream")
        if not 0.5 <= self.alpha <= 1:
            raise UsageError(f"Depth's alpha must be from 0.5 (Depth-muP) to 1 (CompleteP), not {self.alpha}")
        if self.ratio is not None and not 0 < self.ratio < math.inf:
            raise UsageError(f"Depth's ratio must be a positive number, not {self.ratio}")


def place(depth: Depth | None, name: str) -> tuple[str, str] | None:
    """The layer that `name` is in, and the rest of the name."""
    if depth is None or not name.startswith(prefix := f"{depth.layers}." if depth.layers else ""):
        return None
    layer, _, rest = name.removeprefix(prefix).partition(".")
    return (layer, rest) if rest else None


def count_layers(depth: Depth, names: Iterable[str], what: str) -> int:
    layers = {found[0] for name in names if (found := place(depth, name))}
    if not layers:
        raise UsageError(f"{what} has no layers under {depth.layers!r}; name the list of layers in Depth(layers=)")
    return len(layers)


class Counterparts:
    """Finds a name in a model of another depth: itself, or the same part of another layer."""

    def __init__(self, names: Iterable[str], depth: Depth | None) -> None:
        self._names, self._depth = dict.fromkeys(names), depth
        self._parts = {found[1]: name for name in self._names if (found := place(depth, name))}

    def __call__(self, name: str) -> str | None:
        if name in self._names:
            return name
        found = place(self._depth, name)
        return self._parts.get(found[1]) if found else None
