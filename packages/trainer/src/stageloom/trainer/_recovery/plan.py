"""A resumed run keeps its plan, so that its losses are those of a run that never stopped."""

from dataclasses import replace

import yaml

from stageloom import profiler
from stageloom.core import UsageError, get_backend
from stageloom.schedules import Schedule
from stageloom.trainer._checkpoint.identity import changed_settings, config_record
from stageloom.trainer._job import Job
from stageloom.trainer._run.folder import CONFIG, PREDICTION

_NO_BEARING = (
    "run.",
    "optimizer.",
    "checkpoint.",
    "recovery.",
    "evaluation.",
    "sample.",
    "train.steps",
    "pipeline.timeout",
)


def stored_plan(job: Job) -> profiler.Plan | None:
    """The plan in the run's folder, if it was made on this hardware."""
    try:
        plan = profiler.read_plan(job.config.run.folder / PREDICTION)
    except UsageError:
        return None
    return plan if plan.profile.about.get("hardware") == get_backend().describe() else None


def still_fits(plan: profiler.Plan, job: Job) -> bool:
    """Whether the run would be planned from the same settings again."""
    try:
        before = yaml.safe_load((job.config.run.folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    pinned = job.plan.schedule
    if isinstance(pinned, Schedule) and job.config.pipeline.recompute is None and pinned != plan.schedule:
        return False
    # Another release may cut the model into other blocks.
    if plan.schedule.stages[-1].stop != job.blocks or not _has_sections(before):
        return False
    return all(key.startswith(_NO_BEARING) for key in changed_settings(before, config_record(job.config)))


def _has_sections(config: object) -> bool:
    return isinstance(config, dict) and all(isinstance(each, dict) for key, each in config.items() if key != "version")


def with_kernels_of(plan: profiler.Plan | None, job: Job) -> Job:
    """Another layout needs a new schedule, but not new kernels."""
    if plan is None or job.plan.kernels is not None or plan.profile.about.get("dtype") != job.config.precision.dtype:
        return job
    return replace(job, plan=replace(job.plan, kernels=plan.profile.kernels))
