"""Local changes to a draft's order, splits and recomputation, made and priced during a replay."""

from __future__ import annotations

import random
from math import exp, inf, log

from stageloom.schedules._plan.search._draft import F_SLOT, I_SLOT, R_SLOT, SLOT_BITS, SLOT_MASK, SLOTS, W_SLOT, Draft
from stageloom.schedules._plan.search._layout import OPERATION_SURCHARGE
from stageloom.schedules._plan.search._replay import Replay

#: How far down a rank's order a move looks.
_WINDOW = 3


class Annealer(Replay):
    """Tries one move at every operation. With `drops`, it also recomputes more where that costs nothing yet."""

    #: Messages that are not sent yet are left out of a move's price, as their heads are those of the last sweep.
    earliest = 0.0

    def __init__(self, draft: Draft, rng: random.Random, drops: bool) -> None:
        super().__init__(draft)
        self.drops = drops
        self.random = rng.random
        self.temperature = 0.0
        self.moving = False
        self.surcharge = OPERATION_SURCHARGE / len(draft.rows) / draft.microbatches

    def _prepare(self, rank: int, row: list[int], at: int) -> bool:
        draft, op = self.draft, row[at]
        rebuilds = op & SLOT_MASK == R_SLOT or (op & SLOT_MASK == I_SLOT and not draft.ahead[op >> SLOT_BITS])
        if rebuilds and draft.dropped[op >> SLOT_BITS]:
            self._keep_more(rank, op)
        if self.moving and not (op & SLOT_MASK == I_SLOT and self._split_or_fuse(rank, row, at)):  # noqa: SIM102
            if not (rebuilds and self.layout.problem.recompute and self._change_rebuild(rank, row, at)):
                self._overtake(rank, row, at)
        op = row[at]
        fits = self.held[rank] - self.payload[op] + draft.rise[op] <= self.limit or self._relieve(rank, row, at)
        op = row[at]
        if op & SLOT_MASK == R_SLOT and not (fits and draft.dropped[op >> SLOT_BITS]):
            del row[at]
            draft.ahead[op >> SLOT_BITS] = False
            draft.price(op >> SLOT_BITS)
            return False
        return True

    def _keep_more(self, rank: int, op: int) -> None:
        """Undo as much of a unit's dropping as the memory since its forward allows."""
        unit, memory = op >> SLOT_BITS, self.memory[rank]
        cost, at = self.layout.cost[unit // self.count], self.position[SLOTS * unit]
        dropped = fewer = self.draft.dropped[unit]
        since = max(max(memory[at + 1 :], default=0.0), self.held[rank] - self.payload[op])
        if op & SLOT_MASK == I_SLOT:
            since = max(since, self.held[rank] - self.payload[op] + self._rises(unit)[0])
        room, forward_room = (
            self.limit - since + cost.kept[dropped],
            self.limit - memory[at] + cost.forward_rise[dropped],
        )
        while fewer and cost.kept[fewer - 1] <= room and cost.forward_rise[fewer - 1] <= forward_room:
            fewer -= 1
        if fewer < dropped:
            self.set_dropped(rank, unit, fewer)

    def _rises(self, unit: int) -> list[float]:
        cost = self.layout.cost[unit // self.count]
        return cost.backward_rise if self.draft.fused[unit] else cost.input_rise

    def _split_or_fuse(self, rank: int, row: list[int], at: int) -> bool:
        op, fused = row[at], self.draft.fused
        if (draw := self.random()) > 0.5:
            return False
        unit, weight = op >> SLOT_BITS, op + W_SLOT - I_SLOT
        if fused[unit]:
            following = row[at + 1 : at + 2]
            if draw < 0.25 or (following == [op + SLOTS] and fused[unit + 1]):
                following = []
            return self._attempt(rank, at, at + 1 + len(following), [op, *following, weight], fused, unit)
        if weight in row[at + 1 : at + 1 + _WINDOW] and self._weights_due(unit):
            stop = row.index(weight, at)
            return self._attempt(rank, at, stop + 1, row[at:stop], fused, unit)
        return False

    def _change_rebuild(self, rank: int, row: list[int], at: int) -> bool:
        """Take the recomputation out of its backward or put it back, or drop a block more where that is free."""
        draft, op = self.draft, row[at]
        unit = op >> SLOT_BITS
        dropped, cost = draft.dropped[unit], self.layout.cost[unit // self.count]
        if op & SLOT_MASK == I_SLOT:
            if dropped and self.arrival[op] > self.clock[rank]:  # noqa: SIM102
                if self._attempt(rank, at, at + 1, [op + R_SLOT - I_SLOT, op], draft.ahead, unit):
                    return True
        elif (backward := op + I_SLOT - R_SLOT) in row[at + 1 : at + 1 + _WINDOW] and self.random() < 0.5:
            stop, ready = row.index(backward, at) + 1, self.done[self.source[row[at + 1]]]
            if ready and self._attempt(rank, at, stop, row[at + 1 : stop], draft.ahead, unit):
                return True
        if self.drops and dropped < cost.most and self.temperature and self.random() < 0.15:
            path = self.soft_max(self.head[rank], self.inbound[op]) + self.tail[op]
            if self._accepts(path, path + cost.replay[dropped + 1] - cost.replay[dropped], [op], [op]):
                self.set_dropped(rank, unit, dropped + 1)
                return True
        return False

    def _overtake(self, rank: int, row: list[int], at: int) -> None:
        """Try running one of the next few operations first."""
        for other in range(at + 1 + int(self.random() ** 2 * _WINDOW), min(len(row), at + 1 + _WINDOW)):
            if self._is_ready(row[other]):
                self._attempt(rank, at, other + 1, [row[other], *row[at:other]])
                return

    def _is_ready(self, op: int) -> bool:
        """Whether an operation may run now, keeping each stage's passes in microbatch order."""
        done, kind, unit = self.done, op & SLOT_MASK, op >> SLOT_BITS
        if not done[self.source[op]]:
            return False
        if kind == R_SLOT:
            return True
        if kind == W_SLOT:
            return self._weights_due(unit)
        if unit % self.count and not done[op - SLOTS]:
            return False
        if kind == F_SLOT:
            return True
        return (done[op + R_SLOT - I_SLOT] or not self.draft.ahead[unit]) and (
            not self.draft.fused[unit] or self._weights_due(unit)
        )

    def _weights_due(self, unit: int) -> bool:
        """Whether the microbatch before has its weight gradient."""
        return (
            not unit % self.count or self.done[SLOTS * (unit - 1) + (I_SLOT if self.draft.fused[unit - 1] else W_SLOT)]
        )

    def _relieve(self, rank: int, row: list[int], at: int) -> bool:
        """Make room for the next operation: drop something, or run a pending W first."""
        draft, op = self.draft, row[at]
        unit = op >> SLOT_BITS
        cost = self.layout.cost[unit // self.count]
        weight = next((x for x in row[at + 1 : at + 1 + _WINDOW] if x & SLOT_MASK == W_SLOT and self._is_ready(x)), -1)
        if weight < 0 or not self.moving:
            self.evict(rank, self.held[rank] - self.payload[op] + draft.rise[op] - self.limit, at, unit)
            while self.held[rank] - self.payload[op] + draft.rise[op] > self.limit:
                if op & SLOT_MASK != F_SLOT or draft.dropped[unit] >= cost.most:
                    break
                draft.dropped[unit] += 1
                draft.price(unit)
            else:
                return True
            weight = next((x for x in row[at + 1 : at + 25] if x & SLOT_MASK == W_SLOT and self._is_ready(x)), -1)
        if weight < 0:
            return False
        row.insert(at, row.pop(row.index(weight, at)))
        self.tail[weight] = self.tail[op]
        return True

    def _attempt(
        self, rank: int, at: int, stop: int, ops: list[int], flags: list[bool] | None = None, unit: int = 0
    ) -> bool:
        """Try `ops` in place of a rank's operations from `at` to `stop`, with one of a unit's flags turned over."""
        draft, tail, arrival, soft_max = self.draft, self.tail, self.arrival, self.soft_max
        row = draft.rows[rank]
        old = self.head[rank] + tail[row[at]]
        for op in row[at:stop]:
            if arrival[op] >= self.earliest:
                old = soft_max(old, self.inbound[op] + tail[op])
        if flags:
            flags[unit] ^= True
            draft.price(unit)
        accepted = self._fits(rank, ops)
        if accepted:
            length, new, tails = tail[row[stop]] if stop < len(row) else 0.0, -inf, []
            for op in reversed(ops):
                if self.receiver[op] >= 0:
                    length = soft_max(length, self.outbound[op])
                tails.append(length := length + draft.duration[op])
                if arrival[op] >= self.earliest:
                    new = soft_max(new, self.inbound[op] + length)
            accepted = self._accepts(old, soft_max(new, self.head[rank] + length), row[at:stop], ops)
        if accepted:
            row[at:stop] = ops
            for op in ops:
                tail[op] = tails.pop()
        elif flags:
            flags[unit] ^= True
            draft.price(unit)
        return accepted

    def _fits(self, rank: int, ops: list[int]) -> bool:
        draft, held = self.draft, self.held[rank]
        for op in ops:
            if self.done[self.source[op]]:
                held -= self.payload[op]
            if held + draft.rise[op] > self.limit:
                return False
            held += draft.change[op]
            if self.receiver[op] < 0 <= self.target[op]:
                held += self.payload[self.target[op]]
        return True

    def _accepts(self, old: float, new: float, before: list[int], after: list[int]) -> bool:
        """Metropolis's rule, for a change in the paths through a few operations."""
        level, softness = self.level, self.softness
        old, new = (old - level) / softness, (new - level) / softness
        harm = new - old if new > 30 or old > 30 else exp(new) - exp(old)
        if len(after) != len(before):
            harm += (len(after) - len(before)) * self.surcharge * level / softness
        return harm < 0 or harm < -self.temperature * log(1 - self.random())


class Tidier(Annealer):
    """Takes only moves that cost no time, and that save an operation or hold memory for less long."""

    earliest = -inf

    def _accepts(self, old: float, new: float, before: list[int], after: list[int]) -> bool:
        if new > self.level * (1 + 1e-9) or len(after) > len(before):
            return False
        change = self.draft.change
        return (
            len(after) < len(before)
            or change[after[0]] < min(0.0, change[before[0]])
            or change[before[0]] > 0 >= change[after[0]]
        )
