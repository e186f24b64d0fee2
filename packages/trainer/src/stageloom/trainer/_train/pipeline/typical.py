"""The time of a usual step. A run is planned on its largest microbatch, and ragged data is mostly far smaller."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from stageloom.core import get_backend
from stageloom.profiler import Plan, Profile, price
from stageloom.trainer._model.model import Model
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.measure import BRIEFLY, profile_model

_MICROBATCHES = 32


def typical_examples(job: Job) -> Sequence[int] | None:
    """From the first microbatches. None if they are about the largest."""
    train, batches = job.config.train, job.batches(torch.device("cpu"))
    rows = min(train.micro_batch, train.global_batch)
    steps = range(1, 1 + -(-_MICROBATCHES * rows // train.global_batch))
    examples = [example for step in steps for example in batches.examples(step)][: _MICROBATCHES * rows]
    return job.data.train.typical(examples, rows)


def profile_typical(job: Job, model: Model, blocks: Sequence[nn.Module]) -> Profile | None:
    if not (examples := typical_examples(job)):
        return None
    sample = job.data.train.microbatch(examples, get_backend().device)
    return profile_model([job], model, blocks, [len(examples)], BRIEFLY, sample=sample)


def typical_seconds(job: Job, plan: Plan, typical: Profile | None) -> float:
    if typical is None:
        return plan.step_seconds
    typical = replace(typical, network=plan.profile.network, step_overhead=plan.profile.step_overhead)
    return price(typical, plan.layout, global_batch=job.config.train.global_batch, schedule=plan.schedule).step_seconds
