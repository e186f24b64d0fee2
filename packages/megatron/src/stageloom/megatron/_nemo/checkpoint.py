"""Single tensors from a file of `torch.save`, which is a zip of one pickle and a record for each storage."""

from __future__ import annotations

import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.megatron._nemo.files import CHUNK, ShortReads
from stageloom.megatron._nemo.pickles import Call, Name, Reference, describe

_MAX_PICKLE_BYTES, _MAX_DIRECTORY_BYTES = 64 << 20, 16 << 20
_MAX_AXES = 16
_DTYPES = {
    "torch DoubleStorage": torch.float64,
    "torch FloatStorage": torch.float32,
    "torch HalfStorage": torch.float16,
    "torch BFloat16Storage": torch.bfloat16,
    "torch LongStorage": torch.int64,
    "torch IntStorage": torch.int32,
    "torch ShortStorage": torch.int16,
    "torch CharStorage": torch.int8,
    "torch ByteStorage": torch.uint8,
    "torch BoolStorage": torch.bool,
}
# zipfile raises RuntimeError for an encrypted record or a method that it lacks.
_DAMAGE = (zipfile.BadZipFile, ValueError, LookupError, EOFError, OSError, OverflowError, RuntimeError, struct.error)


class Stored(NamedTuple):
    """Where a tensor's values are."""

    record: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        """The values from its first to its last."""
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + steps if math.prod(self.shape) else 0


class Checkpoint:
    """An archive's tensors, read one at a time."""

    def __init__(self, records: zipfile.ZipFile, size: int, where: str) -> None:
        self._records, self._where = records, where
        listed = records.infolist()
        if sum(each.file_size for each in listed) > size or any(each.compress_type for each in listed):
            raise UsageError(f"{where} unpacks to far more than torch.save would have put in it, and is refused")
        self._top = listed[0].filename.partition("/")[0]
        if f"{self._top}/byteorder" in records.namelist() and self._read("byteorder", 0, 3) == b"big":
            raise UsageError(f"{where} was saved on a big-endian machine. Load it with torch, and save it again.")
        if (length := records.getinfo(f"{self._top}/data.pkl").file_size) > _MAX_PICKLE_BYTES:
            raise UsageError(f"the index of {where} has {length:,} bytes, and the limit is {_MAX_PICKLE_BYTES:,}")
        state = describe(bytes(self._read("data.pkl", 0, length)), where)
        state = state.get("state_dict", state) if isinstance(state, dict) else state
        if not isinstance(state, dict):
            raise UsageError(f"{where} does not hold a state dict. Save `model.state_dict()`, and not the model.")
        #: By name, for `stored`.
        self.entries: dict[str, object] = state

    def tensor(self, stored: Stored) -> Tensor:
        width = stored.dtype.itemsize
        data = self._read(f"data/{stored.record}", stored.offset * width, stored.span * width)
        values = torch.frombuffer(data, dtype=stored.dtype) if data else torch.empty(0, dtype=stored.dtype)
        return values.as_strided(stored.shape, stored.strides).contiguous()

    def _read(self, name: str, start: int, length: int) -> bytearray:
        """The whole record goes by, so that zipfile checks its checksum."""
        data, position = bytearray(), 0
        with self._records.open(f"{self._top}/{name}") as record:
            while chunk := record.read(CHUNK):
                data += chunk[max(0, start - position) : max(0, start + length - position)]
                position += len(chunk)
        if len(data) != length:
            raise UsageError(f"{self._where} claims more values than its record {name[:40]!r} holds, and is refused")
        return data


@contextmanager
def open_checkpoint(path: Path, where: str) -> Iterator[Checkpoint]:
    try:
        with path.open("rb") as file:
            source: Any = ShortReads(file, _MAX_DIRECTORY_BYTES)
            with zipfile.ZipFile(source) as records:
                yield Checkpoint(records, path.stat().st_size, where)
    except UsageError:
        raise
    except _DAMAGE as error:
        raise UsageError(
            f"{where} is damaged, or is not in the zip format that torch.save has written since 1.6: {str(error)[:200]}"
        ) from None


def stored(entry: object) -> Stored | None:
    """None for all but a dense tensor or parameter."""
    match entry:
        case Call(Name("torch._utils _rebuild_parameter" | "torch._utils _rebuild_parameter_with_state"), (inner, *_)):
            entry = inner
    match entry:
        # A tensor with attributes, such as Megatron's marks on a shard.
        case Call(Name("torch._tensor _rebuild_from_type_v2"), (function, _, arguments, _)):
            entry = Call(function, arguments)
    match entry:
        case Call(
            Name("torch._utils _rebuild_tensor_v2"),
            (Reference(("storage", Name(kind), str(record), _, _)), int(offset), tuple(shape), tuple(strides), _, _),
        ) if kind in _DTYPES and len(shape) == len(strides) <= _MAX_AXES:
            if all(type(number) is int and 0 <= number < 1 << 62 for number in (offset, *shape, *strides)):
                return Stored(record, _DTYPES[kind], offset, shape, strides)
    return None
