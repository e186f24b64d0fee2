"""A schedule under construction, as flat lists that are cheap to change.

A unit is one microbatch in one stage, numbered `stage * microbatches + microbatch`. Its operations are numbered
`SLOTS * unit + slot`. A B is an I whose unit is fused, and then the unit has no W.
"""

from __future__ import annotations

import copy

from stageloom.schedules._plan.operations import Op, OpKind
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.search._layout import Layout

#: The kind in each of a unit's slots. The F is in the first.
_KINDS = (OpKind.FORWARD, OpKind.RECOMPUTE, OpKind.BACKWARD_INPUT, OpKind.BACKWARD_WEIGHT)
F_SLOT, R_SLOT, I_SLOT, W_SLOT = range(len(_KINDS))
_SLOT_OF = {kind: slot for slot, kind in enumerate(_KINDS)} | {OpKind.FULL_BACKWARD: I_SLOT}
#: An operation's unit is `op >> SLOT_BITS`, and its slot `op & SLOT_MASK`.
SLOT_BITS = (len(_KINDS) - 1).bit_length()
SLOTS = 1 << SLOT_BITS
SLOT_MASK = SLOTS - 1


class Draft:
    """An order for each rank, each unit's choices, and what those make each operation cost."""

    def __init__(self, layout: Layout, rows: list[list[int]], dropped: list[int]) -> None:
        self.layout = layout
        self.microbatches = layout.problem.microbatches
        self.rows = rows
        self.dropped = dropped
        self.fused = [True] * len(dropped)
        self.ahead = [False] * len(dropped)
        for row in rows:
            for op in row:
                if op & SLOT_MASK == W_SLOT:
                    self.fused[op >> SLOT_BITS] = False
                elif op & SLOT_MASK == R_SLOT:
                    self.ahead[op >> SLOT_BITS] = True
        self.duration = [0.0] * (SLOTS * len(dropped))
        self.rise = self.duration.copy()
        #: What an operation adds to its rank's memory for good.
        self.change = self.duration.copy()
        for unit in range(len(dropped)):
            self.price(unit)

    def price(self, unit: int) -> None:
        """Bring the unit's durations and sizes up to date with its choices."""
        layout, duration, rise, change = self.layout, self.duration, self.rise, self.change
        stage, op, dropped = unit // self.microbatches, SLOTS * unit, self.dropped[unit]
        cost, fixed, overhead = layout.cost[stage], layout.fixed[stage], layout.problem.overhead
        duration[op] = fixed + cost.forward
        rise[op] = cost.forward_rise[dropped]
        change[op] = cost.kept[dropped]
        if self.ahead[unit]:
            duration[op + R_SLOT] = overhead + cost.replay[dropped]
            rise[op + R_SLOT] = cost.rebuild_rise[dropped]
            change[op + R_SLOT] = cost.kept[0] - cost.kept[dropped]
            dropped = 0
        if self.fused[unit]:
            duration[op + I_SLOT] = fixed + cost.replay[dropped] + cost.backward_input + cost.backward_weight
            rise[op + I_SLOT] = cost.backward_rise[dropped]
            change[op + I_SLOT] = -cost.kept[dropped]
        else:
            duration[op + I_SLOT] = fixed + cost.replay[dropped] + cost.backward_input
            rise[op + I_SLOT] = cost.input_rise[dropped]
            change[op + I_SLOT] = cost.stash - cost.kept[dropped]
            duration[op + W_SLOT] = overhead + cost.backward_weight + cost.split_overhead
            rise[op + W_SLOT] = cost.weight_rise
            change[op + W_SLOT] = -cost.stash

    def copy(self) -> Draft:
        twin = copy.copy(self)
        twin.rows = [row.copy() for row in self.rows]
        twin.dropped, twin.fused, twin.ahead = self.dropped.copy(), self.fused.copy(), self.ahead.copy()
        twin.duration, twin.rise, twin.change = self.duration.copy(), self.rise.copy(), self.change.copy()
        return twin

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))

    @classmethod
    def from_schedule(cls, layout: Layout, schedule: Schedule) -> Draft:
        count = layout.problem.microbatches
        rows = [[SLOTS * (s * count + j) + _SLOT_OF[kind] for s, kind, j in row] for row in schedule.order]
        return cls(layout, rows, [schedule.dropped(s, j) for s in range(len(layout.stages)) for j in range(count)])

    def to_schedule(self) -> Schedule:
        count = self.microbatches

        def named(op: int) -> Op:
            stage, microbatch = divmod(op >> SLOT_BITS, count)
            is_fused = op & SLOT_MASK == I_SLOT and self.fused[op >> SLOT_BITS]
            return Op(stage, OpKind.FULL_BACKWARD if is_fused else _KINDS[op & SLOT_MASK], microbatch)

        table = [self.dropped[at : at + count] for at in range(0, len(self.dropped), count)]
        return Schedule(self.layout.stages, [map(named, row) for row in self.rows], table)
