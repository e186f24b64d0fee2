"""What a model's forward calls, and what those calls return. It goes by paths, so it fits any copy of the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer

from stageloom.core import UsageError, current_step
from stageloom.models._nested import MAPPINGS, by_key, leaves, map_leaves

Microbatch = Mapping[str, Any]
#: Runs a model on a microbatch, and gives what the last block should.
Forward = Callable[[Any, Microbatch], Any]


@dataclass(frozen=True)
class Expected:
    """A tensor that a unit returns."""

    shape: tuple[int, ...]
    #: For each dimension, which of `sizes_of` the call it equals. None if it is constant, or follows none of them.
    follows: tuple[int | None, ...]
    dtype: torch.dtype

    def shape_for(self, sizes: Sequence[int]) -> torch.Size:
        pairs = zip(self.shape, self.follows, strict=True)
        return torch.Size([size if at is None or at >= len(sizes) else sizes[at] for size, at in pairs])


class Readout(NamedTuple):
    """The logits are `scale` times the head's product, and then `soft_cap * tanh(logits / soft_cap)`."""

    scale: float
    soft_cap: float | None


class Seam(NamedTuple):
    """Where a layer is cut in two: before its forward calls the child `at`."""

    layer: str
    at: str
    #: The children that each half holds.
    first: tuple[str, ...]
    second: tuple[str, ...]
    #: What each child that is called before the seam returns, with False for a None and True for anything else.
    results: dict[str, Any]


class Images(NamedTuple):
    """What differs for a microbatch with images."""

    #: The keys of the microbatch whose values only the first block reads.
    pixels: tuple[str, ...]
    #: The layers that text alone leaves out.
    layers: frozenset[str]
    #: The block between the tower's layers and the language model's, or 0 if none of them comes first.
    join: int
    #: For the units whose results' shapes follow no simple rule, what works them out.
    hollow: dict[str, Callable[..., Any]]
    #: "tower" or "projector", by the path of a module or a tensor.
    parts: dict[str, str]


@dataclass
class Outline:
    """A unit is a module with weights that the outer forward calls. Layers are units, and each call begins a block."""

    #: For each call of each unit: its result, and the entries that it sets in the mappings that it is given.
    units: dict[str, list[Any]]
    #: The layers, in the order of their calls.
    layers: list[str]
    #: The modules around the layers, whose code is recorded.
    outer: set[str]
    #: Modules with buffers and no weights, such as rotary tables. They run on every rank.
    tables: list[str]
    #: Parameters and buffers that the outer code computes with itself.
    bare: list[str]
    #: The model's output embedding, if that is a unit, and what follows it, if that is so simple.
    head: str | None
    readout: Readout | None = None
    #: For each block, its units and the modules of its bare tensors.
    holds: list[list[str]] = field(default_factory=list)
    #: For each block but the last, how many tensors it hands on.
    hands_on: list[int] = field(default_factory=list)
    #: By block, if they were looked for.
    seams: dict[int, Seam] = field(default_factory=dict)
    #: Whether the forward draws random numbers in training.
    is_random: bool = False
    #: None if it is cut for text alone, and then why, if images were tried.
    images: Images | None = None
    refusal: str = ""

    def by_block(self) -> list[str | None]:
        """Each block's layer, if it has one."""
        found: list[str | None] = [None, *self.layers, None]
        if self.images and self.images.join:
            found.insert(self.images.join, None)
        return found

    def part_of(self, name: str) -> str:
        """For a module or a tensor: "tower", "projector" or "language"."""
        parts = self.images.parts if self.images else {}
        while name and name not in parts:
            name = name.rpartition(".")[0]
        return parts.get(name, "language")


class Call(NamedTuple):
    """One call of a unit or a table, as it was seen."""

    path: str
    sizes: tuple[int, ...]
    results: Any


