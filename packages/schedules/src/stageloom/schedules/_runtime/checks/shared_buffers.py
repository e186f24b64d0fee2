"""Buffers that several stages hold. Stages run in another order than one model does, so none may change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.schedules._runtime.checks.microbatches import ValueSample
from stageloom.schedules._runtime.utils import internals


class BufferSlot(NamedTuple):
    """Where a module keeps a buffer."""

    slots: dict[str, Tensor | None]
    key: str
    #: One that is not in the state may be replaced, as a cache is.
    is_saved: bool
    #: It is in no block, so the last block's rank keeps it, and that is another.
    is_outside: bool = False


#: For each buffer, its values before the step and whether the step has changed it.
BufferReport = dict[str, tuple[ValueSample | None, bool]]


class BufferCheck:
    """Tells whether a step has changed a shared buffer. Make it before the step."""

    def __init__(self, shared: Mapping[str, BufferSlot]) -> None:
        self._shared = shared
        buffers = {name: slot.slots.get(slot.key) for name, slot in shared.items()}
        self._before = {
            name: (buffer, internals.version(buffer), ValueSample.of(buffer))
            for name, buffer in buffers.items()
            if buffer is not None and buffer.layout is torch.strided
        }

    def report(self) -> BufferReport:
        found: BufferReport = {}
        for name, (buffer, version, sample) in self._before.items():
            slot, before = self._shared[name], sample.on_host()
            now = slot.slots.get(slot.key)
            if now is not buffer and not slot.is_saved:
                continue
            # Batch norm leaves no trace in the versions.
            written = now is None or internals.version(buffer) != version or ValueSample.of(now).on_host() != before
            if written and slot.is_outside:
                raise UsageError(
                    f"a block changes the buffer {name}, which is in no block and so is saved from the last block's "
                    "rank. Make its module an attribute of the block that uses it."
                )
            found[name] = before if slot.is_saved and not slot.is_outside else None, written
        return found


def check_buffers(reports: Sequence[BufferReport]) -> None:
    first: dict[str, ValueSample] = {}
    for report in reports:
        for name, (before, written) in report.items():
            if written or (before and not first.setdefault(name, before).is_near(before)):
                raise UsageError(
                    f"blocks in different stages share the buffer {name}, and "
                    f"{'a forward changes it' if written else 'their ranks have different values of it'}, so the "
                    "stages cannot see what one model would. Give each block a module of its own, which may share "
                    "its parameters, or put those blocks in one stage with split=."
                )
