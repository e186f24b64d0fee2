"""Listing the cache's entries, and removing those that no process is using."""

import fcntl
import re
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from stageloom.core import UsageError
from stageloom.trainer._data.stores.cache import FORMAT_VERSION, MANIFEST, build_lock, read_manifest

# The folder may hold other things of the user's, so nothing else is ever listed or removed.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32}\.partial)?")
_ARRAYS = {f"{name}.bin" for name in ("tokens", "offsets", "marks", "classes", "spans", "rows")}


@dataclass(frozen=True)
class Listed:
    """An entry, as `stageloom cache` shows it."""

    folder: Path
    about: str
    bytes: int
    #: When a command last opened it, in seconds since the epoch.
    used: float


def list_entries(cache: Path) -> list[Listed]:
    """The most recently used first."""
    entries = []
    for folder in cache.glob(f"data-v{FORMAT_VERSION}/*"):
        if not _ENTRY.fullmatch(folder.name) or folder.is_symlink():
            continue
        # Another process may finish or remove it meanwhile.
        with suppress(OSError):
            files = {file.name: file.lstat() for file in folder.iterdir()}
            if all(stat.S_ISREG(each.st_mode) for each in files.values()) and (about := _about(folder, set(files))):
                used = max(each.st_mtime for each in (folder.stat(), *files.values()))
                entries.append(Listed(folder, about, sum(each.st_size for each in files.values()), used))
    return sorted(entries, key=lambda entry: -entry.used)


def _about(folder: Path, names: set[str]) -> str | None:
    """None unless its files are ours. Other tools name folders with 32 hex digits too, and write a manifest.json."""
    if names - _ARRAYS - {MANIFEST}:
        return None
    if manifest := read_manifest(folder):
        return str(manifest["about"])
    if folder.suffix:
        return "unfinished"
    is_entry = names >= {"tokens.bin", "offsets.bin", "marks.bin"} or names >= {"spans.bin", "rows.bin"}
    return "damaged" if is_entry else None


def remove_entry(folder: Path) -> bool:
    """False if a process is building or using it."""
    try:
        with build_lock(folder.with_name(folder.name.partition(".")[0])).acquire(timeout=0):
            # Without its manifest nobody opens it again. NFS cannot remove a folder while that is still open.
            with suppress(FileNotFoundError), (folder / MANIFEST).open("r+b") as manifest:
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (folder / MANIFEST).unlink()
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
    except (Timeout, BlockingIOError):
        return False
    except OSError as error:
        raise UsageError(f"{folder} cannot be removed: {error.strerror}. Delete it once no run is using it.") from None
    return True
