"""The `StageRunner` for a run of blocks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from stageloom.core import AuxiliaryTerm, UsageError, collect_auxiliary
from stageloom.schedules._runtime.checks import microbatch_aliases
from stageloom.schedules._runtime.checks.microbatch_aliases import AliasedOutput
from stageloom.schedules._runtime.checks.microbatches import OutputWithMicrobatch, WriteWatch
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.stage import boundary, recomputation
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.boundary import StageInput
from stageloom.schedules._runtime.stage.context import StepContext
from stageloom.schedules._runtime.stage.early_stop import Tail
from stageloom.schedules._runtime.stage.gradients import unshare_new_gradients
from stageloom.schedules._runtime.stage.savings import Freed, Offer
from stageloom.schedules._runtime.stage.wgrad_store import Product, count_rows, rows_worth_intercepting
from stageloom.schedules._runtime.utils import internals, pytree

_NO_SAVINGS: Mapping[Block, int] = {}
_OTHER_RESULT = (
    "block {} gave another result when it was recomputed, so its gradient would be wrong. Keep what its "
    "forward changes in a registered buffer and draw from torch's default generator, or turn recomputation off."
)
_OTHER_BITS = (
    "a tensor that block {} freed to save memory came back with other values, so its gradient would be wrong. "
    "Something writes to an activation or a weight where autograd cannot see it, as through .data. Write to a clone, "
    'or set recompute to "full" or "none".'
)


class BlockWeights(Protocol):
    """Makes sharded weights whole for one block at a time."""

    def enter(self, block: int) -> None:
        """The present operation comes to this block, and has finished with the one before."""

    def check_graph(self, roots: Sequence[Node | None], since: int) -> None:
        """The block's forward has made the nodes from number `since` on. Any other must need no freed weight."""

    def defer(self, products: Sequence[Product]) -> None:
        """The block's I has left these for its W."""


@dataclass
class _Graph:
    """Consecutive blocks that ran for one microbatch, ready for their backward."""

    first: int
    stage_input: StageInput
    edges: list[GradientEdge]
    losses: list[tuple[Tensor, AuxiliaryTerm]]
    #: The numbers of its return trips between expert ranks.
    returns: range


@dataclass
class _Checkpointed:
    """A block that ran for one microbatch and kept only what it needs to run again."""

    block: Block
    message: Message | None
    microbatch: recomputation.KeptMicrobatch | None
    state: recomputation.BlockState
    signature: object
    fingerprint: Tensor | None
    #: The number of the product that a recomputation can leave out, or 0.
    unread: int


