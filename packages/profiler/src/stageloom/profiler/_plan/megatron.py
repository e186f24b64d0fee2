"""The nearest that Megatron-LM can run: 1F1B or interleaved, with all layers recomputed or none."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import product

from stageloom.core import UsageError
from stageloom.profiler._plan.layout import Layout
from stageloom.profiler._plan.plan import Plan
from stageloom.profiler._plan.price import pipeline_costs, price
from stageloom.profiler._profile import Setting
from stageloom.schedules import BlockCost, place


def megatron_plan(plan: Plan) -> Plan:
    """The same sizes under Megatron's schedules: the fastest that fits, or failing that, the least in memory.

    Megatron has no short microbatch, so the global batch is rounded up to whole ones.
    """
    if _needs_sequence_parallel(plan) and plan.sequence_length % plan.layout.tensor:
        raise UsageError(
            f"Megatron-LM runs experts on {plan.layout.tensor} tensor ranks only with sequence parallelism, which "
            f"cannot divide a sequence of {plan.sequence_length}."
        )
    shard = "none" if plan.layout.shard == "none" else "optimizer"
    layout, options = replace(plan.layout, shard=shard, split=None), list[Plan]()
    # Where it was not measured, the figures without it stand: it moves the same bytes, and only saves memory.
    if _needs_sequence_parallel(plan) and any(each.setting == _scattered(plan) for each in plan.profile.measurements):
        layout = replace(layout, sequence_parallel=True)
    # Megatron interleaves only whole rounds of microbatches.
    may_interleave = layout.pipeline > 1 and not plan.schedule.microbatches % layout.pipeline
    chunks = sorted({2, max(2, len(plan.stages) // layout.pipeline)}) if may_interleave else []
    for count, mode in product([1, *chunks], ("none", "layers")):
        if mode == "layers" and options and _beats_recomputing(options[-1]):
            continue
        kind = "interleaved" if count > 1 else "1f1b"
        with suppress(UsageError):  # too few blocks for so many stages
            options.append(_priced(plan, replace(layout, schedule=kind, recompute=mode, stages_per_rank=count)))
    if not options:
        raise UsageError(f"Megatron-LM cannot place these blocks on {layout.pipeline} pipeline ranks. Use fewer.")
    return min(options, key=lambda each: (not each.fits, each.step_seconds if each.fits else max(each.peak_bytes)))


def megatron_flags(plan: Plan) -> list[str]:
    """Megatron-LM's arguments for a plan, or for `megatron_plan(plan)` if Megatron cannot run it as it is."""
    plan = plan if _runs_as_it_is(plan) else megatron_plan(plan)
    layout, about = plan.layout, plan.profile.about
    is_hybrid = "hybrid_layer_pattern" in about
    values = {
        "tensor-model-parallel-size": layout.tensor,
        "pipeline-model-parallel-size": layout.pipeline,
        "expert-model-parallel-size": layout.expert if layout.expert > 1 else None,
        "pipeline-model-parallel-layout": _layout_text(plan) if layout.pipeline > 1 and not is_hybrid else None,
        "hybrid-layer-pattern": _hybrid_pattern(plan) if is_hybrid else None,
        "context-parallel-size": context if (context := _count(plan, "context_parallel_size")) > 1 else None,
        "micro-batch-size": layout.micro_batch,
        "global-batch-size": plan.global_batch,
        "seq-length": plan.sequence_length,
    }
    flags = [word for name, value in values.items() if value is not None for word in (f"--{name}", str(value))]
    flags += ["--sequence-parallel"] * (bool(layout.sequence_parallel) or _needs_sequence_parallel(plan))
    flags += ["--use-distributed-optimizer"] * (layout.shard != "none")
    flags += ["--overlap-grad-reduce"] * (layout.data > 1)
    if layout.recompute == "layers":
        flags += ["--recompute-granularity", "full", "--recompute-method", "uniform", "--recompute-num-layers", "1"]
    elif about.get("attention") == "selective":
        flags += ["--recompute-granularity", "selective"]
    # An estimate counts fp32 gradients. Unless told, Megatron keeps fp16 ones and an fp32 copy.
    if about.get("dtype") == "fp16" and plan.profile.source == "estimated":
        flags.append("--accumulate-allreduce-grads-in-fp32")
    return flags + [f"--{dtype}" for dtype in ("bf16", "fp16") if about.get("dtype") == dtype]


