"""Parts of a microbatch that a block hands on in its output. The next stage must not see each as two things."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from stageloom.schedules._runtime.checks.microbatches import PLAIN, is_dense
from stageloom.schedules._runtime.utils import aliases, pytree

#: Each by the keys that lead to it.
Parts = dict[tuple[Any, ...], Any]


class AliasedOutput(NamedTuple):
    """A block's output, and the parts of the microbatch that are in it or share memory with it."""

    output: Any
    parts: Parts


def parts_of(whole: Any) -> Parts:
    """All that can be written to."""
    found: Parts = {}
    _collect(whole, (), (), found)
    return found


def _collect(value: Any, path: tuple[Any, ...], around: tuple[int, ...], found: Parts) -> None:
    found[path] = value
    if isinstance(value, Tensor) or id(value) in around:
        return
    # No deeper into any other object, since it may be as large as a tokenizer.
    is_open = not path or isinstance(value, Mapping | list | tuple | SimpleNamespace) or pytree.is_record(value)
    for key, item in _members(value).items():
        if type(item) in PLAIN:
            continue
        if is_open:
            _collect(item, (*path, key), (*around, id(value)), found)
        else:
            found[(*path, key)] = item


def shared(parts: Parts, output: Any, tensors: Sequence[Tensor]) -> Parts:
    """Those of the parts through which a write would show in the output, which has these tensors."""
    found = set() if isinstance(output, Tensor) else set(map(id, parts_of(output).values()))
    together = [*tensors, *filter(is_dense, parts.values())]
    for group in aliases.overlapping(together):
        if min(group) < len(tensors):
            found.update(id(together[at]) for at in group)
    return {path: part for path, part in parts.items() if id(part) in found}


def joined(microbatch: Any, parts: Parts) -> Any:
    """With these parts in place of its own. The caller's containers stay as they are."""
    for path, part in parts.items():
        if not any(path[:depth] in parts for depth in range(len(path))):  # What holds it may have been written to.
            microbatch = _put(microbatch, path, part)
    return microbatch


def _put(value: Any, path: tuple[Any, ...], part: Any) -> Any:
    if not path:
        return part
    members, key = _members(value), path[0]
    if key not in members or (new := _put(members[key], path[1:], part)) is members[key]:
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([new if at == key else old for at, old in enumerate(value)])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)({**value, key: new})  # type: ignore[call-arg]
    value = copy.copy(value)
    (type(value).__setitem__ if isinstance(value, MutableMapping) else object.__setattr__)(value, key, new)
    return value


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return {} if PLAIN.issuperset(map(type, value)) else dict(enumerate(value))
    if pytree.is_record(value):
        return pytree.fields_of(value)
    return {} if callable(value) else getattr(value, "__dict__", {})
