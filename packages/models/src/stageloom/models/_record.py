"""Runs a model's forward without its weights, and records what it would have done with them.

Work on the inputs alone, such as masks and rotary tables, is done for real. A unit only returns placeholders.
An operator that is given a placeholder or a weight, or that draws random numbers, is recorded and returns placeholders.
Pixels are placeholders too, so only the first block needs their values.
"""

from __future__ import annotations

import json
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from stageloom.core import UsageError
from stageloom.models._nested import by_key, leaves, map_leaves
from stageloom.models._outline import Expected, Forward, Microbatch, Outline, sizes_of
from stageloom.models._own_tensors import forward_hooks, output_collectors
from stageloom.models._shapes import FACTORIES, META, Lazy, like, on_meta, operator_name

RANDOM = FACTORIES | {"dropout", "bernoulli", "normal", "multinomial", "rand_like", "randn_like", "randint_like"}
WITHOUT_SHAPE = frozenset(("dtype", "is_floating_point", "is_complex", "requires_grad", "layout", "_version"))
NEED_VALUES = frozenset(("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal"))
#: What the forward learns of the pixels is sent to the other ranks, if it is this many times smaller than they are.
_SUMMARY = 16


@dataclass(frozen=True)
class Bare:
    """A parameter or a buffer in a recorded call, by the path of its module."""

    path: str
    name: str


class Modes(NamedTuple):
    """What context managers around a call have set."""

    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def on(cls, device: torch.device) -> Modes:
        casts = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        return cls(torch.is_grad_enabled(), torch.get_autocast_dtype(device.type) if casts else None)


class Node(NamedTuple):
    """A call of a unit, by its path, or of an operator."""

    target: str | Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The result, and the entries that the call sets in its arguments.
    results: tuple[Any, dict[int | str, dict[Any, Any]]]
    uses: list[int]
    #: None where they are those in which the forward began.
    modes: Modes | None


@dataclass
class Record:
    """One microbatch's way through the model."""

    device: torch.device
    nodes: list[Node] = field(default_factory=list)
    #: For each placeholder, the nodes that make it and that last use it.
    made: list[int] = field(default_factory=list)
    last: list[int] = field(default_factory=list)
    #: The placeholders whose shape the forward has read, and so must prove to have it.
    measured: set[int] = field(default_factory=set)
    #: Each block's first node, and then the end.
    starts: list[int] = field(default_factory=lambda: [0])
    output: Any = None
    #: The placeholders that each block is given. The newest is first, which by convention is the activation.
    entering: list[list[int]] = field(default_factory=list)
    #: The placeholders for the microbatch's pixels, by their keys, and all that are made from those alone.
    pixels: dict[str, int] = field(default_factory=dict)
    from_pixels: set[int] = field(default_factory=set)
    #: What the forward has read of the pixels, such as which images are padding, as JSON. Every block hands it on.
    facts: str = ""


def record(
    model: nn.Module,
    outline: Outline,
    forward: Forward,
    microbatch: Microbatch,
    tables: Mapping[str, nn.Module],
    facts: str | None = None,
) -> Record:
    """`tables` run in place of the model's, which have no values if the caller is a copy of a block.

    With the `facts` of the first block's record, the pixels need no values.
    """
    if (tokens := microbatch.get("input_ids")) is None and (tokens := microbatch.get("inputs_embeds")) is None:
        raise UsageError(f"a microbatch needs input_ids or inputs_embeds, and this one has {sorted(microbatch)}")
    if outline.refusal and microbatch.get("pixel_values") is not None:
        raise UsageError(f"the model was cut for text alone, and this microbatch has pixel_values. {outline.refusal}")
    recorder = _Recorder(model, outline, microbatch, tables, tokens.device, facts)
    with _diverting(recorder), recorder:
        output = forward(model, recorder.begin(microbatch))
    return recorder.finish(output)


