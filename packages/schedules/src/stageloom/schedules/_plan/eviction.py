"""Choosing what one rank drops to stay under a memory limit, and where it has room to rebuild it."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from itertools import chain
from operator import sub

from stageloom.schedules._plan.operations import BACKWARDS, F, Op, R
from stageloom.schedules._plan.prices import Price, Prices
from stageloom.schedules._plan.simulator import peaks_of

#: A stage and a microbatch.
Key = tuple[int, int]

#: How many operations before its backward an R may run.
_REACH = 64


class RankMemory:
    """One rank's order, with no R in it, and the bytes that each operation may use."""

    def __init__(self, row: Sequence[Op], room: Sequence[float], prices: Prices) -> None:
        self.row, self.room, self.prices = row, room, prices
        self.forward = {(s, m): at for at, (s, kind, m) in enumerate(row) if kind is F}
        self.backward = {(s, m): at for at, (s, kind, m) in enumerate(row) if kind in BACKWARDS}
        self.dropped = dict.fromkeys(self.backward, 0)

    def evict(self, at_least: dict[Key, int]) -> None:
        """Drop a block at a time, from the microbatch whose backward is furthest off, until each operation fits."""
        self.dropped = {key: at_least.get(key, 0) for key in self.backward}
        live: list[tuple[int, Key]] = []
        causes: dict[Key, int] = {}
        held: float = 0
        for at, (stage, kind, microbatch) in enumerate(self.row):
            own = (stage, microbatch)
            while held + (price := self._price(at)).peak > self.room[at]:
                while live and (-live[0][0] <= at or self.dropped[live[0][1]] == self._size(live[0][1])):
                    heapq.heappop(live)
                furthest = not live or self.backward[own] > -live[0][0]
                victim = own if furthest and self._helps(at) else live[0][1] if live else None
                if victim is None:
                    break
                before = self._kept(victim)
                self.dropped[victim] += 1
                causes[victim] = at
                if self.forward[victim] < at:
                    held += self._kept(victim) - before
            held += price.change
            if kind is F:
                heapq.heappush(live, (-self.backward[own], own))
        self._restore(at_least, causes)

    def with_rebuilds(self, idle: Sequence[float] | None = None) -> list[Op]:
        """The order with an R wherever there is room for one, and a wait that it can fill.

        `idle` is the wait before each operation. Without it, an R can only go straight before its backward.
        """
        slack, gaps = self._slack(), list(idle or ())
        before: dict[int, list[Op]] = {}
        for key, backward in self.backward.items():
            if not self.dropped[key]:
                continue
            stage, microbatch = key
            rebuild, kind = self.prices[stage, R, self.dropped[key]], self.row[backward].kind
            extra = max(rebuild.peak, rebuild.change + self.prices[stage, kind, 0].peak) - self._price(backward).peak
            if extra > slack[backward]:
                continue
            at = self._gap(key, rebuild, slack, gaps) if gaps else backward
            if at == backward and not self.prices.remote[stage + 1]:
                continue
            slack[at:backward] = [room - rebuild.peak for room in slack[at:backward]]
            slack[backward] -= max(0, extra)
            before.setdefault(at, []).append(Op(stage, R, microbatch))
        return [op for at, own in enumerate(self.row) for op in (*before.get(at, ()), own)]

    def _gap(self, key: Key, rebuild: Price, slack: list[float], gaps: list[float]) -> int:
        """Take the latest wait that hides the whole R, or else the one before the backward."""
        backward = self.backward[key]
        for at in range(backward, max(self.forward[key], backward - _REACH), -1):
            if at < backward and slack[at] < rebuild.peak:
                break
            if gaps[at] >= rebuild.seconds:
                gaps[at] -= rebuild.seconds
                return at
        gaps[backward] = 0
        return backward

    def _restore(self, at_least: dict[Key, int], causes: dict[Key, int]) -> None:
        """Keep again every block that later drops have made room for."""
        slack, tight = self._slack(), 0
        for key, cause in sorted(causes.items(), key=lambda item: self.backward[item[0]]):
            forward, backward, dropped = self.forward[key], self.backward[key], self.dropped[key]
            now = self._needs(key, dropped)
            for fewer in range(at_least.get(key, 0), dropped):
                first, middle, last = (new - old for new, old in zip(self._needs(key, fewer), now, strict=True))
                if first > slack[forward] or last > slack[backward]:
                    continue
                # The operation that forced this drop, or that stood in the way last time, usually settles it at once.
                waits = range(forward + 1, backward)
                full = next((at for at in chain((cause, tight), waits) if middle > slack[at] and at in waits), None)
                if full is None:
                    self.dropped[key] = fewer
                    slack[forward] -= first
                    slack[forward + 1 : backward] = [room - middle for room in slack[forward + 1 : backward]]
                    slack[backward] -= last
                    break
                tight = full

    def _needs(self, key: Key, dropped: int) -> tuple[float, float, float]:
        """The most that one microbatch holds in its forward, while it waits, and in its backward."""
        forward = self.prices[key[0], F, dropped]
        backward = self.prices[key[0], self.row[self.backward[key]].kind, dropped]
        return forward.peak, forward.change, forward.change + backward.peak

    def _helps(self, at: int) -> bool:
        """Whether an operation's peak falls if its own microbatch drops more."""
        stage, kind, microbatch = self.row[at]
        if kind is not F and kind not in BACKWARDS:
            return False
        key, part = (stage, microbatch), 0 if kind is F else 2
        now = self._needs(key, self.dropped[key])[part]
        return any(self._needs(key, more)[part] < now for more in range(self.dropped[key] + 1, self._size(key) + 1))

    def _slack(self) -> list[float]:
        priced = [self.prices[s, kind, self.dropped[s, m]] for s, kind, m in self.row]
        return list(map(sub, self.room, peaks_of(priced, 0)))

    def _price(self, at: int) -> Price:
        stage, kind, microbatch = self.row[at]
        return self.prices[stage, kind, self.dropped[stage, microbatch]]

    def _kept(self, key: Key) -> float:
        return self.prices[key[0], F, self.dropped[key]].change

    def _size(self, key: Key) -> int:
        return self.prices.stages[key[0]].stop - self.prices.stages[key[0]].start
