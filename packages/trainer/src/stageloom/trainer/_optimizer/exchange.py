"""Shares out work that needs whole rows of a tensor among the ranks of a stage, however they split or copy it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stageloom.core._collectives import for_collective
from stageloom.trainer._distributed.shards import pieces

#: The elements that a rank takes in one round, unless they cannot be cut so small.
_AT_ONCE = 1 << 24
#: The most copies of one piece that a rank packs at once, where many replicas each need all of it.
_COPIES = 8
#: A range along each dimension of the unsplit tensor.
Box = tuple[range, ...]


class Part(NamedTuple):
    """Whole rows of one of the tensors, which one rank works on."""

    tensor: int
    box: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.box))


class Overlap(NamedTuple):
    """What one of a rank's pieces has of a part."""

    part: Part
    box: Box

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))

    def in_part(self, whole: Tensor) -> Tensor:
        return self._from(whole, [run.start for run in self.part.box])

    def in_shard(self, tensor: Tensor) -> Tensor:
        """A view of this rank's memory, for any tensor that is split as the part's is."""
        for offsets, values in pieces(tensor):
            if all(at <= run.start < at + size for run, at, size in zip(self.box, offsets, values.shape, strict=True)):
                return self._from(values, offsets)
        raise LookupError(f"this rank does not hold {self.box}")

    def _from(self, values: Tensor, offsets: Sequence[int]) -> Tensor:
        return values[tuple(slice(run.start - at, run.stop - at) for run, at in zip(self.box, offsets, strict=True))]


@dataclass
class _Traffic:
    """What goes one way, as this rank sees it."""

    sent: dict[int, list[Overlap]] = field(default_factory=lambda: defaultdict(list))
    received: dict[int, list[Overlap]] = field(default_factory=lambda: defaultdict(list))
    #: Whether anything goes from any rank to another.
    crosses: bool = False
    #: The number of all-to-alls, each of which reaches some of the ranks.
    calls: int = 1

    def add(self, overlap: Overlap, source: int, target: int, own: int) -> None:
        self.crosses |= source != target
        if own == source:
            self.sent[target].append(overlap)
        if own == target:
            self.received[source].append(overlap)


