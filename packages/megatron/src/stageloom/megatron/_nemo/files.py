"""The files of a .nemo archive or of a folder. No member is ever written under its own name."""

from __future__ import annotations

import gzip
import io
import os
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from stageloom.core import UsageError

MAX_MEMBERS = 100_000
_MAX_ATTRIBUTES = 64
#: Weights hardly compress, so an archive that grows by more than this is a bomb.
_MOST_GROWTH, _ANY_GROWTH_BYTES = 200, 64 << 20
CHUNK = 1 << 20
_DAMAGE = (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, RecursionError, ValueError, OverflowError)


class Folder:
    """An unpacked archive's files."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path, self._max_bytes = path, max_bytes
        found = (file for pattern in ("*", "*_rank_*/*", "model_weights/*") for file in path.glob(pattern))
        #: Each file's size, by its path from the top.
        self.sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in found if file.is_file()}

    def read(self, name: str, limit: int) -> bytes:
        return read_file(self.path / name, limit)

    @contextmanager
    def on_disk(self, name: str) -> Iterator[Path]:
        _check_size(self.path / name, self.sizes[name], self._max_bytes, "; raise max_bytes to read it")
        yield self.path / name


class Archive:
    """A packed archive's files."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self.path = path
        self._members: dict[str, tarfile.TarInfo] = {}
        with self._opened() as (tar, room):
            for count, member in enumerate(tar, 1):
                if count > MAX_MEMBERS:
                    raise UsageError(f"{path} has more than {MAX_MEMBERS:,} members, so it is not a NeMo model")
                if len(member.pax_headers) > _MAX_ATTRIBUTES:  # tarfile copies the archive's to every member
                    raise UsageError(f"{member.name!r} in {path} has more than {_MAX_ATTRIBUTES} attributes")
                _check_size(f"{member.name!r} in {path}", member.size, max_bytes, "; raise max_bytes to read it")
                if member.size < 0 or member.offset_data + member.size > room:
                    raise UsageError(f"{path} is cut short or damaged: it cannot hold all of {member.name!r}")
                self._add(member)
            if tar.fileobj is not None:
                tar.fileobj.seek(room)  # gzip checks its checksum only at the end
        self.sizes = {name: member.size for name, member in self._members.items()}

    def _add(self, member: tarfile.TarInfo) -> None:
        name = PurePosixPath(member.name.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise UsageError(f"{self.path} has a member outside its own folder, {member.name!r}, and is refused")
        if member.isdir():
            return
        if not member.isreg() or member.issparse():
            raise UsageError(f"{member.name!r} in {self.path} is a link or a special file, which NeMo never writes")
        if not name.name.startswith("._"):  # macOS packs one of these beside each file
            self._members[str(name)] = member

    @contextmanager
    def _opened(self) -> Iterator[tuple[tarfile.TarFile, int]]:
        """The archive, and how far its contents can reach."""
        try:
            with self.path.open("rb") as file:
                size, packed = os.fstat(file.fileno()).st_size, file.read(2) == b"\x1f\x8b"
                file.seek(0)
                source: Any = ShortReads(gzip.GzipFile(fileobj=file) if packed else file, 4 * CHUNK)
                with tarfile.open(fileobj=source, mode="r:") as tar:
                    yield tar, size * _MOST_GROWTH + _ANY_GROWTH_BYTES if packed else size
        except UsageError:
            raise
        except _DAMAGE as error:
            raise UsageError(f"{self.path} is damaged, or is not a .nemo archive, which is a tar: {error}") from None
        except OSError as error:
            raise UsageError(f"{self.path} cannot be read or unpacked: {error.strerror}") from None

    def _copy(self, name: str, target: Any) -> None:
        with self._opened() as (tar, _):
            source: Any = tar.extractfile(self._members[name])
            shutil.copyfileobj(source, target, CHUNK)

    def read(self, name: str, limit: int) -> bytes:
        _check_size(f"{name} in {self.path}", self.sizes[name], limit)
        self._copy(name, target := io.BytesIO())
        return target.getvalue()

    @contextmanager
    def on_disk(self, name: str) -> Iterator[Path]:
        """A copy in which the wanted tensors can be sought, which is slow in a gzipped archive."""
        with tempfile.TemporaryDirectory(prefix="stageloom-nemo-") as folder:
            if shutil.disk_usage(folder).free < self.sizes[name]:
                raise UsageError(
                    f"{name} has {self.sizes[name]:,} bytes, more than is free in {Path(folder).parent}. "
                    "Set TMPDIR to a larger disk, or unpack the archive and give its folder."
                )
            with (path := Path(folder, "member")).open("wb") as target:
                self._copy(name, target)
            yield path


class ShortReads:
    """tarfile reads an extended header whole, however long it claims to be, and so does zipfile its directory."""

    def __init__(self, file: Any, limit: int) -> None:
        self._file, self._limit = file, limit
        self._since_seek = 0

    def read(self, size: int | None = None) -> Any:
        # zipfile gives no size only at the very end of its file.
        size = CHUNK if size is None else size
        self._since_seek += size
        if size < 0 or self._since_seek > self._limit:
            raise ValueError(f"a header is longer than {self._limit >> 20} MiB")
        return self._file.read(size)

    def seek(self, *position: int) -> Any:
        self._since_seek = 0
        return self._file.seek(*position)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def read_file(path: Path, limit: int) -> bytes:
    try:
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
        _check_size(path, path.stat().st_size, limit)
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None


def _check_size(what: object, size: int, limit: int, fix: str = "") -> None:
    if size > limit:
        raise UsageError(f"{what} has {size:,} bytes, and the limit is {limit:,}{fix}")
