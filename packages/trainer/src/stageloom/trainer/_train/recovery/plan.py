"""A resumed run keeps its plan, so that its losses are those of a run that never stopped.

That includes the schedules that it changed to, and their steps. Only running out of memory makes a new plan.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace

import yaml

from stageloom import profiler
from stageloom.core import UsageError, get_backend
from stageloom.schedules import DoesNotFit, Schedule
from stageloom.schedules._internal import as_full, format_bytes, per_rank
from stageloom.trainer._distributed.collectives import gather, on_first_rank
from stageloom.trainer._launch.failures import MEMORY_ADVICE, Cause, Failure
from stageloom.trainer._log import log
from stageloom.trainer._optimizer.config import RATE_KEYS
from stageloom.trainer._run.folder import CONFIG, PREDICTION
from stageloom.trainer._train.identity import changed_settings, config_record
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.predict import free_memory, predict
from stageloom.trainer._train.recovery.memory import HostMemory

_NO_BEARING = (
    "run.",
    *(f"optimizer.{key}" for key in (*RATE_KEYS, "weight_decay", "beta", "eps", "max_grad")),
    "checkpoint.",
    "recovery.",
    "evaluation.",
    "sample.",
    "tracking.",
    "data.workers",
    "data.check_disk",
    "train.steps",
    "train.callbacks",
    "pipeline.timeout",
)
# In the `about` of a plan's profile, which is stored with it.
_REPLANNED, _PINNED = "replanned", "pinned"


@dataclass(frozen=True)
class EarlierPlan:
    """What a run's folder holds of a plan."""

    #: None if it has none from this hardware.
    stored: profiler.Plan | None
    #: The one to go on with: that, a leaner one, or None if the run has to be planned from the start.
    usable: profiler.Plan | None
    #: For a plan from the start, after larger microbatches have run out of memory.
    most_rows: int | None = None

    @property
    def is_new(self) -> bool:
        return self.usable is not None and self.usable is not self.stored

    @property
    def has_same_stages(self) -> bool:
        """Then each rank's snapshots are of its own blocks."""
        return bool(self.stored and self.usable and self.stored.schedule.stages == self.usable.schedule.stages)