class Round:
    """Parts that travel together. Every rank of the group makes the same calls."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device, self._rank = group, device, group.rank() if group else 0
        self._inward, self._outward = _Traffic(), _Traffic()
        #: Those that this rank works on.
        self.parts: list[Part] = []

    def add(self, part: Part, owner: int, holders: Mapping[Box, Sequence[int]]) -> None:
        if owner == self._rank:
            self.parts.append(part)
        for box, ranks in holders.items():
            overlap, source = Overlap(part, box), owner if owner in ranks else ranks[owner % len(ranks)]
            self._inward.add(overlap, source, owner, self._rank)
            self._outward.calls = max(self._outward.calls, -(-len(ranks) // _COPIES))
            for rank in ranks:
                self._outward.add(overlap, owner, rank, self._rank)

    def gather(self, read: Callable[[Overlap], Tensor], dtype: torch.dtype) -> dict[Part, Tensor]:
        """A copy of each of this rank's parts, from what `read` gives on the ranks that hold some of it."""
        wholes = {part: torch.empty(part.shape, dtype=dtype, device=self._device) for part in self.parts}
        for overlap, values in self._swap(self._inward, read, dtype):
            overlap.in_part(wholes[overlap.part]).copy_(values)
        return wholes

    def scatter(self, wholes: Mapping[Part, Tensor], dtype: torch.dtype) -> Iterator[tuple[Overlap, Tensor]]:
        """What this rank holds of every rank's results."""
        return self._swap(self._outward, lambda overlap: overlap.in_part(wholes[overlap.part]), dtype)

    def _swap(
        self, traffic: _Traffic, read: Callable[[Overlap], Tensor], dtype: torch.dtype
    ) -> Iterator[tuple[Overlap, Tensor]]:
        yield from ((overlap, read(overlap)) for overlap in traffic.sent[self._rank])
        if not (traffic.crosses and self._group):
            return
        size = self._group.size()
        for call in range(traffic.calls):
            distances = {distance for distance in range(1, size) if distance * traffic.calls // size == call}
            sent, received = (
                [by_rank[rank] if sign * (rank - self._rank) % size in distances else () for rank in range(size)]
                for sign, by_rank in ((1, traffic.sent), (-1, traffic.received))
            )
            yield from self._all_to_all(sent, received, read, dtype)

    def _all_to_all(
        self,
        sent: Sequence[Sequence[Overlap]],
        received: Sequence[Sequence[Overlap]],
        read: Callable[[Overlap], Tensor],
        dtype: torch.dtype,
    ) -> Iterator[tuple[Overlap, Tensor]]:
        sizes = [[sum(each.size for each in own) * dtype.itemsize for own in way] for way in (received, sent)]
        outgoing = torch.empty(sum(sizes[1]), dtype=torch.uint8, device=self._device)  # gloo does not know all dtypes.
        for overlap, place in _places(sent, outgoing.view(dtype)):
            place.copy_(read(overlap))
        outgoing = for_collective(outgoing, self._group)
        incoming = outgoing.new_empty(sum(sizes[0]))
        dist.all_to_all_single(incoming, outgoing, sizes[0], sizes[1], group=self._group)
        del outgoing
        yield from _places(received, incoming.to(self._device).view(dtype))


def _places(by_rank: Sequence[Sequence[Overlap]], flat: Tensor) -> Iterator[tuple[Overlap, Tensor]]:
    start = 0
    for overlap in (each for own in by_rank for each in own):
        yield overlap, flat[start : (start := start + overlap.size)].view(tuple(map(len, overlap.box)))


def from_all(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    values = [value] * (group.size() if group else 1)
    if group:
        dist.all_gather_object(values, value, group)
    return values


def plan_rounds(
    tensors: Mapping[int, Tensor],
    group: dist.ProcessGroup | None,
    grain: Callable[[Sequence[int]], int],
    cost: Callable[[Sequence[int]], float] = math.prod,
) -> list[Round]:
    """Every rank of the group calls this. A tensor is cut only at multiples of `grain(shape)` rows.

    The dearest parts go first, each to the least busy of the ranks that hold some of it.
    """
    own = {
        number: [
            tuple(range(at, at + n) for at, n in zip(offsets, v.shape, strict=True)) for offsets, v in pieces(each)
        ]
        for number, each in tensors.items()
    }
    everyones, parts = from_all(own, group), {}
    for number, tensor in tensors.items():
        holders = defaultdict(list)
        for rank, theirs in enumerate(everyones):
            for box in theirs[number]:
                holders[box].append(rank)
        for rows in _cuts(tensor.shape, grain(tensor.shape), [box[0].start for box in holders], len(everyones)):
            shared = ((range(max(rows.start, b[0].start), min(rows.stop, b[0].stop)), b) for b in holders)
            part = Part(number, (rows, *map(range, tensor.shape[1:])))
            parts[part] = {(common, *box[1:]): holders[box] for common, box in shared if common}
    rounds: list[Round] = []
    busy, current, filled = ([0.0] * len(everyones) for _ in range(3))
    for part in sorted(parts, key=lambda each: -cost(each.shape)):
        owner = min(sorted({rank for ranks in parts[part].values() for rank in ranks}), key=busy.__getitem__)
        size = math.prod(part.shape)
        if filled[owner] and filled[owner] + size > _AT_ONCE:
            current[owner], filled[owner] = current[owner] + 1, 0
        busy[owner] += cost(part.shape)
        filled[owner] += size
        if current[owner] == len(rounds):
            rounds.append(Round(group, tensors[part.tensor].device))
        rounds[int(current[owner])].add(part, owner, parts[part])
    return rounds


def _cuts(shape: Sequence[int], grain: int, starts: Sequence[int], ranks: int) -> Iterator[range]:
    """Where the ranks' pieces start, if that is allowed, and so that every rank can have some."""
    rows = max(1, min(-(-shape[0] // ranks), _AT_ONCE // math.prod(shape[1:])))
    step = -(-rows // grain) * grain
    for start, stop in pairwise(sorted({0, shape[0], *(at for at in starts if at % grain == 0)})):
        yield from (range(at, min(at + step, stop)) for at in range(start, stop, step))
