"""Several sources' examples as one split. Their stores stand end to end, and nothing is copied."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stageloom.trainer._data.base import Source
from stageloom.trainer._data.rows import Row, Span
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.cache import digest
from stageloom.trainer._data.stores.store import ANSWER, Store


@dataclass(frozen=True)
class Part:
    """One source's examples."""

    name: str
    weight: int
    split: TokenSplit
    #: In order: those that hold another source's held-out data.
    left_out: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.split) - len(self.left_out)

    def example(self, number: int) -> int:
        """The split's number for it."""
        return number + int(np.searchsorted(self._kept_before, number, side="right"))

    @property
    def fingerprint(self) -> str:
        """As it would be alone, so that a run which starts from another goes on in it."""
        own = self.split.fingerprint
        return digest([own, self.left_out.tolist()]) if len(self.left_out) else own

    @cached_property
    def _kept_before(self) -> NDArray[np.int64]:
        return self.left_out - np.arange(len(self.left_out))


def mix(parts: Sequence[Part]) -> TokenSplit:
    store = _JoinedStore([part.split.store for part in parts])
    rows = _MixedRows(parts, store.starts)
    sources = tuple(
        Source(part.name, range(first, first + len(part)), part.fingerprint, part.weight)
        for part, first in zip(parts, rows.firsts, strict=False)
    )
    fingerprint = digest([[source.fingerprint, source.weight] for source in sources])
    return replace(
        parts[0].split, store=store, examples=rows, fingerprint=fingerprint, size="", sources=sources, mix=rows
    )


class _JoinedStore(Store):
    """It has only tokens and marks. Anything else is asked of the store of `TokenSplit.origin`."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        # With a gap, so that an empty range at one's end is not taken for the next one's.
        self.starts = [0, *accumulate(len(store) + 1 for store in stores)]
        has_marks = any(store.marks is not None for store in stores)
        self.marks: Any = _JoinedMarks(self) if has_marks else None

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        store, shift = self.find(start)
        return store.tokens(start - shift, stop - shift)

    def find(self, place: int) -> tuple[Store, int]:
        number = bisect_right(self.starts, place) - 1
        return self._stores[number], self.starts[number]

    def __reduce__(self) -> tuple[Any, ...]:
        return _JoinedStore, (self._stores,)


@dataclass(frozen=True)
class _JoinedMarks:
    """Beside examples with answers, every token of a text is learnt."""

    joined: _JoinedStore

    def __getitem__(self, places: slice) -> NDArray[Any]:
        store, shift = self.joined.find(places.start)
        if store.marks is None:
            return np.full(places.stop - places.start, ANSWER, np.uint8)
        return store.marks[places.start - shift : places.stop - shift]


class _MixedRows:
    def __init__(self, parts: Sequence[Part], starts: Sequence[int]) -> None:
        self._parts, self._starts = parts, starts
        self.splits = tuple(part.split for part in parts)
        self.firsts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.firsts[-1]

    def origin(self, example: int) -> tuple[TokenSplit, int]:
        number, own = self._find(example)
        return self.splits[number], own

    def rows(self, example: int) -> list[Row]:
        number, own = self._find(example)
        return [[_moved(span, self._starts[number]) for span in row] for row in self.splits[number].examples.rows(own)]

    def widest(self) -> int:
        def size(example: int) -> tuple[int, int]:
            return max((sum(span.inputs for span in row), len(row)) for row in self.rows(example))

        return max(range(len(self), len(self) + len(self._parts)), key=size)

    def longest(self) -> Span:
        spans: Iterator[Span] = map(_moved, (split.examples.longest() for split in self.splits), self._starts)
        return max(spans, key=lambda span: span.inputs)

    def _find(self, example: int) -> tuple[int, int]:
        """Past the end come the sources' widest examples, since those may be among the ones that are left out."""
        if example >= len(self):
            return example - len(self), self._widest[example - len(self)]
        number = bisect_right(self.firsts, example) - 1
        return number, self._parts[number].example(example - self.firsts[number])

    @cached_property
    def _widest(self) -> list[int]:
        return [split.examples.widest() for split in self.splits]


def _moved(span: Span, shift: int) -> Span:
    return Span(span.start + shift, span.stop + shift, span.whole)
