"""CSV and TSV as spreadsheets save them: any usual separator, titles above the header, and empty rows."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from stageloom.core._errors import UsageError
from stageloom.core._names import show, spelling

#: How many of a row's cells name a column that the caller reads.
Known = Callable[[Sequence[str]], int]

SEPARATORS = {",": "comma", "\t": "tab", ";": "semicolon", "|": "bar"}
_HEADER_WITHIN = 50
_LONGEST_HEADER, _LONGEST_CELL = 1 << 16, 1 << 26
_QUOTING = 'Put the cell in quotes, and write each quote inside it as ""'
# A cell that opens with a quotation and goes on after it. No writer that quotes cells produces one.
_LITERAL_QUOTE = re.compile(r'(?:(?:"(?:[^"]|"")*+"|(?!")[^\t]*+)\t)*"(?:[^"\t]|"")*+"[^\t\n"]')


class Table:
    """A table that is read a row at a time. If no line names a known column, `header` is the likeliest one."""

    def __init__(self, lines: Iterator[str], name: str, known: Known, *, tabs: bool = False) -> None:
        top = list(islice(lines, _HEADER_WITHIN)) or [""]
        if top[0].startswith("```"):
            raise UsageError(f"{name}, line 1: the table is inside a Markdown code fence; remove the two ``` lines")
        index, self._separator = _find_header(top, known, tabs)
        self.header_line, self._name, self._lines = index + 1, name, chain(top[index + 1 :], lines)
        self.header = [cell.strip() for cell in _cells(top[index], self._separator)]
        # People who type a space after the first commas type one after every comma.
        self._spaced = all(f"{self._separator} " in line for line in (top[index], _below(top, index)))
        spellings = [spelling(column) for column in self.header]
        for column in self.header:
            if known([column]) and spellings.count(spelling(column)) > 1:
                raise UsageError(f"{name}, line {index + 1}: two columns are called {show(column)}; rename one")

    def __iter__(self) -> Iterator[tuple[int, dict[str, str] | str]]:
        """Each row's line, with its cells by column or what is wrong with it."""
        named = max((index for index, column in enumerate(self.header, 1) if column), default=0)
        mark = SEPARATORS[self._separator]
        for line, cells in self._rows():
            if cells is None:
                yield line, f"a quoted cell does not end at its closing quote. {_QUOTING}"
            # Files that were joined with `cat` repeat their header.
            elif not _filled(cells) or [cell.strip() for cell in cells] == self.header:
                continue
            elif len(cells) >= named and not _filled(cells[named:]):
                yield line, dict(zip(self.header, cells, strict=False))
            else:
                # A short row may be a footer, or part of a cell that was broken across lines.
                cause = f"a {mark}" if len(cells) > named else f"a line end, and write the {mark} before an empty cell"
                counts = f"the row has {len(cells):,} cell{'s' * (len(cells) > 1)} and the header {named}"
                yield line, f"{counts}. Put quotes around a cell that holds {cause}"

    def _rows(self) -> Iterator[tuple[int, list[str] | None]]:
        number, limit = self.header_line, csv.field_size_limit(_LONGEST_CELL)
        try:
            for line in self._lines:
                first = number = number + 1
                # A lone column does not show which separator its writer had, so nothing divides an unquoted cell.
                if len(self.header) == 1 and not line.startswith('"'):
                    yield first, [line.removesuffix("\n")]
                elif self._separator == "\t" and _LITERAL_QUOTE.match(line):
                    yield first, line.removesuffix("\n").split("\t")
                else:
                    lines, cells = chain([line], self._lines), None
                    reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=self._spaced, strict=True)
                    with suppress(csv.Error):
                        cells = next(reader)
                    # Where the next row starts is not known, so this cannot be skipped.
                    if cells is None and reader.line_num > 1:
                        problem = f"a quote that opens a cell is not closed. {_QUOTING}."
                        raise UsageError(f"{self._name}, line {first}: {problem}")
                    yield first, cells
                    number += reader.line_num - 1
        finally:
            csv.field_size_limit(limit)


def _find_header(top: list[str], known: Known, tabs: bool) -> tuple[int, str]:
    separators = sorted(SEPARATORS, key=lambda each: not (tabs and each == "\t"))
    for index, line in enumerate(top):
        separator = max(separators, key=lambda each: known(_cells(line, each)))
        cells = _cells(line, separator)
        # A title that happens to be a column's name has the real header under it.
        below = [_cells(_below(top, index), each) for each in separators]
        is_title = any((known(each), _filled(each)) > (known(cells), _filled(cells)) for each in below)
        # A row that happens to hold such a name has another just as wide above it.
        is_row = index and known(cells) < _filled(cells) <= _filled(_cells(top[index - 1], separator))
        if known(cells) and not is_title and not is_row:
            return index, separator
    filled = [index for index, line in enumerate(top) if line.strip()] or [0]
    tries = ((index, separator) for index in filled[:5] for separator in separators)
    return max(tries, key=lambda each: _filled(_cells(top[each[0]], each[1])))


def _below(top: list[str], index: int) -> str:
    return next((line for line in top[index + 1 :] if line.strip(" \t\n,;|")), "")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True), [])
    return []
