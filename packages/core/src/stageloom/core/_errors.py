"""The errors that every stageloom package raises."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stageloom.core._backend import Backend


class StageloomError(Exception):
    """The base of every error that stageloom raises on purpose."""


class UsageError(StageloomError, ValueError):
    """A mistake in the caller's input. The message names the cause and the fix."""


class BackendError(UsageError):
    """The requested backend is not installed, or cannot run on this machine."""


class RankError(StageloomError, RuntimeError):
    """A rank raised, died or stalled. `rank` is the one at fault, which need not be the one that raises this."""

    #: Whether that rank ran out of memory.
    out_of_memory = False

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank

    def __str__(self) -> str:
        return str(self.args[0])


@contextmanager
def blaming(backend: Backend, what: str, advice: str) -> Iterator[None]:
    """Shapes that do not fit are a mistake in how the model is split, which no restart mends."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        if isinstance(error, StageloomError) or backend.is_out_of_memory(error):
            raise
        raise UsageError(f"{what}: {type(error).__name__}: {error}. {advice}") from error
