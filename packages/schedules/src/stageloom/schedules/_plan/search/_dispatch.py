"""A list scheduler: whenever a rank is free, it runs its most urgent operation that is ready and has room.

Nothing is dropped in advance. When a rank overflows, it drops the activations that are needed last, as a cache would.
That may be decided after their forward, whose time it does not change.
"""

from __future__ import annotations

from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from stageloom.schedules._plan.search._draft import F_SLOT, I_SLOT, R_SLOT, SLOTS, W_SLOT, Draft
from stageloom.schedules._plan.search._lane import Lane, lanes_of
from stageloom.schedules._plan.search._layout import Layout
from stageloom.schedules._plan.search._policy import Policy

#: The priority of a W that should only fill idle time.
_LAST = 1e18


class Run(NamedTuple):
    """What a policy makes of a placement. A run that overflows has a worse score than its time suggests."""

    score: float
    time: float
    layout: Layout
    policy: Policy
    rows: list[list[int]]
    dropped: list[int]
    #: Higher for a rank that waits less between its operations.
    pressure: list[float]

    def draft(self) -> Draft:
        return Draft(self.layout, [row.copy() for row in self.rows], self.dropped.copy())


def dispatch(layout: Layout, policy: Policy) -> Run:
    """Schedule one step. The oldest microbatch is always admitted, so this cannot deadlock."""
    problem, lanes = layout.problem, lanes_of(layout, policy)
    dropped = [0] * (len(lanes) * problem.microbatches)
    ranks: list[_Rank] = []
    events = [(0.0, layout.rank[0])]
    ranks += [_Rank(layout, policy, [lanes[s] for s in own], ranks, events, dropped) for own in layout.own]
    ranks[layout.rank[0]].wake = 0.0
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
        + (4 + len(policy.tweaks) / 4) * len(lanes)
        + 4 * len(rows)
        + operations * (0.85 + 0.05 * len(lanes) / len(rows))
    )
    score = problem.score(time, operations, peak)
    if peak > problem.limit:
        score *= 1.05 + (peak - problem.limit) / (peak - min(layout.resident) or 1)
    # Break the cycles, so that large runs are freed at once.
    ranks.clear()
    for lane in lanes:
        lane.before = None
    return Run(score, time, layout, policy, rows, dropped, pressure)


