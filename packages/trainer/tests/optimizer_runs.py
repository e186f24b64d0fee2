"""Runs that stop and go on in other layouts, and each optimizer's own library on the untouched model beside them."""

import re
from dataclasses import replace

import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from packages.trainer.tests.model_samples import documents, pretrained
from stageloom.trainer import Callback
from stageloom.trainer._distributed.shards import whole
from stageloom.trainer._hub import import_bitsandbytes
from stageloom.trainer._train.loop import train_rank

RATE, DECAY, BETAS = 3e-3, 0.2, (0.9, 0.95)
#: With experts in the first layer and none in the second. Most of its matrices are large enough for 8 bits.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 24, "head_dim": 16, "vocab_size": 260}
SETTINGS = {
    "adamw": ["optimizer.eps=1e-5", "optimizer.amsgrad=true"],
    "adamw-8bit": [],
    "sgd": ["optimizer.nesterov=true"],
    "muon": [],
    "torch.optim.RMSprop": ["optimizer.args.eps=1e-4", f"optimizer.args.weight_decay={DECAY}"],
}
FROZEN, FASTER, UNDECAYED = "layers.0.self_attn.o_proj", "layers.1.mlp", "q_proj"


def settings_for(name, folder, steps):
    if not folder.exists():
        pretrained("qwen3_moe", folder, **SIZES, router_aux_loss_coef=0.0)
    own = [f"optimizer.name={name}", *SETTINGS[name], *[f"optimizer.weight_decay={DECAY}"] * ("." not in name)]
    own += [
        f"optimizer.lr={RATE}",
        "optimizer.schedule=linear",
        "optimizer.warmup_steps=2",
        "optimizer.min_lr_ratio=0.5",
    ]
    own += [f"optimizer.frozen={FROZEN}", f"optimizer.lr_scales={FASTER}:2", f"optimizer.weight_decays={UNDECAYED}:0"]
    run = [f"train.steps={steps}", "train.global_batch=4", "train.micro_batch=1", "pipeline.schedule=1f1b"]
    return [f"model.name={folder}", "data.tokenizer=bytes", "evaluation.tokens=0", *run, *own]


class Recorder(Callback):
    """Keeps each step's whole gradients, and stops the run after the step that `sample.prompt` names."""

    def __init__(self, last):
        self.last = last

    def on_before_update(self, state):
        found = {name: whole(p.grad).cpu() for name, p in state.pipeline.named_parameters() if p.grad is not None}
        torch.save(found, state.folder / f"gradients-{state.step}-{state.rank}.pt")

    def on_step_end(self, state):
        if str(state.step) == self.last:
            state.stop()


def recorded(job):
    """Gives all the run's batches."""
    train_rank(replace(job, callbacks=[Recorder(job.config.sample.prompt)]))
    return [job.batches(torch.device("cpu")).at(step + 1) for step in range(job.config.train.steps)]


def final_weights(run):
    return {name: each for file in (run / "weights").glob("*.safetensors") for name, each in load_file(file).items()}


def library_optimizers(name, parameters):
    """torch's Muon takes one matrix at a time, so `parameters` has each expert's apart for it."""
    for path, parameter in parameters:
        decay = DECAY * (UNDECAYED not in path and (parameter.dim() > 1 or "." in name))
        options = {"params": [parameter], "lr": RATE * (2 if FASTER in path else 1), "weight_decay": decay}
        if name == "muon" and "_proj" in path:
            yield torch.optim.Muon(**options, adjust_lr_fn="match_rms_adamw")
        elif name == "adamw-8bit":  # As transformers sets it up.
            kind = getattr(import_bitsandbytes().optim, "AdamW32bit" if "embed" in path else "AdamW8bit")
            yield kind(**options, betas=BETAS)
        elif name == "sgd":
            yield torch.optim.SGD(**options, momentum=0.9, nesterov=True)
        elif "RMSprop" in name:
            yield torch.optim.RMSprop(**options, eps=1e-4)
        else:
            yield torch.optim.AdamW(**options, betas=BETAS, **{"eps": 1e-5, "amsgrad": True} if name == "adamw" else {})


def library_run(name, folder, batches, replaying=None, dtype=torch.float32, noise=0.0):
    """The first and last weights. With `replaying`, the gradients are that run's, and else those of a plain loop."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").float()
    model.get_submodule(f"model.{FROZEN}").requires_grad_(False)
    first = {path: each.detach().clone() for path, each in model.named_parameters()}
    trained = {path: each for path, each in model.named_parameters() if each.requires_grad}

    def parts(tensor):
        return tensor.detach().unbind() if name == "muon" and tensor.dim() == 3 else [tensor.detach()]

    views = {path: parts(each) for path, each in trained.items()}
    optimizers = list(library_optimizers(name, [(path, view) for path, own in views.items() for view in own]))
    peaks, steps = [each.param_groups[0]["lr"] for each in optimizers], len(batches)
    for step, microbatches in enumerate(batches, 1):
        if replaying:
            for file in replaying.glob(f"gradients-{step}-*.pt"):
                for path, gradient in torch.load(file).items():
                    trained[path].grad = gradient
        else:
            for batch in microbatches:
                logits = torch.cat([model(input_ids=each[None]).logits[0] for each in documents(batch)])
                total = cross_entropy(logits, torch.cat(documents(batch, "labels")), reduction="sum")
                (total / sum(each["tokens"] for each in microbatches)).backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        for path, own in views.items():
            for view, gradient in zip(own, parts(trained[path].grad), strict=True):
                view.grad = gradient * (1 + noise * torch.randn_like(gradient))
        for optimizer, peak in zip(optimizers, peaks, strict=True):
            optimizer.param_groups[0]["lr"] = peak * (step / 2 if step <= 2 else 1 - (step - 2) / (steps - 2) / 2)
            optimizer.step()
        model.zero_grad()
    return first, {path: each.detach() for path, each in model.named_parameters()}


def distance(found, first, last):
    """Of any weight, over how far the library has moved it. A frozen one must not have moved at all."""
    assert found.keys() == last.keys()
    return max(float((found[p] - last[p]).norm() / (last[p] - first[p]).norm().clamp(min=1e-30)) for p in last)


def layout(text):
    """From words such as `data2 tensor2 weights`."""
    sizes = {"pipeline": 1} | dict(re.findall(r"([a-z]+)(\d)", text))
    shard = [f"parallel.shard={word}" for word in text.split() if word in ("optimizer", "weights")]
    return [*(f"parallel.{axis}={size}" for axis, size in sizes.items()), *shard]


def through(layouts, run, settings, each=2):
    """Cases for `recorded` that take one run through these layouts."""
    return {
        f"{run} {at}": [*settings, f"run.dir={run}", *layout(text), f"sample.prompt={each * (at + 1)}"]
        for at, text in enumerate(layouts)
    }
