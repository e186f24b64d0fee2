"""Where a layer of a twin can be cut in two, found by trying each call that its forward makes."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stageloom.models._blocks import Block
from stageloom.models._halves import halves_of
from stageloom.models._nested import leaves, map_leaves
from stageloom.models._outline import Microbatch, Seam
from stageloom.models._record import RANDOM
from stageloom.models._shapes import operator_name


def find_seam(block: Block, state: Any, microbatch: Microbatch) -> Seam | None:
    """The most even one that a single tensor crosses. `state` is the block's input."""
    outline = block.cut.outline
    # Text alone passes the tower's layers by.
    if (path := outline.by_block()[block.index]) is None or (outline.images and path in outline.images.layers):
        return None
    is_alone = outline.holds[block.index] == [path] and len(outline.units[path]) == 1
    if not is_alone or outline.hands_on[block.index - 1 : block.index + 1] != [1, 1] or outline.units[path][0][1]:
        return None
    layer = block.part(path)
    if [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]:
        return None
    with _Calls(layer) as calls:
        block(state.clone(), microbatch)
    seen = [] if calls.reaches_in else calls.seen
    for _, seam in sorted(_candidates(path, layer, seen, calls.repeatable), key=lambda each: each[0]):
        with suppress(Exception):  # The layer's code may do anything with a placeholder.
            halves_of(block, seam)[1](state.clone(), microbatch)
            return seam
    return None


def _candidates(path: str, layer: nn.Module, calls: list[tuple[str, Any]], most: int) -> Iterator[tuple[int, Seam]]:
    """Each with the weights of its larger half. Both halves have a matrix, and no tensor is in both."""
    children, names = dict(layer.named_children()), [name for name, _ in calls]
    tensors = {name: [*child.parameters(), *child.buffers()] for name, child in children.items()}
    sizes = {name: sum(each.numel() for each in held if each.ndim > 1) for name, held in tensors.items()}
    for at, name in enumerate(names[:most]):
        before, after = set(names[:at]), set(names[at:])
        weights = [sum(sizes[each] for each in half) for half in (before, after)]
        if name not in before and all(weights) and not any(tensors[each] for each in before & after):
            first = tuple(each for each in children if each in before or each not in after)
            second = tuple(each for each in children if each in after)
            results = dict(calls[:at])
            # Best if the layer does not care whether a result is None, since that may change with the kernel.
            for each in (map_leaves(lambda _: True, results), results):
                yield max(weights), Seam(path, name, first, second, each)


class _Calls(TorchFunctionMode):
    """Sees a layer call its children, and whether its own code touches their weights, which one half would lack.

    Both halves run its own code up to the seam. So only the first `repeatable` calls can be one, before which that code
    has drawn no random number and set no attribute.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._layer, self._depth, self._hooks = layer, 0, ExitStack()
        self._names = {child: name for name, child in layer.named_children()}
        self._tensors = set(map(id, (*layer.parameters(), *layer.buffers())))
        self.seen, self.reaches_in, self.repeatable = list[tuple[str, Any]](), False, 0
        self._has_effects, self._before = False, list[Any]()

    def _state(self) -> list[Any]:
        """Python's generator, and the layer's attributes."""
        found = leaves(list(vars(self._layer).values()))
        return [random.getstate(), *(each if isinstance(each, int | float | str) else id(each) for each in found)]

    def __enter__(self) -> "_Calls":
        for module in (self._layer, *self._names):
            self._hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
            self._hooks.enter_context(module.register_forward_hook(self._leave))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._hooks.close()
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._before = self._state()
        elif self._depth == 2:
            self._has_effects |= self._state() != self._before
            self.repeatable += not self._has_effects

    def _leave(self, module: nn.Module, _: Any, result: Any) -> None:
        self._depth -= 1
        self._before = self._state()
        if self._depth == 1:
            self.seen.append((self._names[module], map_leaves(lambda leaf: leaf is not None, result)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._depth == 1:
            given = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            self.reaches_in |= not self._tensors.isdisjoint(map(id, given))
            # What is drawn for an activation, as in dropout, is drawn in one half only.
            is_random = operator_name(func).rstrip("_") in RANDOM | {"uniform"}
            self._has_effects |= is_random and not any(each.requires_grad for each in given)
        return func(*args, **(kwargs or {}))
