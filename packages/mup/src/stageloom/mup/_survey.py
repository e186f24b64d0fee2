"""A model's modules and parameters under their plain names, with ties and global shapes."""

from collections.abc import Mapping, Sequence

import torch.distributed as dist
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.mup._layouts import Owner, is_router
from stageloom.mup._names import join, outer_prefix, some, unwrapped
from stageloom.mup._readout import MuReadout
from stageloom.mup._rules import BaseShape, Shape

Shapes = Mapping[str, Sequence[int]]


def among_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class Survey:
    """One model's modules, parameters and ties."""

    def __init__(self, model: nn.Module, what: str = "model") -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"{what} must be an nn.Module, not a {type(model).__name__}")
        prefix = outer_prefix(name for name, _ in model.named_parameters())
        # A wrapper has the same plain name as what it wraps, and comes before it.
        named = ((f"{unwrapped(path)}.", module) for path, module in model.named_modules(remove_duplicate=False))
        self.modules = {path.removeprefix(prefix)[:-1]: module for path, module in named}
        #: By each parameter's first name.
        self.tensors: dict[str, Tensor] = {}
        self.owners: dict[str, list[Owner]] = {}
        #: From the other names of a tied parameter to its first.
        self.aliases: dict[str, str] = {}
        first: dict[int, str] = {}
        for path, module in self.modules.items():
            parent, _, last = path.rpartition(".")
            routes = is_router(module, last, self.modules.get(parent))
            for own, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
                if nn.parameter.is_lazy(tensor):
                    raise UsageError(f"{join(path, own)} has no shape yet: run the lazy module once first")
                name = first.setdefault(id(tensor), join(path, own))
                self.tensors[name] = tensor
                self.owners.setdefault(name, []).append(Owner(path, module, own, routes))
                if name != join(path, own):
                    self.aliases[join(path, own)] = name

    def shapes(self) -> dict[str, Shape]:
        """Under every name."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        return shapes | {alias: shapes[name] for alias, name in self.aliases.items()}

    def names(self, name: str) -> list[str]:
        return [join(owner.path, owner.own) for owner in self.owners[name]]

    def global_shapes(self, given: Shapes, bases: Mapping[str, BaseShape]) -> dict[str, Shape]:
        shapes = {}
        for name, tensor in self.tensors.items():
            stated = next((tuple(given[each]) for each in self.names(name) if each in given), None)
            if stated is None and self._looks_sharded(name, bases[name]):
                raise UsageError(
                    f"{name} looks like one rank's shard, of shape {tuple(tensor.shape)}, which would understate "
                    "the width. Give the whole tensors' shapes by name in shapes=."
                )
            if stated is not None and len(stated) != tensor.ndim:
                raise UsageError(f"shapes gives {stated} for {name}, which has {tensor.ndim} axes")
            shapes[name] = tuple(tensor.shape) if stated is None else stated
        return shapes

    def _looks_sharded(self, name: str, base: BaseShape) -> bool:
        tensor, (_, module, own, _) = self.tensors[name], self.owners[name][0]
        if isinstance(module, MuReadout) and module._ranks:  # It splits only the vocabulary, which is no width.
            return False
        if getattr(tensor, "tensor_model_parallel", False) and among_ranks():
            return True
        if not isinstance(module, nn.Linear) or own != "weight":
            return False
        declared = zip(base, tensor.shape, (module.out_features, module.in_features), strict=False)
        return any(width is not None and size != whole for width, size, whole in declared)


def plain_keys(shapes: Mapping[str, Sequence[int | None]]) -> dict[str, BaseShape]:
    prefix = outer_prefix(shapes)
    return {unwrapped(name).removeprefix(prefix): tuple(shape) for name, shape in shapes.items()}


def shapes_of(source: nn.Module | Shapes, what: str) -> dict[str, Shape]:
    if not isinstance(source, Mapping):
        return Survey(source, what).shapes()
    try:
        shapes = plain_keys(source)
    except (TypeError, AttributeError):
        raise UsageError(f"{what} must map parameter names to shapes") from None
    if wrong := [name for name, shape in shapes.items() if not all(type(n) is int and n >= 0 for n in shape)]:
        raise UsageError(f"{what} must give whole numbers as the shape of {some(wrong)}")
    return {name: tuple(size or 0 for size in shape) for name, shape in shapes.items()}
