"""One step of one rank, in a mapped file that outlives the rank.

The file has a header, the step's progress, an index of the chunks, and their bytes. The progress's length is set to
zero before any byte changes and is written last, so a slot holds a whole step or none.
"""

import errno
import json
import math
import mmap
import os
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from stageloom.core import UsageError
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._checkpoint.chunks import Chunk, Held, Record

_KIND = b"stageloom slot "
#: It ends with the version.
_MAGIC = _KIND + b"1"
#: The magic, the progress's length, the room for it, and the index's length.
_HEADER = struct.Struct("<16sQQQ")
_LENGTH = slice(16, 24)
_ALIGNMENT = 64


@dataclass(frozen=True)
class _Layout:
    mapped: mmap.mmap
    about: Record
    chunks: list[Chunk]
    #: For the progress.
    room: int
    #: Where the chunks' bytes begin.
    start: int

    def views(self) -> Held:
        """Made anew each time, so that they never count as a rank's live tensors.

        Each has a storage of its own, so that torch saves only its bytes.
        """
        held, at = [], self.start
        for chunk in self.chunks:
            at, count = _aligned(at), math.prod(chunk.sizes)
            held.append(
                (chunk, torch.frombuffer(self.mapped, dtype=chunk.dtype, count=count, offset=at).view(chunk.sizes))
            )
            at += count * chunk.dtype.itemsize
        return held


class Snapshot:
    def __init__(self, layout: _Layout, progress: Record) -> None:
        self.about, self.progress, self.held = layout.about, progress, layout.views
        self.step = int(progress["step"])

    def dtypes(self) -> dict[str, torch.dtype]:
        return {chunk.key: chunk.dtype for chunk, _ in self.held()}

    def fill(self, into: Held) -> None:
        stored = {(chunk.key, chunk.offsets, chunk.sizes): values for chunk, values in self.held()}
        for chunk, values in into:
            values.copy_(stored[chunk.key, chunk.offsets, chunk.sizes])


class Slot:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.snapshot: Snapshot | None = None
        self._layout: _Layout | None = None
        if path.exists() and path.stat().st_size >= _HEADER.size:
            self._open()

    @property
    def step(self) -> int:
        return self.snapshot.step if self.snapshot else 0

    def clear(self) -> None:
        self.snapshot = None
        if self._layout:
            self._layout.mapped[_LENGTH] = bytes(8)

    def write(self, about: Record, progress: Record, held: Held) -> None:
        self.clear()
        text, chunks, layout = json.dumps(progress).encode(), [chunk for chunk, _ in held], self._layout
        if layout is None or layout.about != about or layout.chunks != chunks or len(text) > layout.room:
            self.remove()
            layout = self._layout = _lay_out(self.path, about, chunks, room=4096 + 2 * len(text))
        for (_, target), (_, values) in zip(layout.views(), held, strict=True):
            target.copy_(values)
        layout.mapped[_HEADER.size : _HEADER.size + len(text)] = text
        layout.mapped[_LENGTH] = struct.pack("<Q", len(text))
        self.snapshot = Snapshot(layout, progress)

    def remove(self) -> None:
        self.clear()
        self._layout = None
        self.path.resolve().unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _open(self) -> None:
        with self.path.open("r+b") as file:
            mapped = mmap.mmap(file.fileno(), 0)
        magic, length, room, index = _HEADER.unpack_from(mapped)
        if magic.startswith(_KIND) and magic != _MAGIC:
            raise UsageError(
                f"a newer stageloom left a step in {self.path.parent}. Resume with that one, or remove that folder to "
                "go on from the last checkpoint."
            )
        if magic == _MAGIC and length:
            start = _HEADER.size + room
            about, records = json.loads(mapped[start : start + index])
            self._layout = _Layout(mapped, about, [Chunk.read(record) for record in records], room, start + index)
            self.snapshot = Snapshot(self._layout, json.loads(mapped[_HEADER.size : _HEADER.size + length]))


def _lay_out(path: Path, about: Record, chunks: list[Chunk], room: int) -> _Layout:
    index = json.dumps([about, [chunk.record() for chunk in chunks]]).encode()
    start = _HEADER.size + room + len(index)
    sizes = (math.prod(chunk.sizes) * chunk.dtype.itemsize for chunk in chunks)
    mapped = _allocate(path, _aligned(start) + sum(map(_aligned, sizes)))
    mapped[: _HEADER.size] = _HEADER.pack(_MAGIC, 0, room, len(index))
    mapped[start - len(index) : start] = index
    return _Layout(mapped, about, chunks, room, start)


def _allocate(path: Path, size: int) -> mmap.mmap:
    """A container's /dev/shm is often tiny. The file then goes to the temporary folder, where it is cached."""
    try:
        try:
            return _map_new(path, size)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        descriptor, elsewhere = tempfile.mkstemp(prefix="stageloom-slot-")
        os.close(descriptor)
        path.symlink_to(elsewhere)
        return _map_new(Path(elsewhere), size)
    except OSError as error:
        raise UsageError(
            f"a step's {format_bytes(size)} cannot be kept in {path.parent.parent}: {error.strerror}. "
            "Name a larger folder in recovery.memory_dir."
        ) from None


def _map_new(path: Path, size: int) -> mmap.mmap:
    try:
        with path.open("w+b") as file:
            file.truncate(size)
            # Otherwise a lack of room would show as SIGBUS, in the middle of a copy.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            return mmap.mmap(file.fileno(), size)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
