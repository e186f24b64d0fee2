"""A store's images. Each has a place among the tokens, a layout and a source.

images.bin has a row of int64 for each: its first feature's token, its layout's size, and where in blobs.bin its layout
and its source start and stop. A layout is compressed JSON. A source is a SHA-256 and then a path or the image's bytes.
files.bin lists the paths that were looked at.
"""

import hashlib
import json
import os
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stageloom.core import UsageError
from stageloom.trainer._data.images.decoding import decoded, read_file
from stageloom.trainer._data.images.processor import Layout
from stageloom.trainer._data.records.record import BadRecordError
from stageloom.trainer._data.stores.cache import Entry
from stageloom.trainer._data.stores.store import Store, StorePart, StoreWriter, map_array

_ROW, _HASH = struct.Struct("<6q"), 32
_PATH, _BYTES = b"p", b"b"


class Found(NamedTuple):
    """An image that has been read and can be used."""

    sha256: bytes
    source: Path | bytes
    layout: Layout
    #: How many of its tokens the tower's features replace.
    features: int


class ImagePart(StorePart):
    """With its images, and the files that were looked at for them."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary)
        #: Each one's place among the tokens, its size, its layout and its source.
        self.images: list[tuple[int, int, bytes, bytes]] = []
        self.stamps: dict[bytes, bytes] = {}

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(_ROW.size + len(source) for *_, source in self.images)

    def watch(self, path: Path) -> None:
        """Call it before the file is read. It may be missing."""
        self.stamps.setdefault(name := os.fsencode(path), _stamp(name))

    def add_image(self, image: Found, at: int) -> None:
        """`at` counts from the start of the document that is to be written next."""
        source = _BYTES + image.source if isinstance(image.source, bytes) else _PATH + os.fsencode(image.source)
        self.images.append((self.length + at, image.layout.size, _packed(image.layout), image.sha256 + source))


class ImageWriter(StoreWriter):
    """The store's content covers what its images hold, and not where they are."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        super().__init__(folder, vocabulary)
        self._rows, self._blobs, self._paths = (
            self.enter_context((folder / f"{name}.bin").open("wb")) for name in ("images", "blobs", "files")
        )
        self._content, self._stamps = hashlib.sha256(), hashlib.sha256()
        self._written: dict[bytes, tuple[int, int]] = {}
        self._watched: set[bytes] = set()
        self._images = 0

    def add_part(self, part: StorePart) -> None:
        assert isinstance(part, ImagePart)
        for path in (path for path in part.stamps if path not in self._watched):
            self._watched.add(path)
            self._paths.write(path + b"\0")
            self._stamps.update(part.stamps[path])
        for at, size, layout, source in part.images:
            self._rows.write(_ROW.pack(self._tokens + at, size, *self._blob(layout), *self._blob(source)))
            self._content.update(source[:_HASH] + str(size).encode())
        self._images += len(part.images)
        super().add_part(part)

    def facts(self) -> dict[str, Any]:
        facts = super().facts()
        content = hashlib.sha256(facts["content"].encode() + self._content.digest()).hexdigest()
        return facts | {"content": content, "images": self._images, "stamps": self._stamps.hexdigest()}

    def _blob(self, data: bytes) -> tuple[int, int]:
        if (key := hashlib.sha256(data).digest()) not in self._written:
            start = self._blobs.tell()
            self._written[key] = start, start + self._blobs.write(data)
        return self._written[key]


def changed_stamps(entry: Entry) -> str | None:
    """A digest of how its files are now, unless they are as they were."""
    now = hashlib.sha256(b"".join(map(_stamp, (entry.folder / "files.bin").read_bytes().split(b"\0")[:-1])))
    return None if now.hexdigest() == entry.facts["stamps"] else now.hexdigest()


class ImageStore:
    """The images of stores that begin at `shifts`, as those of a mix do. An image is known by its number."""

    def __init__(self, stores: Sequence[Store], shifts: Sequence[int]) -> None:
        self._folders = [store.entry.folder for store in stores]
        self._blobs = [map_array(folder / "blobs.bin", "u1") for folder in self._folders]
        self._rows = [map_array(each / "images.bin", "<i8").reshape(-1, _ROW.size // 8) for each in self._folders]
        self._firsts = [0, *accumulate(map(len, self._rows))]
        #: Where each begins among the tokens, and how many values the tower is given for it.
        self.starts = np.concatenate([rows[:, 0] + shift for rows, shift in zip(self._rows, shifts, strict=False)])
        self.sizes = np.concatenate([rows[:, 1] for rows in self._rows])

    def within(self, start: int, stop: int) -> range:
        """Those that begin in a range of tokens."""
        return range(*np.searchsorted(self.starts, [start, stop]))

    def layout(self, image: int) -> Layout:
        return _unpacked(self._blob(image, 2).tobytes())

    def sha256(self, image: int) -> bytes:
        return self._blob(image, 4)[:_HASH].tobytes()

    def open(self, image: int) -> Image.Image:
        stored = self._blob(image, 4).tobytes()
        sha256, kind, data = stored[:_HASH], stored[_HASH : _HASH + 1], stored[_HASH + 1 :]
        what = f"the image {os.fsdecode(data)}" if kind == _PATH else "an image in the data cache"
        try:
            data = read_file(Path(os.fsdecode(data))) if kind == _PATH else data
            if hashlib.sha256(data).digest() != sha256:
                raise BadRecordError(f"{what} has changed since the data was prepared")
            return decoded(data, what)
        except BadRecordError as error:
            raise UsageError(f"{error}. Put it back to resume the run, or start a new one.") from None

    def _blob(self, image: int, column: int) -> NDArray[np.uint8]:
        store = bisect_right(self._firsts, image) - 1
        start, stop = self._rows[store][image - self._firsts[store], column : column + 2]
        return self._blobs[store][start:stop]


def is_same(first: Layout, second: Layout) -> bool:
    arrays: Iterable[bool] = (np.array_equal(each, second.arrays[key]) for key, each in first.arrays.items())
    return first.pixels == second.pixels and all(arrays)


def _stamp(path: bytes) -> bytes:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (there may be millions)
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode()
    return b"\n"


def _packed(layout: Layout) -> bytes:
    shapes = {key: [each.shape, each.dtype.str] for key, each in layout.arrays.items()}
    head = json.dumps([layout.text, layout.pixels, shapes]).encode()
    return zlib.compress(b"".join([head, b"\n", *(each.tobytes() for each in layout.arrays.values())]), 1)


@lru_cache(16)
def _unpacked(data: bytes) -> Layout:
    head, _, rest = zlib.decompress(data).partition(b"\n")
    (text, pixels, shapes), arrays, at = json.loads(head), {}, 0
    for key, (shape, dtype) in shapes.items():
        arrays[key] = np.frombuffer(rest, dtype, int(np.prod(shape)), at).reshape(shape)
        at += arrays[key].nbytes
    return Layout(text, {key: tuple(shape) for key, shape in pixels.items()}, arrays)
