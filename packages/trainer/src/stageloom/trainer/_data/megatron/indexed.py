"""Megatron's indexed data sets: PREFIX.bin holds the tokens, and PREFIX.idx says where they are.

The index is little-endian: a header, each sequence's length in int32, each sequence's byte offset in int64, and in
int64 the first sequence of each document followed by the number of sequences.
"""

import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stageloom.core import UsageError
from stageloom.trainer._data.stores.store import BLOCK
from stageloom.trainer._text import reading

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_PART = re.compile(r"_packed_(chosen_|rejected_)?(input_ids|labels|attention_mask)_document$")
#: The sets that hold examples with answers, for each number of rows in an example.
SIDES = {1: ("",), 2: ("chosen_", "rejected_")}


def file_of(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def part_of(prefix: Path, side: str, part: str) -> Path:
    """The prefix of the `input_ids` or the `labels` of examples with answers."""
    return Path(f"{prefix}_packed_{side}{part}_document")


def stem_of(prefix: Path) -> Path:
    """What `part_of` was given, or the prefix itself if it is that of plain text."""
    return Path(_PART.sub("", str(prefix)))


def prefix_of(path: Path) -> Path | None:
    """From either file or from the prefix itself. None if `path` is something else."""
    if path.suffix in (".bin", ".idx"):
        return path.with_suffix("")
    candidates = (path, *(part_of(path, sides[0], "input_ids") for sides in SIDES.values()))
    exists = not os.path.lexists(path) and any(os.path.lexists(file_of(each, ".idx")) for each in candidates)
    return path if exists else None


class Indexed:
    """Read a block at a time, not mapped, so that a pass over it leaves nothing in memory."""

    def __init__(self, prefix: Path) -> None:
        self.index, self.data = file_of(prefix, ".idx"), file_of(prefix, ".bin")
        with reading(self.index, "the Megatron index"), self.index.open("rb") as file:
            header, size = file.read(_HEADER.size), self.index.stat().st_size
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise self._damaged("does not start as a Megatron index does")
        _, version, code, self._sequences, self._marks = _HEADER.unpack(header)
        if version != 1 or code not in _DTYPES:
            raise self._damaged(f"has version {version} and dtype code {code}; only version 1, with integers, is read")
        if size < _HEADER.size + 12 * self._sequences + 8 * self._marks:
            raise self._damaged("is cut short")
        self.dtype = _DTYPES[code]
        with reading(self.data, "the Megatron file"):
            self._size = self.data.stat().st_size

    def document_ends(self) -> Iterator[NDArray[np.int64]]:
        """In tokens, a block at a time. An empty document repeats the end of the one before it."""
        width, total = np.dtype(self.dtype).itemsize, 0
        for first in range(0, self._sequences, BLOCK):
            count = min(BLOCK, self._sequences - first)
            lengths = self._read("<i4", 4 * first, count).astype(np.int64)
            ends = total + np.cumsum(lengths)
            if lengths.min() < 0 or not np.array_equal(self._offsets(first, count), (ends - lengths) * width):
                raise self._damaged("has sequences that do not follow one another")
            total = int(ends[-1])
        if total * width != self._size:
            raise self._damaged(f"lists {total * width:,} bytes of tokens, and {self.data.name} has {self._size:,}")
        for sequences in self._boundaries():
            inner = sequences[sequences < self._sequences]
            starts = self._offsets(inner[0], inner[-1] - inner[0] + 1)[inner - inner[0]] if len(inner) else inner
            yield np.concatenate([starts // width, np.full(len(sequences) - len(inner), total)])

    def documents(self) -> Iterator[NDArray[Any]]:
        start = 0
        with reading(self.data, "the Megatron file"), self.data.open("rb") as file:
            for ends in self.document_ends():
                for end in ends.tolist():
                    yield np.fromfile(file, self.dtype, end - start)
                    start = end

    def blocks(self) -> Iterator[NDArray[Any]]:
        with reading(self.data, "the Megatron file"), self.data.open("rb") as file:
            while len(block := np.fromfile(file, self.dtype, BLOCK)):
                yield block

    def _boundaries(self) -> Iterator[NDArray[np.int64]]:
        """The sequence that follows each document."""
        last = 0
        if self._marks and self._read("<i8", 12 * self._sequences, 1)[0]:
            raise self._damaged("has a first document that does not start at the first sequence")
        for first in range(1, self._marks, BLOCK):
            block = self._read("<i8", 12 * self._sequences + 8 * first, min(BLOCK, self._marks - first))
            if block[0] < last or (block[1:] < block[:-1]).any() or block[-1] > self._sequences:
                raise self._damaged("has documents that are out of order")
            last = int(block[-1])
            yield block
        # A writer that never ended a document leaves sequences that each stand alone.
        for first in range(last + 1, self._sequences + 1, BLOCK):
            yield np.arange(first, min(first + BLOCK, self._sequences + 1))

    def _offsets(self, first: int, count: int) -> NDArray[np.int64]:
        return self._read("<i8", 4 * self._sequences + 8 * first, count)

    def _read(self, dtype: str, offset: int, count: int) -> NDArray[Any]:
        return np.fromfile(self.index, dtype, count, offset=_HEADER.size + offset)

    def _damaged(self, problem: str) -> UsageError:
        return UsageError(f"{self.index} {problem}. Copy or write the .bin and .idx again.")


def write_indexed(
    prefix: Path, dtype: str, lengths: Callable[[], Iterable[NDArray[np.int64]]], tokens: Iterable[NDArray[Any]]
) -> None:
    """One sequence a document. `lengths` gives theirs, a block at a time. The files are left with `.partial` on."""
    data, index = file_of(prefix, ".bin.partial"), file_of(prefix, ".idx.partial")
    with data.open("wb") as file:
        file.writelines(block.astype(dtype).tobytes() for block in tokens)
    count = sum(map(len, lengths()))
    code = next(code for code, each in _DTYPES.items() if each == dtype)
    with index.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
        file.writelines(block.astype("<i4").tobytes() for block in lengths())
        total = 0
        for block in lengths():
            ends = total + np.cumsum(block * np.dtype(dtype).itemsize)
            file.write(np.concatenate([[total], ends[:-1]]).astype("<i8").tobytes())
            total = int(ends[-1])
        for first in range(0, count + 1, BLOCK):
            file.write(np.arange(first, min(first + BLOCK, count + 1), dtype="<i8").tobytes())
