"""Reading text files, and showing text safely."""

import unicodedata
from collections.abc import Iterable, Sequence

from stageloom.core._internal import read_text, reading

__all__ = ["aligned", "counted", "printable", "read_text", "reading"]


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey written as escapes."""
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char)[0] == "C" and char not in "\n\t" else char
        for char in text
    )


def counted(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def aligned(rows: Iterable[Sequence[str]], left: int = 0) -> str:
    """A table. The first `left` columns are aligned as words, and the rest as figures."""
    columns = [list(map(printable, column)) for column in zip(*rows, strict=True)]
    for at, column in enumerate(columns):
        width = max(map(len, column))
        columns[at] = [cell.ljust(width) if at < left else cell.rjust(width) for cell in column]
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
