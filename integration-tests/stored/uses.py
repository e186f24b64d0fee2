"""What a user does with stored files, in the current folder. Each use returns figures that depend on what it read."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from stageloom.hiddens import get_hiddens_module
from stageloom.mup import Scaling
from stageloom.precision import LossScaler, MasterWeights, Policy, apply_policy
from stageloom.profiler import Layout, estimate_profile, price, read_plan, read_profile
from stageloom.schedules import read_case, read_schedule, simulate
from stageloom.trainer._train.recovery.buffer import SnapshotBuffer

SWEEP = "mup sweep pretrain.yaml run.dir=runs/sweep parallel.pipeline=1 --widths 4 --lrs 0.01,0.1 --plot sweep.svg"
TRANSFORMS = {
    "bottleneck": {"cls_name": "perceiver", "hidden_steps": 2},
    "posterior": {"cls_name": "cond_gaussian", "latent_size": 4},
}
HIDDENS = {
    "enc_output_name": "z",
    "transform": {"codes": {"cls_name": "vq", "hidden_size": 4, "codebook_size": 8}},
    "loss": {"commitment": {"cls_name": "commitment"}},
}


def mlp(width):
    return nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 2))


def half_precision():
    model = apply_policy(mlp(8), Policy.from_yaml("policy.yaml"))
    return model, MasterWeights(torch.optim.AdamW(model.parameters(), lr=0.1))


def step(model, optimizer, scaler):
    (model(torch.eye(4)).square().mean() * scaler.scale).backward()
    scaler.step(optimizer)
    optimizer.zero_grad()


def norms(tensors):
    return {name: tensor.double().norm().item() for name, tensor in sorted(tensors.items())}


def unchanged(*patterns):
    """A cache that was not understood would be written again, with the same result."""
    return sorted((str(file), file.stat().st_ino) for each in patterns for file in Path().glob(each) if file.is_file())


def resume(name, stageloom):
    """The next losses depend on the weights, the optimizer's state, the loss scale and the place in the data."""
    caches = ("cache/*/*/*.bin", "runs/*/reference.cache")
    before = unchanged(*caches)
    stageloom(f"report runs/{name} --out report.html")
    stageloom(f"train {name}.yaml train.steps=4")
    assert before and unchanged(*caches) == before
    lines = [json.loads(line) for line in Path(f"runs/{name}/metrics.jsonl").read_text().splitlines()]
    return [{key: line[key] for key in ("step", "loss", "grad_norm")} for line in lines]


def export(name, stageloom):
    stageloom(f"export runs/{name} out" + " --base base" * (name == "dpo"))
    return norms(load_file("out/model.safetensors"))


def repeat(stageloom):
    """The resolved config and a stored plan start a new run."""
    stageloom("train runs/pretrain/config.resolved.yaml run.dir=again --plan plan.json")
    return json.loads(Path("again/summary.json").read_text())["steps"]


def latents(stageloom):
    encoded = json.loads(stageloom("hiddens encode vae '3 and 3'"))
    return [encoded["latent"], stageloom("hiddens decode vae latents.jsonl")]


def sweep(stageloom):
    before = unchanged("runs/sweep/sweep/*.json")
    stageloom(SWEEP)
    assert before and unchanged("runs/sweep/sweep/*.json") == before
    return len(before)


def schedules(_):
    case = read_case("case.json")
    found = {name: read_schedule(name) for name in ("answer.json", "answer.txt")}
    return {name: [str(schedule), simulate(schedule, case.costs).step_time] for name, schedule in found.items()}


def plans(_):
    """New prices are left out, since a later release may price better."""
    profile, plan = read_profile("profile"), read_plan("plan.json")
    estimate = estimate_profile(json.loads(Path("base/config.json").read_text()), "device.json", [16])
    for each in (profile, estimate):
        assert price(each, Layout(pipeline=2, schedule="1f1b"), global_batch=4).step_seconds > 0
    return {
        "plan": [asdict(plan.layout), str(plan.schedule), plan.step_seconds, plan.peak_bytes],
        "profile": [profile.blocks, [asdict(each) for each in profile.measurements], asdict(profile.network)],
        "device": estimate.device_memory,
    }


def scalings(_):
    model = mlp(16)
    found = Scaling.from_dict(json.loads(Path("scaling.json").read_text())), Scaling.from_base_shapes(model, "base.bsh")
    return [[group["lr"] for group in each.param_groups(model, optimizer="adamw", lr=1.0)] for each in found]


def precision(_):
    states = torch.load("states.pt", weights_only=True)
    (model, optimizer), scaler = half_precision(), LossScaler(growth_interval=3)
    for name, each in {"model": model, "optimizer": optimizer, "scaler": scaler}.items():
        each.load_state_dict(states[name])
    step(model, optimizer, scaler)
    return [norms(model.state_dict()), [str(weight.dtype) for weight in model.parameters()], scaler.scale]


def hiddens(_):
    module = get_hiddens_module(HIDDENS).eval()
    module.load_state_dict(torch.load("states.pt", weights_only=True)["hiddens"])
    return module(torch.eye(4)[:, None], torch.ones(1, 4))["enc_output"].flatten().tolist()


def slot(_):
    snapshot = SnapshotBuffer(Path("memory.slot")).snapshot
    return [snapshot.step, snapshot.about, norms({chunk.key: values for chunk, values in snapshot.held()})]


USES = {
    **{f"resume-{name}": partial(resume, name) for name in ("pretrain", "sft", "dpo", "vae")},
    **{f"export-{name}": partial(export, name) for name in ("pretrain", "dpo")},
    **{use.__name__: use for use in (repeat, latents, sweep, schedules, plans, scalings, precision, hiddens, slot)},
}
