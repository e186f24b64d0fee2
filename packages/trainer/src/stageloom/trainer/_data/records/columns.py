"""Finding a record's fields among its columns."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from stageloom.trainer._data.config import FIELDS
from stageloom.trainer._data.records.record import BadRecordError, shown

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
    def __init__(self, mapping: Mapping[str, str]) -> None:
        """`mapping` is data.columns. A field that is mapped to `none` is not read."""
        self.mapping = {field: column for field, column in mapping.items() if spelled(column) != "none"}
        taken = {spelled(column) for column in self.mapping.values()}
        self._names = {
            field: (mapping[field],) if field in mapping else tuple(name for name in names if name not in taken)
            for field, names in FIELDS.items()
            if field in self.mapping or field not in mapping
        }
        self._found: set[str] = set()
        self._known = {spelled(name) for names in self._names.values() for name in names}
        self._layouts: dict[tuple[str, ...], dict[str, str]] = {}

    @property
    def never_found(self) -> list[str]:
        """Some records may lack an optional field. If all do, its column is misspelt."""
        return [column for field, column in self.mapping.items() if field not in self._found]

    def known(self, columns: Sequence[str]) -> int:
        return len({spelled(column) for column in columns} & self._known)

    def layout(self, record: Mapping[str, Any]) -> dict[str, str]:
        """The column of each field that the record has."""
        columns = tuple(record)
        if columns not in self._layouts:
            if len(self._layouts) > _LAYOUTS_KEPT:
                self._layouts.clear()
            self._layouts[columns] = self._find(columns)
        return self._layouts[columns]

    def _find(self, columns: tuple[str, ...]) -> dict[str, str]:
        loose = {spelled(column): column for column in reversed(columns)}
        layout = {}
        for field, names in self._names.items():
            found = [name if name in columns else loose[spelled(name)] for name in names if spelled(name) in loose]
            if found:
                layout[field] = found[0]
            elif field in self.mapping and field not in ("system", "history", "input", "tools"):
                raise BadRecordError(f"data.columns names {shown(names[0])}, and the record has {listed(columns)}")
        self._found.update(layout)
        return layout
