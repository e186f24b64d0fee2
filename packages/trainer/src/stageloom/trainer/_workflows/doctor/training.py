"""A small Llama trained as `stageloom train` would, beside transformers' own in float64 on the host."""

import json
import math
import random
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._run.folder import METRICS, WEIGHTS
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.recovery.supervisor import run_supervised
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

STEPS = 4
_RATE = 3e-3
#: The largest relative error of each quantity. AdamW magnifies the rounding of small gradients, so updates get more.
_TOLERANCES = {
    "fp32": {"loss": 1e-5, "gradient norm": 1e-4, "update": 1e-3},
    "fp16": {"loss": 1e-3, "gradient norm": 1e-2, "update": 0.1},
    "bf16": {"loss": 5e-3, "gradient norm": 5e-2, "update": 0.25},
}
_WORDS = ("warp", "weft", "loom", "stage", "shuttle", "thread", "weaves", "the", "a", "through")


def check(request: Request) -> Result:
    return train_and_compare(request, train_rank, {"max_restarts": 0})


def train_and_compare(request: Request, train: Callable[[Job], object], recovery: dict[str, int]) -> Result:
    model = _model(request)
    job = _job(request, recovery)
    run_supervised(train, job)
    folder, initial = job.config.run.folder, _flat(dict(model.named_parameters()))
    found = [json.loads(line) for line in (folder / METRICS).read_text().splitlines()]
    if (steps := [each["step"] for each in found]) != list(range(1, STEPS + 1)):
        return Result(Status.FAIL, f"the run logged the steps {steps}, and not 1 to {STEPS}")
    expected = _train_unsplit(model.double(), job)
    saved = {name: each for file in (folder / WEIGHTS).glob("*.safetensors") for name, each in load_file(file).items()}
    final = _flat(dict(model.named_parameters()))
    errors = {
        name: max(_error(got[key], want[key]) for got, want in zip(found, expected, strict=True))
        for name, key in (("loss", "loss"), ("gradient norm", "grad_norm"))
    }
    errors["update"] = float((_flat(saved) - final).norm() / (final - initial).norm())
    limits = _TOLERANCES[request.dtype]
    facts = {"ranks": request.ranks, "errors": errors, "tolerances": limits, "steps": found, "unsplit": expected}
    if wrong := [f"the {name} by {errors[name]:.1e}" for name in limits if not errors[name] <= limits[name]]:
        return Result(Status.FAIL, f"it differs from the unsplit model: {', '.join(wrong)}", facts=facts)
    within = f"losses to {errors['loss']:.0e}, gradient norms to {errors['gradient norm']:.0e}"
    return Result(Status.OK, f"{STEPS} steps match the unsplit model's: {within}", facts=facts)


def _model(request: Request) -> Any:
    """Its embedding and head are tied, so that their gradients cross the link too. Its heads suit fused kernels."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"vocab_size": 320, "num_hidden_layers": max(2, request.ranks or 0)}
    config = LlamaConfig.from_dict({**sizes, "tie_word_embeddings": True})
    torch.set_num_threads(1)  # Ranks may be forked from this process, and OpenMP's threads do not survive that.
    torch.default_generator.manual_seed(0)
    model = LlamaForCausalLM(config)  # type: ignore[no-untyped-call, unused-ignore]
    model.save_pretrained(request.folder / "model")
    return model


def _job(request: Request, recovery: dict[str, int]) -> Job:
    """Documents of mixed lengths, packed into rows."""
    folder, draw = request.folder, random.Random(0)
    texts = (" ".join(draw.choices(_WORDS, k=draw.randint(1, 12))) for _ in range(200))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    config = {
        "run": {"dir": str(folder / "run")},
        "model": {"name": str(folder / "model")},
        "data": {"path": str(folder / "text.jsonl"), "tokenizer": "bytes", "sequence_length": 64},
        "objective": {"kind": "pretrain"},
        "train": {"steps": STEPS, "global_batch": 6, "micro_batch": 2},
        "optimizer": {"lr": _RATE, "warmup_ratio": 0, "min_lr_ratio": 1, "weight_decay": 0},
        "parallel": {"pipeline": request.ranks, "data": 1, "tensor": 1},
        # A loss scale that starts too high would skip the first steps.
        "precision": {"dtype": request.dtype, **({"loss_scale": 256} if request.dtype == "fp16" else {})},
        "evaluation": {"tokens": 0},
        "recovery": recovery,
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return prepare_job(load_config(folder / "config.yaml"))


def _train_unsplit(model: Any, job: Job) -> list[dict[str, float]]:
    settings, batches = job.config.optimizer, job.batches(torch.device("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, (settings.beta1, settings.beta2), weight_decay=0)
    steps = []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        microbatches = batches.at(step)
        loss = torch.stack([_summed_loss(model, each) for each in microbatches]).sum()
        loss = loss / sum(each["tokens"] for each in microbatches)
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
    return steps


def _summed_loss(model: Any, microbatch: Microbatch) -> Tensor:
    """Each document goes through the model alone."""
    total = torch.zeros((), dtype=torch.float64)
    rows = zip(microbatch["input_ids"], microbatch["labels"], microbatch["lengths"], strict=True)
    for inputs, labels, lengths in rows:
        for length, end in zip(lengths, accumulate(lengths), strict=True):
            logits = model(inputs[None, end - length : end], use_cache=False).logits[0]
            total = total + torch.nn.functional.cross_entropy(logits, labels[end - length : end], reduction="sum")
    return total


def _flat(tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].detach().double().flatten() for name in sorted(tensors)])


def _error(found: float | None, expected: float) -> float:
    """A step that overflowed has no norm."""
    return math.inf if found is None else abs(found / expected - 1)
