"""The nearest that Megatron-LM can run: 1F1B or interleaved, recomputing whole layers or their MLPs."""

from __future__ import annotations

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from typing import Any

from stageloom.core import UsageError
from stageloom.profiler._plan.layout import Layout
from stageloom.profiler._plan.plan import Plan
from stageloom.profiler._plan.price import pipeline_costs, price
from stageloom.profiler._profile import BlockProfile, Profile, Setting
from stageloom.schedules import BlockCost, place

_DTYPE_FLAGS = {"bf16": ["--bf16"], "fp16": ["--fp16"], "fp8": ["--bf16", "--fp8-format", "hybrid"]}
#: Among the facts of a profile whose blocks recompute these modules.
_MODULES = "recompute_modules"
_SINKS = "key heads with sinks"


def megatron_plan(plan: Plan) -> Plan:
    """The same sizes under Megatron's schedules: the fastest that fits, or failing that, the least in memory.

    Megatron has no short microbatch, so the global batch is rounded up to whole ones. It recomputes nothing, each
    stage's first few layers (`--recompute-method block`), all layers, or for an estimate, only the MLPs or experts
    (`--recompute-modules`).
    """
    if lacking := _lacking(plan.profile):
        raise UsageError(f"Megatron-LM's pretraining script cannot run {lacking}.")
    if reason := _refusal(plan):
        raise UsageError(f"Megatron-LM {reason}.")
    shard = "none" if plan.layout.shard == "none" else "optimizer"
    layout, options = replace(plan.layout, shard=shard, split=None), list[Plan]()
    # Where it was not measured, the figures without it stand: it moves the same bytes, and only saves memory.
    if _needs_sequence_parallel(plan) and any(each.setting == _scattered(plan) for each in plan.profile.measurements):
        layout = replace(layout, sequence_parallel=True)
    # Megatron interleaves only whole rounds of microbatches.
    may_interleave = layout.pipeline > 1 and not plan.schedule.microbatches % layout.pipeline
    chunks = sorted({2, max(2, len(plan.stages) // layout.pipeline)}) if may_interleave else []
    for count in (1, *chunks):
        plain = replace(
            layout, schedule="interleaved" if count > 1 else "1f1b", recompute="none", stages_per_rank=count
        )
        with suppress(UsageError):  # too few blocks for so many stages
            options.append(kept := _priced(plan, plain))
            if not _beats_recomputing(kept):
                options.append(_fewest_layers(_priced(plan, replace(plain, recompute="layers"))))
                if selective := _recomputing_mlps(plan.profile):
                    options.append(_priced(replace(plan, profile=selective), plain))
    if not options:
        raise UsageError(f"Megatron-LM cannot place these blocks on {layout.pipeline} pipeline ranks. Use fewer.")
    return min(options, key=lambda each: (not each.fits, each.step_seconds if each.fits else each.excess))


def megatron_flags(plan: Plan) -> list[str]:
    """Megatron-LM's arguments for a plan, or for `megatron_plan(plan)` if Megatron cannot run it as it is."""
    plan = plan if _runs_as_it_is(plan) else megatron_plan(plan)
    layout, about = plan.layout, plan.profile.about
    is_hybrid, context = "hybrid_layer_pattern" in about, max(layout.context, _count(plan, "context_parallel_size"))
    values = {
        "tensor-model-parallel-size": layout.tensor,
        "pipeline-model-parallel-size": layout.pipeline,
        "expert-model-parallel-size": layout.expert if layout.expert > 1 else None,
        "pipeline-model-parallel-layout": _layout_text(plan) if layout.pipeline > 1 and not is_hybrid else None,
        "hybrid-layer-pattern": _hybrid_pattern(plan) if is_hybrid else None,
        "moe-token-dispatcher-type": "alltoall" if layout.expert > 1 and plan.profile.source == "estimated" else None,
        "context-parallel-size": context if context > 1 else None,
        "cp-comm-type": _context_exchange(plan) if context > 1 else None,
        "micro-batch-size": layout.micro_batch,
        "global-batch-size": plan.global_batch,
        "seq-length": plan.sequence_length,
    }
    flags = [word for name, value in values.items() if value is not None for word in (f"--{name}", str(value))]
    flags += ["--sequence-parallel"] * (bool(layout.sequence_parallel) or _needs_sequence_parallel(plan))
    flags += ["--use-distributed-optimizer"] * (layout.shard != "none")
    flags += ["--overlap-grad-reduce"] * (layout.replicas > 1)
    is_grouped = plan.profile.source == "estimated" and _has_experts(plan) and about.get("dtype") in ("bf16", "fp8")
    flags += ["--moe-grouped-gemm"] * is_grouped
    flags += ["--tp-comm-overlap"] * (about.get("stack") == "nemo" and bool(layout.sequence_parallel))
    flags += _recompute_flags(plan)
    # An estimate counts fp32 gradients. Unless told, Megatron keeps fp16 ones and an fp32 copy.
    if about.get("dtype") == "fp16" and plan.profile.source == "estimated":
        flags.append("--accumulate-allreduce-grads-in-fp32")
    return flags + _DTYPE_FLAGS.get(about.get("dtype", ""), [])


def _context_exchange(plan: Plan) -> str | None:
    """Transformer Engine has attention sinks only with all-to-alls, and no sliding window in its default ring."""
    if _count(plan, _SINKS):
        return "a2a"
    return "all_gather" if any("sliding" in kind for kind in plan.profile.kinds) else None


def _lacking(profile: Profile) -> str:
    return "layers in halves" if any("half" in kind for kind, _ in profile.blocks) else profile.about.get("tuning", "")


def _refusal(plan: Plan) -> str:
    """Megatron's ranks have equal shares, where a Pipeline's need not, and its kernels take fewer dtypes."""
    layout, length, dtype = plan.layout, plan.sequence_length, plan.profile.about.get("dtype")
    if layout.context > 1 and dtype == "fp32":
        return "splits a row only under fused attention, which has no fp32"
    if layout.expert > 1 and dtype == "fp16" and plan.profile.source == "estimated":
        return "has no expert parallelism in fp16"
    if layout.context > 1 and length % (2 * layout.context):
        return f"gives each of {layout.context} context ranks two equal parts of a row, which {length} tokens are not"
    if _count(plan, "experts") % layout.expert:
        return f"cannot divide {_count(plan, 'experts')} experts among {layout.expert} ranks"
    if layout.context > 1 and (heads := _count(plan, _SINKS)) % (ranks := layout.context * layout.tensor):
        return f"splits a row with attention sinks by heads, and cannot divide {heads} key heads among {ranks} ranks"
    if layout.tensor > 1 and "expert biases" in plan.profile.about:
        return "cannot split experts that have biases among tensor ranks"
    if not length % (layout.context * layout.tensor):
        return ""
    if _needs_sequence_parallel(plan):
        return (
            f"runs experts on {layout.tensor} tensor ranks only with sequence parallelism, which cannot divide a "
            f"sequence of {length}"
        )
    return f"cannot divide a sequence of {length} among its tensor ranks" if layout.sequence_parallel else ""


def _recompute_flags(plan: Plan) -> list[str]:
    about, most = plan.profile.about, max(_recomputed_layers(plan))
    if plan.layout.recompute == "layers":
        method, count = ("uniform", 1) if most == max(_layers(plan)) or not most else ("block", most)
        return ["--recompute-granularity", "full", "--recompute-method", method, "--recompute-num-layers", str(count)]
    core = ["core_attn"] * (about.get("attention") == "selective")
    if modules := [name for name in ("mlp", "moe") if name in about.get(_MODULES, "").split()]:
        return ["--recompute-granularity", "selective", "--recompute-modules", *core, *modules]
    return ["--recompute-granularity", "selective"] if core else []


def _layers(plan: Plan) -> list[int]:
    """Of each stage, without the embedding and the head."""
    marks = _marks(plan)
    return [len(marks[start:stop].strip("EL")) for start, stop, _ in plan.schedule.stages]


def _recomputed_layers(plan: Plan) -> list[int]:
    return [max(0, row[0] - (not stage)) for stage, row in enumerate(plan.schedule.recompute)] or [0]


def _fewest_layers(full: Plan) -> Plan:
    """Megatron's `block` method recomputes so many leading layers of every stage, and no multi-token layer."""
    if not full.fits or "m" in _marks(full) or _count(full, "mtp_num_layers"):
        return full

    def leading(count: int) -> Plan:
        rows = enumerate(full.schedule.recompute)
        table = tuple(tuple(min(each, count + (not stage)) for each in row) for stage, row in rows)
        sizes: dict[str, Any] = {"global_batch": full.global_batch, "sequence_length": full.sequence_length}
        schedule = replace(full.schedule, recompute=table)
        return price(full.profile, full.layout, memory_limit=full.memory_limit, schedule=schedule, **sizes)

    counts = range(1, max(_layers(full)))
    at = bisect_left(counts, True, key=lambda count: leading(count).fits)
    return leading(counts[at]) if at < len(counts) else full


def _recomputing_mlps(profile: Profile) -> Profile | None:
    """The blocks as they are under `--recompute-modules`, if the profile tells."""
    kinds = [kind for each in profile.measurements for kind, block in each.kinds.items() if block.mlp]
    if not kinds:
        return None

    def changed(block: BlockProfile) -> BlockProfile:
        if not block.mlp:
            return block
        return replace(
            block,
            activation=block.activation - block.mlp.bytes,
            backward_input=block.backward_input + block.mlp.seconds,
            transient_forward=block.transient_forward + block.mlp.bytes,
            transient_backward=block.transient_backward + block.mlp.bytes,
            savings=(),
            mlp=None,
        )

    modules = " ".join(sorted({"moe" if "expert" in kind else "mlp" for kind in kinds}))
    measurements = (replace(m, kinds={k: changed(block) for k, block in m.kinds.items()}) for m in profile.measurements)
    return replace(profile, about={**profile.about, _MODULES: modules}, measurements=tuple(measurements))


def _needs_sequence_parallel(plan: Plan) -> bool:
    """Megatron's expert layers refuse to train on tensor ranks without it."""
    return _has_experts(plan) and plan.layout.tensor > 1


def _has_experts(plan: Plan) -> bool:
    return plan.layout.expert > 1 or any("expert" in kind for kind in plan.profile.kinds)


def _scattered(plan: Plan) -> Setting:
    return Setting.of(replace(plan.layout, sequence_parallel=True), plan.sequence_length)


def _count(plan: Plan, fact: str) -> int:
    """A number among the profile's facts, or 0."""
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
        and not plan.schedule.savings
        and not _lacking(plan.profile)
        and not _refusal(plan)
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
