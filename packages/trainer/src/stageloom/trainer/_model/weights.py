"""A folder of safetensors, single or sharded, read one tensor at a time."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stageloom.core import UsageError
from stageloom.trainer._data.config import cache_folder
from stageloom.trainer._data.stores.cache import Cache
from stageloom.trainer._hub import first_line, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_ROWS_COMPARED = 1024


class TensorInfo(NamedTuple):
    """What a safetensors header says of one tensor."""

    file: str
    shape: tuple[int, ...]
    #: As safetensors spells it, such as BF16.
    dtype: str


@dataclass(frozen=True)
class WeightFiles:
    """A model's tensors on disk, read one at a time."""

    folder: Path
    entries: dict[str, TensorInfo]
    #: data.cache_dir, where the hashes of large files are kept.
    cache_dir: str | None = None

    @classmethod
    def of(cls, folder: Path, files: list[str], cache_dir: str | None = None) -> "WeightFiles":
        """Reads the files' headers only."""
        entries = {}
        for file in files:
            with open_tensors(folder / file) as tensors:
                for key in tensors.keys():  # noqa: SIM118 (it is not a mapping)
                    stored = tensors.get_slice(key)
                    entries[key] = TensorInfo(file, tuple(stored.get_shape()), stored.get_dtype())
        return cls(folder, entries, cache_dir)

    def read(self, key: str) -> Tensor:
        with open_tensors(self.folder / self.entries[key].file) as tensors:
            tensor: Tensor = tensors.get_tensor(key)
        return tensor

    def same(self, first: str, second: str) -> bool:
        """Compared as bytes, so that the launcher starts no thread pool that its forked ranks would inherit."""
        if self.entries[first][1:] != self.entries[second][1:]:
            return False
        return all(a == b for a, b in zip(self._pieces(first), self._pieces(second), strict=True))

    def _pieces(self, key: str) -> Iterator[bytes]:
        for piece in self.read(key).split(_ROWS_COMPARED):
            yield piece.view(torch.uint8).numpy().tobytes()

    def fingerprint(self) -> str:
        """Of the files' whole content. One is read only if it is not from the hub, and has changed since last time."""
        paths = [self.folder / file for file in sorted({entry.file for entry in self.entries.values()})]
        cache = Cache(cache_folder(self.cache_dir))
        hashes = (_hub_hash(path) or cache.contents([path])[0] for path in paths)
        return hashlib.sha256(" ".join(hashes).encode()).hexdigest()


def weight_files(folder: Path) -> list[str]:
    """As transformers chooses them: the single file if it is there, and otherwise those that the index lists."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    files = read_json(folder / INDEX, "the weights' index").get("weight_map")
    if not isinstance(files, dict) or not all(is_file_name(file) for file in files.values()):
        raise UsageError(f"{folder / INDEX} needs a weight_map from each tensor to the name of a file beside it")
    return sorted(set(files.values()))


def is_file_name(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[^/\\\0]+\.safetensors", value) is not None


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as tensors:
            yield tensors
    except FileNotFoundError:
        raise UsageError(f"the weights file {path} is missing; copy or download it again") from None
    except (SafetensorError, OSError) as error:
        raise UsageError(
            f"the weights file {path} cannot be read ({first_line(error)}). It may be cut short, or be a Git LFS "
            "pointer; copy or download it again."
        ) from None


def _hub_hash(path: Path) -> str | None:
    """The hub's cache links a large file to a blob that is named by its SHA-256. That may be a link in turn."""
    target = path.readlink() if path.is_symlink() else path
    return target.name if target.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", target.name) else None
