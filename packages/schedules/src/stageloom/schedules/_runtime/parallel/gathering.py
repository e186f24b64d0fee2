"""ZeRO-3 along a schedule: a block's weights are gathered around each use, and its gradients reduced as they are made.

The collectives follow from the rank's program alone, which all replicas share. One that lacks a microbatch passes
through that microbatch's uses without computing.

An F, a B and an I gather each of their blocks, and an R those that it rebuilds. A W gathers only a block whose products
may read a weight, as those of a user's operators may. Neighbouring uses share a gather. A B reduces every gradient, an
I those that it has not left for the W, and a W the rest.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from torch.autograd.graph import Node

from stageloom.core import UsageError
from stageloom.schedules._plan.operations import B, F, I, Op, R, W
from stageloom.schedules._plan.schedule import Stage
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel.buckets import ShardedBucket
from stageloom.schedules._runtime.parallel.weights import Weight
from stageloom.schedules._runtime.parallel_dims import DATA
from stageloom.schedules._runtime.stage.gradients import unshare_new_gradients
from stageloom.schedules._runtime.stage.wgrad_store import Product, may_read
from stageloom.schedules._runtime.utils import absent, internals


@dataclass
class _Use:
    """One block's part in one operation."""

    op: Op
    block: int
    buckets: Sequence[ShardedBucket]
    #: Whether it needs the weights. A W learns that from its I.
    reads: bool = True
    #: For a W, the names of the weights whose gradients it reduces.
    due: set[str] = field(default_factory=set)
    #: For an I, the identities of the weights that it has left products for, and whether those may read a weight.
    left: set[int] = field(default_factory=set)
    left_reads: bool = False

    @property
    def weights(self) -> list[Weight]:
        return [weight for bucket in self.buckets for weight in bucket.weights]


class Gatherer:
    """Holds the weights of the block that runs, fetches the next one's, and reduces the last one's gradients."""

    def __init__(self, buckets: Mapping[int, Sequence[ShardedBucket]], comm: Communicator) -> None:
        """`buckets` has each block's."""
        self._buckets, self._comm = buckets, comm
        self._uses: deque[_Use] = deque()
        self._deferred: dict[tuple[int, int], _Use] = {}
        self._current: _Use | None = None
        self._reducing: list[ShardedBucket] = []
        self._young = ExitStack()
        #: Autograd's count of nodes as the program began.
        self._began = 0

    @contextmanager
    def following(self, operations: Iterable[tuple[Op, int, Sequence[int]]], stages: Sequence[Stage]) -> Iterator[None]:
        """Around a program. Each operation comes with its number of checkpointed blocks, and its savings."""
        for op, checkpointed, savings in operations:
            blocks = list(range(stages[op.stage].start, stages[op.stage].stop))
            if op.kind is R:
                blocks = [block for at, block in enumerate(blocks) if at < checkpointed or (savings and savings[at])]
            for block in blocks if op.kind in (F, R) else reversed(blocks):
                self._uses.append(_Use(op, block, self._buckets.get(block, ())))
                if op.kind is W:
                    self._deferred[block, op.microbatch] = self._uses[-1]
        self._began = internals.next_node_number()
        with self._young:
            yield
        self._finish_reductions()
        for bucket in dict.fromkeys(bucket for buckets in self._buckets.values() for bucket in buckets):
            if changed := bucket.changed():
                raise UsageError(
                    f"a block writes to {changed[0]} while it runs. With shard='weights' that is a copy, and the write "
                    "would be lost. Change the weight between steps, or use shard='optimizer'."
                )

    def enter(self, block: int) -> None:
        """The present operation comes to this block."""
        while self._current is None or self._current.block != block:
            self._advance()

    def check_graph(self, roots: Sequence[Node | None], since: int) -> None:
        own = set(internals.nodes_since(roots, since))
        reached = [*roots, *(child for node in own for child, _ in node.next_functions)]
        absent.check_saved(internals.nodes_since((node for node in reached if node not in own), self._began))

    def defer(self, products: Sequence[Product]) -> None:
        """The block's I has left these for its W."""
        use = self._current
        assert use
        with internals.plain_tensors():
            storages = {id(weight.local.untyped_storage()) for weight in use.weights}
        use.left = {id(product.weight) for product in products}
        use.left_reads = any(may_read(product, storages) for product in products)

    def pass_through(self, op: Op) -> None:
        """Come to each of the operation's blocks that it has not come to itself."""
        while self._uses and self._uses[0].op == op:
            self._advance()

    def _advance(self) -> None:
        self.leave()
        use = self._current = self._uses.popleft()
        needed = use.buckets if use.reads else ()
        for bucket in needed:
            bucket.start_gather()
        for bucket in needed:
            bucket.finish_gather()
        for bucket in self._next_needed():
            bucket.start_gather()
        if needed:
            self._young.enter_context(absent.keeping_young())

    def _next_needed(self) -> Sequence[ShardedBucket]:
        return next((use.buckets for use in self._uses if use.reads and use.buckets), ())

    def leave(self) -> None:
        """Finish with the present block."""
        use, self._current = self._current, None
        if use is None or not use.buckets:
            return
        with internals.plain_tensors():
            storages = {id(weight.local.untyped_storage()): weight for weight in use.weights}
            for view in absent.young_views(storages) if use.reads else ():
                storages[id(view.untyped_storage())].note_view(view)
            self._young.close()
            if use.op.kind in (I, B):
                unshare_new_gradients(weight.local for weight in use.weights)
            due = self._due(use)
            kept = self._next_needed()
            for bucket in use.buckets:
                bucket.put_away(keep=bucket in kept)
            self._finish_reductions()
            # The next use may add to the same gradients.
            adding = self._uses[0].buckets if self._uses and self._uses[0].op.kind not in (F, R) else ()
            for bucket in use.buckets:
                bucket.due |= due
                if bucket.due and bucket not in adding:
                    bucket.start_reduce()
                    self._reducing.append(bucket)

    def _due(self, use: _Use) -> set[str]:
        """The weights whose gradients are to be reduced after it, the same on every replica."""
        weights = use.weights
        if use.op.kind is not I:
            return {weight.name for weight in weights} if use.op.kind is B else use.due
        # Which gradients autograd has made itself, and what waits for the W, may depend on the data.
        made = [weight for weight in weights if weight.local.grad is not None]
        now = {weight.name for weight in made if weight.local.dim() > 1}
        later = {w.name for w in weights if id(w.local) in use.left} | ({weight.name for weight in made} - now)
        own = now, later, use.left_reads
        nows, laters, reads = zip(*self._comm.gather(f"block {use.block} in {use.op}", own, DATA), strict=True)
        rest = self._deferred.pop((use.block, use.op.microbatch))
        rest.due, rest.reads = set().union(*laters), any(reads)
        return set().union(*nows)

    def _finish_reductions(self) -> None:
        while self._reducing:
            self._reducing.pop(0).add_reduced()
