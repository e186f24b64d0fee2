"""CSV and TSV as spreadsheets save them: any usual separator, titles above the header, and empty rows."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from stageloom.core import UsageError
from stageloom.trainer._data.records.columns import spelled, unknown_columns
from stageloom.trainer._data.records.record import MAX_RECORD_CHARACTERS, BadRecordError, Numbered, lines_of, shown
from stageloom.trainer._text import counted

_SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_HEADER_WITHIN = 50
_LONGEST_HEADER = 1 << 16
# A cell that opens with a quotation and goes on after it. No writer that quotes cells produces one.
_LITERAL_QUOTE = re.compile(r'(?:(?:"(?:[^"]|"")*+"|(?!")[^\t]*+)\t)*"(?:[^"\t]|"")*+"[^\t\n"]')


def read_table(text: Iterator[str], name: str, tabs: bool, known: Callable[[Sequence[str]], int]) -> Iterator[Numbered]:
    """`known` says how many of a row's cells name a field."""
    lines = lines_of(text, name)
    top = list(islice(lines, _HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    if top[0].startswith("```"):
        raise UsageError(f"{name}, line 1: the table is inside a Markdown code fence; remove the two ``` lines")
    index, separator = _find_header(top, name, tabs, known)
    # People who type a space after the first commas type one after every comma.
    spaced = all(f"{separator} " in line for line in (top[index], _below(top, index)))
    header = [cell.strip() for cell in _cells(top[index], separator)]
    for column in header:
        if known([column]) and [spelled(each) for each in header].count(spelled(column)) > 1:
            raise UsageError(f"{name}, line {index + 1}: two columns are called {shown(column)}; rename one")
    rows = _rows(chain(top[index + 1 :], lines), index + 1, name, separator, spaced, alone=len(header) == 1)
    for number, cells in rows:
        if isinstance(cells, BadRecordError):
            yield number, cells
        # Files that were joined with `cat` repeat their header.
        elif _filled(cells) and [cell.strip() for cell in cells] != header:
            yield number, _record(header, cells, separator)


def _find_header(top: list[str], name: str, tabs: bool, known: Callable[[Sequence[str]], int]) -> tuple[int, str]:
    separators = sorted(_SEPARATORS, key=lambda each: not (tabs and each == "\t"))
    for index, line in enumerate(top):
        separator = max(separators, key=lambda each: known(_cells(line, each)))
        cells = _cells(line, separator)
        # A title that happens to be a field's name has the real header under it.
        below = [_cells(_below(top, index), each) for each in separators]
        is_title = any((known(each), _filled(each)) > (known(cells), _filled(cells)) for each in below)
        # A row that happens to hold such a name has another just as wide above it.
        is_row = index and known(cells) < _filled(cells) <= _filled(_cells(top[index - 1], separator))
        if known(cells) and not is_title and not is_row:
            return index, separator
    index, cells = max(
        ((index, _cells(line, separator)) for index, line in enumerate(top[:5]) for separator in separators),
        key=lambda each: _filled(each[1]),
    )
    raise UsageError(f"{name} has no column whose name is known. Line {index + 1} {unknown_columns(cells)}")


def _below(top: list[str], index: int) -> str:
    return next((line for line in top[index + 1 :] if line.strip(" \t\n,;|")), "")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), [])
    return []


def _rows(
    lines: Iterator[str], number: int, name: str, separator: str, spaced: bool, *, alone: bool
) -> Iterator[Numbered]:
    limit = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        for line in lines:
            first = number = number + 1
            # A lone column does not show which separator its writer had, so nothing divides an unquoted cell.
            if alone and not line.startswith('"'):
                yield first, [line.removesuffix("\n")]
                continue
            if separator == "\t" and _LITERAL_QUOTE.match(line):
                yield first, line.removesuffix("\n").split("\t")
                continue
            reader = csv.reader(chain([line], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
            try:
                yield first, next(reader)
            except csv.Error:
                fix = 'Put the cell in quotes, and write each quote inside it as "".'
                if reader.line_num > 1:
                    # Where the next record starts is not known, so this cannot be skipped.
                    raise UsageError(f"{name}, line {first}: a quote that opens a cell is not closed. {fix}") from None
                yield first, BadRecordError(f"a quoted cell does not end at its closing quote. {fix[:-1]}")
            number += reader.line_num - 1
    finally:
        csv.field_size_limit(limit)


def _record(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRecordError:
    named = max(index for index, column in enumerate(header, 1) if column)
    if len(cells) >= named and not _filled(cells[named:]):
        return dict(zip(header, cells, strict=False))
    name = _SEPARATORS[separator]
    # A short row may be a footer, or part of a cell that was broken across lines.
    cause = f"a {name}" if len(cells) > named else f"a line end, and write the {name} before an empty cell"
    return BadRecordError(
        f"the row has {counted(len(cells), 'cell')} and the header {named}. Put quotes around a cell that holds {cause}"
    )
