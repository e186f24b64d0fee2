"""Walks the floating tensors in a nested value."""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.precision import _torch_private
from stageloom.precision._dtypes import NAMES
from stageloom.precision._torch_private import is_same

_MAX_NESTING = 200
_FIRST_VERSION = "_precision_first_version"
_SEQUENCES = (tuple, list, deque, UserList)
_PLAIN = frozenset((type(None), bool, int, float, str))


def map_floats(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Containers keep their types and are never changed. One in which nothing changes is returned as it is."""
    return _mapped(function, value, 0)[0]


def _mapped(function: Callable[[Tensor], Tensor], value: Any, depth: int) -> tuple[Any, bool]:
    """Also says whether anything changed, since torch.compile cannot compare containers by identity."""
    if isinstance(value, Tensor):
        new = function(value) if value.dtype in NAMES else value
        return new, new is not value
    if type(value) in _PLAIN:
        return value, False
    _check_depth(depth)
    if isinstance(value, _SEQUENCES):
        results = [_mapped(function, item, depth + 1) for item in value]
        if any(differs for _, differs in results):
            return _rebuilt(value, [item for item, _ in results]), True
        return value, False
    members = {key: _mapped(function, old, depth + 1) for key, old in _members(value).items()}
    changed = {key: item for key, (item, differs) in members.items() if differs}
    return (_replaced(value, changed), True) if changed else (value, False)


def floats_in(value: object) -> list[Tensor]:
    """In the order of `map_floats`. It runs at every call of a layer, so it builds nothing on the way."""
    found: list[Tensor] = []
    _collect((value,), found, 0)
    return found


def _collect(items: Iterable[Any], found: list[Tensor], depth: int) -> None:
    _check_depth(depth)
    for item in items:
        kind = type(item)
        if kind is tuple:
            _collect(item, found, depth + 1)
        elif kind is dict:
            _collect(item.values(), found, depth + 1)
        elif kind in _PLAIN:
            continue
        elif not isinstance(item, Tensor):
            _collect(item if isinstance(item, _SEQUENCES) else _members(item).values(), found, depth + 1)
        elif item.dtype in NAMES:
            found.append(item)


class Copy:
    """What `map_floats` made of a value. A module that writes to it means to write to the original."""

    def __init__(self, original: Any, made: Any) -> None:
        self._original, self._made, self._before = original, made, _entries(made)
        # It shares the version, and shows whether torch.compile has begun another graph since.
        self._alias = made.detach() if isinstance(made, Tensor) and torch.compiler.is_compiling() else None
        given = _entries(original)
        self._parts = [
            Copy(given[key], new) for key, new in self._before.items() if not is_same(given.get(key, new), new)
        ]

    def casts(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that was made, with its original."""
        if isinstance(self._made, Tensor):
            return [(self._made, self._original)]
        return [pair for part in self._parts for pair in part.casts()]

    def write_back(self, uncast: Callable[[Tensor], Tensor]) -> None:
        original, made = self._original, self._made
        if isinstance(made, Tensor):
            if self._is_written():
                _overwrite(original, made)
            return
        for part in self._parts:
            part.write_back(uncast)
        if isinstance(made, tuple):
            return
        now, before = _entries(made), self._before
        changed = [key for key, new in now.items() if key not in before or not is_same(before[key], new)]
        if isinstance(made, _SEQUENCES):
            if changed or len(now) != len(before):
                items = [map_floats(uncast, item) for item in made]
                original.clear()
                original.extend(items)
            return
        for key in changed:
            if isinstance(made, Mapping):
                original[key] = map_floats(uncast, now[key])
            else:
                setattr(original, key, map_floats(uncast, now[key]))
        for key in [key for key in before if key not in now]:
            if isinstance(made, Mapping):
                del original[key]
            else:
                delattr(original, key)

    def _is_written(self) -> bool:
        if not torch.compiler.is_compiling():
            return is_written(self._original, self._made)
        if self._alias is not None:
            written, is_one_graph = _torch_private.traced_writes(self._alias)
            if is_one_graph:
                return written
        return bool(torch.compiler.disable(is_written)(self._original, self._made))


def _overwrite(original: Tensor, made: Tensor) -> None:
    if original.shape != made.shape:  # as after `unsqueeze_`
        if not (original.is_contiguous() and made.is_contiguous()):
            raise UsageError("a module changed the shape of a cast input in place. Use the operation without the _.")
        original.as_strided_(made.shape, made.stride())
    # A leaf can only have been written to under `no_grad`.
    (original.detach() if original.requires_grad and original.is_leaf else original).copy_(made)


def write_back(copies: list[Copy]) -> None:
    """A cast that has only been moved to another place arrives there unrounded."""
    originals = dict([pair for each in copies for pair in each.casts()])
    for each in copies:
        each.write_back(lambda tensor: originals.get(tensor, tensor))


def watched_cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """One for `is_written`. A write to an inference tensor could only be found by waiting for its values."""
    if torch.compiler.is_compiling():
        return tensor.to(dtype)
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return watched_cast(tensor, dtype)
    cast = tensor.to(dtype)
    if version := _torch_private.version(cast):
        setattr(cast, _FIRST_VERSION, version)
    return cast


def is_written(original: Tensor, cast: Tensor) -> bool:
    """Whether anything has written to the cast since it was made."""
    if (version := _torch_private.version(cast)) is None:
        return not torch.allclose(original.to(cast.dtype), cast, 0, 0, equal_nan=True)
    return bool(version > getattr(cast, _FIRST_VERSION, 0))


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, Tensor):
        return {}
    return dict(enumerate(value) if isinstance(value, _SEQUENCES) else _members(value).items())


def _check_depth(depth: int) -> None:
    if depth > _MAX_NESTING:
        raise UsageError(f"a module's input or output contains itself, or is nested more than {_MAX_NESTING} deep")


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    if type(sequence) is deque:
        return deque(items, sequence.maxlen)
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _replaced(value: Any, changed: dict[Any, Any]) -> Any:
    is_dict = isinstance(value, (dict, UserDict))
    if isinstance(value, Mapping) and not is_dict:
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    value = dict(value) if type(value) is dict else copy.copy(value)
    for key, new in changed.items():
        if is_dict:
            value[key] = new
        else:
            object.__setattr__(value, key, new)
    return value
