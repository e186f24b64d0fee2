"""A channel between two ranks' host memory, over gloo."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor
    from torch._C._distributed_c10d import Store, Work

    from stageloom.core._channel import Channel, Transfer

# A gloo wait that expires closes the link for good, so none may expire.
_FOREVER = timedelta(days=3650)
_DATA, _NEVER_SENT = 0, 1
# A message up to this size crosses in one piece, so a closing link cannot cut it in two.
_WHOLE_BYTES = 8192
# Once the link has closed, a wait that can return does so at once. This allows for a busy machine.
_GRACE_SECONDS = 1.0


def open_host_channel(
    store: Store, *, sending: bool, timeout: float, allocate: Callable[[int], Tensor] | None = None
) -> Channel:
    """Like `Backend.open_channel`, for tensors in host memory. `allocate(size)` makes the receive buffers."""
    import torch
    import torch.distributed as dist

    def empty(size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=host)

    host = torch.device("cpu")
    rank = 0 if sending else 1
    group = dist.ProcessGroupGloo(store, rank, 2, timedelta(seconds=min(timeout, _FOREVER.total_seconds())))
    return _HostChannel(group, 1 - rank, allocate or empty, empty(1))


class _HostChannel:
    """One way between two ranks."""

    posts_early = True

    def __init__(self, group: Any, peer: int, allocate: Callable[[int], Tensor], scratch: Tensor) -> None:
        self._group = group
        self._peer = peer
        self._allocate = allocate
        self._waiter = _Waiter(lambda: group.recv([scratch], peer, _NEVER_SENT))
        self._close = weakref.finalize(self, self._waiter.close)

    def send(self, data: Tensor) -> Transfer:
        return self._follow(self._group.send([data], self._peer, _DATA), data.numel())

    def receive(self, size: int) -> tuple[Tensor, Transfer]:
        data = self._allocate(size)
        return data, self._follow(self._group.recv([data], self._peer, _DATA), size)

    def close(self) -> None:
        self._close()

    def _follow(self, work: Work, size: int) -> Transfer:
        if size <= _WHOLE_BYTES and not self._waiter.pending:
            return _Direct(self, work)
        return _Delegated(self, self._waiter.add(work))


class _Direct:
    """A transfer that its caller waits for."""

    __slots__ = ("_channel", "_work")

    def __init__(self, channel: _HostChannel, work: Work) -> None:
        self._channel = channel  # Dropping it would close the link.
        self._work: Work | None = work

    def finish(self) -> None:
        # The work holds the tensor, and a second wait on it would hang.
        work, self._work = self._work, None
        if work is not None:
            work.wait(_FOREVER)

    def acquire(self) -> None:
        """The host has no streams."""


class _Delegated:
    """A transfer that another thread waits for."""

    __slots__ = ("_channel", "_outcome")

    def __init__(self, channel: _HostChannel, outcome: SimpleQueue[str]) -> None:
        self._channel = channel
        self._outcome: SimpleQueue[str] | None = outcome

    def finish(self) -> None:
        outcome, self._outcome = self._outcome, None
        if outcome is not None and (failure := outcome.get()):
            raise RuntimeError(failure)

    def acquire(self) -> None:
        """The host has no streams."""


class _Waiter:
    """Waits for large messages on a thread that can be abandoned.

    When a link closes, gloo wakes the waits on messages that have not begun to move, but never the wait on one that
    is half sent or half received. So a second thread waits for a message that never begins, and fails the rest.
    """

    def __init__(self, post_unmatched: Callable[[], Work]) -> None:
        self.pending: deque[SimpleQueue[str]] = deque()
        self._post_unmatched = post_unmatched
        self._works: SimpleQueue[tuple[Work, SimpleQueue[str]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def add(self, work: Work) -> SimpleQueue[str]:
        """A queue that gets the empty string when the work is done, or why it never will be."""
        outcome: SimpleQueue[str] = SimpleQueue()
        with self._lock:
            if self._closed:
                raise RuntimeError("the channel is closed")
            self.pending.append(outcome)
            self._works.put((work, outcome))
            if not self._threads:
                for target in (self._wait_in_order, self._watch):
                    thread = threading.Thread(target=target, name="stageloom-channel", daemon=True)
                    thread.start()
                    self._threads.append(thread)
        return outcome

    def close(self) -> None:
        # gloo's abort() does nothing, but an expired wait closes the socket, which both ends notice.
        with suppress(RuntimeError):
            self._post_unmatched().wait(timedelta(milliseconds=1))
        # A thread that came out of gloo while Python was exiting would abort the process.
        if self._threads and threading.current_thread() not in self._threads:
            self._threads[-1].join(2 * _GRACE_SECONDS)

    def _wait_in_order(self) -> None:
        while item := self._works.get():
            outcome, failure = item[1], ""
            try:
                item[0].wait(_FOREVER)
            except RuntimeError as error:
                failure = str(error)
            del item  # The work holds the tensor.
            self.pending.popleft()
            outcome.put(failure)

    def _watch(self) -> None:
        with suppress(RuntimeError):
            self._post_unmatched().wait(_FOREVER)
        with self._lock:
            self._closed = True
            self._works.put(None)
        self._threads[0].join(_GRACE_SECONDS)
        for outcome in self.pending.copy():
            outcome.put("the connection closed in the middle of a message")
