import json
import math
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from packages.trainer.tests import model_samples as samples
from stageloom.core import UsageError
from stageloom.mup import Scaling
from stageloom.precision import Policy
from stageloom.schedules import Pipeline
from stageloom.trainer._config.load import load_config
from stageloom.trainer._export.export import Options, export
from stageloom.trainer._export.save import save_weights
from stageloom.trainer._job import prepare_job
from stageloom.trainer._mup import grid
from stageloom.trainer._mup.build import scaling_record
from stageloom.trainer._mup.sweep import final_loss
from stageloom.trainer._optimizer.build import build_optimizer
from stageloom.trainer._pipeline.build import build_blocks, build_pipeline
from stageloom.trainer._precision.build import build_policy
from stageloom.trainer._training.check import check_rank

# Twice as wide in as many heads, and twice as deep, so that every kind of multiplier is in use.
MUP = ["mup.base_width=8", "mup.base_heads=2", "mup.base_layers=1", "mup.depth_alpha=0.5", "mup.output_mult=0.6"]
OWN = """
from torch import nn

def blocks(vocabulary, hidden_size, tie_word_embeddings):
    first, last = nn.Embedding(vocabulary, hidden_size), nn.Linear(hidden_size, vocabulary, bias=False)
    last.weight = first.weight if tie_word_embeddings else last.weight
    return nn.Sequential(first, nn.Linear(hidden_size, hidden_size), nn.Tanh(), last)
"""


def pairs(request):
    return f"data.path={request.config.rootpath / 'examples/data/pairs.jsonl'}", "data.sequence_length=48"


def architecture(family, folder, **changes):
    samples.pretrained(family, folder, **changes)
    return [f"model.name={folder}", "model.from_scratch=true", "data.tokenizer=bytes", "mup.base_heads=4"]


@pytest.fixture
def built(config_file, monkeypatch):
    """A job's model and its blocks, on one rank in this process."""
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    monkeypatch.chdir(config_file.parent)

    def build(*overrides):
        job = prepare_job(config_file, ["parallel.pipeline=1", "pipeline.schedule=gpipe", *overrides])
        model, blocks = build_blocks(job, Policy())
        return (
            job,
            model,
            Pipeline(blocks, "gpipe", model=model.module, initialize=model.initialize, kernels={}, seed=0),
        )

    return build


def exported(job, model, pipe, out):
    for parameter in pipe.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    save_weights(pipe, model, job.data.tokenizer, out.parent / "run")
    return export(out.parent / "run", out, Options())


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in samples.FAMILIES), ("qwen2", {"tie_word_embeddings": True})],
    ids=[*samples.FAMILIES, "tied qwen2"],
)
def test_a_stock_model_gives_the_same_logits(built, tmp_path, family, changes):
    job, model, pipe = built(*MUP, *architecture(family, tmp_path / "source", **changes))
    scaling = model.scaling
    assert scaling.readouts["lm_head"] == 0.3
    assert len(scaling.attention) == 2
    assert len(scaling.branches) == 4 + family.startswith("gemma")
    assert {scale.role for name, scale in scaling.parameters.items() if re.search("_proj(.weight)?$", name)} == {
        "hidden"
    }
    exported(job, model, pipe, tmp_path / "out")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    batch = samples.microbatch(((9,),))
    (logits,) = samples.logits_of(stock, batch)
    samples.assert_near(-samples.outputs(pipe.eval(), batch).sum(), samples.separate_loss([logits], batch), 1e-5)
    sampled = samples.outputs(pipe, {key: batch[key] for key in ("input_ids", "lengths")})
    samples.assert_near(sampled[0], logits[-1], 1e-4)


