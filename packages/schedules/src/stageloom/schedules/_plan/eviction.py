"""Choosing what one rank checkpoints to stay under a memory limit, and where it has room to recompute it."""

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
        self.checkpointed = dict.fromkeys(self.backward, 0)

    def evict(self, at_least: dict[Key, int]) -> None:
        """Checkpoint a block at a time, of the microbatch whose backward is furthest off, until each operation fits."""
        self.checkpointed = {key: at_least.get(key, 0) for key in self.backward}
        live: list[tuple[int, Key]] = []
        causes: dict[Key, int] = {}
        held: float = 0
        for at, (stage, kind, microbatch) in enumerate(self.row):
            own = (stage, microbatch)
            while held + (price := self._price(at)).peak > self.room[at]:
                while live and (-live[0][0] <= at or self.checkpointed[live[0][1]] == self._size(live[0][1])):
                    heapq.heappop(live)
                furthest = not live or self.backward[own] > -live[0][0]
                victim = own if furthest and self._helps(at) else live[0][1] if live else None
                if victim is None:
                    break
                before = self._kept(victim)
                self.checkpointed[victim] += 1
                causes[victim] = at
                if self.forward[victim] < at:
                    held += self._kept(victim) - before
            held += price.change
            if kind is F:
                heapq.heappush(live, (-self.backward[own], own))
        self._restore(at_least, causes)

    def with_recomputations(self, idle: Sequence[float] | None = None) -> list[Op]:
        """The order with an R wherever there is room for one, and a wait that it can fill.

        `idle` is the wait before each operation. Without it, an R can only go straight before its backward.
        """
        slack, gaps = self._slack(), list(idle or ())
        before: dict[int, list[Op]] = {}
        for key, backward in self.backward.items():
            if not self.checkpointed[key]:
                continue
            stage, microbatch = key
            price, kind = self.prices[stage, R, self.checkpointed[key]], self.row[backward].kind
            extra = max(price.peak, price.change + self.prices[stage, kind, 0].peak) - self._price(backward).peak
            if extra > slack[backward]:
                continue
            at = self._gap(key, price, slack, gaps) if gaps else backward
            if at == backward and not self.prices.remote[stage + 1]:
                continue
            slack[at:backward] = [room - price.peak for room in slack[at:backward]]
            slack[backward] -= max(0, extra)
            before.setdefault(at, []).append(Op(stage, R, microbatch))
        return [op for at, own in enumerate(self.row) for op in (*before.get(at, ()), own)]

    def _gap(self, key: Key, price: Price, slack: list[float], gaps: list[float]) -> int:
        """Take the latest wait that hides the whole R, or else the one before the backward."""
        backward = self.backward[key]
        for at in range(backward, max(self.forward[key], backward - _REACH), -1):
            if at < backward and slack[at] < price.peak:
                break
            if gaps[at] >= price.seconds:
                gaps[at] -= price.seconds
                return at
        gaps[backward] = 0
        return backward

    def _restore(self, at_least: dict[Key, int], causes: dict[Key, int]) -> None:
        """Keep again every block that later evictions have made room for."""
        slack, tight = self._slack(), 0
        for key, cause in sorted(causes.items(), key=lambda item: self.backward[item[0]]):
            forward, backward, checkpointed = self.forward[key], self.backward[key], self.checkpointed[key]
            now = self._needs(key, checkpointed)
            for fewer in range(at_least.get(key, 0), checkpointed):
                first, middle, last = (new - old for new, old in zip(self._needs(key, fewer), now, strict=True))
                if first > slack[forward] or last > slack[backward]:
                    continue
                # The operation that forced this eviction, or that stood in the way last time, usually settles it.
                waits = range(forward + 1, backward)
                full = next((at for at in chain((cause, tight), waits) if middle > slack[at] and at in waits), None)
                if full is None:
                    self.checkpointed[key] = fewer
                    slack[forward] -= first
                    slack[forward + 1 : backward] = [room - middle for room in slack[forward + 1 : backward]]
                    slack[backward] -= last
                    break
                tight = full

    def _needs(self, key: Key, checkpointed: int) -> tuple[float, float, float]:
        """The most that one microbatch holds in its forward, while it waits, and in its backward."""
        forward = self.prices[key[0], F, checkpointed]
        backward = self.prices[key[0], self.row[self.backward[key]].kind, checkpointed]
        return forward.peak, forward.change, forward.change + backward.peak

    def _helps(self, at: int) -> bool:
        """Whether an operation's peak falls if its own microbatch checkpoints more."""
        stage, kind, microbatch = self.row[at]
        if kind is not F and kind not in BACKWARDS:
            return False
        key, part = (stage, microbatch), 0 if kind is F else 2
        now = self._needs(key, self.checkpointed[key])[part]
        counts = range(self.checkpointed[key] + 1, self._size(key) + 1)
        return any(self._needs(key, more)[part] < now for more in counts)

    def _slack(self) -> list[float]:
        priced = [self.prices[s, kind, self.checkpointed[s, m]] for s, kind, m in self.row]
        return list(map(sub, self.room, peaks_of(priced, 0)))

    def _price(self, at: int) -> Price:
        stage, kind, microbatch = self.row[at]
        return self.prices[stage, kind, self.checkpointed[stage, microbatch]]

    def _kept(self, key: Key) -> float:
        return self.prices[key[0], F, self.checkpointed[key]].change

    def _size(self, key: Key) -> int:
        return self.prices.stages[key[0]].stop - self.prices.stages[key[0]].start
