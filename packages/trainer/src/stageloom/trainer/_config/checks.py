"""Checks on the value of one key or option. Each error names it and what it accepts."""

import math
import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from stageloom.core import UsageError
from stageloom.core._internal import naming
from stageloom.core._internal import spelling as _letters

# A bare number below this was surely meant in MB or GB.
_FEWEST_BARE_BYTES = 100_000


def check_range(key: str, value: float, low: float, high: float = math.inf) -> None:
    """Both ends are allowed."""
    if not low <= value <= high or value == math.inf:
        wanted = f"a finite number, at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise UsageError(f"{key} must be {wanted}, not {value}")


def user_path(value: str) -> Path:
    """A shell leaves the ~ in `key=~/file` alone, so it is expanded here."""
    try:
        return Path(value).expanduser()
    except RuntimeError:
        return Path(value)


def exists(path: Path | str) -> bool:
    """Unlike `Path.exists`, it is false for a name that is too long or in a folder that cannot be read."""
    return os.access(path, os.F_OK) if "\0" not in str(path) else False


def spelling(value: str) -> str:
    return value.strip().lower().replace("_", "-")


def choose(key: str, value: str, choices: Collection[str], *, otherwise: str = "") -> str:
    """The one of `choices` that `value` spells, in any letter case and with any separators."""
    by_letters = {_letters(choice): choice for choice in choices}
    if _letters(value) in by_letters:
        return by_letters[_letters(value)]
    nearest = get_close_matches(spelling(value[:80]), choices, n=1, cutoff=0.76)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    wanted = f"Choose from {', '.join(choices)}" if len(choices) > 1 else f"Use {', '.join(choices)}"
    given = f"{key}{' ' if key.startswith('--') else '='}{value[:80]}"
    raise UsageError(f"{given} is not supported.{hint} {wanted}{otherwise}.")


def whole_numbers(option: str, text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = text.strip("[]() ").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"0{0,9}[1-9][0-9]{0,6}", word) for word in words):
        raise UsageError(f"{option} takes whole numbers from 1, such as 1,2,4, not {text[:40]!r}.")
    return [int(word) for word in words]


def byte_size(key: str, text: str) -> int:
    from stageloom.schedules._internal import parse_bytes  # Here, so that --help does not wait for it.

    with naming(key):
        return parse_bytes(text)


def memory_size(key: str, text: str | None) -> int | None:
    """A limit on memory, or None for no limit."""
    if text is None or spelling(text) == "none":
        return None
    if not (size := byte_size(key, text)):
        raise UsageError(f"{key} must be more than 0, or none for no limit.")
    if size < _FEWEST_BARE_BYTES and text.strip()[-1].isdecimal():
        raise UsageError(f"{key}: {text} would be bytes. Give a unit, as in 57000MiB or 64GiB.")
    return size
