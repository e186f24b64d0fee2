"""A schedule under construction, as flat lists that are cheap to change.

A unit is one microbatch in one stage, numbered `stage * microbatches + microbatch`. Its operations are numbered
`SLOTS * unit + slot`. A B is an I whose unit is fused, and then the unit has no W.
"""

from __future__ import annotations

import copy

from stageloom.schedules._plan.operations import Op, OpKind
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.search._problem import PlacedCosts

#: The kind in each of a unit's slots. The F is in the first.
_KINDS = (OpKind.FORWARD, OpKind.RECOMPUTE, OpKind.BACKWARD_INPUT, OpKind.BACKWARD_WEIGHT)
F_SLOT, R_SLOT, I_SLOT, W_SLOT = range(len(_KINDS))
_SLOT_OF = {kind: slot for slot, kind in enumerate(_KINDS)} | {OpKind.FULL_BACKWARD: I_SLOT}
#: An operation's unit is `op >> SLOT_BITS`, and its slot `op & SLOT_MASK`.
SLOT_BITS = (len(_KINDS) - 1).bit_length()
SLOTS = 1 << SLOT_BITS
SLOT_MASK = SLOTS - 1


class FlatSchedule:
    """An order for each rank, each unit's choices, and what those make each operation cost."""

    def __init__(self, placed: PlacedCosts, rows: list[list[int]], checkpointed: list[int]) -> None:
        self.placed = placed
        self.microbatches = placed.problem.microbatches
        self.rows = rows
        self.checkpointed = checkpointed
        self.fused = [True] * len(checkpointed)
        self.ahead = [False] * len(checkpointed)
        for row in rows:
            for op in row:
                if op & SLOT_MASK == W_SLOT:
                    self.fused[op >> SLOT_BITS] = False
                elif op & SLOT_MASK == R_SLOT:
                    self.ahead[op >> SLOT_BITS] = True
        self.duration = [0.0] * (SLOTS * len(checkpointed))
        self.rise = self.duration.copy()
        #: What an operation adds to its rank's memory for good.
        self.change = self.duration.copy()
        for unit in range(len(checkpointed)):
            self.price(unit)

    def price(self, unit: int) -> None:
        """Bring the unit's durations and sizes up to date with its choices."""
        placed, duration, rise, change = self.placed, self.duration, self.rise, self.change
        stage, op, checkpointed = unit // self.microbatches, SLOTS * unit, self.checkpointed[unit]
        cost, fixed, overhead = placed.cost[stage], placed.fixed[stage], placed.problem.overhead
        duration[op] = fixed + cost.forward
        rise[op] = cost.forward_rise[checkpointed]
        change[op] = cost.kept[checkpointed]
        if self.ahead[unit]:
            duration[op + R_SLOT] = overhead + cost.recompute[checkpointed]
            rise[op + R_SLOT] = cost.recompute_rise[checkpointed]
            change[op + R_SLOT] = cost.kept[0] - cost.kept[checkpointed]
            checkpointed = 0
        if self.fused[unit]:
            duration[op + I_SLOT] = fixed + cost.recompute[checkpointed] + cost.backward_input + cost.backward_weight
            rise[op + I_SLOT] = cost.backward_rise[checkpointed]
            change[op + I_SLOT] = -cost.kept[checkpointed]
        else:
            duration[op + I_SLOT] = fixed + cost.recompute[checkpointed] + cost.backward_input
            rise[op + I_SLOT] = cost.input_rise[checkpointed]
            change[op + I_SLOT] = cost.stash - cost.kept[checkpointed]
            duration[op + W_SLOT] = overhead + cost.backward_weight + cost.split_overhead
            rise[op + W_SLOT] = cost.weight_rise
            change[op + W_SLOT] = -cost.stash

    def copy(self) -> FlatSchedule:
        other = copy.copy(self)
        other.rows = [row.copy() for row in self.rows]
        other.checkpointed, other.fused, other.ahead = self.checkpointed.copy(), self.fused.copy(), self.ahead.copy()
        other.duration, other.rise, other.change = self.duration.copy(), self.rise.copy(), self.change.copy()
        return other

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))

    @classmethod
    def from_schedule(cls, placed: PlacedCosts, schedule: Schedule) -> FlatSchedule:
        count = placed.problem.microbatches
        rows = [[SLOTS * (s * count + j) + _SLOT_OF[kind] for s, kind, j in row] for row in schedule.order]
        return cls(placed, rows, [schedule.dropped(s, j) for s in range(len(placed.stages)) for j in range(count)])

    def to_schedule(self) -> Schedule:
        count = self.microbatches

        def named(op: int) -> Op:
            stage, microbatch = divmod(op >> SLOT_BITS, count)
            is_fused = op & SLOT_MASK == I_SLOT and self.fused[op >> SLOT_BITS]
            return Op(stage, OpKind.FULL_BACKWARD if is_fused else _KINDS[op & SLOT_MASK], microbatch)

        table = [self.checkpointed[at : at + count] for at in range(0, len(self.checkpointed), count)]
        return Schedule(self.placed.stages, [map(named, row) for row in self.rows], table)
