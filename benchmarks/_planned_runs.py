"""Profiling a small model and training it on a plan, as the commands do, inside ranks that stay alive."""

import gc
import json
from functools import partial
from pathlib import Path

import torch.distributed as dist
from _rounds import everyones
from _trainer import Trainer, quickstart

from stageloom.core import get_backend
from stageloom.profiler import write_plan
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.measure import profile_model

SHAPE = {"num_hidden_layers": 4, "hidden_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
#: Settings over the quickstart's, or a transformers config.
MODELS = {
    "llama": [],
    "wide llama": ["model.hidden_size=384", "model.num_hidden_layers=4", "data.sequence_length=64"],
    "deep llama": ["model.hidden_size=96", "model.num_hidden_layers=14", "model.tie_word_embeddings=true"],
    "multi-token": ["model.num_hidden_layers=4", "model.hidden_size=192", "objective.mtp_depth=1"],
    "gpt2": {"model_type": "gpt2", "n_layer": 4, "n_embd": 192, "n_head": 4, "vocab_size": 4096},
    "mixtral": {"model_type": "mixtral", **SHAPE, "intermediate_size": 256, "num_local_experts": 4, "vocab_size": 256},
}


def settings(model, dtype, scratch):
    described = MODELS[model]
    if isinstance(described, dict):
        folder = Path(scratch, f"{model}-{dist.get_rank()}")
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({**described, "bos_token_id": None, "eos_token_id": None}))
        described = [f"model.name={folder}", "model.from_scratch=true", "data.tokenizer=bytes"]
    return [*described, f"precision.dtype={dtype}", *["precision.loss_scale=128"] * (dtype == "fp16")]


def profiler(job):
    """A function of the microbatch sizes and the repeats."""
    return partial(profile_model, [job], *build_blocks(job))


def start(overrides, plan, scratch):
    """The job for this plan, its trainer after two steps, and each rank's peak during the second."""
    path = Path(scratch, f"plan-{dist.get_rank()}.json")
    write_plan(path, plan)
    gc.collect()
    with get_backend().track_memory() as meter:
        others = meter.live
    job = quickstart([*overrides, f"pipeline.plan={path}"])
    trainer = Trainer(job)
    trainer()
    with get_backend().track_memory() as meter:
        trainer()
        peak = meter.peak
    return job, trainer, everyones(peak - others)
