"""The job's model as a Pipeline. Each rank materialises only its own blocks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stageloom.precision import Policy
from stageloom.profiler import Layout, Plan
from stageloom.profiler._internal import pipeline_costs
from stageloom.trainer._model.build import Model, build_model
from stageloom.trainer._model.drawing import Initialize, drawing_ahead, spare_threads
from stageloom.trainer._model.tensor_plan import tensor_plan
from stageloom.trainer._mup.scaling import scale_model
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.multi_token import MultiTokenPrediction
from stageloom.trainer._objectives.tokens import SharedHeadBlock
from stageloom.trainer._precision.build import cast_model
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.measure import BRIEFLY, profile_model
from stageloom.trainer._train.pipeline.mesh import build_mesh
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.pipeline.predict import predict


def build_blocks(job: Job, policy: Policy) -> tuple[Model, list[nn.Module]]:
    """The model, and its blocks as they will be trained: cast, and with those that the objective adds."""
    objective = job.config.objective
    model = build_model(job.model, job.config, head="score" if objective.kind == "orm" else "lm")
    blocks = [*model.blocks[:-1], *_multi_token_blocks(model, objective), model.blocks[-1]]
    model = scale_model(job, model)
    cast_model(model.module, blocks, policy)
    for block in blocks:
        # A margin is a small difference of large sums, and dropout's noise would drown it.
        block.train(not objective.compares_pairs)
    return model, blocks


def build_pipeline(
    job: Job, model: Model, blocks: Sequence[nn.Module], prediction: Plan | None = None
) -> PlannedPipeline:
    """Planned on the largest microbatch that the data can give, so that a memory limit holds on every step.

    With an earlier run's `prediction` nothing is measured, and its schedule and kernels are used again.
    """
    config, parallel = job.config, job.config.parallel
    shard: Any = parallel.shard if parallel.data > 1 else "none"
    if prediction is None:
        rows = min(config.train.micro_batch, config.train.global_batch)
        layout = Layout(
            pipeline=parallel.pipeline,
            data=parallel.data,
            tensor=parallel.tensor,
            micro_batch=rows,
            shard=shard,
        )
        prediction = predict(job, profile_model([job], model, blocks, [rows], BRIEFLY), layout)
    profile, layout = prediction.profile, prediction.layout
    with _initializing(job, model, blocks, prediction) as initialize:
        pipe = PlannedPipeline(
            blocks,
            mesh=build_mesh(parallel),
            shard=shard,
            tensor_plan=tensor_plan(model.module, parallel) if parallel.tensor > 1 else None,
            # Tests compare the families' own plans with the unsplit models.
            check_tensor_plan=bool(parallel.tensor_plan) and parallel.check_tensor_plan,
            model=model.module,
            initialize=initialize,
            seed=config.run.seed,
            timeout=config.pipeline.timeout,
            schedule=prediction.schedule,
            kernels=profile.kernels,
            costs=pipeline_costs(profile, layout, global_batch=config.train.global_batch),
            reduction="token" if config.objective.reduction == "token" else "microbatch",
        )
    pipe.prediction = prediction
    return pipe


def _initializing(
    job: Job, model: Model, blocks: Sequence[nn.Module], plan: Plan
) -> AbstractContextManager[Initialize | None]:
    """A model from scratch has this rank's weights drawn on all its cores."""
    if model.initialize is None or job.model.checkpoint or (threads := spare_threads()) == 1:
        return nullcontext(model.initialize)
    place = dist.get_rank() // (plan.layout.data * plan.layout.tensor) if plan.layout.pipeline > 1 else 0
    own = [block for start, stop, rank in plan.schedule.stages if rank == place for block in blocks[start:stop]]
    return drawing_ahead(model.initialize, model.module, own, job.config.run.seed, threads)


def _multi_token_blocks(model: Model, config: ObjectiveConfig) -> list[nn.Module]:
    """A block for each depth, so that the planner can spread them over the ranks like any layer."""
    if not config.mtp_depth:
        return []
    with torch.device("meta"):
        layers = [model.new_layer() for _ in range(config.mtp_depth)]
        mtp = MultiTokenPrediction(layers, model.hidden_size, norm=model.new_norm, weight=config.mtp_weight)
    model.module.add_module("mtp", mtp)
    return [SharedHeadBlock(mtp, depth + 1, model.embedding, model.blocks[-1]) for depth in range(config.mtp_depth)]
