"""Pipeline schedules: generate, search, simulate and run them. Only running imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from stageloom.schedules._plan.bounds import lower_bound
from stageloom.schedules._plan.costs import BlockCost, Case, Costs, Saving
from stageloom.schedules._plan.errors import DoesNotFit
from stageloom.schedules._plan.files import read_case, read_schedule, write_case, write_schedule
from stageloom.schedules._plan.generators import generate
from stageloom.schedules._plan.kinds import KINDS
from stageloom.schedules._plan.operations import Op
from stageloom.schedules._plan.placement import place
from stageloom.schedules._plan.recompute import MODES as RECOMPUTE_MODES
from stageloom.schedules._plan.recompute import with_recompute
from stageloom.schedules._plan.schedule import Schedule, Stage
from stageloom.schedules._plan.simulator import Simulation, simulate
from stageloom.schedules._plan.svg import write_svg
from stageloom.schedules._plan.terminal import format_timeline
from stageloom.schedules._plan.trace import write_trace
from stageloom.schedules._plan.validation import validate

if TYPE_CHECKING:
    from stageloom.core._context import context_attention, join_tokens, split_tokens, sum_tokens
    from stageloom.schedules._plan.search import search
    from stageloom.schedules._runtime.measure.block_costs import measure_costs
    from stageloom.schedules._runtime.parallel.cross_entropy import split_cross_entropy
    from stageloom.schedules._runtime.parallel.tensor_plan import TensorSplit
    from stageloom.schedules._runtime.pipeline.pipeline import Pipeline
    from stageloom.schedules._runtime.stage.grouped import expert_linear
    from stageloom.schedules._runtime.stage.losses import StepResult

__all__ = [
    "KINDS",
    "RECOMPUTE_MODES",
    "BlockCost",
    "Case",
    "Costs",
    "DoesNotFit",
    "Op",
    "Pipeline",
    "Saving",
    "Schedule",
    "Simulation",
    "Stage",
    "StepResult",
    "TensorSplit",
    "context_attention",
    "expert_linear",
    "format_timeline",
    "generate",
    "join_tokens",
    "lower_bound",
    "measure_costs",
    "place",
    "read_case",
    "read_schedule",
    "search",
    "simulate",
    "split_cross_entropy",
    "split_tokens",
    "sum_tokens",
    "validate",
    "with_recompute",
    "write_case",
    "write_schedule",
    "write_svg",
    "write_trace",
]

_LAZY = {
    "Pipeline": "_runtime.pipeline.pipeline",
    "StepResult": "_runtime.stage.losses",
    "TensorSplit": "_runtime.parallel.tensor_plan",
    "expert_linear": "_runtime.stage.grouped",
    "measure_costs": "_runtime.measure.block_costs",
    "search": "_plan.search",
    "split_cross_entropy": "_runtime.parallel.cross_entropy",
    **dict.fromkeys(("context_attention", "join_tokens", "split_tokens", "sum_tokens"), ".core._context"),
}

if not TYPE_CHECKING:  # a visible __getattr__ would make every misspelt import type-check

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
