"""JSON Lines, a JSON array, or objects one after another. The content says which, whatever the file is called."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._data.records.record import (
    MAX_RECORD_CHARACTERS,
    BadRecordError,
    Numbered,
    lines_of,
    shown,
    too_long,
)

# An object that holds the records under one of these keys is unwrapped.
_WRAPPERS = ("data", "records", "rows", "examples", "instances", "items", "train")
_SPACE = re.compile(r"[\s\x1a]*")
# A value that is cut off fails this near the cut, unless it is cut within a string.
_NEAR_THE_END = 16


def read_json(text: Iterator[str], name: str) -> Iterator[Numbered]:
    head = ""
    for piece in text:
        head += piece
        if head.strip() or len(head) > MAX_RECORD_CHARACTERS:
            break
    text = chain([head], text)
    # A line of JSON Lines is never a lone brace, and never ends with an opening bracket.
    if re.match(r"\s*(\[|\{.*(?<=[{\[])[ \t]*\n|\{.*,[ \t]*\n\s*\")", head):
        return _unwrapped(_Values(text, name).records())
    return _unwrapped(_lines(text, name))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any] | BadRecordError:
    record = dict(pairs)
    if len(record) == len(pairs):
        return record
    seen: set[str] = set()
    twice = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
    return BadRecordError(f"the record has the key {shown(twice)} twice")


def _decoder() -> json.JSONDecoder:
    # Not strict: a tab typed inside a string means a tab.
    return json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _lines(text: Iterator[str], name: str) -> Iterator[Numbered]:
    decode = _decoder().decode
    for number, line in enumerate(lines_of(text, name), 1):
        if line.isspace():
            continue
        try:
            yield number, decode(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield number, BadRecordError(_invalid(error))


def _invalid(error: Exception, *, column: bool = True) -> str:
    if isinstance(error, json.JSONDecodeError):
        where = f" at column {error.colno}" if column else ""
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return f"not valid JSON: {error.msg.removesuffix(' at')}{where}" + (f", before {found!r}" if found else "")
    return "the record is nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"


def _unwrapped(records: Iterator[Numbered]) -> Iterator[Numbered]:
    """Only when the wrapper is the file's one value, since a record may have such a column."""
    first = [each for each in (next(records, None), next(records, None)) if each]
    if len(first) == 1 and isinstance(wrapper := first[0][1], dict):
        lists = [wrapper[key] for key in _WRAPPERS if isinstance(wrapper.get(key), list)]
        if len(lists) == 1 and all(isinstance(each, dict | BadRecordError) for each in lists[0]):
            # Negative numbers count records, not lines.
            first = [(-number, record) for number, record in enumerate(lists[0], 1)]
    yield from first
    yield from records


class _Values:
    """Reads values that span lines, holding little more than one at a time. After a syntax error nothing is sure."""

    def __init__(self, text: Iterator[str], name: str) -> None:
        self._text, self._name = text, name
        self._decode = _decoder().raw_decode
        self._buffer, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Numbered]:
        while char := self._peek():
            if char == "[":
                yield from self._array()
            else:
                yield self._line, self._value()

    def _array(self) -> Iterator[Numbered]:
        self._move(self._at + 1)
        while self._peek() != "]":
            line = self._line
            record = self._value()
            yield line, record
            if (char := self._peek()) == ",":
                self._move(self._at + 1)
            elif char != "]":
                raise self._error(f"not valid JSON: {'expected a comma or ]' if char else 'the list is never closed'}")
        self._move(self._at + 1)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - _NEAR_THE_END
                if cut and self._read():
                    continue
                self._move(error.pos)
                raise self._error(_invalid(error, column=False)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_invalid(error)) from None
            self._move(end)
            return value

    def _peek(self) -> str:
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._move(space.end())
            if self._at < len(self._buffer) or not self._read():
                return self._buffer[self._at : self._at + 1]

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        """At least doubles what is held, so that a long value is parsed only a few times."""
        held = len(self._buffer) - self._at
        if held > MAX_RECORD_CHARACTERS:
            raise too_long(self._name, self._line)
        more = ""
        while len(more) <= held and (piece := next(self._text, None)) is not None:
            more += piece
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"{self._name}, line {self._line}: {problem}. Correct the file.")
