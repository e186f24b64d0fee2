"""Reading text files, and showing text safely."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

from stageloom.core._internal import SAVE_AS_UTF8, decode, read_text, reading

__all__ = ["SAVE_AS_UTF8", "counted", "decode", "printable", "read_text", "reading", "stream_text"]


def stream_text(path: Path, role: str) -> Iterator[str]:
    with reading(path, role), path.open("rb") as file:
        yield from decode(file, f"{role} {path}")


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey written as escapes."""
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char)[0] == "C" and char not in "\n\t" else char
        for char in text
    )


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
