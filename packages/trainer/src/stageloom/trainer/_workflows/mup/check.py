"""`stageloom mup check`: the trainer's own model, initial values and optimizer groups, at each width, on one rank."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.optim import Optimizer

from stageloom.core import get_backend
from stageloom.mup import CoordCheck, coord_check
from stageloom.precision import Policy
from stageloom.schedules import Pipeline
from stageloom.trainer._mup.scaling import AbsorbsScaling, ScaledModel
from stageloom.trainer._objectives.unsplit import unsplit_step
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.step import optimizer_for


@dataclass(frozen=True)
class CoordCheckRequest:
    """A job for each width, and the command's options."""

    jobs: Mapping[int, Job]
    steps: int
    seeds: int
    tolerance: float


def on_one_rank(job: Job, lr: float) -> Job:
    """Every layout gives the unsplit model's gradients, which `stageloom check` shows. One microbatch is enough."""
    config = job.config
    train = replace(config.train, global_batch=min(config.train.micro_batch, config.train.global_batch))
    optimizer = replace(config.optimizer, lr=lr)
    return replace(job, config=replace(config, train=train, optimizer=optimizer, parallel=type(config.parallel)()))


def check_rank(request: CoordCheckRequest) -> CoordCheck:
    with ExitStack() as pipes:
        runs = _Runs(request.jobs, pipes)
        options = {"steps": request.steps, "seeds": request.seeds}
        return coord_check(runs.build, list(request.jobs), runs.backpropagate, tolerance=request.tolerance, **options)


class _Runs:
    """Builds one model at a time for the library's check."""

    def __init__(self, jobs: Mapping[int, Job], pipes: ExitStack) -> None:
        self._jobs, self._pipes = jobs, pipes

    def build(self, width: int) -> tuple[nn.Module, Optimizer]:
        self._pipes.close()
        job = self._jobs[width]
        seed = (job.config.run.seed + torch.initial_seed()) % 2**32
        job = job.with_seed(seed)
        model, blocks = build_blocks(job, Policy())
        if isinstance(model, ScaledModel) and isinstance(model.model, AbsorbsScaling):
            model.model.expose_multipliers(model.factors)
        pipe = Pipeline(blocks, "gpipe", model=model.module, initialize=model.initialize, seed=seed, kernels={})
        self._pipes.enter_context(pipe)
        microbatches = job.batches(get_backend().device).at(1)
        self._step = unsplit_step(job.objective, model, blocks, microbatches)
        return model.module, optimizer_for(job, model, pipe)

    def backpropagate(self, _: nn.Module) -> None:
        self._step()
