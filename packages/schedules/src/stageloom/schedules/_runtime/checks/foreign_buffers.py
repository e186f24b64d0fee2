"""Buffers that a stage reaches through a closure or a plain attribute, though only other stages hold them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.schedules._runtime.checks.microbatches import Sample
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.use_tracking import marking


class Place(NamedTuple):
    """Where a stage keeps a buffer."""

    name: str
    #: Weakly, since they may be another rank's. A closure can keep the buffer after its module has gone.
    module: weakref.ref[nn.Module]
    buffer: weakref.ref[Tensor]
    key: str
    stage: int
    is_local: bool


class Borrowing:
    """A constant may be borrowed. One that changes is stale on another rank, and out of step in another stage."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self._places = list(places)
        #: The names of those that this rank has borrowed in the latest call.
        self.used: set[str] = set()
        self._caches: set[str] = set()
        # Batch norm and `.data` leave no trace in the versions, so values are compared: all at first, then these.
        self._suspects = {place.name for place in self._places}
        self._before: dict[str, tuple[int, int, Sample | None]] = {}
        self._stage: int | None = None
        self._marks = ExitStack()

    def _buffers(self) -> Iterator[tuple[Place, Tensor]]:
        for place in self._places:
            module = place.module()
            buffer = place.buffer() if module is None else internals.buffer_slots(module).get(place.key)
            if buffer is not None and type(buffer) is Tensor and buffer.layout is torch.strided:
                yield place, buffer

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a step or an evaluation."""
        self.used, buffers = set(), list(self._buffers())
        self._before = {
            place.name: (id(each), internals.version(each), Sample.of(each) if place.name in self._suspects else None)
            for place, each in buffers
            if place.is_local
        }
        try:
            yield
        finally:
            self._marks.close()
            self._stage = None
        for place, buffer in buffers:
            module = None if place.is_local else place.module()
            if module is not None and internals.buffer_slots(module).get(place.key) is not buffer:
                # One that is not in the state may be replaced, and is then this rank's own cache.
                (self.used if internals.is_saved_buffer(module, place.key) else self._caches).add(place.name)
        self.used -= self._caches

    def enter(self, stage: int) -> None:
        """This stage runs next."""
        if stage != self._stage and self._places:
            self._marks.close()
            self._stage, buffers = stage, list(self._buffers())
            own = {id(buffer) for place, buffer in buffers if place.stage == stage}
            others = ((place.name, buffer) for place, buffer in buffers if id(buffer) not in own)
            self._marks.enter_context(marking(others, self.used))

    def settle(self, names: set[str], comm: Communicator) -> None:
        """`names` are those that any rank of the pipeline has borrowed."""
        self._suspects = names
        if not names:
            return
        own = [
            (place.name, (now := Sample.of(buffer).on_host()), place.is_local and self._changed(place, buffer, now))
            for place, buffer in self._buffers()
            if place.name in (names if place.is_local else self.used) and not buffer.is_meta
        ]
        first: dict[str, Sample] = {}
        for report in comm.gather("comparing the buffers", own):
            for name, values, changed in report:
                if changed or not first.setdefault(name, values).is_near(values):
                    raise UsageError(
                        f"the buffer {name} changes, and a block or loss_fn in another stage reaches it through a "
                        "closure or a plain attribute, so it would not see what one model would. Hand the value on "
                        "in the block's output, or put both in one stage with split=."
                    )

    def _changed(self, place: Place, buffer: Tensor, now: Sample) -> bool:
        (identity, version, sample), module = self._before.get(place.name, (0, 0, None)), place.module()
        if identity != id(buffer) and module is not None and not internals.is_saved_buffer(module, place.key):
            return False  # A cache. Another rank's copy of it is still compared.
        return (identity, version) != (id(buffer), internals.version(buffer)) or bool(
            sample and sample.on_host() != now
        )
