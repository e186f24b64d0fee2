"""The unit that is stored: a rectangular part of one of the unsplit model's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: As JSON holds it.
Record = dict[str, Any]


class Chunk(NamedTuple):
    """Where a stored piece lies in its tensor."""

    key: str
    dtype: torch.dtype
    #: Of the whole tensor.
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    #: Which set of ranks keeps it. One rank of each set is enough for a whole checkpoint.
    group: int = 0

    def record(self) -> Record:
        return {**self._asdict(), "dtype": str(self.dtype).removeprefix("torch.")}

    @classmethod
    def read(cls, record: Record) -> "Chunk":
        dtype = vars(torch).get(record["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{record['dtype']!r} is not a dtype")
        shape, offsets, sizes = (tuple(map(int, record[name])) for name in ("shape", "offsets", "sizes"))
        return cls(str(record["key"]), dtype, shape, offsets, sizes, int(record["group"]))


#: Chunks with the memory that holds them.
Held = Sequence[tuple[Chunk, Tensor]]
