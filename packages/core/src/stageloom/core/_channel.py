"""The link over which two ranks pass tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Transfer(Protocol):
    """A message in flight."""

    def finish(self) -> None:
        """Block until the host has nothing more to do for it. Afterwards the caller may drop its tensor.

        Called once, on the main thread, but on a helper thread for the sends of a channel that `posts_early`. A send
        that is over when it returns may say so with an attribute `finished = True`, and is then not waited for.
        """

    def acquire(self) -> None:
        """After `finish`, make the calling thread's stream wait for the message. Never blocks the host."""


class Channel(Protocol):
    """A one-way link between two ranks. Messages have no tags, match in order, and must agree in size.

    Tensors are contiguous `uint8` on the backend's device. Neither call blocks, and both come from the main thread.
    Transfers are finished in the order in which they began. They never time out, since the executor reports stalls.
    """

    @property
    def posts_early(self) -> bool:
        """Whether a receive may wait for long at no cost, as on the host.

        If not, messages run on a stream, `finish` returns at once, and all ranks make their calls in one order.
        """

    def send(self, data: Tensor) -> Transfer:
        """Send `data` once the work queued on the calling thread's stream has written it."""

    def receive(self, size: int) -> tuple[Tensor, Transfer]:
        """Allocate `size` bytes and receive into them."""

    def close(self) -> None:
        """Drop the link, from any thread. A `finish` that is blocked at either end raises.

        It need not wait for messages: the executor closes a channel only when nothing is in flight, or after a fault.
        """
