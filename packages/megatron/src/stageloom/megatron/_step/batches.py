"""An iterator that can give one microbatch's reads a second time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from stageloom.core import UsageError
from stageloom.megatron._step.region import NOT_REPEATED
from stageloom.schedules.stages import clone_microbatch


class Recording:
    """Stands in for `data_iterator` during one call of the step function, and after `rewind`, during its replay."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._batches: deque[Any] = deque()
        self._replaying = False

    def __iter__(self) -> Recording:
        return self

    def __next__(self) -> Any:
        if not self._replaying:
            batch = next(self._iterator)
            self._batches.append(_copy(batch))
            return batch
        if not self._batches:
            raise UsageError(NOT_REPEATED)
        return self._batches.popleft()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def rewind(self) -> None:
        self._replaying = True


def _copy(batch: Any) -> Any:
    """The step function may pop from the batch or write to it, and a loader may reuse its buffers."""
    if type(batch) is dict:
        return {key: _copy(value) for key, value in batch.items()}
    if type(batch) is list:
        return [_copy(item) for item in batch]
    return clone_microbatch(batch)