def _needs_sequence_parallel(plan: Plan) -> bool:
    """Megatron's expert layers refuse to train on tensor ranks without it."""
    has_experts = plan.layout.expert > 1 or any("expert" in kind for kind in plan.profile.kinds)
    return has_experts and plan.layout.tensor > 1


def _scattered(plan: Plan) -> Setting:
    layout = plan.layout
    sizes = {"micro_batch": layout.micro_batch, "tensor": layout.tensor, "expert": layout.expert}
    return Setting(sequence_length=plan.sequence_length, sequence_parallel=True, **sizes)


def _count(plan: Plan, fact: str) -> int:
    """A number that a profile of a Megatron model records."""
    text = plan.profile.about.get(fact, "")
    return int(text) if text.isdecimal() and len(text) < 5 else 0


def _priced(plan: Plan, layout: Layout) -> Plan:
    batch, length = _whole_batch(plan), plan.sequence_length

    def at(layout: Layout) -> Plan:
        return price(plan.profile, layout, global_batch=batch, sequence_length=length, memory_limit=plan.memory_limit)

    if _multi_token_layers_are_together(found := at(layout)):
        return found
    # They go with the head, as one block.
    costs = pipeline_costs(plan.profile, layout, global_batch=batch, sequence_length=length)
    first = _marks(plan).find("m")
    tail = BlockCost(forward=sum(block.work for block in costs.blocks[first:]), backward_input=0, backward_weight=0)
    merged = replace(costs, blocks=(*costs.blocks[:first], tail))
    stages = place(layout.schedule, layout.pipeline, first + 1, costs=merged, stages_per_rank=layout.stages_per_rank)
    return at(replace(layout, split=(*(s.stop - s.start for s in stages[:-1]), len(costs.blocks) - stages[-1].start)))


def _beats_recomputing(plan: Plan) -> bool:
    """Whether it fits, and is faster than an even share of the work would be with the early stages' forwards twice."""
    work = sum(2 * stage.forward + stage.backward for stage in plan.stages) - plan.stages[-1].forward
    return plan.fits and plan.parts["pipeline"] <= plan.schedule.microbatches * work / plan.layout.pipeline


def _whole_batch(plan: Plan) -> int:
    return plan.schedule.microbatches * plan.layout.data * plan.layout.micro_batch


def _runs_as_it_is(plan: Plan) -> bool:
    layout, ranks = plan.layout, [stage.rank for stage in plan.stages]
    chunks = len(ranks) // layout.pipeline
    return (
        layout.schedule in ("1f1b", "interleaved")
        and layout.recompute in ("none", "layers")
        and layout.shard != "weights"
        and plan.global_batch == _whole_batch(plan)
        and ranks == [*range(layout.pipeline)] * chunks
        and (chunks == 1 or not plan.schedule.microbatches % layout.pipeline)
        and _multi_token_layers_are_together(plan)
        and (bool(layout.sequence_parallel) or not _needs_sequence_parallel(plan))
    )


def _multi_token_layers_are_together(plan: Plan) -> bool:
    """Megatron wants them all in one stage, which is its rank's last."""
    marks, count = _marks(plan), len(plan.stages)
    holders = [s for s, stage in enumerate(plan.stages) if "m" in marks[stage.blocks.start : stage.blocks.stop]]
    return not holders or (len(holders) == 1 and holders[0] >= count - plan.layout.pipeline)


def _marks(plan: Plan) -> str:
    """E is the embedding, t a layer, m a multi-token layer and L the head."""
    return "".join(["E", *("m" if "multi-token" in kind else "t" for kind in plan.profile.kinds[1:-1]), "L"])


def _layout_text(plan: Plan) -> str:
    """More stages than ranks interleave."""
    marks = _marks(plan)
    stages = [marks[stage.blocks.start : stage.blocks.stop] for stage in plan.stages]
    # A Megatron model's multi-token layers were measured with its head.
    stages[-1] = stages[-1].replace("L", "m" * _count(plan, "mtp_num_layers") + "L")
    return "|".join(stage.replace("t" * n, f"t*{n}") if (n := stage.count("t")) > 2 else stage for stage in stages)


def _hybrid_pattern(plan: Plan) -> str:
    """A hybrid model takes its stages in its pattern, which has no mark for the embedding or the head."""
    symbols, slash, multi_token = plan.profile.about["hybrid_layer_pattern"].partition("/")
    stages = (symbols[max(0, stage.blocks.start - 1) : stage.blocks.stop - 1] for stage in plan.stages)
    return "|".join(stages) + slash + multi_token
