"""A folder of a teacher's scores: safetensors files that are written whole and never changed.

A file's metadata has `format`, `version` and `origin`. It is named by the hash of the first three of its tensors:

    keys       uint8 [documents, 16]      BLAKE2b of the tokens as little-endian int64, then a byte each: 1 if labelled
    ends       int64 [documents]          where each document's rows end
    checksums  uint32 [documents]         CRC-32 of its key, its tokens and its log_probs
    tokens     int32 [labels, K]          the likeliest first
    log_probs  float32 [labels, K + 1]    at the temperature; the last is that of all other tokens together
"""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from stageloom.core import UsageError
from stageloom.trainer._files import write_whole
from stageloom.trainer._objectives.teacher_scores import Scores

FORMAT, VERSION, SUFFIX = "stageloom-teacher", "1", ".safetensors"
_ENTRY = np.dtype([("key", "S16"), ("file", "<i4"), ("start", "<i8"), ("stop", "<i8"), ("checksum", "<u4")])


def bytes_for(labels: int, texts: int, k: int) -> int:
    return labels * (8 * k + 4) + texts * 28


def write_scores(folder: Path, scores: Mapping[bytes, Scores], origin: str) -> None:
    own = [(tokens, log_probs.astype(np.float32)) for tokens, log_probs in scores.values()]
    index: dict[str, NDArray[np.generic]] = {
        "keys": np.frombuffer(b"".join(scores), np.uint8).reshape(-1, 16),
        "ends": np.cumsum([len(tokens) for tokens, _ in own], dtype=np.int64),
        "checksums": np.array(list(map(_checksum, scores, own)), np.uint32),
    }
    tokens, log_probs = map(np.concatenate, zip(*own, strict=True))
    notes = {"format": FORMAT, "version": VERSION, "origin": origin}
    try:
        content = save(index | {"tokens": tokens, "log_probs": log_probs}, notes)
        write_whole(folder / (_name(index) + SUFFIX), content)
    except OSError as error:
        raise unwritable(folder, error) from None


def unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"the teacher's cache {folder} cannot be written: {error.strerror}. Name another folder in "
        "objective.teacher_cache, or leave out objective.teacher_top_k to run the teacher live."
    )


class StoredScores:
    """The documents in these files. One of another origin or version, or with a damaged index, counts as absent."""

    def __init__(self, folder: Path, names: Sequence[str], origin: str) -> None:
        self._paths = [folder / name for name in names]
        found = [_entries(path, number, origin) for number, path in enumerate(self._paths)]
        #: The files that were whole.
        self.names = [name for name, entries in zip(names, found, strict=True) if len(entries)]
        entries = np.concatenate([np.empty(0, _ENTRY), *found])
        self._entries = entries[entries["key"].argsort(kind="stable")]
        self._keys = np.ascontiguousarray(self._entries["key"])

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: bytes) -> bool:
        # NumPy drops a string's last zeros.
        return (at := int(self._keys.searchsorted(key))) < len(self) and self._keys[at] == key.rstrip(b"\0")

    def read(self, key: bytes) -> Scores:
        if key not in self:
            raise UsageError("the teacher's cache lacks a document that the run did not foresee. Run the teacher live.")
        _, number, start, stop, checksum = self._entries[self._keys.searchsorted(key)].item()
        with suppress(SafetensorError, OSError, IndexError), safe_open(self._paths[number], "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            scores = file.get_slice("tokens")[start:stop], file.get_slice("log_probs")[start:stop]
            if _checksum(key, scores) == checksum:
                return scores
        raise UsageError(
            f"{self._paths[number]} is damaged or gone. Delete it and start the run again, which scores its part anew."
        )


def _entries(path: Path, number: int, origin: str) -> NDArray[np.void]:
    with suppress(SafetensorError, OSError, ValueError, TypeError), safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
        index = {name: file.get_tensor(name) for name in ("keys", "ends", "checksums")}
        if file.metadata() == {"format": FORMAT, "version": VERSION, "origin": origin} and _name(index) == path.stem:
            entries = np.empty(len(ends := index["ends"]), _ENTRY)
            entries["key"], entries["checksum"] = np.frombuffer(index["keys"].tobytes(), "S16"), index["checksums"]
            entries["file"], entries["start"], entries["stop"] = number, np.concatenate([[0], ends[:-1]]), ends
            return entries
    return np.empty(0, _ENTRY)


def _name(index: Mapping[str, NDArray[np.generic]]) -> str:
    return hashlib.sha256(b"".join(each.tobytes() for each in index.values())).hexdigest()[:32]


def _checksum(key: bytes, scores: Scores) -> int:
    return zlib.crc32(key + scores[0].tobytes() + scores[1].tobytes())
