"""Tables of numbers, whichever separator and decimal mark a spreadsheet gave them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence

from stageloom.core import UsageError
from stageloom.core._internal import Table, show, spelling

_MAX_ROWS = 100_000
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def read_table(text: str, columns: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header, with their lines, in whatever order the columns are."""
    wanted = {spelling(column): column for column in columns}
    lines = ("\n" if line.startswith("#") else line for line in io.StringIO(text))
    table = Table(lines, "The table", lambda cells: len(wanted.keys() & map(spelling, cells)))
    names = {wanted.get(spelling(name)): name for name in table.header}
    if missing := [column for column in columns if column not in names]:
        raise UsageError(f"The header lacks the {'columns' if len(missing) > 1 else 'column'} {', '.join(missing)}.")
    found = []
    for line, row in table:
        if isinstance(row, str):
            raise UsageError(f"Line {line}: {row}.")
        found.append((line, {column: row[names[column]].strip().removeprefix("'") for column in columns}))
        if len(found) > _MAX_ROWS:
            raise UsageError(f"The table is over the limit of {_MAX_ROWS:,} rows.")
    return found


def parse_numbers(cells: Sequence[tuple[str, str]]) -> list[float]:
    """Numbers from (place, text) pairs. One decimal mark has to suit them all, and to be the only reading."""
    readings = {mark: [_number(text, mark) for _, text in cells] for mark in ".,"}
    for (place, text), point, comma in zip(cells, *readings.values(), strict=True):
        if point is None and comma is None:
            raise UsageError(f"{place} must be a number from 0, not {show(text) if text else 'empty'}.")
    whole = {mark: [n for n in numbers if n is not None] for mark, numbers in readings.items() if None not in numbers}
    if not whole:
        first, second = (cells[numbers.index(None)] for numbers in readings.values())
        raise UsageError(
            f"{first[0]} is {first[1]} and {second[0]} is {second[1]}, so the decimal marks are mixed. A spreadsheet "
            "may have taken decimal points for thousands: import the original again, with a point as the mark."
        )
    if len(whole) == 2 and (unclear := [cell for cell in cells if "," in cell[1]]):
        place, text = unclear[0]
        raise UsageError(f"{place} is {text}, whose comma may mark decimals or thousands. Use a decimal point.")
    return next(iter(whole.values()))


def _number(text: str, mark: str) -> float | None:
    group = "[" + ("," if mark == "." else ".") + " '\u00a0\u202f\u2019]"
    whole, point = rf"(?:\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+)", re.escape(mark)
    if len(text) > 60 or not re.fullmatch(rf"\+?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d\d?)?", text, re.A):
        return None
    return float(re.sub(group, "", text).replace(mark, "."))


def format_table(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula is marked as text."""
    out = io.StringIO()
    safe = ([f"'{cell}" if str(cell).startswith(_FORMULA) else cell for cell in row] for row in rows)
    csv.writer(out, lineterminator="\n").writerows(safe)
    return out.getvalue()
