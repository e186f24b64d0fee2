"""Reads a pickle as a description. Nothing that it names is imported, called or allocated.

Even `torch.load(weights_only=True)` makes calls such as `bytearray(1 << 40)` for a file, and Python's own unpickler
sizes its memo by a number in it.
"""

from __future__ import annotations

import pickletools
from typing import Any, NamedTuple

from stageloom.core import UsageError

#: A tensor takes about 30.
MAX_OPERATIONS = 1_000_000
_MAX_KEY = 1024
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE")
#: These add to the object below their operands.
_IN_PLACE = ("BUILD", "APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS")


class Name(NamedTuple):
    """A class or a function, as `module name`."""

    text: str


class Call(NamedTuple):
    """A call that a pickle asks for, noted and not made."""

    function: object
    arguments: object


class Reference(NamedTuple):
    """To something outside the pickle, which is how torch refers to a storage."""

    target: object


def describe(data: bytes, where: str) -> object:
    """Dicts with their text keys, tuples, integers, texts and the three classes above. All else is None."""
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[object, Any] = {}
    for count, (operation, argument, _) in enumerate(pickletools.genops(data)):
        if count > MAX_OPERATIONS:
            raise UsageError(f"the index of {where} takes more than {MAX_OPERATIONS:,} steps, and is refused")
        name, takes = operation.name, operation.stack_before
        if name == "MARK":
            below_marks.append(stack)
            stack = []
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        else:
            marked: list[Any] = []
            if pickletools.markobject in takes:
                marked, stack, takes = stack, below_marks.pop(), takes[: takes.index(pickletools.markobject)]
            operands = [stack.pop() for _ in takes][::-1] + marked
            if name == "STOP":
                return operands[0]
            if operation.stack_after:
                stack.append(_result(name, argument, operands))
    raise ValueError("the pickle has no end")


def _result(name: str, argument: Any, operands: list[Any]) -> object:
    if name in _LITERALS:
        return argument
    if "TUPLE" in name:
        return tuple(operands)
    if name in _IN_PLACE:
        target, *items = operands
        if name.startswith("SETITEM") and isinstance(target, dict):
            pairs = zip(items[::2], items[1::2], strict=True)
            # Any other key could take for ever to hash.
            target.update((key, value) for key, value in pairs if isinstance(key, str) and len(key) <= _MAX_KEY)
        return target
    match name, operands:
        case ("EMPTY_DICT", _) | ("REDUCE", [Name("collections OrderedDict"), _]):
            return {}
        case "GLOBAL", _:
            return Name(argument)
        case "STACK_GLOBAL", [str(module), str(member)]:
            return Name(f"{module[:64]} {member[:64]}")
        case "REDUCE", [function, arguments]:
            return Call(function, arguments)
        case "BINPERSID", [target]:
            return Reference(target)
    return None