def earlier_plan(job: Job, memory: HostMemory) -> EarlierPlan:
    """Every rank calls this. Hosts may differ, and the plan is the first rank's."""
    stored = on_first_rank(lambda: _stored_plan(job))
    usable = stored if on_first_rank(lambda: stored is not None and _still_fits(stored, job)) else None
    has_buffers = any(gather(memory.ranks()))
    if failure := on_first_rank(lambda: _take_failure(memory)):
        frees_buffers = has_buffers and on_first_rank(lambda: not memory.kill_file.exists())
        leaner, most_rows = on_first_rank(lambda: _leaner(job, usable, failure, frees_buffers))
        if failure.cause == Cause.OOM_KILL:
            on_first_rank(memory.kill_file.touch)
        return EarlierPlan(stored, leaner, most_rows)
    # Buffers hide how much memory the host has, and a run that left them has only just had room.
    if usable and not has_buffers:
        layout, free = usable.layout, gather(get_backend().memory_capacity())
        had = per_rank(free_memory(usable.profile, layout), layout.pipeline)
        needs = [min(peak, 0.9 * size) for peak, size in zip(usable.peak_bytes, had, strict=True)]
        if any(size < needs[rank * layout.pipeline // len(free)] for rank, size in enumerate(free)):
            return EarlierPlan(stored, None)
    return EarlierPlan(stored, usable)


def was_replanned(plan: profiler.Plan) -> bool:
    return _REPLANNED in plan.profile.about


def noting_pinned(plan: profiler.Plan, job: Job) -> profiler.Plan:
    """A schedule from a file may have been changed to fit, so the plan says which one it came from."""
    return _noting(plan, _PINNED, _digest(job.plan.schedule)) if isinstance(job.plan.schedule, Schedule) else plan


def _noting(plan: profiler.Plan, key: str, value: str) -> profiler.Plan:
    return replace(plan, profile=replace(plan.profile, about={**plan.profile.about, key: value}))


def _digest(schedule: Schedule) -> str:
    return hashlib.sha256(str(schedule).encode()).hexdigest()[:16]


def _take_failure(memory: HostMemory) -> Failure | None:
    try:
        text = memory.failure_file.read_text()
    except OSError:
        return None
    memory.failure_file.unlink()
    return Failure.from_json(text)


def _leaner(
    job: Job, plan: profiler.Plan | None, failure: Failure, frees_buffers: bool
) -> tuple[profiler.Plan | None, int | None]:
    """Each call gives up something or raises, but for a few after a kill, so a run cannot go round for ever.

    Returns the plan to go on with, or else the most examples that a new one may have in a microbatch.
    """
    killed, remedies, most_rows = failure.cause == Cause.OOM_KILL, [], None
    # An accelerator's plan does not bear on the host's memory.
    plan_helps = not (killed and get_backend().device_count())
    if plan and plan_helps and not _is_pinned(job):
        layout, peak = replace(plan.layout, split=None, schedule="auto", recompute=None), max(plan.peak_bytes)
        with suppress(DoesNotFit):
            plan = _noting(
                predict(job, plan.profile, layout, below=as_full(plan.peak_bytes, plan.memory_limit)),
                _REPLANNED,
                "out of memory",
            )
            remedies.append(f"a plan for {format_bytes(max(plan.peak_bytes))} in place of {format_bytes(peak)}")
        # A mean over microbatches would change with their number.
        may_regroup = not job.config.train.micro_batch and not job.plan.saved and job.objective.reduction == "token"
        if not remedies and may_regroup and plan.layout.micro_batch > 1:
            (job.config.run.folder / PREDICTION).unlink(missing_ok=True)  # or the next failure would start from it too
            most_rows = plan.layout.micro_batch // 2
            remedies.append("twice as many microbatches")
    if killed and frees_buffers:
        remedies.append("less room for snapshots")
    if remedies:
        log.info(f"replanned    {failure.message}. The run goes on with {', and '.join(remedies)}.")
    elif failure.may_repeat:
        log.info(f"restarted    {failure.message}. Nothing can be given up, so the run tries again as it was.")
    elif plan_helps:
        raise UsageError(failure.message + _why_not(job, "and no plan needs less" if plan else "before the first step"))
    else:
        raise UsageError(f"{failure.message}. Give the job more of the host's memory, or start fewer ranks on a host.")
    return None if most_rows else plan, most_rows


def _is_pinned(job: Job) -> bool:
    """A saved plan may be changed to fit, as it is at the start."""
    return isinstance(job.plan.schedule, Schedule) and not job.plan.saved


def _why_not(job: Job, reason: str) -> str:
    if _is_pinned(job):
        return ", and pipeline.schedule pins the schedule. Leave that out, so that a leaner one can be planned."
    fixed = job.config.pipeline.schedule != "auto" or job.config.pipeline.recompute is not None
    return f", {reason}. {'Leave out pipeline.schedule and pipeline.recompute. ' if fixed else ''}{MEMORY_ADVICE}"


def _stored_plan(job: Job) -> profiler.Plan | None:
    """The plan in the run's folder, if it was made on this hardware."""
    try:
        plan = profiler.read_plan(job.config.run.folder / PREDICTION)
    except UsageError:
        return None
    return plan if plan.profile.about.get("hardware") == get_backend().describe() else None


def _still_fits(plan: profiler.Plan, job: Job) -> bool:
    """Whether the run would be planned from the same settings again."""
    try:
        before = yaml.safe_load((job.config.run.folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    pinned = job.plan.schedule
    if isinstance(pinned, Schedule) and pinned != plan.schedule and _digest(pinned) != plan.profile.about.get(_PINNED):
        return False
    # Another release may cut the model into other blocks.
    if not job.can_be_cut_into(plan.schedule.stages[-1].stop) or not _has_sections(before):
        return False
    # Before blocks offered savings, a head that kept its logits was the exception. Now it would pass the plan's peak.
    kinds = [kind for each in plan.profile.measurements for kind in each.kinds.values()]
    if all(kind.rebuild is None for kind in kinds) and "keeps logits" not in plan.profile.about:
        return False
    return all(key.startswith(_NO_BEARING) for key in changed_settings(before, config_record(job.config)))


def _has_sections(config: object) -> bool:
    return isinstance(config, dict) and all(isinstance(each, dict) for key, each in config.items() if key != "version")


def with_kernels_of(plan: profiler.Plan | None, job: Job) -> Job:
    """Another layout needs a new schedule, but not new kernels."""
    if plan is None or job.plan.kernels is not None or plan.profile.about.get("dtype") != job.config.precision.dtype:
        return job
    return replace(job, plan=replace(job.plan, kernels=plan.profile.kernels))
