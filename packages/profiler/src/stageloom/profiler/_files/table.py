"""Tables of numbers, whichever separator and decimal mark a spreadsheet gave them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Sequence

from stageloom.core import UsageError
from stageloom.schedules._internal import show, spelling

Row = tuple[int, list[str]]

DELIMITERS = ",;\t|"
_MAX_ROWS = 100_000
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def split_rows(text: str, delimiter: str) -> list[Row]:
    """The rows that hold anything, with their line numbers."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            if any(stripped := [cell.strip().removeprefix("'") for cell in cells]):
                rows.append((reader.line_num, stripped))
            if len(rows) > _MAX_ROWS:
                raise UsageError(f"The table is over the limit of {_MAX_ROWS:,} rows.")
    except csv.Error as error:
        raise UsageError(f"Line {reader.line_num} is not CSV: {error}.") from None
    return rows


def read_table(text: str, columns: Sequence[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows under the header, wherever that is and in whatever order its columns are."""
    wanted = [spelling(column) for column in columns]

    def matches(cells: list[str]) -> int:
        return len(set(wanted) & set(map(spelling, cells)))

    tables = [split_rows(text, delimiter) for delimiter in DELIMITERS]
    rows = max(tables, key=lambda rows: max((matches(cells) for _, cells in rows[:50]), default=0))
    start, (_, header) = max(enumerate(rows[:50]), key=lambda row: matches(row[1][1]), default=(0, (0, [])))
    names = [spelling(cell) for cell in header]
    if missing := [column for column, name in zip(columns, wanted, strict=True) if name not in names]:
        raise UsageError(f"The header lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}.")
    if repeated := [column for column, name in zip(columns, wanted, strict=True) if names.count(name) > 1]:
        raise UsageError(f"The header has two columns called {repeated[0]}. Keep one.")
    places = {column: names.index(name) for column, name in zip(columns, wanted, strict=True)}
    found = []
    for line, cells in rows[start + 1 :]:
        if matches(cells) == len(columns) or cells[0].startswith("#"):
            continue
        if any(cells[len(header) :]):
            raise UsageError(f"Line {line} has more cells than the header. Quote any number that holds a comma.")
        found.append((line, {column: cells[at] if at < len(cells) else "" for column, at in places.items()}))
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
