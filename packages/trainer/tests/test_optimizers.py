"""The optimizers, their patterns and their prices. benchmarks/optimizers.py sweeps them through 2 x 2 layouts."""

import json
import math
import re
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.optimizer_runs import (
    FROZEN,
    distance,
    final_weights,
    layout,
    library_run,
    recorded,
    settings_for,
    through,
)
from stageloom.core import UsageError
from stageloom.profiler import Layout, estimate_profile, price
from stageloom.trainer import Callback
from stageloom.trainer._distributed.collectives import gather
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._hub import import_bitsandbytes
from stageloom.trainer._model.log_probs import label_log_probs
from stageloom.trainer._model.token_rows import TokenRows
from stageloom.trainer._optimizer import exchange, muon
from stageloom.trainer._optimizer.rules import rule_of
from stageloom.trainer._train.auto.estimate import estimate_job
from stageloom.trainer._train.auto.machine import Machine
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.step import optimizer_for
from stageloom.trainer._workflows.export import export

#: With as many blocks and rows in every case, those of one launch share their profiles.
SMALL = ["train.global_batch=2", "train.micro_batch=1", "pipeline.schedule=1f1b"]
LLAMA = json.loads((Path(__file__).parents[3] / "examples/llama-8b.json").read_text())
ASKS_THE_HUB = """
import logging
try:
    from kernels import get_kernel
    get_kernel("kernels-community/quantization-bitsandbytes")
except Exception as error:
    has_failed = True
    logging.getLogger("bitsandbytes.backends.cpu.ops").warning("Failed to load from kernels-community: %s", error)
"""


class Spike(Callback):
    """Makes step 5's gradient a thousand times larger and step 6's NaN, and reports how many ranks' weights moved."""

    def __init__(self, objective):
        loss, self.factor = objective.loss, 1

        def scaled(output, batch):
            if output.requires_grad:
                (output := output.clone()).register_hook(lambda gradient: self.factor * gradient)
            return loss(output, batch)

        objective.loss = scaled

    def on_step_begin(self, state):
        self.factor, self.before = {5: 1000, 6: math.nan}.get(state.step, 1), self.weights(state)

    def on_step_end(self, state):
        state.metrics["moved"] = sum(state.pipeline.gather(self.weights(state) != self.before))

    def weights(self, state):
        return [each.tolist() for each in state.pipeline.parameters()]


def work(job):
    exchange._AT_ONCE, exchange._COPIES = 3000, 1  # Several rounds and calls, as with a large model on many ranks.
    if job.config.objective.z_loss:
        return check_rank(job)
    if job.config.optimizer.spike_factor:
        return train_rank(replace(job, callbacks=[Spike(job.objective)]))
    with patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as calls:
        batches = recorded(job)
    # The profiler's gradients are all alike.
    own = [muon.iteration_flops(call.args[0].shape) for call in calls.call_args_list if call.args[0].std() > 1e-3]
    return batches, gather(sum(own))


