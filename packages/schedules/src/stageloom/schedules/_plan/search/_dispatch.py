"""A list scheduler: whenever a rank is free, it runs its most urgent operation that is ready and has room.

Nothing is checkpointed in advance. When a rank overflows, it evicts the activations that are needed last, as a cache
would. That may be decided after their forward, whose time it does not change.
"""

from __future__ import annotations

from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from stageloom.schedules._plan.search._flat import F_SLOT, I_SLOT, R_SLOT, SLOTS, W_SLOT, FlatSchedule
from stageloom.schedules._plan.search._problem import PlacedCosts
from stageloom.schedules._plan.search._queue import StageQueue, queues_of
from stageloom.schedules._plan.search._rule import DispatchRule

#: The priority of a W that should only fill idle time.
_LAST = 1e18


class Rollout(NamedTuple):
    """What a rule makes of a placement. A run that overflows has a worse score than its time suggests."""

    score: float
    time: float
    placed: PlacedCosts
    rule: DispatchRule
    rows: list[list[int]]
    checkpointed: list[int]
    #: Higher for a rank that waits less between its operations.
    pressure: list[float]

    def flat(self) -> FlatSchedule:
        return FlatSchedule(self.placed, [row.copy() for row in self.rows], self.checkpointed.copy())


def dispatch(placed: PlacedCosts, rule: DispatchRule) -> Rollout:
    """Schedule one step. The oldest microbatch is always admitted, so this cannot deadlock."""
    problem, queues = placed.problem, queues_of(placed, rule)
    checkpointed = [0] * (len(queues) * problem.microbatches)
    ranks: list[_Rank] = []
    events = [(0.0, placed.rank[0])]
    ranks += [_Rank(placed, rule, [queues[s] for s in own], ranks, events, checkpointed) for own in placed.own]
    ranks[placed.rank[0]].wake = 0.0
    while events:
        now, index = heappop(events)
        rank = ranks[index]
        if now == rank.wake:
            free = rank.clock
            rank.wake = then = rank.step(now)
            if free < now < rank.clock and free:
                rank.idle += now - free
            if then < inf:
                heappush(events, (then, index))
    rows, time, peak = [rank.row for rank in ranks], max(rank.clock for rank in ranks), max(r.peak for r in ranks)
    pressure = [-rank.idle for rank in ranks]
    operations = sum(map(len, rows))
    problem.spent += (
        15
        + (4 + len(rule.tweaks) / 4) * len(queues)
        + 4 * len(rows)
        + operations * (0.85 + 0.05 * len(queues) / len(rows))
    )
    score = problem.score(time, operations, peak)
    if peak > problem.limit:
        score *= 1.05 + (peak - problem.limit) / (peak - min(placed.resident) or 1)
    # Break the cycles, so that large runs are freed at once.
    ranks.clear()
    for queue in queues:
        queue.before = None
    return Rollout(score, time, placed, rule, rows, checkpointed, pressure)


