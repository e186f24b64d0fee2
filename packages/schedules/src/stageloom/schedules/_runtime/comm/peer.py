"""Messages to and from one other rank: a header on the connection, and the tensors on the backend's channels."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stageloom.core.devices import Channel, Transfer
from stageloom.schedules._runtime.comm import payload
from stageloom.schedules._runtime.comm.connection import Connection
from stageloom.schedules._runtime.comm.payload import Message

#: A host tensor up to this size travels in the header, and never visits a device.
INLINE_BYTES = 64 * 1024
TAG, HEADER = range(2)


class Arrival(NamedTuple):
    """A message whose receives have been posted."""

    form: Any
    layouts: list[payload.Layout]
    parts: list[Tensor | bytes]
    transfers: list[Transfer]
    #: How many receives from its sender came before these.
    earlier: int

    def unpack(self, device: torch.device) -> Message:
        return Message(
            self.form, [payload.restore(*each, device) for each in zip(self.layouts, self.parts, strict=True)]
        )


class Peer:
    """Another rank. It has channels only if it is a pipeline neighbour, or holds a weight that is tied to one here."""

    outgoing: Channel
    incoming: Channel

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        #: What it has said it is doing, each with its part of a gather.
        self.tags: deque[tuple[str, Any]] = deque()
        #: How many receives the program has come to that are not posted yet, for want of their headers.
        self.due = 0
        self.arrivals: dict[Hashable, Arrival] = {}
        self._headers: deque[tuple[Hashable, Any, list[payload.Layout], list[bytes | None]]] = deque()
        self._unfinished: deque[Transfer] = deque()
        self._finished = 0
        self._finisher = ThreadPoolExecutor(1, thread_name_prefix="stageloom-send")
        self._finishing: Future[None] | None = None
        self._last_send: Transfer | None = None

    def read(self) -> None:
        for kind, content in self.connection.read():
            (self._headers if kind == HEADER else self.tags).append(content)

    def encode(self, key: Hashable, message: Message, device: torch.device) -> tuple[object, list[Tensor]]:
        """The header, and what has to go by the channel."""
        layouts, parts = [], []
        inline: list[bytes | None] = []
        for layout, tensor in map(payload.dense, message.tensors):
            layouts.append(layout)
            if tensor.nbytes > (INLINE_BYTES if tensor.is_cpu else 0):
                inline.append(None)
                parts.append(payload.device_bytes(tensor, device))
            else:
                inline.append(payload.host_bytes(tensor))
        return (HEADER, (key, message.form, layouts, inline)), parts

    def send(self, parts: list[Tensor]) -> None:
        for part in parts:
            self._last_send = transfer = self.outgoing.send(part)
            if not self.outgoing.posts_early:
                transfer.finish()
            elif getattr(transfer, "finished", False) is not True:  # A backend may use the name for an event.
                self._finishing = self._finisher.submit(self._finish, transfer, part)

    def post_receives(self) -> None:
        while self.due and self._headers:
            key, form, layouts, inline = self._headers.popleft()
            arrival = Arrival(form, layouts, [], [], self._finished + len(self._unfinished))
            data: Tensor | bytes | None
            for layout, data in zip(layouts, inline, strict=True):
                if data is None:
                    data, transfer = self.incoming.receive(payload.size_of(layout))
                    arrival.transfers.append(transfer)
                arrival.parts.append(data)
            self._unfinished += arrival.transfers
            self.arrivals[key] = arrival
            self.due -= 1

    def finish_receives(self, through: Arrival | None = None) -> None:
        """In the order of their posting, which need not be that of their use."""
        while self._unfinished and (through is None or self._finished < through.earlier + len(through.transfers)):
            self._finished += 1
            self._unfinished.popleft().finish()

    def finish_sends(self) -> None:
        """Afterwards, what was sent may be overwritten."""
        finishing, last, self._finishing, self._last_send = self._finishing, self._last_send, None, None
        if finishing:
            finishing.result()
        if last:
            last.acquire()

    def close(self) -> None:
        """After its channels."""
        self.connection.close()
        self._finisher.shutdown()
        self.arrivals.clear()
        self._unfinished.clear()

    def _finish(self, transfer: Transfer, _kept: Tensor) -> None:
        try:
            transfer.finish()
        except BaseException:
            self.outgoing.close()  # Or the peer would wait for this message, and take the next one for it.
            raise