class _Rank:
    """One rank's choices and memory. Each method that starts an operation returns when it ends."""

    def __init__(
        self,
        layout: Layout,
        policy: Policy,
        lanes: list[Lane],
        ranks: list[_Rank],
        events: list[tuple[float, int]],
        dropped: list[int],
    ) -> None:
        self.layout, self.policy, self.lanes, self.limit = layout, policy, lanes, layout.problem.limit
        self.ranks, self.events, self.dropped = ranks, events, dropped
        self.patience, self.thrift = policy.patience * layout.mean_operation, policy.thrift * layout.mean_operation
        self.count = layout.problem.microbatches
        self.row: list[int] = []
        self.clock, self.wake, self.idle = 0.0, inf, 0.0
        #: Pending Ws as a heap of (priority, unit, lane), and the units whose R has run.
        self.weights: list[tuple[float, int, Lane]] = []
        self.rebuilt: set[int] = set()
        #: What is held, what would be with everything dropped and every W done, and the current operation's peak.
        self.held = self.floor = self.top = self.peak = layout.resident[lanes[0].rank]
        costs = [lane.cost for lane in lanes]
        rise = max([max(c.backward_rise[c.most], c.forward_rise[c.most] - c.kept[c.most]) for c in costs])
        #: The floor that leaves room to run a stage, and the one below which any F is welcome.
        self.ceiling = self.limit - rise - policy.margin * max([max(x.input_size, x.gradient_size) for x in lanes])
        self.roomy = self.ceiling - sum([lane.least for lane in lanes])

    def step(self, now: float) -> float:
        """Start an operation, or wait. Returns when to look at the rank again."""
        forward = backward = None
        key = backward_key = soon = soon_key = inf
        for lane in self.lanes:
            at = lane.backward_at
            if at <= now:
                if lane.backward_key < backward_key:
                    backward, backward_key = lane, lane.backward_key
            elif at < soon:
                soon, soon_key = at, lane.backward_key
            at = lane.forward_at
            if at <= now:
                if lane.forward_key < key and (self.floor <= self.roomy or self._has_room(lane)):
                    forward, key = lane, lane.forward_key
            elif at < soon:
                soon, soon_key = at, lane.forward_key
        weights = self.weights
        # Once the forwards are done, memory is no reason to hurry a W.
        weight_key = (weights[0][0] if self.lanes[-1].forwards < self.count else _LAST) if weights else inf
        full = forward is not None and self.held + forward.cost.forward_rise[0] - forward.input_size > self.limit
        if backward and (backward_key < key or (full and self.policy.yielding > bool(weights))):
            forward, key = None, backward_key
        if soon - now < self.patience and soon_key < key and soon_key < weight_key:
            return soon
        if weight_key < key:
            return self._weight(now)
        if forward:
            if (
                full
                and weights
                and (weight_key < key + 1 or forward.stage >= self.policy.eager * len(self.layout.cost))
            ):
                return self._weight(now)
            if full and not weights and 0 < min([x.backward_at for x in self.lanes]) - now < self.thrift:
                return soon
            return self._forward(forward, now, full)
        if backward:
            return self._backward(backward, now)
        return self._rebuild(now, soon) if self.layout.problem.recompute else soon

    def _has_room(self, lane: Lane) -> bool:
        """Whether an F still leaves room for one microbatch in each of the rank's later stages."""
        if lane.forwards == self.lanes[0].backwards:
            return True
        empty = sum([x.least for x in self.lanes if x.stage > lane.stage and x.forwards == x.backwards])
        return self.floor + lane.least - lane.input_size + empty <= self.ceiling

    def _forward(self, lane: Lane, now: float, full: bool) -> float:
        cost, j, dropped = lane.cost, lane.forwards, 0
        room = self.limit + lane.input_size
        if full and self._evict(self.held + cost.forward_rise[0] - room, -1, lane) > 0:
            while dropped < cost.most and self.held + cost.forward_rise[dropped] > room:
                dropped += 1
            excess = self.held + cost.forward_rise[dropped] - room
            if excess > 0 and self._evict(excess, -1) > 0 and self.weights:
                return self._weight(now)
            self.dropped[lane.first_unit + j] = dropped
        lane.forwards = j + 1
        lane.forward_key = lane.forward_keys[j + 1]
        lane.forward_at = lane.inputs[j + 1] if lane.due[j + 1] <= lane.backwards else inf
        self.held -= lane.input_size
        self.floor += lane.least - lane.input_size
        end = now + cost.forward + lane.fixed
        self._record(SLOTS * (lane.first_unit + j) + F_SLOT, end, cost.forward_rise[dropped], cost.kept[dropped])
        if after := lane.after:
            after.inputs[j] = arrival = self._send(after.rank, cost.output, end)
            if after.forwards == j and after.due[j] <= after.backwards:
                after.forward_at = arrival
        else:
            lane.gradients[j] = end
            lane.backward_at = lane.gradients[lane.backwards]
        return end

    def _backward(self, lane: Lane, now: float) -> float:
        cost, j, before = lane.cost, lane.backwards, lane.before
        unit = lane.first_unit + j
        dropped = 0 if unit in self.rebuilt else self.dropped[unit]
        room = self.limit - self.held + lane.gradient_size
        fused = not lane.owed and self._fuses(lane, cost.input_rise[dropped] > room, now + cost.replay[dropped])
        if (excess := (cost.backward_rise if fused else cost.input_rise)[dropped] - room) > 0:
            if self.weights:
                return self._weight(now)
            if self._evict(excess, unit) > 0:
                fused = cost.backward_rise[dropped] <= cost.input_rise[dropped]
        lane.backwards = j + 1
        lane.backward_at = lane.gradients[j + 1]
        if lane.due[lane.forwards] <= j + 1:
            lane.forward_at = lane.inputs[lane.forwards]
        self.held -= lane.gradient_size
        self.floor -= lane.least + lane.gradient_size
        end = now + cost.backward_input + cost.replay[dropped] + lane.fixed
        if fused:
            end += cost.backward_weight
            self._record(SLOTS * unit + I_SLOT, end, cost.backward_rise[dropped], -cost.kept[dropped])
        else:
            self._record(SLOTS * unit + I_SLOT, end, cost.input_rise[dropped], cost.stash - cost.kept[dropped])
            # A stage's Ws run in order, whatever tweaks did to the priorities of their Is.
            lane.weight_key = max(lane.weight_key, lane.backward_key + self.policy.weight_delay)
            heappush(self.weights, (lane.weight_key, unit, lane))
            lane.owed += 1
        lane.backward_key = lane.backward_keys[j + 1]
        if before:
            before.gradients[j] = arrival = self._send(before.rank, lane.input_size, end)
            if before.backwards == j:
                before.backward_at = arrival
        return end

    def _fuses(self, lane: Lane, full: bool, start: float) -> bool:
        backlog, before = self.policy.backlog, lane.before
        if before is None or backlog < 0 or (full and self.policy.fuse_when_full):
            return True
        if self.ranks[before.rank].clock >= start + lane.cost.work - lane.cost.forward:
            return True
        return backlog > 0 and (before.rank == lane.rank or lane.backwards - before.backwards >= backlog)

    def _weight(self, now: float) -> float:
        _, unit, lane = heappop(self.weights)
        cost = lane.cost
        if self.held + cost.weight_rise > self.limit:
            self._evict(self.held + cost.weight_rise - self.limit, -1)
        lane.owed -= 1
        end = now + cost.backward_weight + cost.split_overhead + self.layout.problem.overhead
        self._record(SLOTS * unit + W_SLOT, end, cost.weight_rise, -cost.stash)
        return end

    def _rebuild(self, now: float, soon: float) -> float:
        """Fill idle time with the R of a backward that is on its way, if there is room."""
        layout = self.layout
        for lane in reversed(self.lanes):
            j, cost = lane.backwards, lane.cost
            unit = lane.first_unit + j
            if j == lane.forwards or not (dropped := self.dropped[unit]) or unit in self.rebuilt:
                continue
            rise, change = cost.rebuild_rise[dropped], cost.kept[0] - cost.kept[dropped]
            if self.held + rise <= self.limit and self.floor + change <= self.roomy and self._is_near(lane):
                self.rebuilt.add(unit)
                end = now + cost.replay[dropped] + layout.problem.overhead
                self._record(SLOTS * unit + R_SLOT, end, rise, change)
                return end
        return soon

    def _is_near(self, lane: Lane) -> bool:
        source = lane
        for _ in range(self.policy.reach):
            if source.after is None or source.after.backwards > lane.backwards:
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
        arrival = made + self.layout.problem.transfer
        if arrival < rank.wake and rank.clock < rank.wake:
            rank.wake = max(arrival, rank.clock)
            heappush(self.events, (rank.wake, index))
        return arrival

    def _evict(self, excess: float, spared: int, stop: Lane | None = None) -> float:
        """Drop blocks from the earliest stage's youngest microbatches. Returns the excess that is left."""
        dropped = self.dropped
        for lane in self.lanes:
            if lane is stop:
                break
            kept, most, first = lane.cost.kept, lane.cost.most, lane.first_unit
            for unit in range(first + lane.forwards - 1, first + lane.backwards - 1, -1) if most else ():
                while dropped[unit] < most and unit != spared and unit not in self.rebuilt:
                    freed = kept[dropped[unit]] - kept[dropped[unit] + 1]
                    dropped[unit] += 1
                    self.held -= freed
                    excess -= freed
                    if excess <= 0:
                        return excess
        return excess
