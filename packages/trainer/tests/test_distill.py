"""Distillation, against a plain loop over transformers' own models, and through the trainer."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM

from packages.trainer.tests import model_samples as samples
from stageloom.core import UsageError, get_backend
from stageloom.precision import Policy
from stageloom.schedules import Pipeline, generate, place, with_recompute
from stageloom.trainer import load_config
from stageloom.trainer._checkpoint.manifest import Checkpoint
from stageloom.trainer._data.tokens.tokenizer import bytes_for_transformers
from stageloom.trainer._distributed.shards import whole
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._model.heads import HeadBlock
from stageloom.trainer._model.revisions import write_revisions
from stageloom.trainer._model.sliced_logits import SlicedLogits
from stageloom.trainer._objectives.divergences import Divergence, distillation_losses, top_k
from stageloom.trainer._objectives.teacher_cache import CachedTeacher
from stageloom.trainer._objectives.teacher_files import StoredScores, write_scores
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.float64 import KeepFloat64
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.build import place_model
from stageloom.trainer._train.pipeline.typical import FirstSteps
from stageloom.trainer._train.teacher import pin_teacher
from stageloom.trainer._workflows.export import export

CHATS = Path(__file__).parents[3] / "examples/data/chat.jsonl"
DISTILL = ["objective.kind=distill", "objective.teacher=teacher", "data.tokenizer=bytes", "pipeline.schedule=1f1b"]
DISTILL += ["train.global_batch=4", "evaluation.tokens=32", "sample.tokens=0"]
ANSWERS = ["objective.records=answers", f"data.path={CHATS}", "data.sequence_length=60"]
PACKED = [*ANSWERS, "data.packing=true", "pipeline.recompute=full"]
TOP = "objective.teacher_top_k=5"
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


@pytest.fixture(autouse=True)
def _teacher(tmp_path):
    """It is wider than its students, has a soft cap, and pads its vocabulary further."""
    samples.pretrained("gemma2", tmp_path / "teacher", hidden_size=24, vocab_size=640, **ONE_LAYER)


def plain_loop(config, microbatches):
    """The loss, and the student with its gradients."""
    objective = config.objective
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(name, **EAGER).double() for name in (config.model.name, objective.teacher)
    )
    heat, total, count = objective.temperature, 0, 0
    for batch in microbatches:
        for inputs, labels in zip(samples.documents(batch), samples.documents(batch, "labels"), strict=True):
            own, theirs = (model(inputs[None]).logits[0, labels >= 0] for model in (student, teacher))
            size = min(own.shape[1], theirs.shape[1])
            q, p = ((each[:, :size] / heat).softmax(1) for each in (own, theirs.detach()))
            if objective.teacher_top_k:
                p, top = p.topk(objective.teacher_top_k)
                p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (p, q.gather(1, top)))
            mixture = 0.3 * p + 0.7 * q
            terms = {"forward_kl": [(1, p, q)], "reverse_kl": [(1, q, p)], "js": [(0.3, p, mixture), (0.7, q, mixture)]}
            total += heat**2 * sum(w * kl_div(b.log(), a, reduction="sum") for w, a, b in terms[objective.divergence])
            total += objective.sft_weight * cross_entropy(own, labels[labels >= 0], reduction="sum")
            count += len(own)
    (total / count).backward()
    return (total / count).item(), student


def against_plain_loop(job):
    """The worst relative error, of the loss or of a gradient. Nothing is profiled, which would take longer."""
    objective, policy, asked = job.objective, Policy(torch.float64), job.config.pipeline
    model, blocks = build_blocks(job, policy)
    schedule = generate(asked.schedule, place(asked.schedule, job.config.parallel.pipeline, len(blocks)), 2)
    with place_model(job, model, blocks, with_recompute(schedule, asked.recompute or "none"), {}, "none") as pipe:
        batches = job.batches(get_backend().device, FirstSteps(job, None).batching(2))
        with objective.running(replace(job.context(pipe, batches), policy=policy)), KeepFloat64():
            microbatches = objective.prepare(batches.at(1), "train")
            loss = Pipeline.step(pipe, microbatches, objective.loss, objective.counts).objective
        ranks = pipe.gather({name: whole(each.grad) for name, each in pipe.named_parameters()})
    if os.environ["RANK"] != "0":
        return None
    with KeepFloat64():
        expected, student = plain_loop(job.config, job.batches(torch.device("cpu")).at(1))
    wanted = {name: each.grad for name, each in student.named_parameters()}
    assert {name for own in ranks for name in own} == set(wanted)
    errors = (float((each - wanted[name]).norm() / wanted[name].norm()) for own in ranks for name, each in own.items())
    return max(abs(loss / expected - 1), *errors)


def compared(job):
    return check_rank(job) if job.config.model.lora_rank else against_plain_loop(job)


def test_the_loss_and_gradients_are_a_plain_float64_loops(on_ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(samples.FAMILIES, "phi", {"intermediate_size": 24, "num_hidden_layers": 1})
    samples.pretrained("phi", tmp_path / "biased")
    samples.pretrained("llama", tmp_path / "student", num_hidden_layers=1)
    samples.pretrained("mixtral", tmp_path / "mixture", num_hidden_layers=1, router_jitter_noise=0.5)
    (tmp_path / "own.py").write_text("from torch import nn\ndef f(): return [nn.Embedding(256, 8), nn.Linear(8, 256)]")
    common = [*DISTILL, "model.name=student", "objective.temperature=2", "objective.sft_weight=0.3"]
    split = ["parallel.pipeline=1", "parallel.tensor=2"]
    adapted = ["model.name=biased", "model.lora_rank=2", "model.lora_targets=[q_proj,lm_head]", "objective.z_loss=0.1"]
    sharded = ["parallel.pipeline=1", "parallel.data=2", "parallel.shard=weights", "pipeline.schedule=zb-h1"]
    exact = {
        "pipeline": ["pipeline.schedule=zb-h1", *PACKED, "objective.divergence=reverse_kl"],
        "tensor": [*split, "objective.teacher=mixture", "objective.divergence=js", "objective.beta=0.3"],
        "cached": ["parallel.pipeline=1", "parallel.context=2", TOP, *ANSWERS],
    }
    cases = exact | {
        "checked": [*adapted, *sharded],
        "refused-dora": [*adapted, "model.lora_dora=true"],
        "refused-own": ["model.name=null", "model.function=own.py:f"],
    }
    runs = on_ranks(compared, 2, {name: [*common, *each] for name, each in cases.items()})
    assert {name: runs[name].value for name in exact} == pytest.approx(dict.fromkeys(exact, 0), abs=1e-11)
    assert runs["checked"].value
    assert "DoRA on the head" in runs["refused-dora"].refusal
    assert "must end with a plain nn.Linear" in runs["refused-own"].refusal


@pytest.mark.parametrize("kind", ["forward_kl", "js", "top"])
def test_no_logits_are_whole_at_once(kind):
    rows, vocabulary = 64, 32768
    student, teacher = (HeadBlock(nn.Identity(), nn.Linear(size, vocabulary, False)) for size in (2, 3))
    own, labels = torch.randn(rows, 2, requires_grad=True), torch.randint(vocabulary, (rows,))
    divergence = Divergence(kind.replace("top", "forward_kl"), 2, 0.5, vocabulary)
    with get_backend().track_memory() as meter:
        before, given = meter.live, SlicedLogits.of(teacher.requires_grad_(False), torch.randn(rows, 3))
        given = top_k(given, 8, 2, vocabulary) if kind == "top" else given
        distillation_losses(SlicedLogits.of(student, own), given, labels, divergence).sum().backward()
        assert 0 < meter.peak - before < 0.3 * rows * vocabulary * 4


def test_a_run_goes_on_in_other_layouts_with_a_cache_that_is_never_stale(on_ranks, tmp_path):
    """The student has 256 tokens, so a cache of as many gives the live teacher's loss."""
    file = shutil.copytree(tmp_path / "teacher", tmp_path / "edited") / "model.safetensors"
    save_file({name: 2 * each for name, each in load_file(file).items()}, file)
    live = [*DISTILL, "model.num_hidden_layers=1", "optimizer.schedule=constant", "optimizer.warmup_ratio=0"]
    live += ["train.global_batch=2", "train.micro_batch=1", "recovery.keep_last_step=false", "evaluation.every=0"]
    cached = [*live, "objective.teacher_top_k=256", "objective.teacher_cache=cache", "train.steps=1"]
    edited, replicas = [*cached, "objective.teacher=edited"], ["parallel.pipeline=1", "parallel.data=2"]
    cases = {
        "whole": [*live, "train.steps=3", "sample.tokens=2", "recovery.keep_last_step=true"],
        "parts": cached,
        # These two end at the same place in the data.
        "branch": [*edited, "checkpoint.init_from=parts", "checkpoint.reset_step=true"],
        "fresh": [*edited, "train.steps=2"],
        "refused": [*edited, "run.dir=parts", "train.steps=2"],
        "longer": [*cached, *replicas, "run.dir=parts", "train.steps=2"],
        "resumed": [*live, *replicas, "run.dir=parts", "train.steps=3"],
    }
    runs = on_ranks("train", 2, cases)
    whole = runs["whole"].metrics
    for key in ("loss", "nll_loss", "grad_norm"):
        assert [each[key] for each in runs["resumed"].metrics] == pytest.approx([each[key] for each in whole], rel=1e-4)
    for key in ("held_out_loss", "held_out_nll_loss"):
        assert runs["resumed"].metrics[2][key] == pytest.approx(whole[2][key], rel=1e-4)
    assert whole[2]["held_out_loss"] < runs["parts"].metrics[0]["held_out_loss"]

    counts = {name: re.findall(r"(\d+) documents found, (\d+) scored now", run.out) for name, run in runs.items()}
    (found, scored), (kept, added) = (map(int, counts[name][0]) for name in ("parts", "longer"))
    assert (found, kept, counts["branch"][0][0]) == (0, scored, "0")
    assert 0 < added < scored
    assert runs["fresh"].metrics[0]["loss"] != pytest.approx(whole[0]["loss"], rel=1e-2)
    for said in (runs["refused"].refusal, runs["branch"].out):
        assert "another teacher: objective.teacher was teacher and is now edited" in said

    export(tmp_path / "parts", tmp_path / "out", ExportOptions())
    student, notes = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(notes.values())
    stored = Checkpoint.read(tmp_path / "parts/checkpoints/step-00000003").about["shapes"]
    assert set(stored) == set(student.state_dict())


