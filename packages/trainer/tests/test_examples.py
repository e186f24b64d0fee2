"""Every example config runs as it stands, for a few steps, and so does the example of a loop."""

import math
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from packages.trainer.tests.model_samples import pretrained
from stageloom.core.testing import run_ranks

EXAMPLES = Path(__file__).parents[3] / "examples"
LOGGED = {
    "distill": "nll_loss",
    "dpo": "rewards/accuracies",
    "lora": "loss",
    "multi_token": "mtp_2_loss",
    "orm": "accuracy",
    "sft": "loss",
    "simpo": "rewards/accuracies",
}


def test_the_examples_train(on_ranks, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    short = [
        "train.steps=2",
        "train.global_batch=8",
        "sample.tokens=4",
        "evaluation.tokens=256",
        "pipeline.kernels=torch",
    ]
    cases = {name: [EXAMPLES / f"{name}.yaml", *short] for name in LOGGED}
    pretrained("llama", tmp_path / "small", max_position_embeddings=1024)
    cases["lora"] += ["model.name=small", "data.tokenizer=bytes", "optimizer.lr=0.02"]
    cases["distill"] += ["model.name=null", "model.overrides={}", "model.num_hidden_layers=1", "data.tokenizer=bytes"]
    cases["distill"] += ["objective.teacher=small"]
    runs = on_ranks("train", 2, cases)
    for name, run in runs.items():
        first, last = run.metrics
        assert math.isfinite(last[f"held_out_{LOGGED[name]}"]), name
        assert last["held_out_loss"] < first["loss"], name


def test_no_example_is_left_out():
    """The docs' own commands run the quickstart, and the others have tests of their own."""
    assert {path.stem for path in EXAMPLES.glob("*.yaml")} == {
        *LOGGED,
        "quickstart",
        "mup",
        "sentence_vae",
        "sentence_mim",
        "images",
    }


def stop_and_resume(text, out):
    train = runpy.run_path(str(EXAMPLES / "own_loop.py"))["train"]
    train(text, out, steps=3, stop_after=1)
    train(text, out, steps=3)


def test_the_loop_resumes_and_saves_what_transformers_alone_would_train(on_ranks, tmp_path):
    text, example = EXAMPLES / "own_loop.py", runpy.run_path(str(EXAMPLES / "own_loop.py"))
    run_ranks(stop_and_resume, 2, text, tmp_path / "out")

    model, tokens = example["build_model"](), torch.tensor(list(text.read_bytes()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for step in (1, 2, 3):
        batch = example["get_batch"](tokens[: -len(tokens) // 10], step)
        inputs, labels = (torch.cat([each[key] for each in batch]) for key in ("input_ids", "labels"))
        torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out/model")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-4)


@pytest.mark.skipif(not shutil.which("ip", path=f"{os.defpath}:/usr/sbin:/sbin"), reason="it needs iproute2")
def test_the_slurm_script_names_no_host(tmp_path):
    stand_ins = {
        "srun": 'for SLURM_NODEID in 0 1; do export SLURM_NODEID; "$@"; done',
        "torchrun": 'printf "%s|" "$GLOO_SOCKET_IFNAME" "$@"; echo',
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8", "FIRST_ADDRESS": "127.0.0.1"}
    command = ["bash", EXAMPLES / "slurm.sh", "run.yaml", "sample.prompt=a $b"]
    started = subprocess.check_output(command, env={"PATH": f"{tmp_path}:{os.defpath}", **job}, text=True)
    assert started.splitlines() == [
        f"lo|--nnodes|2|--nproc-per-node|8|--node-rank|{host}|--master-addr|127.0.0.1|--master-port|29500|"
        "-m|stageloom.trainer|train|run.yaml|sample.prompt=a $b|"
        for host in (0, 1)
    ]
