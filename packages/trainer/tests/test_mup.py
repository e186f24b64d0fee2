import json
import math
import re

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.matrix.inputs import tiny_t5
from stageloom.core import UsageError
from stageloom.mup import Scaling
from stageloom.precision import Policy
from stageloom.schedules import Pipeline
from stageloom.trainer._export.save import save_weights
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._mup.scaling import scaling_record
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.build import build_pipeline
from stageloom.trainer._train.step import optimizer_for
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.export import export
from stageloom.trainer._workflows.mup import grid
from stageloom.trainer._workflows.mup.sweep import final_loss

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
        job = prepare_job(load_config(config_file, ["parallel.pipeline=1", "pipeline.schedule=gpipe", *overrides]))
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
    return export(out.parent / "run", out, ExportOptions())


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
    assert ("scaling.json" in exported(job, model, pipe, tmp_path / "out")[1]) == tied
    exec(OWN, names := {})
    stock = names["blocks"](job.model.vocabulary, 16, tied)
    stock.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    if tied:
        Scaling.from_dict(json.loads((tmp_path / "out/scaling.json").read_text())).apply(stock, rescale=False)
    batch = samples.microbatch(((9,),), vocabulary=200)
    expected = samples.separate_loss([stock(batch["input_ids"][0])], batch)
    samples.assert_near(-samples.outputs(pipe, batch).sum(), expected, 1e-5)


@pytest.mark.parametrize("own_init", [False, True])
def test_a_users_matrices_start_at_mups_size_however_they_are_drawn(built, tmp_path, own_init):
    drawn = OWN.replace("    return nn.Sequential(", "    model = nn.Sequential(")
    drawn += "    [nn.init.normal_(each.weight, std=0.1) for each in model[1::2]]\n" * own_init + "    return model\n"
    (tmp_path / f"drawn_{own_init}.py").write_text(drawn)
    model = built(f"model.function=drawn_{own_init}.py:blocks", "model.hidden_size=64", "mup.base_width=16")[1].module
    at_the_base = 0.1 if own_init else (3 * 16) ** -0.5
    assert [model[at].weight.std().item() for at in (1, 3)] == pytest.approx([at_the_base / 2, at_the_base], rel=0.05)


def test_initial_values_and_groups(built):
    sizes = ["model.hidden_size=32", "model.intermediate_size=64", "objective.mtp_depth=1"]
    job, model, pipe = built(*sizes, *MUP, "mup.scale_eps=true")
    standard = dict(built(*sizes)[2].named_parameters())
    groups = {p: group for group in optimizer_for(job, model, pipe).param_groups for p in group["params"]}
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


