"""Messages along a rank's pipeline, small gathers along any axis, and waits that faults end."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

from torch.distributed import PrefixStore, Store

from stageloom.core import Backend, StageloomError
from stageloom.core.devices import Channel
from stageloom.schedules._runtime.comm import connection
from stageloom.schedules._runtime.comm.monitor import GRACE_SECONDS, FaultMonitor, RankUsageError, call_at_once
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.comm.peer import TAG, Peer
from stageloom.schedules._runtime.comm.topology import in_rounds, tree, tree_and_ring
from stageloom.schedules._runtime.parallel_dims import AXES, PIPELINE, Axis, ParallelDims

T = TypeVar("T")
_TICK_SECONDS = 0.05


class Communicator:
    """One rank's P2P communicator, for the main thread alone.

    `rank`, `ranks` and the ranks that methods take count along this rank's pipeline. Every rank must make its sends
    and `post_receive`s in one order, as if each pair of them were a meeting.
    """

    def __init__(self, store: Store, dims: ParallelDims, backend: Backend, timeout: float, *, local: bool) -> None:
        self.rank, self.ranks = dims.index(PIPELINE), dims.size(PIPELINE)
        self.dims, self.timeout = dims, timeout
        #: Called after a fault, to free whatever still waits for this rank or in it.
        self.on_failure: list[Callable[[], None]] = []
        self.backend, self._store, self._device, self._local = backend, store, backend.device, local
        self._own, self._pipeline_ranks, self._process = dims.own, dims.group_ranks[PIPELINE], os.getpid()
        self._trees = {axis: tree(ranks, dims.own) for axis, ranks in dims.group_ranks.items() if len(ranks) > 1}
        self._channels: list[Channel] = []
        self._pairs: set[tuple[int, int]] = set()
        self._unchecked: dict[int, str] = {}
        self._closed: str | None = None
        self._connects = count()
        self._peers: dict[int, Peer] = {}
        self._add_peers({rank for parent, children in self._trees.values() for rank in (parent, *children)})
        neighbours = self._dial(tree_and_ring(dims.everyone, dims.own) if self._peers else set())
        self._monitor = FaultMonitor(dims.own, neighbours, timeout, self._abort)
        self.activity = self._monitor.activity

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Open channels both ways between these ranks. Every rank passes the same pairs."""
        wanted = {(min(a, b), max(a, b)) for a, b in pairs if a != b} - self._pairs
        self._pairs |= wanted
        self.gather(f"connecting ranks {sorted(wanted)}", None)
        own = [(self._pipeline_ranks[a], self._pipeline_ranks[b]) for a, b in in_rounds(wanted) if self.rank in (a, b)]
        self._add_peers({rank for pair in own for rank in pair} - {self._own})
        # Opening blocks until the other end does it too, so all ranks keep one order. They close in it as well.
        for source, target in (ends for a, b in own for ends in ((a, b), (b, a))):
            store, sending = PrefixStore(f"channel/{source}-{target}", self._store), source == self._own
            # Nothing can end a wait inside the library, so none begins unless the other end is about to join it.
            other, tag = target if sending else source, f"opening the channel from rank {source} to rank {target}"
            self._tell(other, tag, None)
            self._take_tag(other, tag)
            self.poll()
            with self.waiting():
                self._channels.append(self.backend.open_channel(store, sending=sending, timeout=self.timeout))
            if sending:
                self._peers[target].outgoing = self._channels[-1]
            else:
                self._peers[source].incoming = self._channels[-1]

    def announce(self, tag: str, others: Iterable[int]) -> None:
        """Say what this rank is starting. A peer's answer is checked before any of its messages is used."""
        # Along the tree too, where a rank that is in a gather instead looks for it.
        parent, children = self._trees.get(PIPELINE, (self._own, ()))
        for rank in {parent, *children, *(self._pipeline_ranks[other] for other in others)} - {self._own}:
            self._tell(rank, tag, None)
            self._unchecked[rank] = tag
        self._check_tags()

    def send(self, target: int, key: Hashable, message: Message) -> None:
        peer = self._peers[rank := self._pipeline_ranks[target]]
        header, parts = peer.encode(key, message, self._device)
        if on_stream := parts and not peer.outgoing.posts_early:
            # A device's send may hold up this thread until its receive is posted. That takes the header, and a peer
            # that has not left since the last step.
            if rank in self._unchecked:
                self._take_tag(rank, self._unchecked.pop(rank))
            self._send_header(peer, header)
            self.activity.transfers_queued = True
        if parts:
            with self.waiting():
                peer.send(parts)
        if not on_stream:  # Last, so that the peer wakes once and finds everything.
            self._send_header(peer, header)

    def post_receive(self, source: int) -> None:
        """For the next message from `source`. A device's receive is posted now, and a host's once its header is in."""
        peer = self._peers[rank := self._pipeline_ranks[source]]
        peer.due += 1
        self._advance(peer)
        if not peer.incoming.posts_early:
            self.activity.transfers_queued = True
            self._wait(rank, lambda: not peer.due)
            with self.waiting():
                peer.finish_receives()
        elif peer.due:
            peer.read()
            self._advance(peer)

    def receive(self, source: int, key: Hashable) -> Message:
        peer = self._peers[rank := self._pipeline_ranks[source]]
        self._wait(rank, lambda: key in peer.arrivals)
        arrival = peer.arrivals.pop(key)
        if arrival.transfers:
            with self.waiting():
                peer.finish_receives(arrival)
            for transfer in arrival.transfers:
                transfer.acquire()
        return arrival.unpack(self._device)

    def drain(self) -> None:
        """Wait for all that is in flight, on the device too. No later fault can then spoil what has been computed."""
        if self._peers:
            self._await_tags()
            with self.waiting():
                for peer in self._peers.values():
                    peer.finish_sends()
            mark = self.backend.mark()
            mark.seconds_since(mark)
            self.activity.transfers_queued = False
            self.poll()

    def gather(self, tag: str, value: T, axis: Axis = PIPELINE, *, only_for: int | None = None) -> list[T]:
        """A small picklable value from each rank along the axis, in their order. It goes up a tree and down again.

        `only_for` is the number, in the mesh, of the one rank that needs the values. The rest may get None.
        """
        if axis not in self._trees:
            return [value]
        (parent, children), ranks = self._trees[axis], self.dims.group_ranks[axis]
        known = {self._own: pickle.dumps(value if only_for is None or only_for in ranks else None)}

        def pass_on(rank: int, part: dict[int, bytes]) -> None:
            self._tell(rank, tag, dict.fromkeys(part, pickle.dumps(None)) if only_for in part else part)

        self._await_tags()
        below = {child: self._take_tag(child, tag) for child in children}
        for part in below.values():
            known |= part
        pass_on(parent, known)
        known |= self._take_tag(parent, tag)
        for child, part in below.items():
            pass_on(child, {rank: data for rank, data in known.items() if rank not in part})
        for rank in (parent, *children):  # This process may end as soon as it returns.
            self._wait(rank, lambda rank=rank: not self._peers[rank].connection.backlog)  # type: ignore[misc]
        return [value if rank == self._own else pickle.loads(known[rank]) for rank in ranks]

    def gather_all(self, tag: str, value: T) -> list[T]:
        """From every rank of the mesh, in the order of their numbers."""
        return list(self.gather_across(tag, value, AXES).values())

    def gather_across(self, tag: str, value: T, axes: Iterable[Axis]) -> dict[int, T]:
        """From the ranks that differ from this one only along these axes, by their numbers and in that order."""
        known = {self._own: value}
        for axis in axes:
            known = {rank: each for part in self.gather(tag, known, axis) for rank, each in part.items()}
        return {rank: known[rank] for rank in sorted(known)}

    def poll(self) -> None:
        """Note that this rank has moved on, and raise if another has failed."""
        self.activity.since = time.monotonic()
        if fault := self._monitor.fault:
            raise fault.error()

    def wait_for_collective(self, finished: Callable[[], bool]) -> None:
        """`finished` may block for a moment."""
        with self.waiting():
            while not finished():
                self._read(0)
                if fault := self._monitor.fault:
                    raise fault.error()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a library's call that needs other ranks. Its errors show only an address, so raise their cause."""
        self.activity.set_waiting(True)
        try:
            yield
        except RuntimeError as error:
            if self._peers and not isinstance(error, StageloomError) and not self.backend.is_out_of_memory(error):
                if "timed out" in str(error).lower():
                    self._monitor.report_timeout()
                self._raise_fault_within(2 * GRACE_SECONDS)
            raise
        finally:
            self.activity.set_waiting(False)

    @contextmanager
    def guarded(self, doing: str) -> Iterator[None]:
        """Whatever is raised inside reaches every other rank, and closes the communicator."""
        if self._closed:
            raise StageloomError(f"this Pipeline cannot be used: {self._closed}. Build a new one on every rank.")
        self.activity.doing, self.activity.since = doing, time.monotonic()
        try:
            try:
                yield
            finally:
                if self._monitor.released:  # What happened inside followed from the abort.
                    self.poll()
        except BaseException as error:
            self.fail(error)
            raise
        finally:
            self.activity.doing, self.activity.transfers_queued = None, False

    def fail(self, error: BaseException) -> None:
        """Tell every rank, and close. A lone rank has nothing in flight, and stays usable."""
        if not self._peers:
            return
        fault = self._monitor.report_error(error, out_of_memory=self.backend.is_out_of_memory(error))
        self._abort()
        self.close(fault.message)

    def close(self, reason: str = "it was closed") -> None:
        if os.getpid() != self._process:  # A forked child would cut its parent's connections.
            return
        self._closed = self._closed or reason
        self._monitor.close()
        channels, self._channels, peers, self._peers = self._channels, [], self._peers, {}
        for channel in channels:
            channel.close()
        for peer in peers.values():
            peer.close()

    def _abort(self) -> None:
        others, self.on_failure = self.on_failure, []
        call_at_once([*(channel.close for channel in self._channels), *others])

    def _dial(self, ranks: set[int]) -> dict[int, connection.Connection]:
        store = PrefixStore(f"connect/{next(self._connects)}", self._store)
        return connection.connect(store, self._own, ranks, local=self._local, timeout=self.timeout)

    def _add_peers(self, ranks: set[int]) -> None:
        self._peers |= {rank: Peer(each) for rank, each in self._dial(ranks - self._peers.keys()).items()}

    def _tell(self, rank: int, tag: str, value: object) -> None:
        self._peers[rank].connection.send((TAG, (tag, value)))

    def _send_header(self, peer: Peer, header: object) -> None:
        peer.connection.send(header)
        if peer.connection.backlog:
            self._monitor.flush_later(peer.connection)

    def _take_tag(self, rank: int, expected: str) -> Any:
        tags = self._peers[rank].tags
        # A rank that has finished this gather may fail or exit at once, and the rest can still finish theirs.
        self._wait(rank, tags.__len__, GRACE_SECONDS)
        tag, value = tags.popleft()
        if tag != expected:
            raise RankUsageError(
                f"the ranks disagree: rank {self._own} is at {expected}, but rank {rank} is at {tag}. "
                "Every rank must make the same calls, with the same arguments and microbatches.",
                rank,
            )
        return value

    def _check_tags(self) -> None:
        for rank in [rank for rank in self._unchecked if self._peers[rank].tags]:
            self._take_tag(rank, self._unchecked.pop(rank))

    def _await_tags(self) -> None:
        while self._unchecked:
            self._take_tag(*self._unchecked.popitem())

    def _advance(self, peer: Peer) -> None:
        if self._unchecked:
            self._check_tags()
        try:
            peer.post_receives()
        except RuntimeError:
            with self.waiting():
                raise

    def _read(self, seconds: float) -> None:
        live = {peer.connection.socket: peer for peer in self._peers.values() if not peer.connection.ended}
        ready = connection.wait_readable(live, [peer.connection for peer in live.values()], seconds)
        for each, peer in live.items():
            if each.fileno() in ready:
                peer.read()
                self._advance(peer)

    def _wait(self, rank: int, ready: Callable[[], object], grace: float = 0.0) -> None:
        if ready():
            return
        monitor = self._monitor
        self.activity.set_waiting(True)
        try:
            while not ready():
                if self._peers[rank].connection.ended:
                    self._raise_fault_within(GRACE_SECONDS)  # It may have left for another rank's fault.
                    monitor.report_lost(rank)
                    self.poll()
                if monitor.fault and time.monotonic() >= monitor.failed_at + grace:
                    raise monitor.fault.error()
                self._read(_TICK_SECONDS)
        finally:
            self.activity.set_waiting(False)

    def _raise_fault_within(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._monitor.fault and time.monotonic() < deadline:
            time.sleep(0.005)
        self.poll()
