"""The largest problems that are accepted, and the checks on plain numbers and names."""

from __future__ import annotations

import difflib
import numbers
import re
import reprlib
from collections.abc import Sequence

from stageloom.core import UsageError

MAX_RANKS = 2048
MAX_BLOCKS = 4096
MAX_MICROBATCHES = 65536
#: Stages times microbatches. Each is two to four operations.
MAX_FORWARDS = 2**19
MAX_OPERATIONS = 4 * MAX_FORWARDS
#: Any time or size. Sums and fourth powers of it stay finite.
MAX_AMOUNT = 1e30
MAX_FILE_BYTES = 64 * 2**20
#: Values in a file, and lines. The largest schedule has five for each forward.
MAX_FILE_ITEMS = 3_000_000


def show(value: object) -> str:
    """A value as it appears in a message: quoted, and short however large it is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number of more than 38 digits"
    return reprlib.repr(value)


def count(name: str, value: object, most: int, least: int = 1) -> int:
    """`value` as a whole number from `least` to `most`."""
    if type(value) is int and least <= value <= most:  # asking an abstract class is slow
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {show(value)}.")
    return int(value)


def amount(name: str, value: object) -> float:
    """`value` as a time or a size. Whole numbers stay whole, so that sums of bytes are exact."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = int(value) if isinstance(value, numbers.Integral) else float(value)
        if 0 <= number <= MAX_AMOUNT:
            return number
    raise UsageError(f"{name} must be a number from 0 to {MAX_AMOUNT:g}, not {show(value)}.")


def check_forwards(stages: int, microbatches: int) -> None:
    if stages * microbatches > MAX_FORWARDS:
        raise UsageError(
            f"{stages} stages times {microbatches} microbatches is over the limit of {MAX_FORWARDS} forwards a step. "
            "Use fewer microbatches a step, and accumulate gradients over several steps."
        )


def suggestion(word: str, known: Sequence[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word[:100].lower(), known, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choose(what: str, name: object, known: Sequence[str]) -> str:
    """The known name that `name` spells, in any letter case and with any separators."""
    for candidate in known:
        if isinstance(name, str) and spelling(name) == spelling(candidate):
            return candidate
    raise UsageError(f"Unknown {what} {show(name)}.{suggestion(str(name), known)} Choose from {', '.join(known)}.")


def spelling(name: str) -> str:
    """What is left of a name when letter case and separators are ignored."""
    return re.sub(r"[\W_]", "", name.casefold())
