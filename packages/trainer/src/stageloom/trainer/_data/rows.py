"""Which of a store's tokens make up each example."""

import struct
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from stageloom.trainer._data.stores.cache import Entry
from stageloom.trainer._data.stores.store import Store, map_array

# Best fit among this many examples fills rows almost as well as among all, in constant memory.
_POOL = 4096
_SPANS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Span:
    """Tokens of one document. Each but the last is an input, and each but the first may be a label."""

    start: int
    stop: int
    #: Whether the last is an input too, with nothing to predict.
    whole: bool = False

    @property
    def inputs(self) -> int:
        return self.stop - self.start - (not self.whole)


Row = list[Span]


class Examples(Protocol):
    """The rows of each example."""

    def __len__(self) -> int: ...

    def rows(self, example: int) -> list[Row]:
        """One row, or the two of a pair."""

    def widest(self) -> int:
        """The example that takes the most memory."""

    def longest(self) -> Span:
        """No row has a longer one."""


@dataclass(frozen=True)
class Windows:
    """Example `i` reads the `length` tokens from `i * length` on, across the ends of documents."""

    store: Store
    tokens: range
    length: int

    def __len__(self) -> int:
        return -(-len(self.tokens[1:]) // self.length)

    @property
    def width(self) -> int:
        """The inputs of the widest."""
        return min(self.length, len(self.tokens[1:]))

    def rows(self, example: int) -> list[Row]:
        start = self.tokens.start + example * self.length
        last = min(start + self.length, self.tokens.stop - 1)
        low, high = np.searchsorted(self.store.offsets, [start, last], side="right")
        row = []
        for end in self.store.offsets[low:high].tolist():
            row.append(Span(start, end, whole=True))
            start = end
        return [[*row, Span(start, last + 1)] if start < last else row]

    def widest(self) -> int:
        # Keeping documents apart can take a mask, so a row with two is preferred.
        first = int(np.searchsorted(self.store.offsets, self.tokens.start, side="right"))
        ends = self.store.offsets[first : first + 64] - self.tokens.start
        inside = ends[(ends % self.length > 0) & (ends < (len(self.tokens) - 1) // self.length * self.length)]
        return int(inside[0]) // self.length if len(inside) else 0

    def longest(self) -> Span:
        start, stop = self.store.span(self.store.longest(range(self.store.documents)))
        return Span(start, min(stop, start + self.width + 1), whole=stop - start <= self.width)

    def touching(self, stretches: NDArray[np.int64]) -> NDArray[np.int64]:
        """The examples with an input in any of these ranges of tokens, which are in order and apart."""
        return _between((stretches - [self.tokens.start, self.tokens.start + 1]) // self.length, len(self))


@dataclass(frozen=True)
class DocumentRows:
    """Each document is a row, and `width` of them are an example."""

    store: Store
    documents: range
    width: int = 1
    whole: bool = False

    def __len__(self) -> int:
        return len(self.documents) // self.width

    def rows(self, example: int) -> list[Row]:
        members = self.documents[example * self.width : (example + 1) * self.width]
        return [[Span(*self.store.span(document), self.whole)] for document in members]

    def widest(self) -> int:
        return (self.store.longest(self.documents) - self.documents.start) // self.width

    def longest(self) -> Span:
        return Span(*self.store.span(self.store.longest(self.documents)), self.whole)

    def touching(self, stretches: NDArray[np.int64]) -> NDArray[np.int64]:
        documents = np.searchsorted(self.store.offsets, stretches - [0, 1], side="right") - 1
        return _between((documents - self.documents.start) // self.width, len(self))


def _between(ends: NDArray[Any], count: int) -> NDArray[np.int64]:
    """The numbers below `count` from each first to its last."""
    found = np.unique(np.concatenate([np.arange(first, last + 1) for first, last in ends]))
    return found[(found >= 0) & (found < count)]


class ListedRows:
    """Rows that a cache entry lists: spans.bin has each span's start and stop, and rows.bin each row's first span."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._spans = map_array(entry.folder / "spans.bin", "<i8").reshape(-1, 2)
        self._rows = map_array(entry.folder / "rows.bin", "<i8")

    def __len__(self) -> int:
        return len(self._rows) - 1

    def rows(self, example: int) -> list[Row]:
        return [[Span(*span) for span in self._spans[self._rows[example] : self._rows[example + 1]].tolist()]]

    def widest(self) -> int:
        return int(self._entry.facts["widest"])

    def longest(self) -> Span:
        starts = range(0, len(self._spans), _SPANS_AT_ONCE)
        found = (start + int(np.diff(self._spans[start : start + _SPANS_AT_ONCE]).argmax()) for start in starts)
        return max((Span(*self._spans[at].tolist()) for at in found), key=lambda span: span.inputs)

    def touching(self, stretches: NDArray[np.int64]) -> NDArray[np.int64]:
        found = [np.empty(0, np.int64)]
        for first in range(0, len(self._spans), _SPANS_AT_ONCE):
            starts, stops = self._spans[first : first + _SPANS_AT_ONCE].T
            # More stretches have begun by a span's end than have ended by its start.
            meets = np.searchsorted(stretches[:, 0], stops) > np.searchsorted(stretches[:, 1], starts, side="right")
            found.append(first + np.flatnonzero(meets))
        return np.unique(np.searchsorted(self._rows, np.concatenate(found), side="right") - 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return ListedRows, (self._entry,)


def pack(store: Store, documents: range, length: int) -> Iterator[Row]:
    """Best fit, longest first. No example is cut."""
    for first in range(0, len(documents), _POOL):
        spans = [Span(*store.span(document)) for document in documents[first : first + _POOL]]
        rows: list[Row] = []
        room: list[tuple[int, int]] = []
        for span in sorted(spans, key=lambda span: -span.inputs):
            place = bisect_left(room, (span.inputs, 0))
            if place == len(room):
                room.append((length, len(rows)))
                rows.append([])
            left, row = room.pop(place)
            rows[row].append(span)
            insort(room, (left - span.inputs, row))
        yield from rows


def cut(store: Store, tokens: range, length: int) -> Iterator[Row]:
    """Each document in rows of its own."""
    first, last = np.searchsorted(store.offsets, [tokens.start, tokens.stop - 1], side="right") - 1
    for document in range(first, last + 1):
        start, stop = store.span(document)
        start, stop = max(start, tokens.start), min(stop, tokens.stop)
        for window in range(start, stop - 1, length):
            yield [Span(window, min(window + length + 1, stop))]


def write_plan(rows: Iterable[Row], folder: Path) -> dict[str, Any]:
    """The files that `ListedRows` reads."""
    written, widest = 0, (0, 0, 0)
    with (folder / "spans.bin").open("wb") as spans, (folder / "rows.bin").open("wb") as firsts:
        firsts.write(struct.pack("<q", 0))
        for index, row in enumerate(rows):
            spans.writelines(struct.pack("<qq", span.start, span.stop) for span in row)
            written += len(row)
            firsts.write(struct.pack("<q", written))
            widest = max(widest, (sum(span.inputs for span in row), len(row), index))
    return {"widest": widest[2]}