def trained(job, model, pipe):
    """The losses of three large steps."""
    optimizer, losses = optimizer_for(job, model, pipe), []
    for seed in range(3):
        batch = samples.microbatch(((9,),), seed, vocabulary=200)
        losses.append(pipe.step([batch], samples.token_loss, samples.count_tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize(("family", "heads"), [("llama", 4), ("qwen3_moe", 4), ("gemma2", 4), ("gpt2", 2)])
def test_an_export_goes_on_under_mup_as_the_run_itself_would(built, tmp_path, family, heads):
    """Its multipliers are in its weights by then, so they have to be in the rates."""
    scaled = [*MUP, *architecture(family, tmp_path / "source"), f"mup.base_heads={heads}", "optimizer.lr=0.1"]
    job, model, pipe = built(*scaled)
    exported(job, model, pipe, tmp_path / "out")
    expected, again = trained(job, model, pipe), [f"model.name={tmp_path / 'out'}", "model.from_scratch=false"]
    if family == "gemma2":  # Its export is untied, so it is another model after one step.
        again[0], expected = f"model.name={tmp_path / 'source'}", None
    found = trained(*built(*scaled, *again))
    standard = trained(*built(*again, "data.tokenizer=bytes", "optimizer.lr=0.1"))
    assert found[0] == standard[0]
    assert found != pytest.approx(standard, rel=1e-3)
    assert expected is None or found == pytest.approx(expected, rel=1e-5)


def test_adapters_get_the_rates_of_lora_plus(built, tmp_path):
    source = [*architecture("llama", tmp_path / "source"), "model.from_scratch=false", "model.lora_rank=2"]
    job, model, pipe = built(*source, "mup.base_width=4", "mup.base_heads=1", "mup.output_mult=3")
    rates = {p: group["lr"] for group in optimizer_for(job, model, pipe).param_groups for p in group["params"]}
    found = {(name.split(".")[-3], rates[p]) for name, p in pipe.named_parameters() if p.requires_grad}
    assert sorted(found) == [("lora_A", pytest.approx(0.01 / 4)), ("lora_B", 0.01)]
    with pytest.raises(UsageError, match="GPT-2 keeps its queries in one matrix"):
        built(*MUP, *architecture("gpt2", tmp_path / "gpt2"), "model.from_scratch=false")


LATENT = [
    "hiddens.transform.read={cls_name: perceiver, hidden_steps: 2, num_self_attention_per_cross_attention: 0}",
    "hiddens.transform.q={cls_name: cond_gaussian, latent_size: 8}",
    "hiddens.loss.kl={cls_name: vae, loss_weight: 0.1}",
    "hiddens.enc_output_name=z",
    "objective.mtp_depth=1",
]


@pytest.mark.parametrize("tied", [False, True])
def test_a_latent_model_is_unchanged_at_its_base_and_follows_table_3_above_it(built, tied):
    latent = [*LATENT, f"model.tie_word_embeddings={tied}", "model.hidden_size=32"]
    standard = dict(built(*latent)[2].named_parameters())
    same = built(*latent, "mup.base_width=32", "mup.base_heads=2", "mup.base_layers=2")[2]
    torch.testing.assert_close(dict(same.named_parameters()), standard, rtol=0, atol=0)

    # Four times as wide in as many heads, and twice as deep. The base is as wide as its latent.
    job, model, pipe = built(*latent, "mup.base_width=8", "mup.base_heads=2", "mup.base_layers=1")
    rates = {p: group["lr"] for group in optimizer_for(job, model, pipe).param_groups for p in group["params"]}
    attention = "decoder.block.1.layer.0.SelfAttention"
    # T5 draws with 1 / sqrt(fan-in), and its queries with 1 / sqrt(head size) too.
    expected = {
        "shared": (1, 1),
        f"{attention}.k": (1, 1 / 4),
        f"{attention}.q": (1 / 2, 1 / 16),
        f"{attention}.o": (1 / 2, 1 / 8),
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias": (2, 1),
        "latent_projection": (1, 1),
        "mtp.depths.0.projection": (1, 1 / 4),
        **dict.fromkeys(
            ["decoder.final_layer_norm", "mtp.depths.0.norm"] if tied else ["lm_head"], (1 / 2, 1 / (2 if tied else 4))
        ),
    }
    for path, (initial, rate) in expected.items():
        parameter = model.module.get_parameter(f"{path}.weight")
        torch.testing.assert_close(parameter, standard[f"{path}.weight"] * initial, msg=path)
        assert rates[parameter] == pytest.approx(0.01 * rate), path
    posterior = model.module.hiddens.hidden_transforms[1].hiddens_to_mean_logvar.weight
    assert (posterior.std().item(), rates[posterior]) == (pytest.approx(0.02 / 4, rel=0.2), pytest.approx(0.01 / 4))
    with pytest.raises(UsageError, match="Give the transform a latent_size"):
        built(*latent, *MUP, "hiddens.transform.q.latent_size=null")


def test_what_a_run_adds_to_pretrained_weights_starts_at_mups_size(built, tmp_path, request):
    def ratios(*settings, heads):
        standard, scaled = (
            dict(built("data.tokenizer=bytes", *settings, *mup)[2].named_parameters())
            for mup in ([], ["mup.base_width=4", f"mup.base_heads={heads}"])
        )
        changed = (name for name in standard if not torch.equal(standard[name], scaled[name]))
        return {name: (scaled[name].norm() / standard[name].norm()).item() for name in changed}

    samples.pretrained("llama", tmp_path / "llama", tie_word_embeddings=False)
    found = ratios("model.name=llama", "objective.mtp_depth=1", heads=1)
    assert all(name.startswith("mtp.") for name in found)
    assert list(found.values()) == pytest.approx([1 / 2] * 8)

    reward = "objective.kind=orm", *pairs(request)
    assert ratios("model.name=llama", *reward, heads=1) == {"score.weight": pytest.approx(1 / 4)}
    AutoModelForSequenceClassification.from_pretrained("llama", num_labels=1).save_pretrained("reward")
    assert ratios("model.name=reward", *reward, heads=1) == {}

    tiny_t5("t5", tied=False, head_size=8)
    found = ratios("model.name=t5", "model.lora_rank=2", *LATENT[1:4], heads=2)
    assert found == {"hiddens.hidden_transforms.0.hiddens_to_mean_logvar.weight": pytest.approx(1 / 4, rel=0.3)}


def test_a_depth_on_a_pretrained_gemma_has_the_gains_of_a_folded_one(built, tmp_path):
    """Its norms store their gain less one."""
    source = [*architecture("gemma3_text", tmp_path / "source"), *MUP, "mup.base_heads=4", "objective.mtp_depth=1"]
    model = built(*source, "model.from_scratch=false")[1]
    depth, scaling = model.module.mtp.depths[0], model.scaling
    attention = next(path for path in scaling.attention if path.startswith("mtp."))
    for norm, gain in (
        (depth.hidden_norm, 1),
        (depth.norm, 0.6 / math.sqrt(2)),  # The readout's 0.6 / 2, over what the tied embedding has absorbed.
        (model.module.get_submodule(attention).q_norm, scaling.attention[attention]),
    ):
        assert (1 + norm.weight).tolist() == pytest.approx([gain] * len(norm.weight))


def trained_or_checked(job):
    if "check" in job.config.run.dir:
        return check_rank(job)
    model, blocks = build_blocks(job)
    with build_pipeline(job, model, blocks) as pipe:
        return final_loss(job, model, pipe), set(pipe.gather(json.dumps(scaling_record(model))))


def test_the_base_is_the_standard_run_and_shards_have_the_whole_models_scaling(on_ranks, request, tmp_path):
    common = [*MUP, "objective.mtp_depth=1", "model.tie_word_embeddings=true", "train.steps=3"]
    tensor = ["parallel.pipeline=1", "parallel.tensor=2"]
    # test_matrix.py has the other layouts, objectives and precisions.
    cases = {"tensor": [*common, *tensor], "check": [*MUP, *architecture("mixtral", tmp_path / "source"), *tensor]}
    alone = {"alone": common, "standard": common[len(MUP) :]}
    alone["base"] = [*alone["standard"], "mup.base_width=16", "mup.base_heads=2", "mup.base_layers=2"]
    alone["example"] = [request.config.rootpath / "examples/mup.yaml", "train.steps=1", "evaluation.tokens=0"]
    alone["example"] += ["data.sequence_length=16", "pipeline.schedule=gpipe", "pipeline.kernels=torch"]
    runs = on_ranks(trained_or_checked, 2, cases) | on_ranks(trained_or_checked, 1, alone)
    (loss, record), (standard, no_record) = runs["alone"].value, runs["standard"].value
    assert runs["base"].value[0] == standard != pytest.approx(loss, 1e-2)
    assert runs["example"].value[0] == pytest.approx(math.log(256), 0.01)
    assert record != no_record == {"null"}
    assert runs["tensor"].value == (pytest.approx(loss, 1e-5), record)
    assert runs["check"].value


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mup.base_layers=2"], "needs mup.base_width"),
        (["mup.base_width=8"], "needs mup.base_heads"),
        (["mup.base_width=10", "mup.base_heads=2"], "multiple of twice"),
        ([*MUP, "mup.roles=lm_head:output"], "Choose from fixed"),
        ([*MUP, "model.function=a.py:b"], "residual branches"),
    ],
)
def test_refusals(config_file, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config(config_file, overrides)


def test_grids():
    assert grid.rates("--lrs", "2^-3:2^-1, 1e-3") == [0.001, 0.125, 0.25, 0.5]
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
    tied = ["mup.base_width=32", "mup.base_heads=2", "model.tie_word_embeddings=true"]
    latent = mup("check", *sizes, "--widths", "32,256", *LATENT, *tied)
    assert (latent.status, "PASSED" in latent.out) == (0, True), latent.out + latent.err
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
