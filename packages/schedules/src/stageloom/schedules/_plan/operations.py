"""The kinds of operation, and the one table of what is particular to each."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple, Self

from stageloom.core import UsageError
from stageloom.schedules._plan import limits


class OpKind(StrEnum):
    """What an operation does. A kind equals its letter, and prints as it."""

    FORWARD = "F"
    RECOMPUTE = "R"
    BACKWARD_INPUT = "I"
    BACKWARD_WEIGHT = "W"
    FULL_BACKWARD = "B"

    __repr__ = str.__repr__


F, R, B = OpKind.FORWARD, OpKind.RECOMPUTE, OpKind.FULL_BACKWARD
I, W = OpKind.BACKWARD_INPUT, OpKind.BACKWARD_WEIGHT  # noqa: E741


class Traits(NamedTuple):
    """One kind's row of the table. `times`, `transient`, `frees` and `keeps` name fields of `BlockCost`."""

    label: str
    #: 1 waits for the stage before and sends to the one after, -1 does the reverse, and 0 has no messages.
    direction: int
    #: The kinds that the stage may run next for the same microbatch. With none, it has finished.
    then: tuple[OpKind, ...]
    times: tuple[str, ...]
    #: Whether it also runs the checkpointed blocks' forwards and gains their activations, unless an R has.
    recomputes: bool
    #: What a block holds while it runs, what it lets go of afterwards, and what it leaves held.
    transient: str
    frees: str | None
    keeps: str | None
    #: A dark and a light shade for pictures, and a foreground and a background from a terminal's 256 colours.
    fills: tuple[str, str]
    ansi: tuple[int, int]


# fmt: off
TRAITS = {
    F: Traits("forward", direction=1, then=(R, I, B), times=("forward",), recomputes=False,
              transient="transient_forward", frees=None, keeps="activation",
              fills=("#2f6fdb", "#86b1f5"), ansi=(231, 26)),
    R: Traits("recompute", direction=0, then=(I, B), times=(), recomputes=True,
              transient="transient_forward", frees=None, keeps=None,
              fills=("#9a5bd1", "#cba4ee"), ansi=(16, 183)),
    I: Traits("input gradient", direction=-1, then=(W,), times=("backward_input",), recomputes=True,
              transient="transient_input", frees="activation", keeps="weight_stash",
              fills=("#0e8f8a", "#6fd0c8"), ansi=(231, 30)),
    W: Traits("weight gradient", direction=0, then=(), times=("backward_weight",), recomputes=False,
              transient="transient_weight", frees="weight_stash", keeps=None,
              fills=("#e08a12", "#f6c56f"), ansi=(16, 214)),
    B: Traits("backward", direction=-1, then=(), times=("backward_input", "backward_weight"), recomputes=True,
              transient="transient_backward", frees="activation", keeps=None,
              fills=("#55861f", "#b1d47c"), ansi=(231, 65)),
}
# fmt: on

#: The kinds that take a gradient from the stage after.
BACKWARDS = frozenset(kind for kind in OpKind if TRAITS[kind].direction < 0)
LETTERS = "".join(OpKind)
LISTED = f"{', '.join(LETTERS[:-1])} and {LETTERS[-1]}"
_BY_LETTER: dict[str, OpKind] = {kind: kind for kind in OpKind}
_OP = re.compile(rf"(\d{{1,9}})([{LETTERS}])(\d{{1,9}})", re.ASCII | re.IGNORECASE)


class _Fields(NamedTuple):
    """`Op`'s fields. A named tuple cannot define its own `__new__`."""

    stage: int
    kind: OpKind
    microbatch: int


class Op(_Fields):
    """One operation, written like `2F5`.

    F is the forward, R the recomputation, I the input gradient, W the weight gradient, and B is I and W together.
    """

    __slots__ = ()

    def __new__(cls, stage: int, kind: str, microbatch: int) -> Self:
        try:
            return tuple.__new__(cls, (stage, _BY_LETTER[kind], microbatch))
        except (KeyError, TypeError):
            raise UsageError(f"{limits.show(kind)} is not a kind of operation. The kinds are {LISTED}.") from None

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:  # type: ignore[override]
        return cls(*iterable)  # `_replace` comes through here, and may be given a letter.

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"

    @classmethod
    def parse(cls, text: str) -> Op:
        """The operation that text such as "2F5" names."""
        match = _OP.fullmatch(text.strip())
        if not match:
            raise UsageError(
                f"{limits.show(text)} is not an operation. Write a stage, one of {LISTED}, and a microbatch: 2F5."
            )
        return cls(int(match[1]), match[2].upper(), int(match[3]))
