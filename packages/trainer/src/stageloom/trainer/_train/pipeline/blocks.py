"""A job's blocks as they will be trained: with those that the objective adds, scaled for muP, and cast."""

from functools import partial

import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.precision import Policy
from stageloom.trainer._checkpoint.state import store_though_frozen
from stageloom.trainer._model.model import ADDED, Model, ModelSpec
from stageloom.trainer._mup.scaling import hidden_matrices, scale_model
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._optimizer.rules import assign_rules
from stageloom.trainer._precision.build import build_policy, cast_model
from stageloom.trainer._train.job import Job


def build_blocks(job: Job, policy: Policy | None = None) -> tuple[Model, list[nn.Module]]:
    """`policy` takes the place of the config's."""
    model = scale_model(_assemble(job.objective, job.model), job.config.mup, partial(_assemble, job.objective))
    cast_model(model.module, model.blocks, chosen := policy or build_policy(job.config.precision))
    store_though_frozen(assign_rules(job.config.optimizer, model.module, model.blocks, hidden_matrices(model)))
    layers = model.blocks[1 : -1 - job.objective.extra_blocks]
    job.objective.attach_teacher(model, chosen, is_given=policy is not None)
    for block in model.blocks:
        block.train(job.objective.dropout)
    if job.config.model.compile and not job.model.is_reference:
        from stageloom.trainer._model.compiling import compile_layers  # Other runs need not wait for the compiler.

        compile_layers(layers)
    return model, model.blocks


def _assemble(objective: Objective, spec: ModelSpec) -> Model:
    model = spec.build()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed + 1)
        added = list(objective.add_blocks(model))
    if len(added) != objective.extra_blocks:
        name = type(objective).__name__
        raise UsageError(f"{name}.add_blocks gives {len(added)} blocks, so set {name}.extra_blocks to that")
    known = set(map(id, (*model.module.parameters(), *model.module.buffers())))
    if loose := [block for block in added if not known.issuperset(map(id, (*block.parameters(), *block.buffers())))]:
        model.add(ADDED, nn.ModuleList(loose))
    model.blocks[-1:-1] = added
    return model
