"""Takes the tensors out of a nested value, and puts tensors back in."""

from __future__ import annotations

import copy
import dataclasses
import io
import pickle
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from torch import Tensor

from stageloom.core import UsageError

_BARE = b""  # the usual value, one tensor, needs no pickle
_local_classes: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


def flatten(value: object) -> tuple[bytes, list[Tensor]]:
    """The value without its tensors, and the tensors. One that appears twice is listed once."""
    if isinstance(value, Tensor):
        return _BARE, [value]
    file = io.BytesIO()
    pickler = _Flattener(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(
            f"a block's output, or a microbatch that it wrote to, cannot pass to the next block: {error}. "
            "Return tensors and plain values, in tuples, lists, dicts, named tuples or dataclasses."
        ) from None
    return file.getvalue(), pickler.tensors


def unflatten(tree: bytes, tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if tree == _BARE else _Unflattener(tree, tensors).load()


class _Flattener(pickle.Pickler):
    """Pickles a value, and lists its tensors apart."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return _tensor, (len(self.tensors) - 1,)
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            _local_classes[value.__module__, value.__qualname__] = value
            return _local_class, (value.__module__, value.__qualname__)
        return NotImplemented


class _Unflattener(pickle.Unpickler):
    """Unpickles a value around the given tensors."""

    def __init__(self, tree: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(tree))
        self._tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor.__name__):
            return self._tensors.__getitem__
        return super().find_class(module, name)


def _tensor(index: int) -> int:
    """Stands for a tensor in a pickle. `_Unflattener` swaps it for a look-up."""
    return index


def _local_class(module: str, name: str) -> type:
    """A class defined inside a function cannot be imported, but every rank has run that function."""
    if (module, name) not in _local_classes:
        seen: dict[int, type] = {}
        waiting: list[type] = [object]
        while waiting:
            kind = waiting.pop(0)
            if id(kind) not in seen:
                seen[id(kind)] = kind
                waiting += type.__subclasses__(kind)
        found = [kind for kind in seen.values() if kind.__qualname__ == name and kind.__module__ == module]
        if not found:
            raise UsageError(f"a block's output holds a {name}, which this rank has not defined")
        _local_classes[module, name] = found[-1]
    return _local_classes[module, name]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to a microbatch's tensors. Other objects, and containers with no change, are kept."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, MutableMapping):
        fields, assign = dict(value), type(value).__setitem__
    elif is_record(value):
        fields, assign = fields_of(value), object.__setattr__
    else:
        return value
    changed = {key: new for key, old in fields.items() if (new := map_tensors(function, old)) is not old}
    if changed:
        value = copy.copy(value)
        for key, new in changed.items():
            assign(value, key, new)
    return value


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name, None) for field in dataclasses.fields(record)}


def tensors_in(value: object) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
