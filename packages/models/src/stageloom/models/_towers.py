"""What images add to an outline, and which of a model's modules are its tower and its projector."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.models._nested import leaves, map_leaves
from stageloom.models._outline import Call, Expected, Images, Outline, expected_of, outline_of
from stageloom.models._record import Bare, Record
from stageloom.models._shapes import Hollow, Lazy


def add_images(outline: Outline, twin: nn.Module, pixels: tuple[str, ...], calls: Sequence[Call]) -> None:
    """`outline` is that of text, and `calls` are those of a run with images."""
    seen = outline_of(twin, calls, calls)
    units = [path for path in seen.units if path not in outline.units]
    layers = frozenset(units).intersection(seen.layers)
    if not units:
        raise UsageError("its forward calls no module for them that it does not call for text")
    if [path for path in seen.layers if path not in layers] != outline.layers:
        raise UsageError("they change which of the language model's layers its forward calls")
    for path in (path for path in seen.layers if path in layers and len(seen.units[path]) > 1):
        raise UsageError(f"its forward calls {path} more than once, as for each image in turn")
    hollow: dict[str, Callable[..., Any]] = {}
    for path in units:
        own = [call for call in calls if call.path == path]
        outline.units[path] = [expected_of(call, call) for call in own]
        shapes = {leaf.shape for leaf in leaves(own[0].results) if isinstance(leaf, Tensor)}
        if path in layers and shapes == {own[0].sizes[3:]}:
            outline.units[path] = map_leaves(_like_the_input, outline.units[path])
        else:
            hollow[path] = Hollow(twin.get_submodule(path))
    before = seen.layers.index(outline.layers[0])
    outline.images = Images(pixels, layers, before + 1 if before else 0, hollow, {})
    outline.layers, outline.tables = seen.layers, list(dict.fromkeys([*outline.tables, *seen.tables]))
    outline.bare = [name for name in outline.bare if name in seen.bare]


def _like_the_input(leaf: object) -> object:
    if not isinstance(leaf, Expected):
        return leaf
    return Expected(leaf.shape, tuple(range(3, 3 + len(leaf.shape))), leaf.dtype)


def find_parts(outline: Outline, twin: nn.Module, text: Record, images: Record) -> dict[str, str]:
    """The tower is the module that is given the pixels. The projector is whatever else only images reach.

    A module with a matrix that takes the tower's features on towards the text is the projector too, wherever it is.
    """
    shared = {name for names in map(_held, text.nodes) for name in names}

    def outermost(name: str) -> str:
        around = (".".join(name.split(".")[:depth]) + "." for depth in range(1, name.count(".") + 2))
        return next(each for each in around if not any(f"{other}.".startswith(each) for other in shared))[:-1]

    own = [(node, name) for node in images.nodes for name in _held(node) if name not in shared]
    parts = {outermost(name): "projector" for _, name in own}
    parts |= {outermost(name): "tower" for node, name in own if not images.from_pixels.isdisjoint(node.uses)}
    follows_a_layer = False
    for node, name in own:
        follows_a_layer |= name in outline.layers
        is_used = any(type(leaf) is Lazy and images.last[leaf.slot] >= 0 for leaf in leaves(node.results))
        is_between = follows_a_layer and is_used and name == node.target and name not in outline.layers
        if is_between and any(each.ndim > 1 for each in twin.get_submodule(name).parameters()):
            parts[name] = "projector"
    return parts


def _held(node: tuple[object, ...]) -> list[str]:
    """The unit, and the names of the bare tensors."""
    bare = [f"{leaf.path}.{leaf.name}".lstrip(".") for leaf in leaves(node[1:3]) if type(leaf) is Bare]
    return [node[0], *bare] if isinstance(node[0], str) else bare
