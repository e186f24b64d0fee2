"""Temporary patches to the user's modules, which last for one step."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patched(changes: list[tuple[object, str, object]]) -> Iterator[None]:
    """Set an attribute on each of these instances. No class is touched, so other models never see it."""
    absent = object()
    before = [(vars(owner), name, vars(owner).get(name, absent)) for owner, name, _ in changes]
    for owner, name, value in changes:
        vars(owner)[name] = value
    try:
        yield
    finally:
        for attributes, name, value in before:
            if value is absent:
                attributes.pop(name, None)
            else:
                attributes[name] = value