@pytest.fixture
def following(on_ranks, tmp_path, monkeypatch):
    """Holds a run through two layouts to its library, and gives its outcomes with those of the other cases."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(name, layouts, others):
        model, folder = tmp_path / "model", tmp_path / name
        runs = on_ranks(work, 2, through(layouts, name, [*settings_for(name, model, 4), *SMALL]) | others)
        assert "resumed      step 2" in runs[f"{name} 1"].out
        expected = library_run(name, model, runs[f"{name} 1"].value[0], replaying=folder)
        assert distance(final_weights(folder), *expected) < 5e-3
        return runs

    return run


def test_muon_follows_torch_through_two_layouts_and_spikes_are_skipped(following, tmp_path):
    spiking = ["optimizer.spike_factor=20", "optimizer.spike_window=4", "run.dir=spike", "evaluation.tokens=0"]
    spiking += ["optimizer.name=sgd", *SMALL]
    cases = {"calm": [*spiking, "train.steps=4"], "spike": [*spiking, "train.steps=7", *layout("data2")]}
    runs = following("muon", ["data2 expert2 weights", "data2"], cases)

    # Each matrix is orthogonalised once a step, and the two ranks do about as much, although they shard nothing.
    flops, weights = runs["muon 1"].value[1], final_weights(tmp_path / "muon")
    shapes = [each.shape for name, each in weights.items() if "_proj" in name and FROZEN not in name]
    assert sum(flops) == 2 * sum(map(muon.iteration_flops, shapes)) and max(flops) < 1.2 * min(flops)
    export(tmp_path / "muon", tmp_path / "out", ExportOptions(dtype=torch.float32))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(exported, weights, rtol=0, atol=0)

    lines = runs["spike"].metrics
    assert [(line["moved"], line["skipped_spikes"]) for line in lines[3:]] == [(2, 0), (0, 1), (0, 2), (2, 2)]
    assert [line["grad_norm"] is None for line in lines[4:]] == [False, True, False]
    # The run had decayed to 1e-3. The longer run's own curve is at 3.25e-3 on step 5.
    assert [line["learning_rate"] for line in lines[3:6]] == pytest.approx([1e-3, 1.75e-3, 1.402e-3], rel=1e-3)


def test_8_bits_follow_bitsandbytes_through_two_layouts_and_the_z_loss_checks(following):
    cases = {"z": [*SMALL, *layout("tensor2"), "objective.z_loss=0.3"]}
    runs = following("adamw-8bit", ["data2 optimizer", "tensor2"], cases)
    assert runs["z"].value, runs["z"].out


def test_bitsandbytes_is_imported_without_the_hub(tmp_path, monkeypatch, caplog):
    """The real one asks only on some CPUs, and only once in a process."""
    (tmp_path / "bitsandbytes.py").write_text(ASKS_THE_HUB)
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules, kernels=(kernels := Mock())):
        sys.modules.pop("bitsandbytes", None)
        assert import_bitsandbytes.__wrapped__().has_failed and sys.modules["kernels"] is kernels
    assert not kernels.get_kernel.called and not caplog.records
    sources = (Path(__file__).parents[1] / "src").rglob("*.py")
    assert not [each for each in sources if re.search(r"^ *(import|from) bitsandbytes", each.read_text(), re.MULTILINE)]


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("places", [(), (3, 700)])
def test_the_fused_head_gives_the_log_of_the_denominator(cap, places):
    torch.manual_seed(0)
    hidden, weight, rows = (torch.randn(count, 6).double().requires_grad_() for count in (9, 1100, len(places)))
    labels, upstream = torch.tensor([3, 700, 3, *range(400, 1000, 100)]), torch.randn(2, 9).double()
    logits = hidden @ weight.index_copy(0, torch.tensor(places, dtype=torch.long), rows).T
    logits = (logits / cap).tanh() * cap if cap else logits
    expected = torch.stack([logits.log_softmax(-1)[range(9), labels], logits.logsumexp(-1)])
    head, own = (weight.detach(), TokenRows(rows, places)) if places else (weight, None)
    found = label_log_probs(hidden, head, labels, cap, rows=own, with_log_z=True)
    results = (
        (each, *torch.autograd.grad(each, (hidden, rows if places else weight), upstream)) for each in (found, expected)
    )
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-12)


@pytest.fixture
def job_of(config_file, monkeypatch):
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    monkeypatch.chdir(config_file.parent)
    usual = ["parallel.pipeline=1", "pipeline.schedule=gpipe", "precision.dtype=fp32", "evaluation.tokens=0"]
    return lambda *more: read_job(load_config(config_file, [*usual, *more]))


@pytest.fixture
def mixture(tmp_path):
    samples.pretrained("qwen3_moe", tmp_path / "model")
    return [f"model.name={tmp_path / 'model'}", "data.tokenizer=bytes", "optimizer.name=muon"]


def test_muon_takes_adapters_and_what_patterns_give_it(job_of, mixture):
    def taken(*settings):
        model = build_blocks(job_of(*mixture, *settings))[0].module
        return {name.removeprefix("model.") for name, each in model.named_parameters() if rule_of(each).method}

    assert taken("model.lora_rank=2", "model.lora_targets=v_proj", "optimizer.frozen=layers.0.*.lora_A") == {
        f"layers.{at}.self_attn.v_proj.lora_{half}.default.weight" for at, half in ("0B", "1A", "1B")
    }
    expected = {"lm_head.weight", "layers.0.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj"}
    assert taken("optimizer.muon_for=lm_head", "optimizer.adamw_for=self_attn,layers.1") == expected


@pytest.mark.parametrize(
    ("settings", "hidden", "vector"),
    [([], 1 / 2, 1), (["optimizer.adjust_lr=original"], 1, 1), (["optimizer.name=sgd"], 1, 4)],
)
def test_mups_rates_at_four_times_the_width(job_of, mixture, settings, hidden, vector):
    job = job_of(*mixture, "model.from_scratch=true", "mup.base_width=4", "mup.base_heads=1", *settings)
    model = build_blocks(job)[0]
    with samples.pipeline(model) as pipe:
        rates = {p: group["lr"] for group in optimizer_for(job, model, pipe).param_groups for p in group["params"]}
        rates = {name: rates[each] / 0.01 for name, each in pipe.named_parameters()}
    names = ("layers.0.mlp.experts.gate_up_proj", "layers.1.mlp.down_proj.weight", "embed_tokens.weight")
    assert [rates[f"model.{name}"] for name in names] == pytest.approx([hidden, hidden, vector])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("frozen=embed_token", "matches no parameter. Did you mean 'embed_tokens'"),
        ("frozen=*", "leaves nothing to train"),
        ("lr_scales.lora_B=2", "'lora_B', which matches no trained parameter"),
        ("name=torch.optim.SGD args.lr=0.5", "both set the rate"),
        ("lr_scales=mlp:fast", "must be a number for each name"),
        ("weight_decays=mlp:-1", "optimizer.weight_decays.mlp must be"),
        ("name=muon adamw_for=layers", "this run has none"),
        ("name=sgd eps=1e-6", "optimizer.eps is for adamw or adamw-8bit or muon"),
        ("name=sgd lr=null", "Set optimizer.lr"),
        ("name=adamw_bnb_8bit amsgrad=true", "optimizer.amsgrad is for adamw or muon"),
        ("decay_steps=5", "optimizer.decay_steps is for wsd"),
        ("warmup_steps=5 warmup_ratio=0.5", "both set one length"),
    ],
)
def test_refusals(job_of, settings, message):
    with pytest.raises(UsageError, match=message):
        build_blocks(job_of(*(f"optimizer.{each}" for each in settings.split())))


def test_the_layout_is_chosen_on_the_optimizers_state_and_no_backward_through_frozen_blocks(job_of):
    def layers(*settings):
        job = job_of("model.hidden_size=64", "model.num_hidden_layers=4", *settings)
        profile = estimate_job(job, Machine("", [1]), [1])
        return [profile.measurements[0].kinds[kind] for kind in profile.kinds[1:-1]]

    for name, size in {"adamw": 8, "adamw-8bit": 2 + 8 / 256, "sgd": 4, "muon": 4}.items():
        layer = layers(f"optimizer.name={name}")[0]
        assert layer.optimizer_state / (layer.gradients / 4) == pytest.approx(size, rel=0.01), name
    found = layers("optimizer.frozen=embed_tokens,layers.[02]")
    assert [(bool(each.backward_input), bool(each.activation), bool(each.gradients)) for each in found] == [
        (False, False, False),
        (True, True, True),
        (True, True, False),
        (True, True, True),
    ]


def test_muons_price_is_shared_by_replicas_that_shard_nothing():
    def update(name, data):
        profile = estimate_profile(LLAMA, "h100", 1024, micro_batches=[1], stack="stageloom", optimizer=name)
        plan = price(profile, Layout(data=data, schedule="1f1b"), global_batch=data)
        return plan.parts["optimizer"]

    # Five steps of 2 m^2 (2 n + m) operations on each of Llama's matrices, at an H100's 989e12 a second.
    matrices = [(4096, 4096)] * 2 + [(1024, 4096)] * 2 + [(4096, 14336)] * 3
    least = 32 * 5 * sum(2 * m * m * (2 * n + m) for m, n in matrices) / 989e12
    assert least < update("muon", 1) - update("adamw", 1) < 2 * least
    assert update("muon", 1) / 8 < update("muon", 8) < update("muon", 1) / 4
    assert update("adamw", 8) == update("adamw", 1)
