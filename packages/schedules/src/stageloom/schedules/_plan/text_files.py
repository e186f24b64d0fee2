"""Reading text and JSON however an editor saved them, and writing without leaving half a file."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.schedules._plan import limits

PathLike = str | os.PathLike[str]

_BINARY = {b"PK\x03\x04": "a workbook or a zip archive", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "compressed"}


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put `place` in front of any UsageError's message."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def read_text(path: PathLike) -> str:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limits.MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read it: {error.strerror}.") from None
    if len(data) > limits.MAX_FILE_BYTES:
        raise UsageError(f"It is larger than the limit of {limits.MAX_FILE_BYTES >> 20} MiB.")
    for magic, what in _BINARY.items():
        if data.startswith(magic):
            raise UsageError(f"It is {what}. Save it as plain CSV or JSON.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # only names can be other than ASCII
    if "\0" in text:
        raise UsageError("It holds zero bytes, so it is damaged or is not a text file.")
    if not (text := text.strip("\ufeff\x1a")).strip():
        raise UsageError("It is empty.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Each becomes an object of dozens of bytes, so the file's size alone does not bound the memory.
    if sum(map(text.count, ",[{")) > limits.MAX_FILE_ITEMS or text.count("\n") > limits.MAX_FILE_ITEMS:
        raise UsageError(f"It has more than the limit of {limits.MAX_FILE_ITEMS:,} values or lines.")
    return text


def parse_json(text: str, key: Callable[[str], str] = str) -> Any:
    """`key` gives the spelling under which a field is kept."""
    try:
        return json.loads(text, object_pairs_hook=partial(_object, key))
    except UsageError:
        raise
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise UsageError(f"It is not valid JSON at {where}: {_cause(text, error)}.") from None
    except RecursionError:
        raise UsageError("It is nested too deeply.") from None
    except ValueError:
        raise UsageError("It holds a number with thousands of digits.") from None


def check_version(found: object, version: int) -> None:
    if isinstance(found, bool) or found not in (version, str(version), f"{version}.0"):
        raise UsageError(f"It has format version {limits.show(found)}, and this stageloom reads version {version}.")


def write_text(path: PathLike, text: str) -> None:
    target, data = Path(path), text.encode("utf-8", "backslashreplace")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            target.write_bytes(data)
            return
        target = Path(os.path.realpath(target))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _cause(text: str, error: json.JSONDecodeError) -> str:
    before, after = text[: error.pos].rstrip(), text[error.pos :].lstrip(", \t\n")
    if not after or error.msg.startswith("Unterminated"):
        return "it ends early, as if it were cut short"
    if after.startswith(("//", "/*", "#", "```")):
        return "JSON has no comments or code fences, so remove this one"
    if after.startswith(("}", "]")) and "," in (before[-1:], text[error.pos]):
        return "JSON allows no comma after the last entry"
    return error.msg


def _object(key: Callable[[str], str], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would let a repeated field win silently."""
    found = {key(name): value for name, value in pairs}
    if len(found) < len(pairs):
        [(repeated, _)] = Counter(key(name) for name, _ in pairs).most_common(1)
        raise UsageError(f"The field {limits.show(repeated)} is given twice in one object. Keep one of them.")
    return found
