"""Finding a record's fields among its columns."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from stageloom.trainer._data.config import DIRECTIONS, FIELDS
from stageloom.trainer._data.records.messages import messages_of, said
from stageloom.trainer._data.records.record import BadRecordError, Message, shown
from stageloom.trainer._data.records.values import holds_messages, is_missing, text_of

_LAYOUTS_KEPT = 256


@lru_cache(_LAYOUTS_KEPT)
def spelled(column: str) -> str:
    """Letter case, and what separates words, do not matter."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def listed(columns: Iterable[str]) -> str:
    names = [shown(column) for column in columns if column]
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "") or "nothing"


def unknown_columns(columns: Iterable[str]) -> str:
    names = [name.strip() for name in columns if name.strip()]
    own = [name for name in names[-2:] if re.fullmatch(r"\w[\w .-]{0,39}", name)]
    example = f"text:{own[0]}" if len(own) == len(names) == 1 else "prompt:my_question,completion:my_answer"
    example = f"prompt:{own[0]},completion:{own[1]}" if len(own) == 2 else example
    return (
        f"has {listed(names)}. Say which is which, as in {shlex.quote(f'data.columns={example}')}. "
        "Or use the names text; messages; prompt and completion; or chosen and rejected"
    )


class Columns:
    """Which of a record's columns holds each field."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        """`mapping` is data.columns. A field that is mapped to `none` is not read."""
        self.mapping = {field: column for field, column in mapping.items() if spelled(column) != "none"}
        taken = {spelled(column) for column in self.mapping.values()}
        self._names = {
            field: (mapping[field],) if field in mapping else tuple(name for name in names if name not in taken)
            for field, names in FIELDS.items()
            if field in self.mapping or field not in mapping
        }
        #: The fields that some record has had.
        self.found: set[str] = set()
        self._read = {spelled(name) for names in self._names.values() for name in names}
        # A row of a table may well hold one of the others, and is no header for that.
        self._known = self._read - {name for field in DIRECTIONS if field not in mapping for name in FIELDS[field]}
        self._layouts: dict[tuple[str, ...], dict[str, list[str]]] = {}

    @property
    def never_found(self) -> list[str]:
        """Some records may lack an optional field. If all do, its column is misspelt."""
        return [column for field, column in self.mapping.items() if field not in self.found]

    def known(self, columns: Sequence[str]) -> int:
        return len({spelled(column) for column in columns} & self._known)

    def reads(self, column: str) -> bool:
        return spelled(column) in self._read

    def layout(self, record: Mapping[str, Any]) -> dict[str, str]:
        """The column of each field that the record has. Of several, one with a value wins."""
        columns = tuple(record)
        if columns not in self._layouts:
            if len(self._layouts) > _LAYOUTS_KEPT:
                self._layouts.clear()
            self._layouts[columns] = self._find(columns)
        return {
            field: min(found, key=lambda column: _is_empty(record[column])) if len(found) > 1 else found[0]
            for field, found in self._layouts[columns].items()
        }

    def _find(self, columns: tuple[str, ...]) -> dict[str, list[str]]:
        loose = {spelled(column): column for column in reversed(columns)}
        layout = {}
        for field, names in self._names.items():
            found = [name if name in columns else loose[spelled(name)] for name in names if spelled(name) in loose]
            if found:
                layout[field] = found
            elif field in self.mapping and field not in ("system", "history", "input", "tools", *DIRECTIONS):
                raise BadRecordError(f"data.columns names {shown(names[0])}, and the record has {listed(columns)}")
        self.found.update(layout)
        return layout


class Fields:
    """One record's values by field. It remembers which columns were used."""

    def __init__(self, record: object, columns: Columns) -> None:
        if isinstance(record, BadRecordError):
            raise record
        if isinstance(record, str):
            record = {columns.mapping.get("text", "text"): record}
        if not isinstance(record, dict):
            raise BadRecordError(f"the record is {shown(record)}, and should be an object with named fields")
        if isinstance(given := record.get("input"), dict) and "messages" in given:  # OpenAI's pairs
            record = {**given, **{column: value for column, value in record.items() if column != "input"}}
        self.record, self.layout, self.mapping = record, columns.layout(record), columns.mapping
        self._columns = columns
        self._used: set[str] = set()

    @property
    def used(self) -> list[str]:
        return [column for name, column in self.layout.items() if name in self._used]

    @property
    def unused(self) -> list[str]:
        """Columns that have a field's name and a value, and lost to another."""
        used = self.used
        rest = (column for column, value in self.record.items() if column not in used and not _is_empty(value))
        heeded = [self.layout.get(name) for name in ("label", *DIRECTIONS)]
        return [column for column in rest if column not in heeded and self._columns.known([column])]

    def peek(self, name: str) -> Any:
        """None if it is absent, null or empty."""
        value = self.record[self.layout[name]] if name in self.layout else None
        return None if _is_empty(value) else value

    def get(self, name: str) -> Any:
        if (value := self.peek(name)) is not None:
            self._used.add(name)
        return value

    def best(self, names: Iterable[str]) -> str | None:
        """A column that the user named wins. So does one with a value: a table of several shapes has every column."""
        present = (name for name in names if name in self.layout)
        return min(present, key=lambda name: (name not in self.mapping, self.peek(name) is None), default=None)

    def label(self, name: str) -> str:
        return shown(self.layout[name])

    def text(self, name: str) -> str:
        self._used.add(name)
        return text_of(self.record[self.layout[name]], self.label(name))

    def messages(self, name: str, role: str) -> list[Message]:
        value = self.get(name)
        return messages_of(value, self.label(name)) if holds_messages(value) else [said(role, self.text(name))]


def _is_empty(value: object) -> bool:
    return is_missing(value) or value in ("", [])
