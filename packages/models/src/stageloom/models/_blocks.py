"""Blocks, each of which carries out its share of a record."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import attrgetter, is_
from types import EllipsisType, NoneType
from typing import Any, Self

import torch
from torch import Tensor, nn

from stageloom.core import Step, UsageError, current_step
from stageloom.models._nested import MAPPINGS, by_key, leaves, map_leaves
from stageloom.models._outline import Forward, Microbatch, Outline
from stageloom.models._own_tensors import OwnTensors
from stageloom.models._record import Bare, Node, Record, not_held, record
from stageloom.models._shapes import Lazy

#: Of earlier records with images. Making one takes milliseconds, which counts where its tensors are this small.
_MOST_KEPT = 4 * 2**20
_WITHOUT_MEMORY = (int, float, str, slice, NoneType, EllipsisType, torch.dtype, torch.device, Bare, Lazy)


@dataclass
class _Kept:
    """A record, with the objects that its microbatch held, and the facts and shapes of its pixels."""

    key: list[Any]
    pixels: list[Any]
    record: Record

    def is_for(self, key: list[Any], pixels: list[Any]) -> bool:
        return len(key) == len(self.key) and all(map(is_, key, self.key)) and pixels == self.pixels

    @cached_property
    def size(self) -> float:
        """The bytes that it keeps alive. An object may hide any number."""
        found = leaves([self.key, [(node.args, node.kwargs) for node in self.record.nodes]])
        held = {id(each): each for each in found if not isinstance(each, _WITHOUT_MEMORY)}.values()
        return sum(each.untyped_storage().nbytes() if type(each) is Tensor else math.inf for each in held)


def _small(records: list[_Kept]) -> list[_Kept]:
    """The latest that fit."""
    totals = accumulate(each.size for each in reversed(records))
    return records[len(records) - sum(total <= _MOST_KEPT for total in totals) :]


class Cut:
    """What one model's blocks share."""

    def __init__(self, model: nn.Module, outline: Outline, forward: Forward) -> None:
        self.model, self.outline, self.forward = model, outline, forward
        self._outside_steps: dict[object, Any] = {}
        self._modules = {path: model.get_submodule(path) for path in (*outline.units, *outline.tables)}

    def __deepcopy__(self, _: object) -> Self:
        """A copy of a block has weights of its own, and needs only the model's code."""
        return self

    def blocks(self) -> list[Block]:
        outline = self.outline
        modules = {path: self.model.get_submodule(path) for paths in (*outline.holds, outline.tables) for path in paths}
        modules |= {path: OwnTensors(modules[path], path) for path in outline.outer.intersection(modules)}
        return [
            Block(self, index, {path: modules[path] for path in (*paths, *outline.tables)})
            for index, paths in enumerate(outline.holds)
        ]

    def record(self, block: Block, microbatch: Microbatch, state: Any) -> Record:
        """Masks are large, so mostly only the latest is kept. A stage's blocks run one after the other."""
        if type(microbatch) is not dict and not isinstance(microbatch, Mapping):
            raise UsageError(
                f"a microbatch must be a dict of the model's arguments, such as input_ids, and block {block.index} "
                f"was given {'none as batch=' if microbatch is None else f'a {type(microbatch).__name__}'}"
            )
        kept = step.gathered if (step := current_step()) else self._outside_steps
        key = [self.model.training, torch.is_grad_enabled(), *microbatch, *microbatch.values()]
        facts, pixels = None, list[Any]()
        if self.outline.images and (pixels := _pixels(self.outline.images.pixels, microbatch, block.index)):
            # A record has none of their values, and a precision policy makes each block a cast of its own.
            key = [each for each in key if not any(each is other for other in pixels)]
            facts = _parted(state)[1] if block.index else None
            pixels = [facts, *((each.shape, each.dtype) for each in pixels)]
        earlier: list[_Kept] = kept.pop(self, [])
        # Outside a step, anything may have changed between two passes.
        found = next((each for each in reversed(earlier) if each.is_for(key, pixels)), None)
        if not found or not (step or block.index):
            found, earlier = None, _small(earlier) if step and self.outline.images else []
            tables = {path: block.part(path) for path in self.outline.tables}
            for path in (path for path, module in self._modules.items() if attrgetter(path)(self.model) is not module):
                raise UsageError(f"{path} has been replaced since the model was cut. Split it again.")
            if step:
                _check_memory(step, block, tables)
            made = record(self.model, self.outline, self.forward, microbatch, tables, facts)
            earlier.append(found := _Kept(key, pixels and [made.facts, *pixels[1:]], made))
        if step or not block.is_last:
            kept[self] = earlier
        return found.record

    def forget(self) -> None:
        self._outside_steps.clear()

    def train(self, mode: bool) -> None:
        """For the code between the units, with its dropouts, which is in no block."""
        for path in self.outline.outer:
            (module := self.model.get_submodule(path)).training = mode
            for child in module.children():
                if not any(True for _ in child.parameters()):
                    child.train(mode)


