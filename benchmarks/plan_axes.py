"""Predicted against measured peaks and steps under each axis, and the planner's model types against the trainer."""

import argparse
import gc
import json
import os
import tempfile
from pathlib import Path
from statistics import median

import torch.distributed as dist
from _rounds import everyones, say
from _trainer import Trainer, quickstart

from stageloom.core import UsageError, get_backend
from stageloom.core.testing import run_ranks
from stageloom.trainer._train.auto.known_types import KNOWN_TYPES

SHAPE = {"num_hidden_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SHAPE |= {"intermediate_size": 256, "vocab_size": 256, "max_position_embeddings": 1024}
SHAPE |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
MIXTURE = {"model_type": "mixtral", **SHAPE, "num_local_experts": 8, "num_experts_per_tok": 2}
LONG = {"model_type": "llama", **SHAPE, "num_hidden_layers": 8}
WIDE = {**LONG, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 6}
#: A model, its sequence length, its `parallel` keys and its schedule.
CASES = {
    "alone": (LONG, 512, "data=1", "1f1b"),
    "data": (LONG, 128, "data=2 shard=none", "1f1b"),
    "data-optimizer": (LONG, 128, "data=2 shard=optimizer", "1f1b"),
    "data-wide": (WIDE, 32, "data=2 shard=optimizer", "1f1b"),
    "data-pipeline": (LONG, 128, "pipeline=2 data=2 shard=optimizer", "zb-v"),
    "expert": (MIXTURE, 256, "data=2 expert=2 shard=none", "1f1b"),
    "expert-optimizer": (MIXTURE, 256, "data=2 expert=2 shard=optimizer", "1f1b"),
    "expert-weights": (MIXTURE, 256, "data=2 expert=2 shard=weights", "1f1b"),
    "context": (LONG, 512, "context=2 shard=none", "1f1b"),
    "sequence": (LONG, 512, "tensor=2 sequence=true", "1f1b"),
    "weights": (WIDE, 32, "data=2 shard=weights", "1f1b"),
    "weights-pipeline": (WIDE, 32, "pipeline=2 data=2 shard=weights", "zb-h1"),
    "expert-context": (MIXTURE, 512, "data=2 expert=2 context=2 shard=optimizer", "1f1b"),
    "sequence-pipeline": (LONG, 512, "pipeline=2 tensor=2 sequence=true", "zb-h1"),
}
AXES = {"expert": "data=2 expert=2", "context": "context=2", "sequence": "tensor=2 sequence=true"}
AXES["weights"] = "data=2 shard=weights"
TINY = {**SHAPE, "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
EXPERTS = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
EXPERTS |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
EXPERTS |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)


def job_for(model, length, keys, schedule, scratch):
    folder = Path(scratch, str(dist.get_rank()))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    settings = [f"model.name={folder}", "model.from_scratch=true", "data.tokenizer=bytes", "evaluation.tokens=0"]
    settings += [f"data.sequence_length={length}", "train.micro_batch=1", "train.global_batch=4"]
    settings += [f"pipeline.schedule={schedule}", "pipeline.kernels=torch", "precision.dtype=fp32"]
    return quickstart([*settings, "parallel.pipeline=1", *(f"parallel.{each}" for each in keys.split())])


def ranks_for(keys):
    return 2 ** sum(f"{axis}=2" in keys for axis in ("pipeline", "data", "context", "tensor"))


def peaks(names, scratch, steps):
    for name in names:
        gc.collect()
        with get_backend().track_memory() as meter:
            others = meter.live
        trainer = Trainer(job_for(*CASES[name], scratch))
        trainer()
        gc.collect()
        with get_backend().track_memory() as meter:
            trainer()
            measured = everyones(meter.peak - others)
        for _ in range(steps):
            trainer()
        plan, seconds = trainer.pipe.prediction, [each["step_seconds"] for each in trainer.steps[2:]]
        share = len(measured) // plan.layout.pipeline
        fullest = [max(measured[at : at + share]) for at in range(0, len(measured), share)]
        pairs = zip(plan.peak_bytes, fullest, strict=True)
        text = ", ".join(f"{real / 2**20:.1f} MiB, predicted {guess / real - 1:+.1%}" for guess, real in pairs)
        if seconds:
            step = median(map(max, zip(*everyones(seconds), strict=True)))
            text += f"; {step:.3f} s ({min(seconds):.3f} to {max(seconds):.3f}), "
            text += f"predicted {plan.step_seconds / step - 1:+.0%}"
            # Ranks then take turns, and only the profile's own measurements may have done the same.
            text += ", on fewer cores than ranks" * (
                not get_backend().device_count() and len(measured) > os.cpu_count()
            )
        say(f"{name:20}{text}")
        trainer.pipe.close()
        del trainer


def types(axes, scratch):
    for axis in axes:
        for kind in sorted(KNOWN_TYPES[axis]):
            model = {"model_type": kind, **TINY, **(EXPERTS if kind in KNOWN_TYPES["expert"] else {})}
            try:
                trainer = Trainer(
                    job_for(model | (LATENT if "deepseek" in kind else {}), 8, AXES[axis], "1f1b", scratch)
                )
                trainer()
                trainer.pipe.close()
                say(f"{axis:10}{kind:14}trains")
            except UsageError as error:
                say(f"{axis:10}{kind:14}REFUSED: {error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=7, help="timed steps")
    parser.add_argument("--types", nargs="+", choices=AXES, help="train a step of each known type under these axes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.types:
            run_ranks(types, 2, arguments.types, folder, timeout=1800)
        for ranks in () if arguments.types else (1, 2, 4):
            fitting = [name for name in arguments.cases or CASES if ranks_for(CASES[name][2]) == ranks]
            if fitting:
                run_ranks(peaks, ranks, fitting, folder, arguments.steps, timeout=1800)
