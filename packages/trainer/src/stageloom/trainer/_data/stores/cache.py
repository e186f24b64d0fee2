"""Folders that are built once and never change. One appears whole, by a rename, or not at all."""

import hashlib
import json
import os
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stageloom.core import UsageError
from stageloom.trainer._text import reading

#: Raise it whenever the same input would be stored differently.
FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_REMEMBERED_FROM_BYTES = 64 << 20
# File times are coarse: a file written within this many seconds can change again without its times doing so.
_SETTLED_SECONDS = 3


@dataclass(frozen=True)
class Entry:
    folder: Path
    #: What its builder returned.
    facts: dict[str, Any]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does, even if its modification time is put back."""
    with reading(path, "the file"):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Cache:
    def __init__(self, folder: Path) -> None:
        self._root = folder.absolute() / f"data-v{FORMAT_VERSION}"

    def entry(self, key: object, build: Callable[[Path], dict[str, Any]]) -> Entry:
        """The entry for `key`. If there is none, one process calls `build` on an empty folder while others wait."""
        folder = self._root / digest(key)
        try:
            if entry := _whole(folder):
                return entry
            self._root.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                return _whole(folder) or _build(folder, build)
        except OSError as error:
            raise UsageError(
                f"the data cache {self._root.parent} cannot be written: {error.strerror}. "
                "Set data.cache_dir to a folder that you can write to, with room for the tokens."
            ) from None

    def content(self, path: Path) -> str:
        """A digest of the file's bytes. A large file is read again only when it has been touched."""
        _, size, _, changed = before = stamp(path)
        if size < _REMEMBERED_FROM_BYTES or time.time() - changed / 1e9 < _SETTLED_SECONDS:
            return _hash(path)
        return str(self.entry(["content", path.resolve(), before], lambda _: {"sha256": _hash(path)}).facts["sha256"])


def _hash(path: Path) -> str:
    with reading(path, "the file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _locked(folder: Path) -> Any:
    # The system releases the lock of a process that is killed.
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=5)
    except Timeout:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"Waiting for another process, which is preparing the same data in {folder}", file=sys.stderr)
        return lock.acquire()


def _whole(folder: Path) -> Entry | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in manifest["files"].items()):
            return Entry(folder, manifest["facts"])
    return None


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> Entry:
    for leftover in (folder, *folder.parent.glob(f"{folder.name}.*.partial")):
        shutil.rmtree(leftover, ignore_errors=True)
    partial = folder.with_suffix(f".{uuid.uuid4().hex}.partial")
    partial.mkdir()
    try:
        facts = build(partial)
        sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
        manifest = json.dumps({"version": FORMAT_VERSION, "files": sizes, "facts": facts}, indent=2)
        (partial / _MANIFEST).write_text(manifest)
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        # Where locks do not reach between hosts, another may have finished first, with the same content.
        if not _whole(folder):
            partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return Entry(folder, json.loads(manifest)["facts"])
