"""A snapshot buffer: one rank's share of one step, in a mapped file that outlives the rank.

The file has a header, the step's progress, an index of the chunks, and their bytes. The progress's length is set to
zero before any byte changes and is written last, so a buffer holds a whole snapshot or none.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from stageloom.core import UsageError
from stageloom.core.devices import HostCopier
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._checkpoint.chunks import Chunk, Held, Record

_KIND = b"stageloom slot "
#: It ends with the version. In version 1 a buffer had all of its rank's state, and not a share of it.
_MAGIC = _KIND + b"2"
_READABLE = (_KIND + b"1", _MAGIC)
#: The magic, the progress's length, the room for it, and the index's length.
_HEADER = struct.Struct("<16sQQQ")
_LENGTH = slice(16, 24)
_ALIGNMENT = 64


class NoRoomError(UsageError):
    """A buffer could not be allocated."""


@dataclass(frozen=True)
class Snapshot:
    """A finished step's state."""

    about: Record
    progress: Record
    held: Callable[[], Held]

    @property
    def step(self) -> int:
        return int(self.progress["step"])

    def index(self) -> dict[str, Chunk]:
        return {chunk.key: chunk for chunk, _ in self.held()}

    def fill(self, into: Held) -> None:
        stored = {(chunk.key, chunk.offsets, chunk.sizes): values for chunk, values in self.held()}
        for chunk, values in into:
            values.copy_(stored[chunk.key, chunk.offsets, chunk.sizes])


@dataclass(frozen=True)
class _Layout:
    """Where a snapshot's parts lie in its buffer."""

    about: Record
    chunks: list[Chunk]
    #: For the progress.
    room: int
    #: Where the chunks' bytes begin.
    start: int


class SnapshotBuffer:
    """A buffer for one snapshot at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._mapped: mmap.mmap | None = None
        self._layout: _Layout | None = None
        self._progress: Record = {}
        self._copier = HostCopier()
        if path.exists() and path.stat().st_size >= _HEADER.size:
            self._open()

    @property
    def size(self) -> int:
        return len(self._mapped) if self._mapped else 0

    @property
    def snapshot(self) -> Snapshot | None:
        if self._mapped and self._layout and 0 < _HEADER.unpack_from(self._mapped)[1] <= self._layout.room:
            return Snapshot(self._layout.about, self._progress, self._views)
        return None

    @property
    def step(self) -> int:
        return snapshot.step if (snapshot := self.snapshot) else 0

    def reserve(self, size: int, copier: HostCopier) -> bool:
        """Allocate the pages, unless they hold a snapshot already. Returns whether `copier` has pinned them."""
        self._unpin()
        if self.size < size and not self.snapshot:
            self.remove()
            self._mapped = _allocate(self.path, size)
        self._copier = copier
        return self.size % mmap.PAGESIZE == 0 and copier.pin(self._address(), self.size)

    def clear(self) -> None:
        if self._mapped:
            self._mapped[_LENGTH] = bytes(8)

    def write(self, about: Record, progress: Record, held: Held) -> None:
        """The snapshot is there once the copier has finished."""
        self.clear()
        text, chunks, layout = json.dumps(progress).encode(), [chunk for chunk, _ in held], self._layout
        if layout is None or layout.about != about or layout.chunks != chunks or len(text) > layout.room:
            self._lay_out(about, chunks, room=4096 + 2 * len(text))
        assert self._mapped
        self._mapped[_HEADER.size : _HEADER.size + len(text)] = text
        self._progress = progress
        # The device writes the length after the tensors, so no thread has to wait for them.
        device = next((values.device for _, values in held if not values.is_cpu), None)
        mark = torch.frombuffer(self._mapped, dtype=torch.int64, count=1, offset=_LENGTH.start)
        copies = [(target, values) for (_, target), (_, values) in zip(self._views(), held, strict=True)]
        self._copier.start([*copies, (mark, torch.full((1,), len(text), dtype=torch.int64, device=device))])

    def remove(self) -> None:
        self._unpin()
        self.clear()
        self._mapped = self._layout = None
        # Version 1 could be a link to the temporary folder.
        self.path.resolve().unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)

    def _unpin(self) -> None:
        if self._mapped:
            self._copier.unpin(self._address())

    def _address(self) -> int:
        return torch.frombuffer(self._mapped, dtype=torch.uint8).data_ptr()

    def _lay_out(self, about: Record, chunks: list[Chunk], room: int) -> None:
        if self.size < (size := buffer_size(about, chunks, room)):
            self.reserve(size, self._copier)
        assert self._mapped
        index = _index(about, chunks)
        self._layout = _Layout(about, chunks, room, _HEADER.size + room + len(index))
        self._mapped[: _HEADER.size] = _HEADER.pack(_MAGIC, 0, room, len(index))
        self._mapped[_HEADER.size + room : self._layout.start] = index

    def _views(self) -> Held:
        """Made anew each time, so that they never count as a rank's live tensors.

        Each has a storage of its own, so that torch saves only its bytes.
        """
        assert self._layout
        held, at = [], self._layout.start
        for chunk in self._layout.chunks:
            at, count = _aligned(at), math.prod(chunk.sizes)
            values = torch.frombuffer(self._mapped, dtype=chunk.dtype, count=count, offset=at)
            held.append((chunk, values.view(chunk.sizes)))
            at += values.nbytes
        return held

    def _open(self) -> None:
        with self.path.open("r+b") as file:
            mapped = self._mapped = mmap.mmap(file.fileno(), 0)
        magic, length, room, index = _HEADER.unpack_from(mapped)
        if magic.startswith(_KIND) and magic not in _READABLE:
            raise UsageError(
                f"a newer stageloom left a step in {self.path.parent}. Resume with that one, or remove that folder to "
                "go on from the last checkpoint."
            )
        if magic in _READABLE and 0 < length <= room:
            start = _HEADER.size + room
            about, records = json.loads(mapped[start : start + index])
            self._layout = _Layout(about, [Chunk.read(record) for record in records], room, start + index)
            self._progress = json.loads(mapped[_HEADER.size : _HEADER.size + length])


def buffer_size(about: Record, chunks: list[Chunk], room: int) -> int:
    """In whole pages, which is how memory is pinned. `room` is for the progress."""
    data = sum(_aligned(math.prod(chunk.sizes) * chunk.dtype.itemsize) for chunk in chunks)
    return _aligned(_aligned(_HEADER.size + room + len(_index(about, chunks))) + data, mmap.PAGESIZE)


def _index(about: Record, chunks: list[Chunk]) -> bytes:
    return json.dumps([about, [chunk.record() for chunk in chunks]]).encode()


def _allocate(path: Path, size: int) -> mmap.mmap:
    try:
        with path.open("w+b") as file:
            file.truncate(size)
            # Otherwise a lack of room would show as SIGBUS, in the middle of a copy.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            # Or the first copy would pay for the page faults, and be taken for a slow one.
            return mmap.mmap(file.fileno(), size, flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise NoRoomError(
            f"{path.parent.parent} refuses {format_bytes(size)} ({error.strerror}). "
            "Name a larger folder in recovery.memory_dir"
        ) from None


def _aligned(size: int, to: int = _ALIGNMENT) -> int:
    return -(-size // to) * to
