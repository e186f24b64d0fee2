"""The time of a usual step. A run is planned on its largest microbatch, and ragged data is mostly far smaller."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import nn

from stageloom.core import get_backend
from stageloom.profiler import Plan, Profile, price
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._model.build import Model
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.measure import BRIEFLY, profile_model

_MICROBATCHES = 32
_NEARLY = 0.95


def typical_microbatch(job: Job, device: torch.device) -> Microbatch | None:
    """Of the first ones, the nearest to their mean size. None if that is about the largest."""
    split, train, host = job.data.train, job.config.train, torch.device("cpu")
    rows, batches = min(train.micro_batch, train.global_batch), TrainingBatches(split, job.config, host)
    steps = range(1, 1 + -(-_MICROBATCHES * rows // train.global_batch))
    examples = [example for step in steps for example in batches.examples(step)][: _MICROBATCHES * rows]
    first = split.microbatches(examples, rows, host)
    mean = fmean(each["input_ids"].numel() for each in first)
    typical, largest = min(first, key=lambda each: abs(each["input_ids"].numel() - mean)), split.largest(rows, host)
    if mean >= _NEARLY * largest["input_ids"].numel() and typical["tokens"] >= _NEARLY * largest["tokens"]:
        return None
    return split.microbatches(typical["examples"], rows, device)[0]


def profile_typical(job: Job, model: Model, blocks: Sequence[nn.Module]) -> Profile | None:
    sample = typical_microbatch(job, get_backend().device)
    return sample and profile_model([job], model, blocks, [len(sample["examples"])], BRIEFLY, sample=sample)


def typical_seconds(job: Job, plan: Plan, typical: Profile | None) -> float:
    if typical is None:
        return plan.step_seconds
    typical = replace(typical, network=plan.profile.network, step_overhead=plan.profile.step_overhead)
    return price(typical, plan.layout, global_batch=job.config.train.global_batch, schedule=plan.schedule).step_seconds
