"""The all-to-all token dispatcher: each row goes to the rank that holds its expert, and its result comes back."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from stageloom.core import UsageError, weight_products
from stageloom.core._internal import refuse_create_graph
from stageloom.core.devices import Groups
from stageloom.schedules._runtime.parallel.collectives import AxisGroup, Pending
from stageloom.schedules._runtime.stage.grouped import SORTED, combine, inverted, permute
from stageloom.schedules._runtime.stage.wgrad_store import WeightGradStore
from stageloom.schedules._runtime.utils import internals

#: With less than this from each rank, a second chunk's launches and copies cost more than it hides.
CHUNKED_BYTES = 8 << 20
_FINISHED = -1


def dispatch(
    hidden: Tensor,
    indices: Tensor,
    weights: Tensor,
    counts: tuple[Tensor, Tensor],
    experts: int,
    axis: AxisGroup | None,
    run: Callable[[Tensor, Tensor], Tensor],
    trained: Sequence[Tensor],
    meanwhile: Callable[[], None] | None,
) -> Tensor:
    """Each token's weighted sum of its experts' results, from [tokens, k] `indices` and `weights`.

    `counts` are from `count_rows`. `run(rows, numbers)` applies this rank's experts, numbered from 0, and `trained` are
    their weights. A rank's experts form two chunks, so that one computes while the other's rows travel. Both ways,
    that leaves the first wait and the last, before each of which `meanwhile` runs.
    """
    ranks, rank = (axis.size, axis.rank) if axis else (1, 0)
    share, flat = -(-experts // ranks), indices.flatten().long()
    sent, table = (each[:, : ranks * share].view(ranks, ranks, share) for each in counts)
    is_large = int(table.sum()) * hidden.shape[1] * hidden.element_size() >= ranks * CHUNKED_BYTES
    bounds = [0, share // 2, share] if is_large and share > 1 else [0, share]
    order = (flat + (flat - flat // share * share >= bounds[1]) * experts).argsort(stable=True)
    inverse = inverted(order)
    chunks = [slice(*pair) for pair in pairwise(bounds)]
    outgoing = [table[rank, :, chunk].sum(1).tolist() for chunk in chunks]
    incoming = [table[:, rank, chunk].sum(1).tolist() for chunk in chunks]
    parts: Any = permute(hidden, order, inverse, indices.shape[1])
    parts = parts.split(list(map(sum, outgoing))) if len(chunks) > 1 else [parts]
    trips = [_Trip(axis, *sizes) for sizes in zip(incoming, outgoing, strict=True)]
    trips[0].before_wait = meanwhile
    departures = [_start(part, trip) for part, trip in zip(parts, trips, strict=True)]
    del parts
    store: Any = next(filter(None, map(weight_products, trained)), None)
    returns = []
    for chunk, trip, departure in zip(chunks, trips, departures, strict=True):
        arrived = rows = _wait(departure, trip)
        if len(rows):
            rows = _by_expert(rows, sent[:, rank, chunk], table[:, rank], chunk, experts - rank * share, run)
        back = _Trip(axis, trip.outgoing, trip.incoming)
        back.before_wait = meanwhile if trip is trips[-1] else None
        if isinstance(store, WeightGradStore) and arrived.requires_grad:
            # In a whole backward, the experts' weight products run while their inputs' gradients travel.
            back.after_backward_wait, trip.after_backward_start = store.postpone, store.catch_up
        # A rank whose experts got no row, or that has none, must still take part in both of the backward's exchanges.
        returns.append((_start(rows, back, arrived, *trained), back))
        if axis and returns[-1][0].requires_grad:
            back.number, axis.returns = axis.returns, axis.returns + 1
        del arrived, rows
    results = [_wait(*each) for each in returns]
    return combine(torch.cat(results) if len(results) > 1 else results[0], weights, order, inverse)


def count_rows(
    indices: Tensor, experts: int, width: int, axis: AxisGroup | None, call: tuple[object, ...], is_tracked: bool
) -> tuple[tuple[Tensor, Tensor], bool]:
    """[ranks, width]: each rank's rows for each expert, on the device and on the host. This waits for the device.

    `call` is its name and its kind. All of a model's calls have one `width`, so that ranks in different ones can meet.
    With the counts comes whether any rank's tokens want a gradient.
    """
    flat, tag = indices.flatten().long(), zlib.crc32(repr(call).encode())
    slots = torch.where((flat >= 0) & (flat < experts), flat, width)
    own = flat.new_zeros(width + 2).index_add_(0, slots, torch.ones_like(flat))
    own[-1:].fill_(2 * tag + is_tracked)
    everyones = axis.stack(own) if axis else own[None]
    table = everyones.cpu()
    if (table[:, -1] // 2 != tag).any():
        raise UsageError(
            f"the expert ranks are in different calls of their experts: this one calls {call[0]}, and another "
            f"{'has finished its block without' if (table[:, -1] == _FINISHED).any() else 'is not in'} that call. Each "
            "must call the same modules as often and in the same order, with one width, dtype and grad mode, "
            "even if it has no tokens for one."
        )
    if table[:, -2].any():
        raise UsageError(f"a token was routed to an expert outside the {experts} that the module has")
    return (everyones[:, :-2], table[:, :-2]), bool((table[:, -1] % 2).any())


def finish_calls(width: int, axis: AxisGroup) -> None:
    """A block has made all its calls. A rank that makes one more meets this in `count_rows`, so none need read it."""
    own = torch.full((width + 2,), _FINISHED, device=axis.backend.device)
    axis.wait(axis.start_gather(own.new_empty(axis.size * len(own)), own))


def _by_expert(
    rows: Tensor, counts: Tensor, table: Tensor, chunk: slice, left: int, run: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """The rows come by rank and then by expert. `counts` is the chunk of `table`, on the device."""
    numbers = torch.arange(chunk.start, chunk.stop, device=rows.device).repeat(len(counts))
    numbers, order = numbers.repeat_interleave(counts.flatten(), output_size=len(rows)).sort(stable=True)
    inverse, held = inverted(order), min(table.shape[1], left)
    groups = Groups(torch.searchsorted(numbers, torch.arange(held, device=rows.device), right=True, out_int32=True))
    # The host knows them already, so a kernel that loops need not wait for the device again.
    spans = enumerate(pairwise([0, *table[:, chunk].sum(0).cumsum(0).tolist()]), chunk.start)
    groups.rows = [(expert, slice(start, stop)) for expert, (start, stop) in spans if start < stop]
    vars(numbers)[SORTED] = groups
    return permute(run(permute(rows, order, inverse), numbers), inverse, order)


class _Trip:
    """One all-to-all, and in the backward its reverse. The sizes count rows, from and to each rank."""

    #: Of a return trip with a backward: how many the axis had before it.
    number = 0
    before_wait: Callable[[], None] | None = None
    after_backward_start: Callable[[], None] | None = None
    after_backward_wait: Callable[[], None] | None = None

    def __init__(self, axis: AxisGroup | None, incoming: list[int], outgoing: list[int]) -> None:
        self.axis, self.incoming, self.outgoing = axis, incoming, outgoing
        self._flying: list[tuple[Pending | None, Tensor, Tensor]] = []

    def start(self, rows: Tensor, incoming: list[int], outgoing: list[int]) -> None:
        rows, pending = rows.detach().contiguous(), None
        into = rows.new_empty((sum(incoming), rows.shape[1]))
        if self.axis:
            pending = self.axis.start_all_to_all(into, rows, incoming, outgoing)
        else:
            into.copy_(rows)
        self._flying.append((pending, into, rows))

    def wait(self) -> Tensor:
        pending, into, _ = self._flying.pop()
        if self.before_wait:
            with torch.autocast(into.device.type, enabled=False):  # The block may have turned it on.
                self.before_wait()
        if self.axis and pending:
            self.axis.wait(pending)
        return into


class _Start(Function):
    """Starts a trip and gives an empty tensor that stands for it. In the backward, the reverse trip ends here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, trip: _Trip, *anchors: Tensor) -> Tensor:
        ctx.trip, ctx.others, ctx.is_return = trip, 1 + len(anchors), bool(anchors)
        trip.start(rows, trip.incoming, trip.outgoing)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.trip.wait()
        if ctx.trip.after_backward_wait:
            ctx.trip.after_backward_wait()
        return gradient, *[None] * ctx.others


class _Wait(Function):
    """Ends a trip. Autograd runs nodes in the reverse of their making, so all ranks start the reverse trips alike."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, trip: _Trip) -> Tensor:
        ctx.trip = trip
        return trip.wait()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_create_graph("The exchange between expert ranks", "Use a mesh without them.")
        trip = ctx.trip
        trip.start(gradient, trip.outgoing, trip.incoming)
        if trip.after_backward_start:
            trip.after_backward_start()
        return gradient.new_empty(0), None


_start, _wait = internals.direct_apply(_Start), internals.direct_apply(_Wait)
