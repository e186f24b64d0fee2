"""Names for tensors that have none: the variables, attributes and keys through which some code reaches them."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from stageloom.schedules._runtime.checks.microbatches import PLAIN

#: A closure may also lead to a data set or a tokenizer.
_MOST_OBJECTS, _MOST_MEMBERS, _MOST_PATHS = 50_000, 1_000, 2_000


def find_access_paths(roots: Mapping[str, Any]) -> dict[str, Tensor]:
    """The shortest to each leaf that wants a gradient. Ranks that run one program find the same."""
    paths: dict[int, str] = {id(roots): ""}
    found = {}
    for holder, key, value in _references(roots):
        if id(value) not in paths:
            paths[id(value)] = path = f"{paths[id(holder)]}/{key!r}"
            if is_trained_leaf(value):
                found[path] = value
    return found


def is_trained_leaf(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.requires_grad and value.is_leaf


def reachable(root: object) -> list[Any]:
    return [value for _, _, value in _references([root])]


class CallerNames:
    """Every way in which the variables of the program that calls the Pipeline lead to a tensor."""

    def __init__(self) -> None:
        scopes: dict[str, Any] = {}
        frame: FrameType | None = sys._getframe()
        while frame:
            if not (module := str(frame.f_globals.get("__name__"))).startswith("stageloom.schedules."):
                scopes[module] = frame.f_globals
                scopes.setdefault(f"{module}:{frame.f_code.co_qualname}", dict(frame.f_locals))
            frame = frame.f_back
        self._root, self._holders = id(scopes), defaultdict(list)
        self._references = list(_references(scopes))
        for holder, key, value in self._references:
            self._holders[id(value)].append((id(holder), key))

    def leaves(self) -> list[Tensor]:
        return list({id(value): value for _, _, value in self._references if is_trained_leaf(value)}.values())

    def paths_to(self, tensors: Sequence[Tensor]) -> frozenset[str]:
        found = set()
        for tensor in tensors:
            waiting: list[tuple[tuple[int, ...], str]] = [((id(tensor),), "")]
            for way, path in waiting:
                for holder, key in self._holders[way[-1]]:
                    if holder == self._root:
                        found.add(f"{key}{path}")
                    elif holder not in way and len(waiting) < _MOST_PATHS:
                        waiting.append(((*way, holder), f"/{key}{path}"))
        return frozenset(found)


def _references(root: object) -> Iterator[tuple[Any, object, Any]]:
    """Each holder, key and member, the nearest first."""
    waiting, seen = [root], {id(root)}
    for value in waiting:
        for key, member in islice(_members(value), _MOST_MEMBERS) if len(seen) < _MOST_OBJECTS else ():
            if type(member) not in PLAIN:
                yield value, key, member
                if id(member) not in seen:
                    seen.add(id(member))
                    waiting.append(member)


def _members(value: Any) -> Iterator[tuple[object, Any]]:
    """By its type alone, so that none of the user's code runs."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((key, member) for key, member in _items(value) if isinstance(key, str | int))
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
        with suppress(AttributeError, TypeError):
            yield from _items(object.__getattribute__(value, "__dict__"))
        yield from ((name, getattr_static(kind, name, None)) for name in ("forward", "__call__") if callable(value))


def _items(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """At once, since another thread may be writing to it."""
    return list(islice(dict.items(mapping), _MOST_MEMBERS))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
