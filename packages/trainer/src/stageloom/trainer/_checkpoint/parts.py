"""One rank's share of a checkpoint, in the format of torch.distributed.checkpoint, which also reads it.

No rank waits for another here, since a part may have to be written after the others have died.
"""

import hashlib
import math
import os
import uuid
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.chunks import Chunk, Held, Record
from stageloom.trainer._files import sync
from stageloom.trainer._torch_private import location

_FILE = "__0_0.distcp"
#: One sync at the end could block for longer than the watchdog allows, and unsynced pages count against a cgroup.
_SYNC_BYTES = 256 * 2**20


def write_part(folder: Path, rank: int, held: Held) -> Record:
    """Returns its file, checksum and chunks. Each write has a new name, so none can spoil an earlier one.

    The host holds a copy of one chunk at most. torch's own writer keeps them all until the file is closed.
    """
    name, chunks = f"rank-{rank}-{uuid.uuid4().hex[:8]}", []
    (folder / name).mkdir()
    with (folder / name / _FILE).open("wb") as file:
        sink = _Sink(file)
        for chunk, values in held:
            start = sink.size
            sink.save(values)
            chunks.append({**chunk.record(), "start": start, "length": sink.size - start})
        sink.sync()
    sync(folder / name)
    return {"file": f"{name}/{_FILE}", "bytes": sink.size, "sha256": sink.digest.hexdigest(), "chunks": chunks}


def read_parts(folder: Path, parts: Iterable[Record], into: Held) -> None:
    """Fill these chunks from whichever stored ones overlap them, one stored chunk at a time."""
    # Not catch_warnings, which is unsafe beside other threads.
    warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)
    try:
        dcp.load({}, storage_reader=_Reader(folder, index_of(parts)), planner=_Loader(into), no_dist=True)
    except dcp.CheckpointException as wrapped:  # It is a BaseException.
        ((error, _),) = wrapped.failures.values()
        raise error from None


def index_of(parts: Iterable[Record]) -> dcp.Metadata:
    tensors: dict[str, Any] = {}
    places = {}
    for part in parts:
        for record in part["chunks"]:
            chunk = Chunk.read(record)
            whole = dcp.TensorStorageMetadata(TensorProperties(chunk.dtype), torch.Size(chunk.shape), [])
            tensors.setdefault(chunk.key, whole).chunks.append(_extent(chunk))
            places[_index(chunk)] = location(part["file"], int(record["start"]), int(record["length"]))
    return dcp.Metadata(tensors, storage_data=places)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _index(chunk: Chunk) -> MetadataIndex:
    return MetadataIndex(chunk.key, chunk.offsets)


def _extent(chunk: Chunk) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))


class _Sink:
    """A file that hashes what it is given, and syncs as it goes."""

    def __init__(self, file: IO[bytes]) -> None:
        self.size, self.digest = 0, hashlib.sha256()
        self._file, self._synced = file, 0
        self._error: OSError | None = None

    def save(self, values: Tensor) -> None:
        values = values.cpu()
        if values.untyped_storage().nbytes() != values.nbytes:  # torch saves a view's whole storage.
            values = values.clone()
        torch.save(values, cast("IO[bytes]", self))
        if self._error:
            raise self._error

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        try:
            for start in range(0, 0 if self._error else len(view), _SYNC_BYTES):
                piece = view[start : start + _SYNC_BYTES]
                self.digest.update(piece)
                self.size += self._file.write(piece)
                if self.size - self._synced >= _SYNC_BYTES:
                    self.sync()
        except OSError as error:  # Raised here, it would come out of torch as a RuntimeError.
            self._error = error
        return len(view)

    def flush(self) -> None:
        """torch calls this after each tensor."""

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = self.size


class _Loader(dcp.DefaultLoadPlanner):
    """Reads into chunks, in place of a state dict."""

    def __init__(self, into: Held) -> None:
        super().__init__()
        self._into = into
        self._targets: dict[int, Tensor] = {}

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self._stored = metadata.state_dict_metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for chunk, values in self._into:
            stored = self._stored.get(chunk.key)
            found = create_read_items_for_chunk_list(chunk.key, stored, [_extent(chunk)]) if stored else []
            # torch would leave the rest of a tensor as it is.
            if sum(math.prod(item.lengths) for item in found) != values.numel():
                raise UsageError(f"the checkpoint does not hold all of {chunk.key}. Remove it to use the one before.")
            self._targets |= {id(item): values for item in found}
            items += found
        return dcp.LoadPlan(items)

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        corner = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self._targets[id(read_item)][tuple(slice(start, start + size) for start, size in corner)]


class _Reader(dcp.FileSystemReader):
    """Takes its index from our manifest, and not from torch's pickle."""

    def __init__(self, folder: Path, index: dcp.Metadata) -> None:
        super().__init__(folder)
        self._index = index

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index