def sizes_of(microbatch: Microbatch, first: Sequence[int]) -> tuple[int, ...]:
    """What a result's sizes may follow: the rows and the length, and the shape of the call's first tensor."""
    tokens = microbatch.get("input_ids")
    rows, length = (microbatch["inputs_embeds"] if tokens is None else tokens).shape[:2]
    if (step := current_step()) and step.context:  # The forward then takes this rank's tokens.
        length = -(-length // step.context.size)
    return rows, length, rows * length, *first


def find_layers(model: nn.Module) -> tuple[set[str], set[str]]:
    """The members of the outermost lists of layers, and the modules around them."""
    marked = any(isinstance(module, GradientCheckpointingLayer) for module in model.modules())

    def is_layer(member: nn.Module) -> bool:
        if marked:
            return any(isinstance(module, GradientCheckpointingLayer) for module in member.modules())
        return any(True for _ in member.children())

    layers: set[str] = set()
    outer = {""}
    for path, module in model.named_modules():
        parts = path.split(".")
        around = {".".join(parts[:depth]) for depth in range(len(parts) + 1)}
        if isinstance(module, nn.ModuleList) and around.isdisjoint(layers) and any(map(is_layer, module)):
            layers |= {f"{path}.{name}" for name, _ in module.named_children()}
            outer |= around
    return layers, outer


@contextmanager
def watching(model: nn.Module, microbatch: Microbatch) -> Iterator[list[Call]]:
    """The calls that the outer code makes inside the context, of modules with parameters or buffers."""
    (layers, outer), calls = find_layers(model), list[Call]()
    paths = {module: path for path, module in model.named_modules() if path not in outer}
    entered: list[Any] = []

    def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
        if entered:
            entered.append(None)
            return
        first = next((leaf.shape for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)), ())
        shared = {key: (each, dict(each)) for key, each in by_key(args, kwargs).items() if isinstance(each, MAPPINGS)}
        entered.append((sizes_of(microbatch, first), shared))

    def leave(module: nn.Module, _: Any, result: Any) -> None:
        if given := entered.pop():
            writes = {
                key: changed
                for key, (now, before) in given[1].items()
                if (changed := {name: item for name, item in now.items() if before.get(name) is not item})
            }
            calls.append(Call(paths[module], given[0], map_leaves(lambda leaf: leaf, (result, writes))))

    with ExitStack() as hooks:
        for module, path in paths.items():
            if path in layers or any(True for _ in module.parameters()) or any(True for _ in module.buffers()):
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave))
        yield calls


def outline_of(model: nn.Module, calls: Sequence[Call], others: Sequence[Call]) -> Outline:
    """From two runs on microbatches of different sizes. Every tensor outside the tables still counts as bare."""
    layers, outer = find_layers(model)
    called = dict.fromkeys(call.path for call in calls)
    tables = [path for path in called if path not in layers and not list(model.get_submodule(path).parameters())]
    units: dict[str, list[Any]] = {path: [] for path in called if path not in tables}
    for call in (call for call in calls if call.path in units):
        again = [other for other in others if other.path == call.path][len(units[call.path]) :]
        units[call.path].append(expected_of(call, again[0] if again else call))
    if layers.isdisjoint(units):
        raise UsageError("its forward calls no member of an nn.ModuleList of layers")
    names = (name for name, _ in (*model.named_parameters(), *model.named_buffers()))
    bare = [name for name in names if not name.startswith(tuple(f"{path}." for path in tables))]
    output = getattr(model, "get_output_embeddings", lambda: None)()
    head = next((path for path in units if model.get_submodule(path) is output), None)
    return Outline(units, [call.path for call in calls if call.path in layers], outer, tables, bare, head)


def expected_of(call: Call, other: Call) -> Any:
    counterparts = iter(leaves(other.results))

    def expect(leaf: Any) -> Any:
        counterpart = next(counterparts, None)
        if not isinstance(leaf, Tensor):
            if not isinstance(leaf, bool | int | float | str | None):
                raise UsageError(f"{call.path} returns a {type(leaf).__name__}, which cannot pass between ranks")
            return leaf
        sizes = list(zip(call.sizes, other.sizes, strict=False))
        shapes = zip(leaf.shape, counterpart.shape if isinstance(counterpart, Tensor) else leaf.shape, strict=False)
        follows = [sizes.index(pair) if pair[0] != pair[1] and pair in sizes else None for pair in shapes]
        return Expected(tuple(leaf.shape), (*follows, *[None] * (leaf.ndim - len(follows))), leaf.dtype)

    return map_leaves(expect, call.results)
