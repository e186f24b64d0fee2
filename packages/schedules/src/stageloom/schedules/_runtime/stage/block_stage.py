"""The `StageRunner` for a run of blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from stageloom.core import AuxiliaryTerm, UsageError, collect_auxiliary
from stageloom.schedules._runtime.checks import microbatch_aliases
from stageloom.schedules._runtime.checks.microbatch_aliases import Handed
from stageloom.schedules._runtime.checks.microbatches import WriteWatch, Written
from stageloom.schedules._runtime.comm.payload import Packet
from stageloom.schedules._runtime.stage import boundary, recomputation
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.boundary import Inlet
from stageloom.schedules._runtime.stage.context import StepContext
from stageloom.schedules._runtime.stage.gradients import unshare_new
from stageloom.schedules._runtime.stage.losses import main_term
from stageloom.schedules._runtime.stage.wgrad_store import Product, count_rows, rows_worth_watching
from stageloom.schedules._runtime.utils import internals


@dataclass
class _Graph:
    """Consecutive blocks that ran for one microbatch, ready for their backward."""

    first: int
    inlet: Inlet
    edges: list[GradientEdge]
    losses: list[tuple[Tensor, AuxiliaryTerm]]


@dataclass
class _Dropped:
    """A block that ran for one microbatch and kept only what it needs to run again."""

    block: Block
    packet: Packet | None
    microbatch: recomputation.KeptMicrobatch | None
    state: recomputation.BlockState
    outline: object = None
    fingerprint: Tensor | None = None


class BlockStage:
    """A run of the user's blocks. `loss_fn` counts as part of the model's last block."""

    def __init__(self, blocks: Sequence[Block], context: StepContext, enter: Callable[[], None] = lambda: None) -> None:
        """`enter` is called before each operation."""
        self._blocks, self._enter = blocks, enter
        self._context = context
        self._parameters = [parameter for block in blocks for parameter in block.parameters]
        self._without_gradient: list[Tensor] = [p for p in self._parameters if p.requires_grad and p.grad is None]
        self._buffers = [slots for block in blocks for slots in block.buffer_slots]
        self._fleeting: list[Tensor] = list(self._parameters) if context.gradients.frees_weights else []
        self._enough_rows = rows_worth_watching(self._parameters, autocast=context.autocast)
        self._watched: dict[int, bool] = {}
        self._waiting: dict[int, list[_Dropped | _Graph]] = {}
        # Among a microbatch's products, a block's index marks where it and the blocks after it are done.
        self._deferred: dict[int, list[Product | int]] = {}
        self._unfinished = context.size
        self._states: dict[int, recomputation.BlockState] = {}
        self._diverged: dict[int, Tensor] = {}

    def forward(self, microbatch: int, packet: Packet | None, dropped: int, *, defer: bool) -> Packet | None:
        self._enter()
        inputs = packet.tensors if packet else self._context.microbatch_tensors(microbatch)
        self._watched[microbatch] = watched = defer or count_rows(inputs) >= self._enough_rows
        self._context.interceptor.watch(watched)
        del inputs
        if defer:
            self._deferred[microbatch] = []
        parts: list[_Dropped | _Graph] = []
        for block in self._blocks[:dropped]:
            packet = self._drop(block, microbatch, packet, parts)
        for blocks in self._runs(microbatch, dropped):
            packet, graph = self._run(blocks, microbatch, packet)
            parts.append(graph)
        if self._context.training:
            self._waiting[microbatch] = parts
        return self._without_buffers(packet) if packet and (self._fleeting or any(self._buffers)) else packet

    def _runs(self, microbatch: int, dropped: int) -> list[Sequence[Block]]:
        """The last microbatch has a graph for each bucket, which can then travel while the rest are worked out."""
        blocks, cuts = self._blocks[dropped:], self._context.gradients.cuts
        if not blocks or not cuts or microbatch != self._context.size - 1:
            return [blocks] if blocks else []
        starts = [at for at, block in enumerate(blocks) if not at or block.index in cuts]
        return [blocks[start:stop] for start, stop in pairwise([*starts, len(blocks)])]

    def _done_from(self, first: int) -> None:
        if self._unfinished == 1:
            with internals.plain_tensors():
                self._context.gradients.blocks_done(block.index for block in self._blocks if block.index >= first)

    def recompute(self, microbatch: int) -> None:
        self._enter()
        self._context.interceptor.watch(self._watched[microbatch])
        parts = self._waiting[microbatch]
        dropped = [part for part in parts if isinstance(part, _Dropped)]
        if dropped:
            parts[: len(dropped)] = [self._rebuild(dropped, microbatch)]

    def backward(self, microbatch: int, gradient: Packet | None) -> Packet:
        self._enter()
        context = self._context
        gradients: list[Tensor | None] = []
        if gradient is not None:
            gradients, count = boundary.unpack_gradients(gradient)
            if count is not None:
                context.ledger.main_counts[microbatch] = count
        context.interceptor.watch(self._watched.pop(microbatch))
        receiver = self._deferred[microbatch].append if microbatch in self._deferred else context.products.add
        parts = self._waiting.pop(microbatch)
        while parts:
            part = parts.pop()
            graph = self._rebuild([part], microbatch) if isinstance(part, _Dropped) else part
            del part
            pairs: list[tuple[Tensor | GradientEdge, Tensor]]
            pairs = [(edge, g) for edge, g in zip(graph.edges, gradients, strict=True) if g is not None]
            pairs += [(total, context.ledger.seed(total, term, microbatch)) for total, term in graph.losses]
            if pairs:
                context.backward([edge for edge, _ in pairs], [g for _, g in pairs], receiver)
            if (unowned := context.gradients.found()) or self._without_gradient:
                with internals.plain_tensors():
                    unshare_new(unowned)
                    self._without_gradient = unshare_new(self._without_gradient)
            gradients, first = graph.inlet.gradients, graph.first
            del graph, pairs
            if microbatch in self._deferred:
                self._deferred[microbatch].append(first)
            elif parts:  # The first blocks wait until their gradient has been sent on.
                self._done_from(first)
        self._unfinished -= microbatch not in self._deferred
        self._without_gradient += context.gradients.collect(self._parameters)
        return boundary.pack_gradients(gradients, context.ledger.main_counts.get(microbatch))

    def weight_gradients(self, microbatch: int) -> None:
        self._enter()
        products = self._deferred.pop(microbatch)
        products.reverse()
        with torch.no_grad(), self._context.without_autocast():
            while products:
                if isinstance(product := products.pop(), int):
                    self._done_from(product)
                else:
                    self._context.products.add(product)
                del product
        self._unfinished -= 1

    def finish(self) -> None:
        if self._waiting or self._deferred:
            raise RuntimeError(f"microbatches {sorted({*self._waiting, *self._deferred})} were left unfinished")
        for index, diverged in self._diverged.items():
            if diverged:
                raise _replay_error(index)

    def _run(
        self, blocks: Sequence[Block], index: int, packet: Packet | None, replays: Sequence[_Dropped] = ()
    ) -> tuple[Packet | None, _Graph]:
        context = self._context
        context.step.replaying = bool(replays)
        inlet = Inlet()
        value = None if packet is None else inlet.join(packet)
        value, written = value if type(value) is Written else (value, None)
        value, parts = value if type(value) is Handed else (value, {})
        parts_watch = WriteWatch(list(parts.values())) if parts else None
        # One watch for them all, since a block may write to what an earlier one took out of the microbatch.
        source, watched, watch = None, None, None
        with collect_auxiliary() as terms:
            for at, block in enumerate(blocks):
                reported, microbatch = len(terms), written
                if replays and written is None and block.reads_microbatch and watch and watch.changed():
                    written = microbatch = watched  # In a replay, each block would get a copy of its own.
                if written is None and block.reads_microbatch:
                    kept = replays[at].microbatch if replays else None
                    own = kept.for_replay() if kept else context.microbatch(index)
                    if own is not source:
                        source, watched = own, microbatch_aliases.joined(own, parts)
                        watch = None if block.is_last else WriteWatch(watched)
                    microbatch = watched
                if replays:
                    with replays[at].state.restored():
                        value = self._call(block, index, value, microbatch, terms)
                else:
                    value = self._call(block, index, value, microbatch, terms)
                    if len(terms) > reported:
                        context.ledger.record(index, block.index, terms[reported:])
        losses = [(t.total, t) for t in terms if isinstance(t.total, Tensor) and t.total.requires_grad]
        inlet.check_writes()
        context.clear_casts()
        if blocks[-1].is_last and (context.loss_fn or not context.training):
            return None, _Graph(blocks[0].index, inlet, [], losses)
        if blocks[-1].is_last:
            output, edges = boundary.cut(value)
            return output, _Graph(blocks[0].index, inlet, edges, losses)
        if written is None and ((watch and watch.changed()) or (parts_watch and parts_watch.changed())):
            written = watched if watch else microbatch_aliases.joined(context.microbatch(index), parts)
        output, edges = boundary.cut(value if written is None else Written(value, written))
        if written is None and (watch or parts):
            parts = microbatch_aliases.shared(
                microbatch_aliases.parts_of(watched) if watch else parts, value, output.tensors
            )
            output, edges = boundary.cut(Handed(value, parts)) if parts else (output, edges)
        return output, _Graph(blocks[0].index, inlet, edges, losses)

    def _call(self, block: Block, index: int, value: object, microbatch: object, terms: list[AuxiliaryTerm]) -> object:
        context = self._context
        after, reported = None, len(terms)
        if context.check and not context.step.replaying:
            after = context.check(block, value, microbatch, context.loss_fn, context.precision(block))
        context.seed(index, block.index)
        try:
            value = block(microbatch if block.index == 0 else value, microbatch)
        except Exception as error:
            error.add_note(f"stageloom: {block.describe()}, on microbatch {index}")
            raise
        if block.is_last and context.outputs is not None:  # a copy, since loss_fn may write to it
            context.outputs[index] = boundary.cut(recomputation.clone_microbatch(value))[0]
        if block.is_last and context.loss_fn:
            terms.append(main_term(context.loss_fn(value, microbatch), training=context.training))
        if after:
            after([value, *(term.total for term in terms[reported:])])
        return value

    def _drop(self, block: Block, index: int, packet: Packet | None, parts: list[_Dropped | _Graph]) -> Packet | None:
        """Run with a graph and discard it: only then do we learn which outputs want a gradient."""
        # A copy, because this block or a later one may write to its input.
        saved = packet and Packet(packet.form, [tensor.clone() for tensor in packet.tensors])
        kept = recomputation.KeptMicrobatch(self._context.microbatch(index)) if block.reads_microbatch else None
        state = self._states[block.index] = recomputation.BlockState(block.module, self._states.get(block.index))
        output, graph = self._run([block], index, packet)
        if kept:
            kept.after_forward()
        parts.append(_Dropped(block, saved, kept, state, output and boundary.outline(output), _mark(output, graph)))
        return output

    def _rebuild(self, dropped: Sequence[_Dropped], index: int) -> _Graph:
        for part in dropped[1:]:  # each gets its input from the one before
            part.packet = None
        output, graph = self._run([part.block for part in dropped], index, dropped[0].packet, dropped)
        last = dropped[-1]
        if (output and boundary.outline(output)) != last.outline:
            raise _replay_error(last.block.index)
        mark = _mark(output, graph)
        if mark is not None and last.fingerprint is not None:
            # Read when the stage finishes, so that the device is not waited for here.
            diverged = recomputation.differs(last.fingerprint, mark, self._context.precision(last.block))
            self._diverged[last.block.index] = self._diverged.get(last.block.index, diverged) | diverged
        return graph

    def _without_buffers(self, packet: Packet) -> Packet:
        """The next forward may update a buffer before this packet is read, and FSDP2 may free a weight."""
        buffers = [b for slots in self._buffers for b in slots.values() if b is not None and not b.is_sparse]
        with internals.plain_tensors():
            storages = {id(tensor.untyped_storage()) for tensor in (*buffers, *self._fleeting)}
        return Packet(packet.form, [t.clone() if id(t.untyped_storage()) in storages else t for t in packet.tensors])


def _mark(output: Packet | None, graph: _Graph) -> Tensor | None:
    if output is None:
        return recomputation.fingerprint([total.detach() for total, _ in graph.losses[-1:]])
    return recomputation.fingerprint([t for t in output.tensors if t.is_floating_point() and t.element_size() > 1])


def _replay_error(block: int) -> UsageError:
    return UsageError(
        f"block {block} gave another result when it was recomputed, so its gradient would be wrong. Keep what its "
        "forward changes in a registered buffer and draw from torch's default generator, or turn recomputation off."
    )
