"""From the `pipeline` section and a fresh profile to the schedule that a run takes, and its price."""

from dataclasses import replace
from functools import partial

from stageloom.core import UsageError
from stageloom.profiler import Layout, Plan, Profile, price
from stageloom.profiler._internal import pipeline_costs
from stageloom.schedules import DoesNotFit, with_recompute
from stageloom.trainer._job import Job


def predict(job: Job, profile: Profile, layout: Layout) -> Plan:
    """Refuses a schedule whose step, update included, would exceed the memory limit."""
    if not profile.measurements:
        raise UsageError(
            "a single block ran out of memory on one microbatch. Lower train.micro_batch or data.sequence_length."
        )
    schedule, batch = job.plan.schedule, job.config.train.global_batch
    mode, limit = job.config.pipeline.recompute, job.config.pipeline.memory_bytes
    priced = partial(price, profile, global_batch=batch, memory_limit=limit)
    if isinstance(schedule, str):
        plan = priced(replace(layout, schedule=schedule, recompute=mode if schedule == "auto" else mode or "none"))
    else:
        if mode is not None:
            costs = pipeline_costs(profile, layout, global_batch=batch)
            schedule = with_recompute(schedule, mode, costs=costs, memory_limit=limit)
        if saved := job.plan.saved:
            layout = replace(layout, schedule=saved.layout.schedule)
        plan = priced(layout, schedule=schedule)
    if not plan.fits:
        raise DoesNotFit(limit or 0, max(plan.peak_bytes), "This schedule, with no further recomputation, does not fit")
    return plan
