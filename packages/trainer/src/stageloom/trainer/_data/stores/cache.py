"""Folders that are built once and never change. One appears whole, by a rename, or not at all.

Each has a manifest.json, with the format's version, each file's size and hash, the facts that the commands show, and
a checksum of itself. Each version of the format has a parent folder of its own, such as data-v1.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from filelock import FileLock, Timeout

from stageloom.core import UsageError
from stageloom.trainer._files import sync
from stageloom.trainer._log import log
from stageloom.trainer._text import reading

#: Raise it whenever the same input would be stored differently.
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Hashing this much on every start would be felt.
_LARGE_BYTES = 64 << 20
# File times are coarse: a file written within this many seconds can change again without its times doing so.
_SETTLED_SECONDS = 3


class _Hold:
    """A shared lock, which keeps `stageloom cache --clear` off an entry for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The cache may be read-only, or on a file system that has no locks.
        with suppress(OSError):
            descriptor = os.open(folder / MANIFEST, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        with suppress(OSError):
            os.utime(folder / MANIFEST)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hold, (self._folder,)


@dataclass(frozen=True)
class Entry:
    """One finished folder of the cache."""

    folder: Path
    #: What its builder returned.
    facts: dict[str, Any]
    hold: _Hold = field(compare=False, repr=False)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does, even if its modification time is put back."""
    with reading(path, "the file"):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Cache:
    """Builds each entry once, however many processes ask for it."""

    def __init__(self, folder: Path) -> None:
        self._root = folder.absolute() / f"data-v{FORMAT_VERSION}"

    def entry(self, key: object, about: str, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """The entry for `key`. If there is none, one process calls `build` on an empty folder while others wait.

        `about` is what `stageloom cache` calls it.
        """
        folder = self._root / digest(key)
        try:
            if entry := read_entry(folder):
                return entry
            self._root.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                return read_entry(folder) or _build(folder, about, build)
        except OSError as error:
            raise UsageError(
                f"the data cache {self._root.parent} cannot be written: {error.strerror}. "
                "Set data.cache_dir to a folder that you can write to, with room for the tokens."
            ) from None

    def find(self, key: object) -> Entry | None:
        return read_entry(self._root / digest(key))

    def has(self, key: object) -> bool:
        return read_manifest(self._root / digest(key)) is not None

    def contents(self, paths: list[Path]) -> list[str]:
        """A digest of each file's bytes. Large files, and many small ones, are read again only when touched."""
        stamps = {path: stamp(path) for path in paths}
        small = {path: each for path, each in stamps.items() if each[1] < _LARGE_BYTES}
        hashes: dict[Path, str] = {}
        for group in (small, *({path: each} for path, each in stamps.items() if path not in small)):
            hashes.update(zip(group, self._hashes(group), strict=True))
        return [hashes[path] for path in paths]

    def _hashes(self, stamps: dict[Path, tuple[int, ...]]) -> list[str]:
        size, changed = sum(each[1] for each in stamps.values()), max((each[3] for each in stamps.values()), default=0)
        if stamps and size >= _LARGE_BYTES and time.time() - changed / 1e9 >= _SETTLED_SECONDS:
            key = ["contents", [(path.resolve(), each) for path, each in stamps.items()]]
            others = len(stamps) - 1
            about = f"the hash of {min(stamps).absolute()}" + (f" and {others:,} more" if others else "")
            # A read-only cache may still hold the tokens.
            with suppress(UsageError):
                return list(self.entry(key, about, lambda _: {"sha256": list(map(_hash, stamps))}).facts["sha256"])
        return list(map(_hash, stamps))


def read_entry(folder: Path) -> Entry | None:
    """None if it is absent, damaged or of another version, so that it is built again."""
    hold, manifest = _Hold(folder), read_manifest(folder)
    if manifest is None or any(_noted(folder / name) != noted for name, noted in manifest["files"].items()):
        return None
    return Entry(folder, manifest["facts"], hold)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError, RecursionError):
        match json.loads((folder / MANIFEST).read_bytes()):
            case {"checksum": checksum, **rest} if rest.get("version") == FORMAT_VERSION and checksum == digest(rest):
                return cast("dict[str, Any]", rest)
    return None


def build_lock(folder: Path) -> FileLock:
    """The system releases the lock of a process that is killed."""
    return FileLock(folder.with_suffix(".lock"))


def _locked(folder: Path) -> Any:
    lock = build_lock(folder)
    try:
        return lock.acquire(timeout=5)
    except Timeout:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            log.warning(f"Waiting for another process, which is preparing the same data in {folder}")
        return lock.acquire()


def _build(folder: Path, about: str, build: Callable[[Path], dict[str, Any]]) -> Entry:
    for leftover in (folder, *folder.parent.glob(f"{folder.name}.*.partial")):
        shutil.rmtree(leftover, ignore_errors=True)
    partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir()
    try:
        facts = json.loads(json.dumps(build(partial)))
        files = {file.name: _noted(file) for file in sorted(partial.iterdir())}
        manifest = {"version": FORMAT_VERSION, "about": about, "files": files, "facts": facts}
        (partial / MANIFEST).write_text(json.dumps({**manifest, "checksum": digest(manifest)}, indent=2))
        for path in partial.iterdir():
            sync(path)
        # Where locks do not reach between hosts, another may have finished first, with the same content.
        if not read_entry(folder):
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Entry(folder, facts, _Hold(folder))


def _noted(path: Path) -> dict[str, Any] | None:
    """What a manifest has for the file."""
    if not path.is_file():
        return None
    size = path.stat().st_size
    return {"size": size, "sha256": _hash(path) if size < _LARGE_BYTES else None}


def _hash(path: Path) -> str:
    with reading(path, "the file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
