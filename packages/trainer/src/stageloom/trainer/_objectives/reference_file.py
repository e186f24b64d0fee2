"""The file of cached reference log-probabilities: safetensors, with a version, a checksum and what it was made from."""

import hashlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from stageloom.core import UsageError

#: For each split, [pairs, 2]: the chosen and the rejected answer's sums, and NaN where they are not known yet.
Tables = dict[str, NDArray[np.float32]]

_FORMAT, _VERSION = "stageloom-reference", "1"


class StaleCacheError(UsageError):
    """Its arguments are the path, and why the file cannot be used."""

    @property
    def reason(self) -> str:
        return f"the reference cache {self.args[0]} {self.args[1]}"

    def __str__(self) -> str:
        return f"{self.reason}. Delete it, or name another file in objective.reference_cache."


def read_tables(path: Path, origin: Mapping[str, str]) -> Tables | None:
    """None if there is no file. `origin` has a fingerprint for each thing that the values depend on."""
    try:
        if not path.exists():
            return None
        if not path.is_file():
            raise UsageError(f"objective.reference_cache {path} is not a file; name one, such as reference.cache")
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            notes = file.metadata() or {}
            _check_notes(path, notes, origin)
            if any(file.get_slice(name).get_dtype() != "F32" for name in file.keys()):  # noqa: SIM118
                raise StaleCacheError(path, "is damaged")
            tables = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    except SafetensorError:
        raise StaleCacheError(path, "is damaged, or is another kind of file") from None
    except OSError as error:
        raise UsageError(f"the reference cache {path} cannot be read: {error.strerror or error}") from None
    if notes.get("checksum") != _checksum(tables):
        raise StaleCacheError(path, "is damaged")
    return tables


def write_tables(path: Path, tables: Tables, origin: Mapping[str, str]) -> None:
    """A kill, or another writer, leaves a whole file: the earlier one or the new."""
    notes = {**origin, "format": _FORMAT, "version": _VERSION, "checksum": _checksum(tables)}
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(save(tables, notes))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(
            f"the reference cache {path} cannot be written: {error.strerror}. "
            "Name another file in objective.reference_cache, or use objective.reference=live."
        ) from None


def _check_notes(path: Path, notes: Mapping[str, str], origin: Mapping[str, str]) -> None:
    if notes.get("format") != _FORMAT:
        raise StaleCacheError(path, "is another kind of file")
    if notes.get("version") != _VERSION:
        raise StaleCacheError(path, f"has version {notes.get('version')}, and this stageloom reads {_VERSION}")
    for name, fingerprint in origin.items():
        if notes.get(name) != fingerprint:
            raise StaleCacheError(path, f"is stale: it was made with different {name}")


def _checksum(tables: Tables) -> str:
    digest = hashlib.sha256()
    for name, table in sorted(tables.items()):
        digest.update(repr((name, table.shape, table.dtype.str)).encode() + table.tobytes())
    return digest.hexdigest()
