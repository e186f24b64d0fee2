"""Tokenised documents, end to end in flat little-endian files, which are written as a stream and read by mapping.

tokens.bin holds the tokens, in 1, 2 or 4 bytes each, as the vocabulary needs.
offsets.bin holds, in int64, where each document starts, and then where the last ends.
marks.bin, when only some tokens are learnt, holds a byte for each token: 1 if it is learnt.
"""

import hashlib
import struct
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stageloom.trainer._data.stores.cache import Entry

PROMPT, ANSWER = 0, 1
#: The mark on the first token of a document that comes from the same record as the one before it.
SAME_RECORD = 2
#: How many entries of a mapped array are worked on at once.
BLOCK = 1 << 20


class Marked(NamedTuple):
    """Tokens, with a mark for each that says whether it is learnt."""

    tokens: list[int]
    #: A byte for each token.
    marks: bytes

    @classmethod
    def of(cls, pieces: Sequence[Sequence[int]]) -> "Marked":
        """From prompts and answers in turns."""
        marks = (bytes([mark]) * len(piece) for mark, piece in zip(cycle((PROMPT, ANSWER)), pieces))
        tokens: list[int] = []
        for piece in pieces:
            tokens += piece
        return cls(tokens, b"".join(marks))

    @property
    def first_answer(self) -> range:
        start = max(self.marks.find(ANSWER), 0)
        stop = self.marks.find(PROMPT, start)
        return range(start, len(self.marks) if stop < 0 else stop)


def map_array(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    count = path.stat().st_size // np.dtype(dtype).itemsize
    return np.asarray(np.memmap(path, dtype, "r", shape=count)) if count else np.empty(0, dtype)


def _dtype_for(vocabulary: int) -> str:
    return "u1" if vocabulary <= 1 << 8 else "<u2" if vocabulary <= 1 << 16 else "<i4"


def _packed(tokens: Sequence[int], dtype: str) -> bytes:
    return tokens if isinstance(tokens, bytes) else np.array(tokens, dtype).tobytes()


class StorePart:
    """A stretch of a store, in memory. It may begin or end within a document."""

    def __init__(self, vocabulary: int) -> None:
        self._dtype = _dtype_for(vocabulary)
        self.tokens, self.marks, self.ends, self.length = bytearray(), bytearray(), array("q"), 0

    @property
    def nbytes(self) -> int:
        return len(self.tokens) + len(self.marks) + len(self.ends) * self.ends.itemsize

    def extend(self, tokens: Sequence[int], marks: bytes = b"") -> None:
        self.tokens += _packed(tokens, self._dtype)
        self.marks += marks
        self.length += len(tokens)

    def end_document(self) -> None:
        self.ends.append(self.length)


class StoreWriter(ExitStack):
    """Writes a store's files."""

    def __init__(self, folder: Path, vocabulary: int, extra: tuple[str, ...] = ()) -> None:
        super().__init__()
        self._dtype = _dtype_for(vocabulary)
        names = ("tokens", "marks", "offsets", *extra)
        self._files = {name: self.enter_context((folder / f"{name}.bin").open("wb")) for name in names}
        self._hashes = {name: hashlib.sha256() for name in names}
        self._tokens = 0
        self.documents = -1
        self.end_document()

    def extend(self, tokens: Sequence[int], marks: bytes = b"") -> None:
        self._write("tokens", _packed(tokens, self._dtype))
        self._write("marks", marks)
        self._tokens += len(tokens)

    def end_document(self) -> None:
        self._write("offsets", struct.pack("<q", self._tokens))
        self.documents += 1

    def add_part(self, part: StorePart) -> None:
        self._write("tokens", part.tokens)
        self._write("marks", part.marks)
        self._write("offsets", (np.array(part.ends, np.int64) + self._tokens).astype("<i8").tobytes())
        self._tokens += part.length
        self.documents += len(part.ends)

    def add_mapped(self, ends: NDArray[np.int64]) -> None:
        """Documents whose tokens stay in a file of the user's. `ends` count from the end of the last document."""
        self._write("offsets", (ends + self._tokens).astype("<i8").tobytes())
        self._tokens += int(ends[-1])
        self.documents += len(ends)

    def facts(self) -> dict[str, Any]:
        content = hashlib.sha256(b"".join(each.digest() for each in self._hashes.values()))
        return {"dtype": self._dtype, "content": content.hexdigest()}

    def _write(self, name: str, data: bytes | bytearray) -> None:
        self._files[name].write(data)
        self._hashes[name].update(data)


class Store:
    """`shards` are the files that hold the tokens, with their dtypes, if the entry itself does not."""

    def __init__(self, entry: Entry, shards: Sequence[tuple[Path, str]] = ()) -> None:
        self.entry, self._shards = entry, shards
        self.offsets = map_array(entry.folder / "offsets.bin", "<i8")
        marks = map_array(entry.folder / "marks.bin", "u1")
        self.marks = marks if len(marks) else None
        files = shards or [(entry.folder / "tokens.bin", entry.facts["dtype"])]
        self._arrays = [map_array(path, dtype) for path, dtype in files]
        self._starts = [0, *accumulate(map(len, self._arrays))]

    @property
    def documents(self) -> int:
        return len(self.offsets) - 1

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def span(self, document: int) -> tuple[int, int]:
        return int(self.offsets[document]), int(self.offsets[document + 1])

    def longest(self, documents: range) -> int:
        """The first of those that have the most tokens."""
        blocks = (documents[at : at + BLOCK] for at in range(0, len(documents), BLOCK))
        best = (block[np.diff(self.offsets[block.start : block.stop + 1]).argmax()] for block in blocks)
        return max(best, key=self.length)

    def length(self, document: int) -> int:
        return int(self.offsets[document + 1] - self.offsets[document])

    def distinct_tokens(self) -> list[int]:
        """It reads them all."""
        blocks = (each[at : at + BLOCK] for each in self._arrays for at in range(0, len(each), BLOCK))
        return sorted({token for block in blocks for token in np.flatnonzero(np.bincount(block)).tolist()})

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        """A range of tokens within one document."""
        shard = bisect_right(self._starts, start) - 1
        return self._arrays[shard][start - self._starts[shard] : stop - self._starts[shard]]

    def tokens_at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        found, shards = np.empty(len(places), np.int64), np.searchsorted(self._starts, places, side="right") - 1
        for shard in np.unique(shards):
            found[shards == shard] = self._arrays[shard][places[shards == shard] - self._starts[shard]]
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        # A rank that is spawned, not forked, maps the files for itself.
        return Store, (self.entry, self._shards)