class Block(nn.Module):
    """A layer, or all that comes before or after a stack of them. It hands on the tensors that are still needed."""

    def __init__(self, cut: Cut, index: int, parts: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.cut, self.index, self.is_last = cut, index, index == len(cut.outline.holds) - 1
        self.training = cut.model.training
        #: The keys of a microbatch whose values no other block reads, for the Pipeline.
        self.private_inputs = cut.outline.images.pixels if cut.outline.images and not index else ()
        self._names: dict[str, str] = {}
        for path, part in parts.items():
            name = "layer" if path in cut.outline.layers else path.rpartition(".")[2] or "model"
            self._names[path] = name = f"{name}_{len(self._names)}" if hasattr(self, name) else name
            self.add_module(name, part)
        images = cut.outline.images
        #: The children that a microbatch without images never reaches, for the Pipeline.
        self.optional_children = tuple(
            name for path, name in self._names.items() if images and (path in images.layers or path in images.hollow)
        )

    def part(self, path: str) -> nn.Module:
        """By its path in the model."""
        if path not in self._names:
            raise not_held(path)
        part: nn.Module = getattr(self, self._names[path])
        return part

    def parts(self) -> dict[str, nn.Module]:
        return {path: self.part(path) for path in self._names}

    def train(self, mode: bool = True) -> Self:
        self.cut.train(mode)
        return super().train(mode)

    def forward(self, state: Any, batch: Any = None) -> Any:
        if torch.compiler.is_compiling():  # Placeholders cannot be traced. The layers themselves can be compiled.
            return torch.compiler.disable(Block.forward)(self, state, batch)
        return self.run(state, self.record(batch if self.index else state, state))

    def record(self, microbatch: Microbatch, state: Any = None) -> Record:
        """`state` is the block's input, which may tell what the first block has read of the pixels."""
        return self.cut.record(self, microbatch, state)

    def run(
        self,
        state: Any,
        record: Record,
        *,
        instead: Mapping[str, Callable[..., Any]] | None = None,
        until: str | None = None,
    ) -> Any:
        """`instead` stand in for units, by path. With `until`, the result is the input of that unit."""
        given = record.entering[self.index]
        if not self.index:
            given, state = [*record.pixels.values()], tuple(state[key] for key in record.pixels)
        elif record.facts:
            state = _parted(state)[0]
        else:
            state = (state,) if len(given) == 1 else state if given else ()
        if not isinstance(state, tuple) or len(state) != len(given):
            raise UsageError(f"block {self.index} needs the {len(given)} tensors that the block before it hands on")
        values = dict(zip(given, state, strict=True))
        del state

        def fill(leaf: Any) -> Any:
            if type(leaf) is Lazy:
                return values[leaf.slot]
            return getattr(self.part(leaf.path), leaf.name) if type(leaf) is Bare else leaf

        for at in range(record.starts[self.index], record.starts[self.index + 1]):
            node = record.nodes[at]
            args, kwargs = map_leaves(fill, (node.args, node.kwargs))
            if (target := node.target) == until:
                return args[0]
            for slot in node.uses:
                if record.last[slot] == at:
                    values.pop(slot, None)
            if isinstance(target, str):
                target = (instead or {}).get(target) or self.part(target)
            _bind(node.results[0], _call(target, args, kwargs, node, record), values, node, record)
            for key, entries in node.results[1].items():
                written = by_key(args, kwargs)[key]
                _bind(entries, {name: written.get(name) for name in entries}, values, node, record)
        if self.is_last:
            return map_leaves(fill, record.output)
        live = tuple(values[slot] for slot in record.entering[self.index + 1])
        return (*live, record.facts) if record.facts else live[0] if len(live) == 1 else live


def _pixels(keys: tuple[str, ...], microbatch: Microbatch, index: int) -> list[Any]:
    found = {key: each for key in keys if isinstance(each := microbatch.get(key), Tensor)}
    if not index and not getattr(microbatch.get("input_ids"), "is_meta", False):
        for key in (key for key, each in found.items() if each.is_meta):
            raise UsageError(f"{key} is on the meta device, and the first block needs its values")
    return list(found.values())


def _parted(state: Any) -> tuple[Any, str]:
    """The tensors and the facts."""
    return (state[:-1], state[-1]) if type(state) is tuple and state and type(state[-1]) is str else (state, "")


def _check_memory(step: Step, block: Block, tables: Mapping[str, nn.Module]) -> None:
    """A table that remembers its inputs is right only if it sees each microbatch once, or they all leave it alike."""
    values = (value for table in tables.values() for value in vars(table).values())
    now = [value for value in values if type(value) is int or (isinstance(value, Tensor) and not value.ndim)]
    first, states = step.gathered.setdefault((block.cut, "tables"), (block.index, []))
    states.append(now)
    # The first microbatch may change it.
    if (step.replaying or block.index != first) and any(
        len(each) != len(now) or not all(map(is_, each, now)) for each in states[1:]
    ):
        raise UsageError(
            f"{' or '.join(tables)} remembers earlier microbatches, as a dynamic RoPE does beyond its context, so a "
            "recomputation or a rank's second stage would get other values. Pad a step's microbatches to one length."
        )


def _call(function: Callable[..., Any], args: Any, kwargs: Any, node: Node, record: Record) -> Any:
    if node.modes is None:
        return function(*args, **kwargs)
    grad, autocast = node.modes
    with torch.set_grad_enabled(grad), torch.autocast(record.device.type, autocast, enabled=autocast is not None):
        return function(*args, **kwargs)


def _bind(expected: Any, found: Any, values: dict[int, Any], node: Node, record: Record) -> None:
    """Give the placeholders their values, and hold the call to whatever the forward was told of its result."""
    pairs: Any = ()
    if type(expected) is Lazy:
        agrees = expected.slot not in record.measured or getattr(found, "shape", None) == expected.like[0]
        agrees &= found is None or isinstance(found, Tensor)
        if record.last[expected.slot] >= 0:
            values[expected.slot] = found
    elif isinstance(expected, tuple | list):
        agrees = isinstance(found, tuple | list) and len(found) == len(expected)
        pairs = zip(expected, found, strict=True) if agrees else ()
    elif isinstance(expected, MAPPINGS):
        agrees = isinstance(found, MAPPINGS) and found.keys() == expected.keys()
        pairs = ((item, found[key]) for key, item in expected.items())
    else:
        agrees = not isinstance(found, Tensor) and found == expected
    if not agrees:
        raise UsageError(
            f"{getattr(node.target, '__name__', node.target)} has returned another structure or shape than the cut "
            "of the model expects. If you have changed the model since, split it again."
        )
    for pair in pairs:
        _bind(pair[0], pair[1], values, node, record)