class _Recorder(TorchFunctionMode):
    """Sees every operator of the outer code, and every call of a unit."""

    def __init__(
        self,
        model: nn.Module,
        outline: Outline,
        microbatch: Microbatch,
        tables: Mapping[str, nn.Module],
        device: torch.device,
        facts: str | None,
    ) -> None:
        super().__init__()
        self._model, self._outline, self._sizes = model, outline, sizes_of(microbatch, ())
        self._record, self._modes, self._blank = Record(device), Modes.on(device), torch.empty(0, device=META)
        self._bare = {id(attrgetter(name)(model)): Bare(*name.rpartition(".")[::2]) for name in outline.bare}
        self.units = {attrgetter(path)(model): path for path in outline.units}
        self.tables = {old: new for path, new in tables.items() if (old := attrgetter(path)(model)) is not new}
        self._calls: Counter[str] = Counter()
        #: Each layer that has been called, with its node.
        self._is_layer, self._layers = set(outline.layers), list[tuple[str, int]]()
        self._hollow = outline.images.hollow if outline.images else {}
        self._given_facts, self._facts = None if facts is None else json.loads(facts or "[]"), list[Any]()
        #: By placeholder: the pixels, and what has been worked out from them for the facts.
        self._values: dict[int, Tensor] = {}
        self._inputs = self._most_facts = 0
        self._in_call = False
        #: The hooks that each unit had when it was called, once the forward has registered any.
        self._first_hook, self._hooks = RemovableHandle.next_id, dict[nn.Module, set[int]]()

    def begin(self, microbatch: Microbatch) -> Microbatch:
        """The forward's arguments."""
        record, given = self._record, dict(microbatch)
        for key in self._outline.images.pixels if self._outline.images else ():
            if isinstance(pixels := given.get(key), Tensor):
                given[key] = lazy = self._lazy(pixels.shape, pixels.dtype)
                record.pixels[key], record.made[lazy.slot], self._values[lazy.slot] = lazy.slot, -1, pixels
                record.from_pixels.add(lazy.slot)
                self._most_facts += like(lazy)[0].numel() // _SUMMARY
        # Such an input's gradient has to come back to the first rank from all its uses.
        given |= {key: t.view_as(t) for key, t in given.items() if type(t) is not Lazy and _wants_gradient(t)}
        self._inputs = len(record.nodes)
        return given

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if module in self.tables:
            return self.tables[module](*args, **kwargs)
        path, self._in_call = self.units[module], True
        if RemovableHandle.next_id != self._first_hook:
            self._hooks[module] = forward_hooks(module)
        known = self._outline.units[path]
        expected = known[min(self._calls[path], len(known) - 1)]
        self._calls[path] += 1
        given = args[:1] if args and type(args[0]) is Lazy else leaves((args, kwargs))
        shape, first = next((like(leaf) for leaf in given if isinstance(leaf, Tensor)), ((), torch.long))
        sizes = (*self._sizes, *shape)
        # The model may have been cast since its outline was made.
        dtype = first if first.is_floating_point else _weights_dtype(module)

        def placeholder(leaf: Any) -> Any:
            if not isinstance(leaf, Expected):
                return leaf
            return self._lazy(leaf.shape_for(sizes), dtype if dtype and leaf.dtype.is_floating_point else leaf.dtype)

        if path in self._hollow:
            result, writes = self._worked_out(path, module, args, kwargs), map_leaves(placeholder, expected[1])
        else:
            result, writes = map_leaves(placeholder, expected)
        if path in self._is_layer:
            self._layers.append((path, len(self._record.nodes)))
        self._add(path, args, kwargs, (result, writes))
        for collect in output_collectors(module) if self._outline.images else ():
            collect(module, args, result)
        for key, entries in writes.items():
            by_key(args, kwargs)[key].update(entries)
        self._in_call = False
        return result if type(result) is Lazy else map_leaves(lambda leaf: leaf, result)

    def _worked_out(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        device = self._record.device
        try:
            found = self._hollow[path](args, kwargs, device, _weights_dtype(module), Modes.on(device).autocast)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, UsageError) and error.__cause__ else error
            raise UsageError(f"{path} fails on the shapes of its inputs, or needs their values: {cause}") from error
        return map_leaves(lambda leaf: self._lazy(*like(leaf)) if isinstance(leaf, Tensor) else leaf, found)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._in_call:
            return func(*args, **kwargs)
        name = operator_name(func)
        deferred = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor) and self._is_deferred(leaf)]
        # Another rank's weights may be anywhere.
        if name == "device" and args and isinstance(args[0], Tensor) and (deferred or args[0].is_meta):
            return self._record.device
        if not deferred and name not in RANDOM:
            return func(*args, **kwargs)
        if name in ("lt", "__lt__") and self._is_drawn(args[0]) and type(args[1]) in (int, float) and args[1] <= 0:
            return torch.tensor(False)  # LayerDrop that is off.
        if name in NEED_VALUES:
            raise UsageError(
                "the code around its layers branches on an activation or on a random number, as LayerDrop does, so "
                "one rank cannot know which way another has gone"
            )
        if name == "to" and len(args) == 2 and not kwargs and args[1] == self._record.device:
            return args[0]
        if name == "zeros_like" and kwargs.keys() == {"dtype"} and kwargs["dtype"] in (torch.int, torch.long):
            # Token types, which a mask's function may keep until a layer asks for the mask.
            self._record.measured.update(leaf.slot for leaf in deferred if type(leaf) is Lazy)
            return torch.zeros(like(args[0])[0], device=self._record.device, **kwargs)
        if name == "expand_as" and not self._is_deferred(args[0]):  # A mask, which a shape may then depend on.
            self._record.measured.update(leaf.slot for leaf in deferred if type(leaf) is Lazy)
            return args[0].expand(like(deferred[0])[0])
        if name in ("is_meta", f"is_{self._record.device.type}"):
            return name == f"is_{self._record.device.type}"
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes and isinstance(args[0], Tensor) and type(args[0]) is not Lazy:
            raise UsageError(f"the code around its layers writes to a weight or a constant in place, with {name}")
        result = None if name in ("__setitem__", "__set__") else on_meta(func, name, args, kwargs)
        if result is not None and not any(isinstance(leaf, Tensor) for leaf in leaves(result)):
            if name not in WITHOUT_SHAPE:
                self._record.measured.update(leaf.slot for leaf in deferred if type(leaf) is Lazy)
            return result
        known = self._record.from_pixels
        is_known = bool(known and deferred) and all(type(leaf) is Lazy and leaf.slot in known for leaf in deferred)
        if writes and type(args[0]) is Lazy and args[0].slot in known:
            self._most_facts = -1  # They would be read from the pixels as they were before.
        is_known &= name not in RANDOM
        most = self._most_facts if is_known else -1
        if isinstance(result, Tensor) and result.numel() <= most and not result.is_floating_point():
            return self._fact(func, args, kwargs, result)
        first = len(self._record.made)
        result = map_leaves(lambda leaf: self._lazy(*like(leaf)) if isinstance(leaf, Tensor) else leaf, result)
        if is_known:
            known.update(range(first, len(self._record.made)))
        self._add(func, args, kwargs, (result, {}))
        return result

    def _fact(self, func: Any, args: Any, kwargs: Any, hollow: Tensor) -> Tensor:
        """A few whole numbers about the pixels, on which shapes may depend."""
        if self._given_facts is None:
            with torch.no_grad():
                self._facts.append(func(*map_leaves(self._value, args), **map_leaves(self._value, kwargs)).tolist())
        elif len(self._facts) < len(self._given_facts):
            self._facts.append(self._given_facts[len(self._facts)])
        else:
            raise UsageError("a block was not given all that the block before it hands on for these images")
        return torch.tensor(self._facts[-1], dtype=hollow.dtype, device=self._record.device).reshape(hollow.shape)

    def _value(self, leaf: Any) -> Any:
        if type(leaf) is Lazy and leaf.slot not in self._values:
            node: Any = self._record.nodes[self._record.made[leaf.slot]]
            found = node.target(*map_leaves(self._value, node.args), **map_leaves(self._value, node.kwargs))
            pairs = zip(leaves(node.results[0]), leaves(found), strict=True)
            self._values |= {lazy.slot: value for lazy, value in pairs if type(lazy) is Lazy}
        return self._values[leaf.slot] if type(leaf) is Lazy else leaf

    def finish(self, output: Any) -> Record:
        record, outline, called = self._record, self._outline, [path for path, _ in self._layers]
        optional = outline.images.layers if outline.images else frozenset[str]()
        skipped = optional if optional.isdisjoint(called) else ()
        if called != [path for path in outline.layers if path not in skipped]:
            raise UsageError(
                f"the model's forward calls {len(called)} layers here, and not the {len(outline.layers)} "
                "that it was cut into, in their order"
            )
        if any(hooks - forward_hooks(module) for module, hooks in self._hooks.items()):
            raise UsageError(
                "the model's forward puts hooks on its modules only while it runs, as peft's does for aLoRA and for "
                "adapter_names, and they would be gone when the blocks call those modules"
            )
        record.output = self._noting_uses(output, [])
        record.facts = json.dumps(self._facts) if self._facts else ""
        join, calls = outline.images.join if outline.images else 0, [at for _, at in self._layers]
        if join and not skipped:
            calls = _embed_late(record, self._inputs, calls, join - 1)
        calls.reverse()
        for index, layer in enumerate(outline.by_block()[:-1]):
            if layer is None:
                record.starts.append(self._inputs if skipped and index < join else calls[-1])
            else:
                record.starts.append(record.starts[-1] if layer in skipped else calls.pop() + 1)
        record.entering = [[] for _ in record.starts]
        for slot in sorted(range(len(record.made)), key=record.made.__getitem__, reverse=True):
            first, last = bisect(record.starts, record.made[slot]), bisect(record.starts, record.last[slot])
            for given in record.entering[first:last]:
                given.append(slot)
        record.starts.append(len(record.nodes))
        return record

    def _is_deferred(self, tensor: Tensor) -> bool:
        return issubclass(type(tensor), (Lazy, nn.Parameter)) or id(tensor) in self._bare or tensor.requires_grad

    def _is_drawn(self, tensor: Tensor) -> bool:
        return type(tensor) is Lazy and self._record.nodes[self._record.made[tensor.slot]].target is torch.rand

    def _lazy(self, shape: torch.Size, dtype: torch.dtype) -> Lazy:
        record, lazy = self._record, self._blank.as_subclass(Lazy)
        lazy.slot, lazy.like = len(record.made), (shape, dtype)
        record.made.append(len(record.nodes))
        record.last.append(-1)
        return lazy

    def _add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> None:
        uses: list[int] = []
        args, kwargs = self._noting_uses((args, kwargs), uses)
        modes = Modes.on(self._record.device)
        self._record.nodes.append(Node(target, args, kwargs, results, uses, None if modes == self._modes else modes))

    def _noting_uses(self, value: Any, uses: list[int]) -> Any:
        def note(leaf: Any) -> Any:
            if type(leaf) is Lazy:
                self._record.last[leaf.slot] = len(self._record.nodes)
                uses.append(leaf.slot)
            elif id(leaf) in self._bare:
                return self._bare[id(leaf)]
            elif issubclass(type(leaf), nn.Parameter):
                for name in (name for name, parameter in self._model.named_parameters() if parameter is leaf):
                    raise not_held(name)
            return leaf

        return map_leaves(note, value)


