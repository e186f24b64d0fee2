"""Names as users type them, and values as messages show them."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from stageloom.core._errors import UsageError


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put `place` in front of any UsageError's message."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def show(value: object) -> str:
    """A value as it appears in a message: quoted, and short however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number of more than 38 digits"
    return reprlib.repr(value)


def spelling(name: str) -> str:
    """What is left of a name when letter case and separators are ignored."""
    return re.sub(r"[-_\s]", "", name.casefold())


def suggestion(word: str, known: Sequence[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = get_close_matches(word[:100].lower(), known, n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choose(what: str, name: object, known: Sequence[str]) -> str:
    """The known name that `name` spells, in any letter case and with any separators."""
    for candidate in known:
        if isinstance(name, str) and spelling(name) == spelling(candidate):
            return candidate
    raise UsageError(f"Unknown {what} {show(name)}.{suggestion(str(name), known)} Choose from {', '.join(known)}.")