def test_a_branch_stays_on_its_origins_teacher(config_file, tmp_path, monkeypatch):
    monkeypatch.setattr("stageloom.trainer._hub.locate", lambda *_: pytest.fail("the hub was asked"))
    (tmp_path / "first").mkdir()
    write_revisions(tmp_path / "first", commits := {"some/teacher@main": "a" * 40})
    config = load_config(config_file, [*DISTILL, "objective.teacher=some/teacher"])
    monkeypatch.setattr(type(config.checkpoint), "origin", lambda *_: tmp_path / "first/checkpoints/step-00000001")
    assert pin_teacher(config) == commits


def test_a_cache_larger_than_the_disk_is_refused(tmp_path):
    cache = SimpleNamespace(_folder=tmp_path / "cache", _scores=SimpleNamespace(k=64))
    with pytest.raises(UsageError, match=r"Lower objective\.teacher_top_k"):
        CachedTeacher._make_room(cache, 1 << 62, 1 << 53)


def test_a_changed_value_in_the_cache_is_noticed(tmp_path):
    scores = {bytes([n] * 8 + [0] * 8): (np.full((3, 2), n, np.int32), np.full((3, 3), -n, np.float32)) for n in (1, 2)}
    write_scores(tmp_path, scores, "ours")
    (file,) = tmp_path.glob("*.safetensors")
    assert not len(StoredScores(tmp_path, [file.name], "another's"))
    file.write_bytes(file.read_bytes().replace(np.float32(-2).tobytes(), np.float32(-3).tobytes(), 1))
    stored, (whole_key, changed) = StoredScores(tmp_path, [file.name], "ours"), scores
    np.testing.assert_equal(stored.read(whole_key), scores[whole_key])
    with pytest.raises(UsageError, match="is damaged or gone"):
        stored.read(changed)
    file.write_bytes(file.read_bytes()[:-9])
    assert whole_key not in StoredScores(tmp_path, [file.name], "ours")


