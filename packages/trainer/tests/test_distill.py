"""Distillation, against a plain loop over transformers' own models, and through the trainer."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM

from packages.trainer.tests import model_samples as samples
from stageloom.core import UsageError, get_backend
from stageloom.precision import Policy
from stageloom.trainer import load_config
from stageloom.trainer._distributed.shards import whole
from stageloom.trainer._train.float64 import KeepFloat64
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.build import build_pipeline

CHATS = Path(__file__).parents[3] / "examples/data/chat.jsonl"
DISTILL = ["objective.kind=distill", "objective.teacher=teacher", "data.tokenizer=bytes", "pipeline.schedule=1f1b"]
ANSWERS = ["objective.records=answers", f"data.path={CHATS}", "data.sequence_length=60"]
TOP = "objective.teacher_top_k=5"
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


@pytest.fixture(autouse=True)
def _models(tmp_path):
    """The teacher is wider, has a soft cap and dropout, and pads its vocabulary further."""
    samples.pretrained("llama", tmp_path / "student", num_hidden_layers=1)
    samples.pretrained("gemma2", tmp_path / "teacher", hidden_size=24, vocab_size=640, attention_dropout=0.5)


def plain_loop(config, microbatches):
    """The loss, and the student with its gradients."""
    objective = config.objective
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, **EAGER).double()
        for name in (config.model.name, objective.teacher)
    )
    heat, total, count = objective.temperature, 0, 0
    for batch in microbatches:
        for inputs, labels in zip(samples.documents(batch), samples.documents(batch, "labels"), strict=True):
            own, theirs = (model(inputs[None]).logits[0, labels >= 0] for model in (student, teacher))
            size = min(own.shape[1], theirs.shape[1])
            q, p = ((each[:, :size] / heat).softmax(1) for each in (own, theirs.detach()))
            if objective.teacher_top_k:
                p, top = p.topk(objective.teacher_top_k)
                p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (p, q.gather(1, top)))
            mixture = 0.3 * p + 0.7 * q
            terms = {"forward_kl": [(1, p, q)], "reverse_kl": [(1, q, p)], "js": [(0.3, p, mixture), (0.7, q, mixture)]}
            total += heat**2 * sum(w * kl_div(b.log(), a, reduction="sum") for w, a, b in terms[objective.divergence])
            total += objective.sft_weight * cross_entropy(own, labels[labels >= 0], reduction="sum")
            count += len(own)
    (total / count).backward()
    return (total / count).item(), student


def against_plain_loop(job):
    """The worst relative error, of the loss or of a gradient."""
    objective, policy = job.objective, Policy(torch.float64)
    with build_pipeline(job, *build_blocks(job, policy)) as pipe:
        batches = job.batches(get_backend().device, pipe.batching)
        with objective.running(replace(job.context(pipe, batches), policy=policy)), KeepFloat64():
            loss = pipe.step(objective.prepare(batches.at(1), "train"), objective.loss, objective.counts).objective
        ranks = pipe.gather({name: whole(each.grad) for name, each in pipe.named_parameters()})
    if os.environ["RANK"] != "0":
        return None
    with KeepFloat64():
        expected, student = plain_loop(job.config, job.batches(torch.device("cpu")).at(1))
    wanted = {name: each.grad for name, each in student.named_parameters()}
    assert {name for own in ranks for name in own} == set(wanted)
    errors = (float((each - wanted[name]).norm() / wanted[name].norm()) for own in ranks for name, each in own.items())
    return max(abs(loss / expected - 1), *errors)


def test_the_loss_and_gradients_are_a_plain_float64_loops(on_ranks, tmp_path):
    samples.pretrained("mixtral", tmp_path / "mixture", num_hidden_layers=1)
    common = [*DISTILL, "model.name=student", "objective.temperature=2", "objective.sft_weight=0.3"]
    split = ["parallel.pipeline=1", "parallel.tensor=2"]
    cases = {
        "pipeline": ["pipeline.schedule=zb-h1", "pipeline.recompute=full", *ANSWERS, "data.packing=true"],
        "tensor": [*split, "objective.teacher=mixture", "objective.divergence=js", "objective.beta=0.3"],
        "context": ["parallel.pipeline=1", "parallel.context=2", "objective.divergence=reverse_kl", *ANSWERS],
        "cached": [*split, TOP, *ANSWERS],
    }
    runs = on_ranks(against_plain_loop, 2, {name: [*common, *each] for name, each in cases.items()})
    assert {name: run.value for name, run in runs.items()} == pytest.approx(dict.fromkeys(cases, 0), abs=1e-11)
