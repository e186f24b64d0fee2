"""What every reader of records yields, and the limits on one."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from stageloom.core import UsageError

Message = dict[str, Any]
#: Room for a long book.
MAX_RECORD_CHARACTERS = 1 << 26


class BadRecordError(Exception):
    """Its message continues a sentence that starts with the file and line."""


#: A line or row number, and the record there. A record that cannot be read is a BadRecordError, yielded, not raised.
Numbered = tuple[int, Any]


def lines_of(text: Iterable[str], name: str) -> Iterator[str]:
    """With their ends. Only `\\n` ends a line: JSON and CSV allow Unicode's other separators inside a value."""
    held: list[str] = []
    number = 1
    for piece in text:
        *whole, rest = piece.split("\n")
        for line in whole:
            yield "".join((*held, line, "\n"))
            held.clear()
        number += len(whole)
        held.append(rest)
        check_length(sum(map(len, held)), name, number)
    if last := "".join(held):
        yield last


def check_length(characters: int, name: str, line: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise UsageError(
            f"{name}, line {line}: the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
            "Write one record a line, as JSON Lines."
        )


def shown(value: object) -> str:
    """Short enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value[:60] if isinstance(value, str) else value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