def test_what_cannot_be_distilled_is_refused(config_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bytes_for_transformers().save_pretrained(shutil.copytree("teacher", "same"))
    rules = json.loads((shutil.copytree(tmp_path / "same", tmp_path / "swapped") / "tokenizer.json").read_text())
    rules["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    Path("swapped/tokenizer.json").write_text(json.dumps(rules))
    rules = json.loads((shutil.copytree(tmp_path / "same", tmp_path / "lower") / "tokenizer.json").read_text())
    Path("lower/tokenizer.json").write_text(json.dumps(rules | {"normalizer": {"type": "Lowercase"}}))
    (added := bytes_for_transformers()).add_tokens(["<new>"], special_tokens=False)
    added.save_pretrained("added")
    for part in ("weights", "tokenizer"):
        Path("earlier", part).mkdir(parents=True)
    Path("added.txt").write_text("Some <new> text. " * 99)
    job = read_job(load_config(config_file, [*DISTILL, "objective.teacher=same"]))
    assert job.blocks == 6
    before = job.objective.teacher_fingerprint()  # A resume and the cache go by it.
    job.objective.teacher.settings["final_logit_softcapping"] = 1.0
    assert job.objective.teacher_fingerprint() != before
    refusals = {
        "objective.teacher=swapped": "has another tokenizer than the student's, bytes: 2 ids differ, such as 97",
        "objective.teacher=earlier": "looks like a run's folder; `stageloom export earlier OUT`",
        "objective.teacher=null": "needs objective.teacher",
        "objective.teacher=tiny.yaml": "objective.teacher=tiny.yaml is a file",
        "objective.teacher=lower": "they cut the same text into other tokens",
        "data.tokenizer=added objective.teacher=same data.path=added.txt": "the data has the token <new>",
        "data.tokenizer=null": "has no tokenizer files, so nothing shows that its tokens are the student's",
        "data.sequence_length=65": "more than the 64 positions of objective.teacher=teacher",
        f"{TOP} objective.divergence=js": "needs the teacher's probability of every token",
        "objective.teacher_cache=cache": "needs objective.teacher_top_k",
        "objective.beta=0.2": "the mixture of objective.divergence=js",
        "objective.mtp_depth=1": "is for pretrain or sft",
        "model.num_attention_heads=8 parallel.tensor=8": "does not divide the 4 attention heads of objective.teacher",
        f"data.path={CHATS}": "Set objective.records=answers",
    }
    for settings, message in refusals.items():
        with pytest.raises(UsageError, match=re.escape(message)):
            read_job(load_config(config_file, [*DISTILL, *settings.split()]))