def test_a_reward_models_export_gives_the_same_score(built, tmp_path, request):
    job, model, pipe = built(*MUP, "objective.kind=orm", *pairs(request))
    assert model.scaling.readouts == {"score": 0.3}
    exported(job, model, pipe, tmp_path / "out")
    batch = samples.microbatch(((9,),), vocabulary=200)
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    samples.assert_near(samples.outputs(pipe, batch), stock(batch["input_ids"]).logits[0], 1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_a_model_of_the_users_own(built, tmp_path, tied):
    (tmp_path / f"scaled_{tied}.py").write_text(OWN)
    own = f"model.function=scaled_{tied}.py:blocks", f"model.tie_word_embeddings={tied}"
    job, model, pipe = built("mup.base_width=4", *own)
    assert model.scaling.readouts == {"3": 0.25}
    assert ("scaling.json" in exported(job, model, pipe, tmp_path / "out")) == tied
    exec(OWN, names := {})
    stock = names["blocks"](job.model.vocabulary, 16, tied)
    stock.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    if tied:
        Scaling.from_dict(json.loads((tmp_path / "out/scaling.json").read_text())).apply(stock, rescale=False)
    batch = samples.microbatch(((9,),), vocabulary=200)
    expected = samples.separate_loss([stock(batch["input_ids"][0])], batch)
    samples.assert_near(-samples.outputs(pipe, batch).sum(), expected, 1e-5)


def test_initial_values_and_groups(built):
    sizes = ["model.hidden_size=32", "model.intermediate_size=64", "objective.mtp_depth=1"]
    job, model, pipe = built(*sizes, *MUP, "mup.scale_eps=true")
    standard = dict(built(*sizes)[2].named_parameters())
    groups = {p: group for group in build_optimizer(job, model, pipe).param_groups for p in group["params"]}
    for name, parameter in pipe.named_parameters():
        width, depth = 4 if "proj" in name else 1, 2 if name.startswith("model.layers") else 1
        torch.testing.assert_close(parameter, standard[name] / width**0.5)
        found = [groups[parameter][key] for key in ("lr", "weight_decay", "eps")]
        expected = [0.01 / width / depth**0.5, 0.1 * width * (parameter.ndim > 1), 1e-8 / 4 / depth**0.5]
        assert found == pytest.approx(expected, 1e-9, 0), name


def test_gpt2_starts_alike_at_every_depth(built, tmp_path):
    spreads = []
    for layers in (1, 4):
        source = architecture("gpt2", tmp_path / str(layers), num_hidden_layers=layers)
        spreads.append(built(*MUP, *source)[1].module.transformer.h[0].mlp.c_proj.weight)
    torch.testing.assert_close(*spreads)


def trained_or_checked(job):
    if "check" in job.config.run.dir:
        return check_rank(job)
    model, blocks = build_blocks(job, build_policy(job.config.precision))
    with build_pipeline(job, model, blocks) as pipe:
        return final_loss(job, model, pipe), set(pipe.gather(json.dumps(scaling_record(model))))


def test_every_layout_gives_the_same_run(on_ranks, request, tmp_path):
    common = [*MUP, "objective.mtp_depth=1", "model.tie_word_embeddings=true", "train.steps=3"]
    layouts = {
        "zb-v": ["pipeline.recompute=advance"],
        "bf16": ["pipeline.schedule=1f1b", "precision.dtype=bf16"],
        "tensor": ["parallel.pipeline=1", "parallel.tensor=2"],
        "optimizer": ["parallel.pipeline=1", "parallel.data=2", "parallel.shard=optimizer"],
        "weights": ["parallel.pipeline=1", "parallel.data=2", "parallel.shard=weights"],
    }
    cases = {name: [*common, *own] for name, own in layouts.items()}
    cases |= {"check": common, "check-dpo": [*MUP, "objective.kind=dpo", *pairs(request)]}
    cases |= {"check-experts": [*MUP, *architecture("mixtral", tmp_path / "source"), *layouts["tensor"]]}
    alone = {"alone": common, "standard": common[len(MUP) :]}
    alone["base"] = [*alone["standard"], "mup.base_width=16", "mup.base_heads=2", "mup.base_layers=2"]
    alone["example"] = [request.config.rootpath / "examples/mup.yaml", "train.steps=1", "evaluation.tokens=0"]
    alone["example"] += ["data.sequence_length=16", "pipeline.schedule=gpipe", "pipeline.kernels=torch"]
    runs = on_ranks(trained_or_checked, 2, cases) | on_ranks(trained_or_checked, 1, alone)
    (loss, record), (standard, no_record) = runs["alone"].value, runs["standard"].value
    assert runs["base"].value[0] == standard != pytest.approx(loss, 1e-2)
    assert runs["example"].value[0] == pytest.approx(math.log(256), 0.01)
    assert record != no_record == {"null"}
    for name in layouts:
        assert runs[name].value == (pytest.approx(loss, 1e-3 if name == "bf16" else 1e-5), record), name
    assert [name for name in cases if "check" in name and not runs[name].value] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mup.base_layers=2"], "needs mup.base_width"),
        (["mup.base_width=8"], "needs mup.base_heads"),
        (["mup.base_width=10", "mup.base_heads=2"], "multiple of twice"),
        ([*MUP, "mup.roles=lm_head:output"], "Choose from fixed"),
        ([*MUP, "model.name=an-export"], "folded in already"),
        ([*MUP, "model.name=an-export", "model.lora_rank=4"], "which LoRA adapts"),
        ([*MUP, "model.function=a.py:b"], "residual branches"),
    ],
)
def test_refusals(config_file, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config(config_file, overrides)


def test_grids():
    assert grid.rates("--lrs", "2^-3:2**-1, 1e-3") == [0.001, 0.125, 0.25, 0.5]
    assert grid.sizes("--widths", "[64, 32]", 64) == [32, 64]
    for wrong in ("", "0", "nan", "1:", "9^999", "-8^0.5"):
        with pytest.raises(UsageError, match="--lrs takes"):
            grid.rates("--lrs", wrong)


UNDER_MUP = """
import sys
from stageloom.trainer import _cli
main, _cli.main = _cli.main, lambda: (sys.argv.insert(1, "mup"), main())
"""


@pytest.fixture
def mup(stageloom):
    """Runs `stageloom mup VERB tiny.yaml ...`."""
    return lambda verb, *arguments: stageloom(verb, *arguments, fault=UNDER_MUP).wait()


def test_the_check_command(mup, tmp_path):
    sizes = ["--widths", "32,128", "--grow", "head-size", "--layers", "1", "train.micro_batch=1"]
    passed = mup("check", *sizes, "mup.base_width=32", "mup.base_heads=2")
    assert (passed.status, "PASSED" in passed.out) == (0, True), passed.out + passed.err
    failed = mup("check", *sizes, "--plot", "standard.svg")
    assert failed.status == 1
    assert "model.layers.0.self_attn.q_proj: its initial output grows" in failed.out
    assert (tmp_path / "run/mup-check.png").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "standard.svg").read_text()


def test_a_sweep_resumes_and_prints_a_config_that_trains(mup, stageloom, tmp_path, config_file):
    common = ["mup.base_width=8", "mup.base_heads=1", "train.steps=3", "--widths", "8,16", "--target-width", "32"]
    first = mup("sweep", *common, "--lrs", "1e-2")
    assert "2 runs, of which 0" in first.out, first.err
    second = mup("sweep", *common, "--lrs", "1e-5,1e-2", "parallel.pipeline=1", "parallel.data=2")
    assert "4 runs, of which 2" in second.out, second.err
    assert "moves by 0 steps" in second.out
    assert "edge of the grid" in second.out
    printed = yaml.safe_load(second.out[second.out.index("# For a width") :])
    assert printed == {
        "model": {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2},
        "mup": {"base_width": 8, "base_heads": 1},
        "optimizer": {"lr": 0.01},
    }
    runs = json.loads((tmp_path / "run/sweep/results.json").read_text())["runs"].values()
    (swept,) = (run["loss"] for run in runs if (run["width"], run["lr"]) == (16, 0.01))
    assert stageloom("train", *common[:3]).succeeds().metrics()[-1]["held_out_loss"] == pytest.approx(swept, 1e-5)
