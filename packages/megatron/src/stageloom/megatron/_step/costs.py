"""One set of costs for every rank of the model, from what each one's probes saw."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stageloom.core import Backend
from stageloom.megatron._step.probe import MEGATRONS, TIMES, Figures
from stageloom.schedules import BlockCost, Costs, Stage
from stageloom.schedules.stages import Communicator, with_message_costs

#: A deferred product finds its factors out of the cache. This also keeps the search from splitting for nothing.
_SPLIT_OVERHEAD = 0.02
_MACHINE = ("transfer", "message_overhead", "reserved")


class Measured(NamedTuple):
    """The costs that the probes found."""

    costs: Costs
    #: The same, with the memory that Megatron's own linear layers take.
    megatrons: Costs
    #: Whether any forward draws random numbers.
    draws: bool


def agreed_costs(
    own: Sequence[Sequence[Figures]],
    draws: bool,
    stages: Sequence[Stage],
    comm: Communicator,
    groups: Any,
    backend: Backend,
) -> Measured:
    """`own` has the blocks of each of this rank's chunks.

    Tensor, context and expert ranks meet in collectives inside an operation, and replicas between operations, so all
    of them must plan from the same figures. The largest of each is taken, which rounding cannot make differ.
    """
    ranks = comm.gather("sharing costs", (own, draws))
    tables = [each for index, stage in enumerate(stages) for each in ranks[stage.rank][0][index // comm.ranks]]
    messages = with_message_costs(Costs(blocks=tuple(map(_block, tables))), comm)
    tables.append({"draws": any(draws for _, draws in ranks), **{name: getattr(messages, name) for name in _MACHINE}})
    shared = torch.tensor([x for table in tables for x in table.values()], dtype=torch.float32, device=backend.device)
    for group in (groups.tp, groups.dp_cp):
        if group is not None and group.size() > 1:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    values = iter(shared.tolist())
    *tables, machine = [{name: next(values) for name in table} for table in tables]
    draws, blocks = bool(machine.pop("draws")), _pooled(list(map(_block, tables)))
    for stage in stages:
        # A dropped block keeps its input. The last is never dropped, and with this the search sees no gain in it.
        blocks[stage.stop - 2] = replace(blocks[stage.stop - 2], output=blocks[stage.stop - 1].activation)
    theirs = [replace(block, transient_backward=table[MEGATRONS]) for block, table in zip(blocks, tables, strict=True)]
    return Measured(Costs(blocks=tuple(blocks), **machine), Costs(blocks=tuple(theirs), **machine), draws)


def _block(figures: Figures) -> BlockCost:
    fields: dict[str, Any] = {name: value for name, value in figures.items() if name != MEGATRONS}
    return BlockCost(**fields, split_overhead=_SPLIT_OVERHEAD * figures["backward_weight"])


def _pooled(blocks: list[BlockCost]) -> list[BlockCost]:
    """Layers of one size, and about one speed, get one time. One step's noise would otherwise decide the order."""
    alike = defaultdict(list)
    for block in blocks:
        alike[block.activation, block.weight_stash].append(block)
    typical: dict[object, dict[str, Any]] = {
        key: {name: statistics.median(getattr(block, name) for block in same) for name in TIMES}
        for key, same in alike.items()
    }
    pooled = [replace(block, **typical[block.activation, block.weight_stash]) for block in blocks]
    return [
        new if new.work / 1.5 <= old.work <= new.work * 1.5 else old for old, new in zip(blocks, pooled, strict=True)
    ]
