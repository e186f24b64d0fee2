"""Names for tensors that have none: the variables, attributes and keys through which some code reaches them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from stageloom.schedules._runtime.checks.microbatches import PLAIN

#: A closure may also lead to a data set or a tokenizer.
_MOST_OBJECTS, _MOST_MEMBERS = 50_000, 1_000


def find_access_paths(roots: Mapping[str, Any]) -> dict[str, Tensor]:
    """The shortest to each leaf that wants a gradient. Ranks that run one program find the same."""
    found: dict[str, Tensor] = {}
    waiting, seen = list(roots.items()), set(map(id, roots.values()))
    for path, value in waiting:
        if type(value) in (Tensor, nn.Parameter) and value.requires_grad and value.is_leaf:
            found[path] = value
        for key, member in islice(_members(value), _MOST_MEMBERS) if len(seen) < _MOST_OBJECTS else ():
            if type(member) not in PLAIN and id(member) not in seen:
                seen.add(id(member))
                waiting.append((f"{path}/{key!r}", member))
    return found


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    """By its type alone, so that none of the user's code runs."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((key, member) for key, member in dict.items(value) if isinstance(key, str | int))
    elif issubclass(kind, list | tuple):
        yield from enumerate(value)
    elif kind is MethodType:
        yield from (("self", value.__self__), ("function", value.__func__))
    elif kind is partial:
        yield from (("function", value.func), *enumerate(value.args), *value.keywords.items())
    elif kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set.
                yield name, cell.cell_contents
        yield from (*enumerate(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items())
        if not (value.__module__ or "").startswith("torch."):
            yield from ((name, value.__globals__.get(name)) for name in _names(value.__code__))
    elif not issubclass(kind, Tensor | ModuleType | type):
        with suppress(AttributeError):
            yield from object.__getattribute__(value, "__dict__").items()
        yield from ((name, getattr(kind, name, None)) for name in ("forward", "__call__") if callable(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