def _embed_late(record: Record, start: int, calls: list[int], tower: int) -> list[int]:
    """Move the work on the text to after the tower's layers, so that neither it nor its gradient passes through them.

    `calls` are the layers' nodes, of which the first `tower` are the tower's. The result has their new places.
    """
    stop, needed, kept = calls[tower - 1] + 1, set(record.pixels.values()), set(calls[:tower])
    slots = {at: set(record.nodes[at].uses) for at in range(start, stop)}
    for slot, at in enumerate(record.made):
        slots.get(at, set()).add(slot)
    # All that shares a placeholder with the tower stays, so a write in place keeps its order.
    size = -1
    while size < (size := len(needed)):
        for at in (*slots, *reversed(slots)):
            if at in kept or not needed.isdisjoint(slots[at]):
                kept.add(at)
                needed |= slots[at]
    order = sorted(slots, key=lambda at: at not in kept)
    places = dict(zip(order, slots, strict=True))
    record.nodes[start:stop] = [record.nodes[at] for at in order]
    record.made, record.last, calls = (
        [places.get(at, at) for at in each] for each in (record.made, record.last, calls)
    )
    return calls


def _wants_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def not_held(name: str) -> UsageError:
    return UsageError(
        f"this microbatch takes the model's forward to {name}, which is not in the block that would need it. The model "
        "was cut along the way that text takes, and images if it was cut for them, so leave out other inputs."
    )


def _weights_dtype(module: nn.Module) -> torch.dtype | None:
    """The largest's, since adapters and norms may be kept wider."""
    floating = [parameter for parameter in module.parameters() if parameter.is_floating_point()]
    return max(floating, key=lambda parameter: parameter.numel()).dtype if floating else None


_recorder: ContextVar[_Recorder] = ContextVar("recorder")


@cache
def _diverted(kind: type) -> type:
    """Overriding `__call__` skips the hooks too, which run when the block calls the module."""
    return type(kind.__name__, (kind,), {"__call__": lambda self, /, *a, **k: _recorder.get().call(self, a, k)})


@contextmanager
def _diverting(recorder: _Recorder) -> Iterator[None]:
    kinds: dict[nn.Module, type] = {module: type(module) for module in (*recorder.units, *recorder.tables)}
    token = _recorder.set(recorder)
    try:
        for module, kind in kinds.items():
            object.__setattr__(module, "__class__", _diverted(kind))
        yield
    finally:
        for module, kind in kinds.items():
            object.__setattr__(module, "__class__", kind)
        _recorder.reset(token)