class BlockStage:
    """A run of the user's blocks. `loss_fn` counts as part of the model's last block."""

    def __init__(
        self,
        blocks: Sequence[Block],
        context: StepContext,
        enter: Callable[[], None] = lambda: None,
        weights: BlockWeights | None = None,
    ) -> None:
        """`enter` is called before each operation. Without `weights`, they are always whole."""
        self._blocks, self._enter, self._weights = blocks, enter, weights
        self._context = context
        self._parameters = [parameter for block in blocks for parameter in block.parameters]
        self._without_gradient: list[Tensor] = [p for p in self._parameters if p.requires_grad and p.grad is None]
        self._buffers = [slots for block in blocks for slots in block.buffer_slots]
        self._enough_rows = rows_worth_intercepting(self._parameters, autocast=context.autocast)
        self._intercepted: dict[int, bool] = {}
        self._waiting: dict[int, list[_Checkpointed | _Graph]] = {}
        # Among a microbatch's products, a block's index marks where it and the blocks after it are done.
        self._deferred: dict[int, list[Product | int]] = {}
        self._unfinished = context.size
        # The weights whose gradients only products add to, by their identities. None until an I has shown which.
        self._only_deferred: set[int] | None = set()
        self._states: dict[int, recomputation.BlockState] = {}
        self._freed: dict[int, list[tuple[int, Freed]]] = {}
        # Read when the stage finishes, so that the device is not waited for.
        self._diverged: dict[tuple[str, int], Tensor] = {}

    def forward(
        self, microbatch: int, message: Message | None, checkpointed: int, *, defer: bool, savings: Sequence[int] = ()
    ) -> Message | None:
        self._enter()
        counts = dict(zip(self._blocks, savings, strict=True)) if savings else _NO_SAVINGS
        inputs = message.tensors if message else self._context.microbatch_tensors(microbatch)
        self._intercepted[microbatch] = intercepted = defer or count_rows(inputs) >= self._enough_rows
        self._context.interceptor.switch(intercepted)
        del inputs
        if defer:
            self._deferred[microbatch] = []
        parts: list[_Checkpointed | _Graph] = []
        for block in self._blocks[:checkpointed]:
            message = self._without_weights(self._checkpoint(block, microbatch, message, parts), block)
        for blocks in self._runs(microbatch, checkpointed):
            message, graph = self._run(blocks, microbatch, message, counts)
            message = self._without_weights(message, blocks[-1])
            parts.append(graph)
        if self._context.training:
            self._waiting[microbatch] = parts
        return self._without_buffers(message) if message and any(self._buffers) else message

    def _runs(self, microbatch: int, checkpointed: int) -> list[Sequence[Block]]:
        """The last microbatch has a graph for each bucket, which can then travel while the rest are worked out.

        Where weights are sharded, every block has its own.
        """
        blocks, cuts = self._blocks[checkpointed:], self._context.gradients.cuts
        if self._weights:
            return [[block] for block in blocks]
        if not blocks or not cuts or microbatch != self._context.size - 1:
            return [blocks] if blocks else []
        starts = [at for at, block in enumerate(blocks) if not at or block.index in cuts]
        return [blocks[start:stop] for start, stop in pairwise([*starts, len(blocks)])]

    def _use(self, block: int) -> None:
        if self._weights:
            self._weights.enter(block)

    def _done_from(self, first: int) -> None:
        if self._unfinished == 1:
            with internals.plain_tensors():
                self._context.gradients.blocks_done(block.index for block in self._blocks if block.index >= first)

    def recompute(self, microbatch: int) -> None:
        self._enter()
        self._context.interceptor.switch(self._intercepted[microbatch])
        parts = self._waiting[microbatch]
        for at, part in enumerate(parts):
            if isinstance(part, _Checkpointed):
                parts[at] = self._recompute(part, microbatch)
        for block, freed in self._freed.pop(microbatch, ()):
            self._use(block)
            freed.rebuild()

    def backward(self, microbatch: int, gradient: Message | None) -> Message:
        self._enter()
        context = self._context
        gradients: list[Tensor | None] = []
        if gradient is not None:
            gradients, count = boundary.unpack_gradients(gradient)
            if count is not None:
                context.accumulator.main_counts[microbatch] = count
        context.interceptor.switch(self._intercepted.pop(microbatch))
        products = self._deferred.get(microbatch)
        receiver = context.wgrad_store.add if products is None else products.append
        before = self._gradient_versions() if self._only_deferred is None and products is not None else None
        parts = self._waiting.pop(microbatch)
        self._freed.pop(microbatch, None)  # The graph rebuilds each block's as it gets there.
        while parts:
            part = parts.pop()
            graph = self._recompute(part, microbatch) if isinstance(part, _Checkpointed) else part
            del part
            self._use(graph.first)
            known = len(products or ())
            pairs: list[tuple[Tensor | GradientEdge, Tensor]]
            pairs = [(edge, g) for edge, g in zip(graph.edges, gradients, strict=True) if g is not None]
            pairs += [(total, context.loss_gradient(total, term, microbatch)) for total, term in graph.losses]
            if pairs or graph.returns:
                context.backward([edge for edge, _ in pairs], [g for _, g in pairs], receiver, graph.returns)
            if (unowned := context.gradients.found()) or self._without_gradient:
                with internals.plain_tensors():
                    unshare_new_gradients(unowned)
                    self._without_gradient = unshare_new_gradients(self._without_gradient)
            gradients, first = graph.stage_input.gradients, graph.first
            del graph, pairs
            if products is not None:
                if self._weights:
                    self._weights.defer([each for each in products[known:] if not isinstance(each, int)])
                products.append(first)
            elif parts:  # The first blocks wait until their gradient has been sent on.
                self._done_from(first)
        self._unfinished -= products is None
        if before is not None:
            self._only_deferred = {weight for weight, *_ in before & self._gradient_versions()}
        self._without_gradient += context.gradients.collect(self._parameters)
        return boundary.pack_gradients(gradients, context.accumulator.main_counts.get(microbatch))

    def _gradient_versions(self) -> set[tuple[int, int, int]]:
        with internals.plain_tensors():
            return {(id(p), id(p.grad), 0 if p.grad is None else internals.version(p.grad)) for p in self._parameters}

    def expect_early_weight_gradients(self) -> None:
        """Before the first operation, if `start_weight_gradients` will be called."""
        self._only_deferred = None

    def start_weight_gradients(self, microbatch: int, parts: int) -> None:
        """Inside another operation, run the first of so many parts of what the microbatch has left for its W.

        A weight that autograd adds to as well is passed over, since the terms of its sum would change places.
        """
        products, movable = self._deferred[microbatch], self._only_deferred or ()
        places = [at for at, each in enumerate(products) if not isinstance(each, int) and id(each.weight) in movable]
        with torch.no_grad(), self._context.without_autocast():
            for gone, at in enumerate(places[: -(-len(places) // parts)]):
                self._context.wgrad_store.add(cast(Product, products.pop(at - gone)))

    def weight_gradients(self, microbatch: int) -> None:
        self._enter()
        products = self._deferred.pop(microbatch)
        products.reverse()
        self._use(self._blocks[-1].index)
        with torch.no_grad(), self._context.without_autocast():
            while products:
                if isinstance(product := products.pop(), int):
                    self._done_from(product)
                    if products:
                        self._use(product - 1)
                else:
                    self._context.wgrad_store.add(product)
                del product
        self._unfinished -= 1

    def finish(self) -> None:
        if self._waiting or self._deferred:
            raise RuntimeError(f"microbatches {sorted({*self._waiting, *self._deferred})} were left unfinished")
        for (error, index), diverged in self._diverged.items():
            if diverged:
                raise UsageError(error.format(index))

    def offer(self, block: Block, microbatch: int, since: int) -> Offer:
        """For measuring a stage of one block: what the forward that has just run could have saved."""
        (graph,) = self._waiting[microbatch]
        assert isinstance(graph, _Graph)
        roots = [*(edge[:2] for edge in graph.edges), *((total.grad_fn, total.output_nr) for total, _ in graph.losses)]
        return Offer(block, roots, since, 0, sys.maxsize, self._context.backend.device)

    def _run(
        self,
        blocks: Sequence[Block],
        index: int,
        message: Message | None,
        savings: Mapping[Block, int],
        tail: Tail | None = None,
        recomputed: _Checkpointed | None = None,
    ) -> tuple[Message | None, _Graph]:
        context = self._context
        self._use(blocks[0].index)
        context.step.replaying = bool(recomputed) or context.is_filler(index)
        stage_input, earlier = StageInput(), context.returns()
        value = None if message is None else stage_input.join(message)
        value, written = value if type(value) is OutputWithMicrobatch else (value, None)
        value, parts = value if type(value) is AliasedOutput else (value, {})
        parts_watch = WriteWatch(list(parts.values())) if parts else None
        # One watch for them all, since a block may write to what an earlier one took out of the microbatch.
        source, watched, watch = None, None, None
        with collect_auxiliary() as terms:
            for block in blocks:
                reported, microbatch = len(terms), written
                if written is None and block.reads_microbatch:
                    kept = recomputed.microbatch if recomputed else None
                    own = kept.for_recomputation() if kept else context.microbatch(index)
                    if own is not source:
                        source, watched = own, microbatch_aliases.joined(own, parts)
                        watch = None if block.is_last else WriteWatch(watched)
                    microbatch = watched
                if recomputed:
                    with recomputed.state.restored():
                        value = self._call(block, index, value, microbatch, terms, 0, tail)
                elif context.is_filler(index):  # It must not count in a batch norm's statistics either.
                    with recomputation.BlockState(block.module).restored():
                        value = self._call(block, index, value, microbatch, terms, savings.get(block, 0), tail)
                else:
                    value = self._call(block, index, value, microbatch, terms, savings.get(block, 0), tail)
                    if len(terms) > reported:
                        own_terms = [*map(_copied, terms[reported:])] if self._weights else terms[reported:]
                        context.accumulator.record(index, block.index, own_terms)
        losses = [(t.total, t) for t in terms if isinstance(t.total, Tensor) and t.total.requires_grad]
        stage_input.check_writes()
        returns = range(earlier, context.returns())
        if blocks[-1].is_last and (context.loss_fn or not context.training):
            return None, _Graph(blocks[0].index, stage_input, [], losses, returns)
        if blocks[-1].is_last:
            output, edges = boundary.cut(value)
            return output, _Graph(blocks[0].index, stage_input, edges, losses, returns)
        if written is None and ((watch and watch.changed()) or (parts_watch and parts_watch.changed())):
            written = watched if watch else microbatch_aliases.joined(context.microbatch(index), parts)
        output, edges = boundary.cut(value if written is None else OutputWithMicrobatch(value, written))
        if written is None and (watch or parts):
            parts = microbatch_aliases.shared(
                microbatch_aliases.parts_of(watched) if watch else parts, value, output.tensors
            )
            output, edges = boundary.cut(AliasedOutput(value, parts)) if parts else (output, edges)
        return output, _Graph(blocks[0].index, stage_input, edges, losses, returns)

    def _call(
        self,
        block: Block,
        index: int,
        value: object,
        microbatch: object,
        terms: list[AuxiliaryTerm],
        savings: int,
        tail: Tail | None,
    ) -> object:
        context, store = self._context, self._context.wgrad_store
        after, reported = None, len(terms)
        store.saving, store.asked = bool(savings), False
        if context.check and not context.step.replaying:
            after = context.check(block, value, microbatch, context.loss_fn, context.precision(block))
        context.seed(index, block.index)
        since = internals.next_node_number() if savings or self._weights else 0
        size = sum(map(Tensor.numel, pytree.tensors_in(value if block.index else microbatch))) if savings else 0
        try:
            with tail.watching(store) if tail else nullcontext():
                value = block(microbatch if block.index == 0 else value, microbatch)
        except Exception as error:
            error.add_note(f"stageloom: {block.describe()}, on microbatch {index}")
            raise
        if block.is_last and context.outputs is not None:  # a copy, since loss_fn may write to it
            context.outputs[index] = boundary.cut(recomputation.clone_microbatch(value))[0]
        if block.is_last and context.loss_fn:
            terms.append(context.main_term(value, microbatch))
        if after:
            after([value, *(term.total for term in terms[reported:])])
        context.clear_casts()
        takes_savings = savings > store.asked
        if not takes_savings and not (self._weights and context.training):
            return value
        value = None if block.is_last and context.loss_fn else value
        totals = (term.total for term in terms[reported:] if isinstance(term.total, Tensor))
        outputs = [(each.grad_fn, each.output_nr) for each in (*pytree.flatten(value)[1], *totals)]
        if self._weights:
            self._weights.check_graph([node for node, _ in outputs], since)
        if takes_savings:
            offer = Offer(block, outputs, since, size, savings - store.asked, context.backend.device)
            freed = offer.take(partial(_note, self._diverged, (_OTHER_BITS, block.index)))
            self._freed.setdefault(index, []).append((block.index, freed))
        return value

    def _checkpoint(
        self, block: Block, index: int, message: Message | None, parts: list[_Checkpointed | _Graph]
    ) -> Message | None:
        """Run with a graph and discard it: only then do we learn which outputs want a gradient."""
        # A copy, because this block or a later one may write to its input.
        saved = message and Message(message.form, [tensor.clone() for tensor in message.tensors])
        kept = recomputation.KeptMicrobatch(self._context.microbatch(index)) if block.reads_microbatch else None
        state = self._states[block.index] = recomputation.BlockState(block.module, self._states.get(block.index))
        tail = None if block.is_last or block.products is None else Tail(block.products, skips=False)
        output, graph = self._run([block], index, message, _NO_SAVINGS, tail)
        # As in a frozen tower or a teacher, no backward will need anything of it.
        if graph.stage_input.is_only_handed_on(graph.edges) and not (graph.losses or block.experts):
            parts.append(graph)
            return output
        if kept:
            kept.after_forward()
        if tail and tail.is_unread:
            parts.append(_Checkpointed(block, saved, kept, state, *_evidence(output, graph, tail), tail.last))
            return output
        if tail:
            block.products = None if 0 < tail.products == tail.last else tail.products
        parts.append(_Checkpointed(block, saved, kept, state, *_evidence(output, graph, None), 0))
        return output

    def _recompute(self, part: _Checkpointed, index: int) -> _Graph:
        block, tail = part.block, Tail(part.unread, skips=True) if part.unread else None
        output, graph = self._run([block], index, part.message, _NO_SAVINGS, tail, part)
        signature, fingerprint = _evidence(output, graph, tail)
        if signature != part.signature:
            raise UsageError(_OTHER_RESULT.format(block.index))
        if fingerprint is not None and part.fingerprint is not None:
            diverged = recomputation.fingerprints_differ(part.fingerprint, fingerprint, self._context.precision(block))
            _note(self._diverged, (_OTHER_RESULT, block.index), diverged)
        return graph

    def _without_buffers(self, message: Message) -> Message:
        """The next forward may update a buffer before this message is read."""
        buffers = [b for slots in self._buffers for b in slots.values() if b is not None and not b.is_sparse]
        return _apart_from(message, buffers)

    def _without_weights(self, message: Message | None, block: Block) -> Message | None:
        """A sharded weight is about to lose its memory."""
        return _apart_from(message, block.parameters) if message and self._weights else message


def _copied(term: AuxiliaryTerm) -> AuxiliaryTerm:
    """It is read at the end of the step, and may be a view of a sharded weight."""
    total, count = pytree.map_tensors(lambda each: each.detach().clone(), (term.total, term.count))
    return replace(term, total=total, count=count)


def _apart_from(message: Message, tensors: Sequence[Tensor]) -> Message:
    with internals.plain_tensors():
        storages = {id(tensor.untyped_storage()) for tensor in tensors}
    return Message(message.form, [t.clone() if id(t.untyped_storage()) in storages else t for t in message.tensors])


def _evidence(output: Message | None, graph: _Graph, tail: Tail | None) -> tuple[object, Tensor | None]:
    """What two forwards must have in common exactly, and what nearly."""
    if output is None:
        return None, recomputation.fingerprint([total.detach() for total, _ in graph.losses[-1:]])
    if tail is None:
        return boundary.signature(output), recomputation.fingerprint(output.tensors)
    rest = recomputation.fingerprint(tail.unaffected(output.tensors))
    parts = tail.fingerprints + ([] if rest is None else [rest])
    return (boundary.signature(output), tail.trace, [*map(len, parts)]), torch.cat(parts) if parts else None


def _note(flags: dict[tuple[str, int], Tensor], key: tuple[str, int], flag: Tensor) -> None:
    flags[key] = flags[key] | flag if key in flags else flag
