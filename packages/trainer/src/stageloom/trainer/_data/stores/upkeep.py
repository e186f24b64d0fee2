"""Listing the cache's entries, and removing those that no process is using."""

import fcntl
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from stageloom.core import UsageError
from stageloom.trainer._data.stores.cache import MANIFEST, build_lock, read_manifest

# The folder may hold other things of the user's, so nothing else is ever listed or removed.
_ENTRY = re.compile(r"data-v\d+/[0-9a-f]{32}(\.[0-9a-f]{32}\.partial)?")


@dataclass(frozen=True)
class Listed:
    folder: Path
    about: str
    bytes: int
    #: When a command last opened it, in seconds since the epoch.
    used: float


def list_entries(cache: Path) -> list[Listed]:
    """The most recently used first."""
    entries = []
    for folder in cache.glob("data-v*/*"):
        if not _ENTRY.fullmatch(folder.relative_to(cache).as_posix()) or folder.is_symlink():
            continue
        # Another process may finish or remove it meanwhile.
        with suppress(OSError):
            files = [file.stat() for file in folder.iterdir()]
            used = max(each.st_mtime for each in (folder.stat(), *files))
            unknown = "unfinished" if folder.suffix else "damaged, or of another version"
            about = (read_manifest(folder) or {}).get("about", unknown)
            entries.append(Listed(folder, about, sum(each.st_size for each in files), used))
    return sorted(entries, key=lambda entry: -entry.used)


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
