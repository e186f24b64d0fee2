"""JSON Lines, a JSON array, or objects one after another. The content says which, whatever the file is called."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from stageloom.core import UsageError
from stageloom.core._internal import json_mistake
from stageloom.trainer._data.records.record import BadRecordError, Numbered, check_length, lines_of, shown

# An object that holds the records under one of these keys is unwrapped.
_WRAPPERS = ("data", "records", "rows", "examples", "instances", "items", "train")
_NEXT_VALUE = re.compile(r"[^\s,]|\Z")
# A value that is cut off fails this near the cut, unless it is cut within a string.
_NEAR_THE_END = 16


class JsonLine(NamedTuple):
    """A record that is still to be parsed, by whichever process tokenises it."""

    text: str


def parsed(record: Any) -> Any:
    if not isinstance(record, JsonLine):
        return record
    try:
        return _DECODER.decode(record.text.rstrip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return BadRecordError(f"not valid JSON: {json_mistake(error)}")


def read_json(text: Iterator[str], name: str) -> Iterator[Numbered]:
    return ((number, parsed(record)) for number, record in split_json(text, name))


def split_json(text: Iterator[str], name: str) -> Iterator[Numbered]:
    """Some of the records are a JsonLine."""
    head = ""
    for piece in text:
        head += piece
        if head.strip():
            break
        check_length(len(head), name, 1)
    # A line of JSON Lines is never a lone brace, and never ends with an opening bracket.
    spans_lines = re.match(r"\s*(\[|\{.*(?<=[{\[])[ \t]*\n|\{.*,[ \t]*\n\s*\")", head)
    records = (_values if spans_lines else _lines)(chain([head], text), name)
    # Only when the wrapper is the file's one value, since a record may have such a column.
    first = [(number, parsed(record)) for number, record in islice(records, 2)]
    if len(first) == 1 and isinstance(wrapper := first[0][1], dict):
        lists = [wrapper[key] for key in _WRAPPERS if isinstance(wrapper.get(key), list)]
        if len(lists) == 1 and all(isinstance(each, dict | BadRecordError) for each in lists[0]):
            # Negative numbers count records, not lines.
            first = [(-number, record) for number, record in enumerate(lists[0], 1)]
    yield from chain(first, records)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any] | BadRecordError:
    if len(record := dict(pairs)) == len(pairs):
        return record
    [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
    return BadRecordError(f"the record has the key {shown(twice)} twice")


# Not strict: a tab typed inside a string means a tab.
_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def _lines(text: Iterator[str], name: str) -> Iterator[Numbered]:
    return ((number, JsonLine(line)) for number, line in enumerate(lines_of(text, name), 1) if not line.isspace())


def _values(text: Iterator[str], name: str) -> Iterator[Numbered]:
    """Values that span lines, in lists or not, holding little more than one at a time."""
    held, at, line, in_list = "", 0, 1, False
    while True:
        end = next(_NEXT_VALUE.finditer(held, at)).start()
        line, at = line + held.count("\n", at, end), end
        if held.startswith("]" if in_list else "[", at):
            in_list, at = not in_list, at + 1
            continue
        try:
            value, end = _DECODER.raw_decode(held, at)
        except (ValueError, RecursionError) as error:
            end = getattr(error, "pos", at)
            cut = str(error).startswith("Unterminated") or end > len(held) - _NEAR_THE_END
            if cut and (more := _more(text, len(held) - at, name, line)):
                held, at = held[at:] + more, 0
                continue
            if at == len(held) and not in_list:
                return
            # Nothing after a syntax error is sure, so it cannot be skipped.
            line += held.count("\n", at, end)
            raise UsageError(f"{name}, line {line}: not valid JSON: {json_mistake(error)}. Correct the file.") from None
        yield line, value
        line, at = line + held.count("\n", at, end), end


def _more(text: Iterator[str], held: int, name: str, line: int) -> str:
    """More than is held already, so that a long value is parsed only a few times."""
    check_length(held, name, line)
    more = ""
    while len(more) <= held and (piece := next(text, None)) is not None:
        more += piece
    return more
