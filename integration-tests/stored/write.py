"""Writes a small file of each stored format, and what this version makes of it: `python write.py RELEASE`.

test_stored.py opens the folders of all releases. A folder is never written twice.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch
import uses
import yaml

from stageloom.hiddens import get_hiddens_module
from stageloom.mup import Scaling
from stageloom.precision import LossScaler, Policy
from stageloom.schedules import read_case, write_case
from stageloom.trainer._checkpoint.chunks import Chunk
from stageloom.trainer._train.recovery.buffer import SnapshotBuffer

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {
    "model": {"num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 16},
    "data": {"path": "book.txt", "sequence_length": 96, "cache_dir": "cache"},
    "train": {"steps": 2, "global_batch": 4, "micro_batch": 2},
    "optimizer": {"lr": 0.03},
    "pipeline": {"schedule": "1f1b", "kernels": "torch"},
    "evaluation": {"tokens": 192},
}
CHANGES = {
    "pretrain": {
        "model": {"tie_word_embeddings": True},
        "mup": {"base_width": 4, "base_heads": 1, "base_layers": 1},
        "objective": {"mtp_depth": 1},
        "parallel": {"pipeline": 2},
    },
    "sft": {
        "model": {"num_hidden_layers": 1, "tie_word_embeddings": True},
        "data": {"path": "chats.jsonl"},
        "objective": {"kind": "sft"},
        "precision": {"dtype": "fp16"},
        "parallel": {"data": 2, "shard": "optimizer"},
    },
    "dpo": {
        "model": {"name": "base", "lora_rank": 2},
        "data": {"path": "pairs.jsonl"},
        "objective": {"kind": "dpo"},
        "train": {"global_batch": 12},  # so that the reference's cache has every pair
    },
    "vae": {
        "model": {"num_hidden_layers": 1},
        "hiddens": {"enc_output_name": "z", "transform": uses.TRANSFORMS, "loss": {"kl": {"cls_name": "vae"}}},
    },
}


def stageloom(line):
    command = [sys.executable, "-m", "stageloom.trainer", *shlex.split(line)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_inputs():
    Path("book.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(100)))
    sums = [(f"{n} and {n}?", f"{2 * n}.", f"{n}.") for n in range(1, 25)]
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a, _ in sums]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    pairs = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in sums]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    for name, changes in CHANGES.items():
        config = {section: TINY.get(section, {}) | changes.get(section, {}) for section in TINY | changes}
        config["model"] = changes["model"] if "name" in changes["model"] else config["model"]
        Path(f"{name}.yaml").write_text(yaml.safe_dump({"run": {"dir": f"runs/{name}"}, **config}, sort_keys=False))


def write_runs():
    for name in CHANGES:
        stageloom(f"train {name}.yaml")
        shutil.rmtree(f"runs/{name}/tensorboard")  # TensorBoard's format, and named after the host.
        if name == "pretrain":
            stageloom("export runs/pretrain base")
    stageloom("export runs/vae vae")
    Path("latents.jsonl").write_text(stageloom("hiddens encode vae '3 and 3'"))
    stageloom(uses.SWEEP)
    Path("sweep.svg").unlink()


def write_plans():
    write_case("case.json", read_case(EXAMPLES / "case.json"))
    rates = {"memory_bandwidth": "800 GB/s", "within_node_bandwidth": "32 GB/s", "between_nodes_bandwidth": "10 GB/s"}
    Path("device.json").write_text(json.dumps({"name": "A device", "memory": "48 GiB", "peak_flops": 3e14, **rates}))
    stageloom("schedule case.json --kind zb-v --recompute bubble --out answer.json --out answer.txt")
    stageloom("profile pretrain.yaml --prof-mbs-list 1 2 --prof-repeat-times 1 --prof-path profile")
    stageloom("plan profile --devices 2 --global-batch 4 --memory-limit 1GiB --top 2 --out plan.json")


def write_states():
    torch.manual_seed(0)
    scaling = Scaling.from_models(uses.mlp(16), base=uses.mlp(4), delta=uses.mlp(8))
    Path("scaling.json").write_text(json.dumps(scaling.to_dict()))
    scaling.save_base_shapes("base.bsh")
    Path("policy.yaml").write_text(Policy("fp16", keep_fp32=["0"]).to_yaml())
    scaler = LossScaler(64.0, growth_interval=3)
    model, optimizer = uses.half_precision()
    for _ in range(2):
        uses.step(model, optimizer, scaler)
    states = {"model": model, "optimizer": optimizer, "scaler": scaler, "hiddens": get_hiddens_module(uses.HIDDENS)}
    torch.save({name: each.state_dict() for name, each in states.items()}, "states.pt")
    half = Chunk("model.weight", torch.float32, shape=(4, 2), offsets=(2, 0), sizes=(2, 2))
    SnapshotBuffer(Path("memory.slot")).write({"rank": 1}, {"step": 7}, [(half, torch.randn(2, 2))])


def main(release):
    target = Path(__file__).resolve().with_name(release)
    if target.exists():
        sys.exit(f"{target} exists, and what a release stored never changes")
    with tempfile.TemporaryDirectory(prefix="stageloom-") as scratch:
        stored, trial = Path(scratch, "stored"), Path(scratch, "trial")
        os.environ["STAGELOOM_CACHE"] = str(Path(scratch, "cache"))
        stored.mkdir()
        with chdir(stored):
            write_inputs()
            write_runs()
            write_plans()
            write_states()
        expected = {}
        for name, use in uses.USES.items():
            with chdir(shutil.copytree(stored, trial / name)):
                expected[name] = use(stageloom)
        (stored / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        shutil.copytree(stored, target, ignore=shutil.ignore_patterns("*.lock", ".lock"))


if __name__ == "__main__":
    main(*sys.argv[1:])
