"""The lines that say what is about to run."""

from stageloom.core._internal import choose_backend
from stageloom.profiler import Plan
from stageloom.schedules._internal import PerRank, fits, format_bytes, rankwise, usable_memory
from stageloom.trainer._data.batches import describe_repeats
from stageloom.trainer._data.batching import Batching
from stageloom.trainer._model.model import Model
from stageloom.trainer._precision.config import PrecisionConfig
from stageloom.trainer._text import counted
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.peak import Peak
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.pipeline.predict import asked_limit, free_memory
from stageloom.trainer._train.recovery.plan import was_replanned


def describe_job(job: Job, model: Model, offset: int = 0) -> str:
    """`offset` is how many more examples a resumed run has used than its steps would at this batch size."""
    config, choice = job.config, choose_backend()
    optimizer = "" if config.optimizer.name == "adamw" else f", with {config.optimizer.name}"
    optimizer += "" if config.optimizer.schedule == "cosine" else f", a {config.optimizer.schedule} schedule"
    rate = "" if config.optimizer.lr is None else f", peak learning rate {config.optimizer.lr:g}"
    data = "\n             ".join(job.data.lines)
    return (
        f"backend      {choice.backend.name} ({choice.backend.describe()})\n             {choice.reason}\n"
        f"model        {model.describe()}\n"
        f"precision    {_describe_precision(config.precision)}{_because(job.reasons.dtype)}\n"
        f"layout       {_describe_layout(job)}\n"
        f"data         {data}\n"
        f"objective    {job.objective.describe()}{optimizer}{rate}\n"
        f"length       {_describe_length(job, offset)}"
    )


def describe_plan(job: Job, pipe: PlannedPipeline) -> str:
    schedule = pipe.prediction.schedule
    name = job.config.pipeline.plan or job.config.pipeline.schedule
    recomputed = sum(map(sum, schedule.recompute)) / (schedule.stages[-1].stop * schedule.microbatches)
    return (
        f"schedule     {name}: {counted(len(schedule.stages), 'stage')} on "
        f"{counted(schedule.ranks, 'rank')}, {counted(schedule.microbatches, 'microbatch', 'es')}"
        + (f", {recomputed:.0%} of blocks recomputed" if recomputed else "")
        + (f", {freed:.0%} of activations rebuilt in parts" if (freed := pipe.prediction.freed) else "")
        + (_describe_saved(job, job.plan.saved, pipe.prediction) if job.plan.saved else "")
        + _describe_speeds(pipe)
        + f"\nmicrobatch   {_describe_microbatch(job, pipe.batching)}"
        + (f"\nMFU          of {_describe_peak(pipe.peak)}" if pipe.peak else "")
        + f"\nmemory       {_describe_memory(job, pipe.prediction)}"
    )


def _describe_speeds(pipe: PlannedPipeline) -> str:
    speeds = pipe.costs.speed if pipe.costs else ()
    if len(set(speeds)) < 2:
        return ""
    return f"\nspeeds       {', '.join(f'{speed / max(speeds):.0%}' for speed in speeds)} of the fastest pipeline rank"


def _sizes(sizes: PerRank) -> str:
    return ", ".join(map(format_bytes, sizes)) if isinstance(sizes, tuple) else format_bytes(sizes)


def _describe_microbatch(job: Job, batching: Batching) -> str:
    size = counted(batching.rows, job.data.unit)
    parts = [f"about {size} (auto), regrouped by cost within {batching.cap:,} tokens" if batching.cap else size]
    return ", ".join([*parts, *["no padding"] * batching.flat, *["shared prompts"] * batching.shares])


def _describe_peak(peak: Peak) -> str:
    return f"{peak.flops / 1e12:.3g} TFLOP/s a rank, {peak.source}"


def _because(reason: str) -> str:
    return f" (auto: {reason})" if reason else ""


def _describe_memory(job: Job, plan: Plan) -> str:
    peak, own = f"a peak of {format_bytes(max(plan.peak_bytes))} a rank", asked_limit(job, plan.layout)
    if plan.memory_limit is None:
        return f"{peak}, with no limit"
    if isinstance(plan.memory_limit, tuple):
        peak = f"peaks of {_sizes(plan.peak_bytes)}"
    within, free = f"{peak}, within {_sizes(plan.memory_limit)}", free_memory(plan.profile, plan.layout)
    if was_replanned(plan):
        return f"{within} (lowered after running out of memory)"
    if plan.memory_limit == own:
        return f"{within} (pipeline.memory_limit)"
    too_much = f"; pipeline.memory_limit={job.config.pipeline.memory_limit} is more than there is" if own else ""
    is_tight = not fits(plan.memory_limit, rankwise(usable_memory, free))
    reserve = "where no plan leaves the whole reserve" if is_tight else "less a reserve"
    return f"{within} (auto: the {_sizes(free)} that is free, {reserve}{too_much})"


def _describe_length(job: Job, offset: int) -> str:
    train, unit = job.config.train, job.data.unit
    examples = offset + train.steps * train.global_batch
    epochs = examples / len(job.data.train)
    figure = f"{epochs:.3g}" if epochs < 100 else f"{epochs:,.0f}"
    return (
        f"{counted(train.steps, 'step')} of {counted(train.global_batch, unit)}: {figure} epoch{'s' * (figure != '1')}"
        + (f"\nmix          {describe_repeats(job.data.train, examples)}" if job.data.train.sources else "")
    )


def _describe_layout(job: Job) -> str:
    parallel, microbatches = job.config.parallel, job.config.train.microbatches
    parts = [f"pipeline {parallel.pipeline} x data {parallel.data} x tensor {parallel.tensor}"]
    parts[0] += f" x context {parallel.context}" * (parallel.context > 1)
    parts += [f"experts divided among {parallel.expert} data ranks"] * (parallel.expert > 1)
    parts += ["sequence parallel"] * (parallel.sequence and parallel.tensor > 1)
    if parallel.data * parallel.context > 1 and parallel.shard != "none":
        parts.append(f"sharded {parallel.shard}")
    if job.config.train.micro_batch and microbatches % parallel.data:
        parts.append(f"{microbatches} microbatches shared unevenly")
    if job.plan.saved and job.plan.saved.layout.sequence_parallel and not parallel.sequence:
        parts.append("without the plan's sequence parallelism")
    return "\n             ".join([", ".join(parts) + _because(job.reasons.layout), *job.reasons.devices])


def _describe_saved(job: Job, saved: Plan, taken: Plan) -> str:
    config = job.config
    return (
        f"\n             a batch of {config.train.global_batch} x {config.data.length} in microbatches of "
        f"{config.train.micro_batch}, planned at {saved.step_seconds:.3g} s a step"
        + ", and changed to fit the memory"
        * (taken.schedule != saved.schedule)
    )


def _describe_precision(config: PrecisionConfig) -> str:
    exceptions = {**config.overrides, **dict.fromkeys(config.keep_fp32, "fp32")}
    parts = [config.dtype, *(f"{pattern} in {dtype}" for pattern, dtype in exceptions.items())]
    if {config.dtype, *config.overrides.values()} != {"fp32"}:
        parts.append("fp32 master weights and gradients")
    if config.scales_loss:
        parts.append(f"loss scale {config.loss_scale:g}" if config.loss_scale else "dynamic loss scale")
    return ", ".join(parts)
