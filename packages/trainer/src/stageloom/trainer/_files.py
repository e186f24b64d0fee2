"""Files that stay whole through a kill or a power cut, in folders that other processes change."""

import os
import uuid
from pathlib import Path


def matching(folder: Path, pattern: str) -> list[Path]:
    """Nothing, if the folder has just gone."""
    try:
        return sorted(folder.glob(pattern))
    except FileNotFoundError:
        return []


def sync(path: Path) -> None:
    """A file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    """Several processes may write the same file at once."""
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
