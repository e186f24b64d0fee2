"""What the other members use and users do not. Members are released together, so nothing here is a promise."""

from importlib import import_module
from typing import TYPE_CHECKING

from stageloom.schedules._plan.budget import Budget, usable_memory
from stageloom.schedules._plan.kinds import V_KINDS, canonical_kind
from stageloom.schedules._plan.limits import MAX_BLOCKS
from stageloom.schedules._plan.operations import BACKWARDS, TRAITS, OpKind
from stageloom.schedules._plan.per_rank import GivenLimit, PerRank, fits, fullest, parse_limit, per_rank, rankwise
from stageloom.schedules._plan.rebalancing import rebalance
from stageloom.schedules._plan.recompute import canonical_mode
from stageloom.schedules._plan.schedule import Drop, resized
from stageloom.schedules._plan.simulator import Span
from stageloom.schedules._plan.sizes import format_bytes, parse_bytes

if TYPE_CHECKING:
    from stageloom.schedules._plan.search import auto, peak_of_1f1b, priced, with_slack
    from stageloom.schedules._runtime.measure.block_costs import BlockProbe, over_samples
    from stageloom.schedules._runtime.measure.message_costs import measure_messages
    from stageloom.schedules._runtime.parallel.expert_module import GROUPED
    from stageloom.schedules._runtime.parallel.expert_plan import optional_modules
    from stageloom.schedules._runtime.pipeline.executor import Stopwatch
    from stageloom.schedules._runtime.pipeline.planner import as_full, within_reach
    from stageloom.schedules._runtime.pipeline.repricing import (
        Parts,
        Repricing,
        TimedStep,
        operations_of,
        scaled,
        summed,
    )
    from stageloom.schedules._runtime.pipeline.speeds import device_name, relative_speeds
    from stageloom.schedules._runtime.stage.blocks import Block, derive_seed
    from stageloom.schedules._runtime.stage.boundary import tracked
    from stageloom.schedules._runtime.stage.grouped import is_experts, run_experts
    from stageloom.schedules._runtime.stage.savings import Freed, Offer
    from stageloom.schedules._runtime.utils.internals import next_node_number

__all__ = [
    "BACKWARDS",
    "GROUPED",
    "MAX_BLOCKS",
    "TRAITS",
    "V_KINDS",
    "Block",
    "BlockProbe",
    "Budget",
    "Drop",
    "Freed",
    "GivenLimit",
    "Offer",
    "OpKind",
    "Parts",
    "PerRank",
    "Repricing",
    "Span",
    "Stopwatch",
    "TimedStep",
    "as_full",
    "auto",
    "canonical_kind",
    "canonical_mode",
    "derive_seed",
    "device_name",
    "fits",
    "format_bytes",
    "fullest",
    "is_experts",
    "measure_messages",
    "next_node_number",
    "operations_of",
    "optional_modules",
    "over_samples",
    "parse_bytes",
    "parse_limit",
    "peak_of_1f1b",
    "per_rank",
    "priced",
    "rankwise",
    "rebalance",
    "relative_speeds",
    "resized",
    "run_experts",
    "scaled",
    "summed",
    "tracked",
    "usable_memory",
    "with_slack",
    "within_reach",
]

_LAZY = {
    "GROUPED": "_runtime.parallel.expert_module",
    "Block": "_runtime.stage.blocks",
    "BlockProbe": "_runtime.measure.block_costs",
    "Freed": "_runtime.stage.savings",
    "Offer": "_runtime.stage.savings",
    "Parts": "_runtime.pipeline.repricing",
    "Repricing": "_runtime.pipeline.repricing",
    "Stopwatch": "_runtime.pipeline.executor",
    "TimedStep": "_runtime.pipeline.repricing",
    "as_full": "_runtime.pipeline.planner",
    "auto": "_plan.search",
    "derive_seed": "_runtime.stage.blocks",
    "device_name": "_runtime.pipeline.speeds",
    "is_experts": "_runtime.stage.grouped",
    "measure_messages": "_runtime.measure.message_costs",
    "optional_modules": "_runtime.parallel.expert_plan",
    "over_samples": "_runtime.measure.block_costs",
    "next_node_number": "_runtime.utils.internals",
    "operations_of": "_runtime.pipeline.repricing",
    "peak_of_1f1b": "_plan.search",
    "priced": "_plan.search",
    "relative_speeds": "_runtime.pipeline.speeds",
    "run_experts": "_runtime.stage.grouped",
    "scaled": "_runtime.pipeline.repricing",
    "summed": "_runtime.pipeline.repricing",
    "tracked": "_runtime.stage.boundary",
    "with_slack": "_plan.search",
    "within_reach": "_runtime.pipeline.planner",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{_LAZY[name]}"), name)
