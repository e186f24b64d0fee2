"""The job's model as a Pipeline. Each rank materialises only its own blocks."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import nn

from stageloom.core import UsageError
from stageloom.profiler import Plan, Repeats
from stageloom.profiler._internal import pipeline_costs
from stageloom.schedules import Costs, Schedule
from stageloom.trainer._model.drawing import Initialize, drawing_ahead, spare_threads
from stageloom.trainer._model.expert_load import expert_modules
from stageloom.trainer._model.flops import count_flops
from stageloom.trainer._model.model import ADDED, Model
from stageloom.trainer._model.teacher import WithTeacher
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.choosing import choose_plan
from stageloom.trainer._train.pipeline.halving import blocks_for, choose_cut
from stageloom.trainer._train.pipeline.measure import profile_model
from stageloom.trainer._train.pipeline.mesh import build_mesh
from stageloom.trainer._train.pipeline.peak import peak_rate
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.pipeline.typical import FirstSteps


def build_pipeline(
    job: Job, model: Model, blocks: Sequence[nn.Module], prediction: Plan | None = None
) -> PlannedPipeline:
    """Planned on the largest microbatch that the data can give, so that a memory limit holds on every step.

    With an earlier run's `prediction` nothing is measured, and its microbatches, schedule and kernels are used again.
    """
    config, parallel = job.config, job.config.parallel
    steps = FirstSteps(job, count_flops(model))
    if config.model.compile:
        _warm_up(job, model, blocks, steps, prediction.layout.micro_batch if prediction else config.train.rows)
    prediction = prediction or choose_cut(job, model, lambda each, cut: choose_plan(each, model, cut, steps))
    blocks = blocks_for(prediction.schedule, job, model)
    profile, layout = prediction.profile, prediction.layout
    peak = peak_rate(config.precision.dtype, tuple(profile.kernels.items())) if steps.flops else None
    costs = pipeline_costs(profile, layout, global_batch=config.train.global_batch)
    pipe = place_model(job, model, blocks, prediction.schedule, profile.kernels, layout.shard, costs)
    pipe.prediction, pipe.peak = prediction, peak
    pipe.batching = steps.batching(layout.micro_batch, reads_pixels=0 in pipe.local_blocks)
    pipe.first_steps, pipe.fills = steps, parallel.expert > 1 or layout.shard == "weights"
    return pipe


def place_model(
    job: Job,
    model: Model,
    blocks: Sequence[nn.Module],
    schedule: Schedule,
    kernels: Mapping[str, str],
    shard: Any,
    costs: Costs | None = None,
) -> PlannedPipeline:
    """As it is, it can evaluate. `build_pipeline` adds what training needs."""
    config, parallel = job.config, job.config.parallel
    whole = WithTeacher(model)
    splits = whole.tensor_plan(parallel.tensor_plan, sequence=parallel.sequence) if parallel.tensor > 1 else None
    is_transformers = whole.teacher or (config.model.name and not config.hiddens.enabled)
    with _initializing(job, model, blocks, schedule) as initialize:
        return PlannedPipeline(
            blocks,
            mesh=build_mesh(parallel),
            shard=shard,
            tensor_plan=splits,
            # Tests compare our own plans, the Llama's from scratch and T5's, with the unsplit models.
            check_tensor_plan=bool(parallel.tensor_plan or is_transformers) and parallel.check_tensor_plan,
            # A twin has shown it for a transformers model, with no need to hold a whole row's activations.
            check_context=job.model.is_custom or ADDED in model.added,
            experts=_experts(job, whole.module, blocks),
            model=whole.module,
            initialize=whole.initializer(initialize),
            seed=config.run.seed,
            timeout=config.pipeline.timeout,
            schedule=schedule,
            kernels=kernels,
            costs=costs,
            reduction="token" if job.objective.reduction == "token" else "microbatch",
        )


def _experts(job: Job, model: nn.Module, blocks: Sequence[nn.Module]) -> list[str]:
    if (ranks := job.config.parallel.expert) == 1:
        return []
    if not (found := expert_modules(model, blocks, is_custom=job.model.is_custom)):
        raise UsageError(f"parallel.expert={ranks} shares out the modules called `experts`, and the blocks have none")
    return found


def _warm_up(job: Job, model: Model, blocks: Sequence[nn.Module], steps: FirstSteps, rows: int) -> None:
    """All ranks compile at once, before anything is timed. In a step each would wait for all those before it."""
    sample = steps.typical(rows) or steps.largest(rows)
    profile_model([job], model, blocks, [rows], Repeats(count=1), sample=sample, links=False)


def _initializing(
    job: Job, model: Model, blocks: Sequence[nn.Module], schedule: Schedule
) -> AbstractContextManager[Initialize | None]:
    """A model from scratch has this rank's weights drawn on all its cores."""
    if model.initialize is None or job.model.checkpoint or (threads := spare_threads()) == 1:
        return nullcontext(model.initialize)
    parallel = job.config.parallel
    place = dist.get_rank() // (parallel.ranks // parallel.pipeline) if parallel.pipeline > 1 else 0
    own = [block for start, stop, rank in schedule.stages if rank == place for block in blocks[start:stop]]
    return drawing_ahead(model.initialize, model.module, own, job.config.run.seed, threads)