class _Rank:
    """One rank's choices and memory. Each method that starts an operation returns when it ends."""

    def __init__(
        self,
        placed: PlacedCosts,
        rule: DispatchRule,
        queues: list[StageQueue],
        ranks: list[_Rank],
        events: list[tuple[float, int]],
        checkpointed: list[int],
    ) -> None:
        self.placed, self.rule, self.queues, self.limit = placed, rule, queues, placed.problem.limit
        self.ranks, self.events, self.checkpointed = ranks, events, checkpointed
        self.patience, self.thrift = rule.patience * placed.mean_operation, rule.thrift * placed.mean_operation
        self.count = placed.problem.microbatches
        self.row: list[int] = []
        self.clock, self.wake, self.idle = 0.0, inf, 0.0
        #: Pending Ws as a heap of (priority, unit, queue), and the units whose R has run.
        self.weights: list[tuple[float, int, StageQueue]] = []
        self.recomputed: set[int] = set()
        #: What is held, what would be with all blocks checkpointed and every W done, and the current peak.
        self.held = self.floor = self.top = self.peak = placed.resident[queues[0].rank]
        costs = [queue.cost for queue in queues]
        rise = max([max(c.backward_rise[c.most], c.forward_rise[c.most] - c.kept[c.most]) for c in costs])
        #: The floor that leaves room to run a stage, and the one below which any F is welcome.
        self.ceiling = self.limit - rise - rule.margin * max([max(x.input_size, x.gradient_size) for x in queues])
        self.roomy = self.ceiling - sum([queue.least for queue in queues])

    def step(self, now: float) -> float:
        """Start an operation, or wait. Returns when to look at the rank again."""
        forward = backward = None
        key = backward_key = soon = soon_key = inf
        for queue in self.queues:
            at = queue.backward_at
            if at <= now:
                if queue.backward_key < backward_key:
                    backward, backward_key = queue, queue.backward_key
            elif at < soon:
                soon, soon_key = at, queue.backward_key
            at = queue.forward_at
            if at <= now:
                if queue.forward_key < key and (self.floor <= self.roomy or self._has_room(queue)):
                    forward, key = queue, queue.forward_key
            elif at < soon:
                soon, soon_key = at, queue.forward_key
        weights = self.weights
        # Once the forwards are done, memory is no reason to hurry a W.
        weight_key = (weights[0][0] if self.queues[-1].forwards < self.count else _LAST) if weights else inf
        full = forward is not None and self.held + forward.cost.forward_rise[0] - forward.input_size > self.limit
        if backward and (backward_key < key or (full and self.rule.yielding > bool(weights))):
            forward, key = None, backward_key
        if soon - now < self.patience and soon_key < key and soon_key < weight_key:
            return soon
        if weight_key < key:
            return self._weight(now)
        if forward:
            if full and weights and (weight_key < key + 1 or forward.stage >= self.rule.eager * len(self.placed.cost)):
                return self._weight(now)
            if full and not weights and 0 < min([x.backward_at for x in self.queues]) - now < self.thrift:
                return soon
            return self._forward(forward, now, full)
        if backward:
            return self._backward(backward, now)
        return self._recompute(now, soon) if self.placed.problem.recompute else soon

    def _has_room(self, queue: StageQueue) -> bool:
        """Whether an F still leaves room for one microbatch in each of the rank's later stages."""
        if queue.forwards == self.queues[0].backwards:
            return True
        empty = sum([x.least for x in self.queues if x.stage > queue.stage and x.forwards == x.backwards])
        return self.floor + queue.least - queue.input_size + empty <= self.ceiling

    def _forward(self, queue: StageQueue, now: float, full: bool) -> float:
        cost, j, checkpointed = queue.cost, queue.forwards, 0
        unit, room = queue.first_unit + j, self.limit + queue.input_size
        if full and self._evict(self.held + cost.forward_rise[0] - room, -1, queue) > 0:
            while checkpointed < cost.most and self.held + cost.forward_rise[checkpointed] > room:
                checkpointed += 1
            excess = self.held + cost.forward_rise[checkpointed] - room
            if excess > 0 and self._evict(excess, -1) > 0 and self.weights:
                return self._weight(now)
            self.checkpointed[unit] = checkpointed
        queue.forwards = j + 1
        queue.forward_key = queue.forward_keys[j + 1]
        queue.forward_at = queue.inputs[j + 1] if queue.due[j + 1] <= queue.backwards else inf
        self.held -= queue.input_size
        self.floor += queue.least - queue.input_size
        end = now + cost.forward + queue.fixed
        self._record(SLOTS * unit + F_SLOT, end, cost.forward_rise[checkpointed], cost.kept[checkpointed])
        if after := queue.after:
            after.inputs[j] = arrival = self._send(after.rank, cost.output, end)
            if after.forwards == j and after.due[j] <= after.backwards:
                after.forward_at = arrival
        else:
            queue.gradients[j] = end
            queue.backward_at = queue.gradients[queue.backwards]
        return end

    def _backward(self, queue: StageQueue, now: float) -> float:
        cost, j, before = queue.cost, queue.backwards, queue.before
        unit = queue.first_unit + j
        checkpointed = 0 if unit in self.recomputed else self.checkpointed[unit]
        room = self.limit - self.held + queue.gradient_size
        full = cost.input_rise[checkpointed] > room
        fused = not queue.owed and self._fuses(queue, full, now + cost.recompute[checkpointed])
        if (excess := (cost.backward_rise if fused else cost.input_rise)[checkpointed] - room) > 0:
            if self.weights:
                return self._weight(now)
            if self._evict(excess, unit) > 0:
                fused = cost.backward_rise[checkpointed] <= cost.input_rise[checkpointed]
        queue.backwards = j + 1
        queue.backward_at = queue.gradients[j + 1]
        if queue.due[queue.forwards] <= j + 1:
            queue.forward_at = queue.inputs[queue.forwards]
        self.held -= queue.gradient_size
        self.floor -= queue.least + queue.gradient_size
        op, end = SLOTS * unit + I_SLOT, now + cost.backward_input + cost.recompute[checkpointed] + queue.fixed
        if fused:
            end += cost.backward_weight
            self._record(op, end, cost.backward_rise[checkpointed], -cost.kept[checkpointed])
        else:
            self._record(op, end, cost.input_rise[checkpointed], cost.stash - cost.kept[checkpointed])
            # A stage's Ws run in order, whatever tweaks did to the priorities of their Is.
            queue.weight_key = max(queue.weight_key, queue.backward_key + self.rule.weight_delay)
            heappush(self.weights, (queue.weight_key, unit, queue))
            queue.owed += 1
        queue.backward_key = queue.backward_keys[j + 1]
        if before:
            before.gradients[j] = arrival = self._send(before.rank, queue.input_size, end)
            if before.backwards == j:
                before.backward_at = arrival
        return end

    def _fuses(self, queue: StageQueue, full: bool, start: float) -> bool:
        backlog, before = self.rule.backlog, queue.before
        if before is None or backlog < 0 or (full and self.rule.fuse_when_full):
            return True
        if self.ranks[before.rank].clock >= start + queue.cost.work - queue.cost.forward:
            return True
        return backlog > 0 and (before.rank == queue.rank or queue.backwards - before.backwards >= backlog)

    def _weight(self, now: float) -> float:
        _, unit, queue = heappop(self.weights)
        cost = queue.cost
        if self.held + cost.weight_rise > self.limit:
            self._evict(self.held + cost.weight_rise - self.limit, -1)
        queue.owed -= 1
        end = now + cost.backward_weight + cost.split_overhead + self.placed.problem.overhead
        self._record(SLOTS * unit + W_SLOT, end, cost.weight_rise, -cost.stash)
        return end

    def _recompute(self, now: float, soon: float) -> float:
        """Fill idle time with the R of a backward that is on its way, if there is room."""
        placed = self.placed
        for queue in reversed(self.queues):
            j, cost = queue.backwards, queue.cost
            unit = queue.first_unit + j
            if j == queue.forwards or not (checkpointed := self.checkpointed[unit]) or unit in self.recomputed:
                continue
            rise, change = cost.recompute_rise[checkpointed], cost.kept[0] - cost.kept[checkpointed]
            if self.held + rise <= self.limit and self.floor + change <= self.roomy and self._is_near(queue):
                self.recomputed.add(unit)
                end = now + cost.recompute[checkpointed] + placed.problem.overhead
                self._record(SLOTS * unit + R_SLOT, end, rise, change)
                return end
        return soon

    def _is_near(self, queue: StageQueue) -> bool:
        source = queue
        for _ in range(self.rule.reach):
            if source.after is None or source.after.backwards > queue.backwards:
                return True
            source = source.after
        return False

    def _record(self, op: int, end: float, rise: float, change: float) -> None:
        self.row.append(op)
        self.clock = end
        self.top = top = self.held + rise
        self.held += change
        if top > self.peak:
            self.peak = top

    def _send(self, index: int, size: float, made: float) -> float:
        """Hand a tensor to a rank. Returns when it arrives."""
        rank = self.ranks[index]
        rank.held += size
        rank.floor += size
        if rank is self:
            return made
        if rank.clock > made:
            rank.top += size
            if rank.top > rank.limit:
                rank.top = rank.limit + rank._evict(rank.top - rank.limit, -1)
                rank.peak = max(rank.peak, rank.top)
        arrival = made + self.placed.problem.transfer
        if arrival < rank.wake and rank.clock < rank.wake:
            rank.wake = max(arrival, rank.clock)
            heappush(self.events, (rank.wake, index))
        return arrival

    def _evict(self, excess: float, spared: int, stop: StageQueue | None = None) -> float:
        """Checkpoint blocks of the earliest stage's youngest microbatches. Returns the excess that is left."""
        checkpointed = self.checkpointed
        for queue in self.queues:
            if queue is stop:
                break
            kept, most, first = queue.cost.kept, queue.cost.most, queue.first_unit
            for unit in range(first + queue.forwards - 1, first + queue.backwards - 1, -1) if most else ():
                while checkpointed[unit] < most and unit != spared and unit not in self.recomputed:
                    freed = kept[checkpointed[unit]] - kept[checkpointed[unit] + 1]
                    checkpointed[unit] += 1
                    self.held -= freed
                    excess -= freed
                    if excess <= 0:
                        return excess
        return excess
