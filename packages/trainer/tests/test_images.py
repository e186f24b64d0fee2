"""Training on images. benchmarks/image_models.py has every family, part and layout."""

import json
import os
import pickle
from dataclasses import replace

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLPatchMerger

from packages.trainer.tests.image_samples import loss_of, save_model, write_records
from stageloom.core import UsageError
from stageloom.trainer._data.images.store import ImageStore
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.cutting import training_settings
from stageloom.trainer._model.flops import count_flops
from stageloom.trainer._model.image_probe import study_images
from stageloom.trainer._train.auto.estimate import estimate_job
from stageloom.trainer._train.auto.machine import Machine
from stageloom.trainer._train.check import check_rank
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.pipeline.typical import FirstSteps
from stageloom.trainer._train.step import TrainStep
from stageloom.trainer._workflows.export import export
from stageloom.trainer._workflows.profile import request

HOST = torch.device("cpu")
SFT = ["data.path=chats.jsonl", "data.sequence_length=null", "objective.kind=sft", "data.cache_dir=cache"]
PAIRS = [*SFT, "data.path=pairs.jsonl", "objective.kind=dpo"]


def check_or_train(job):
    """Training gives how many images each rank has opened since its first step."""
    if job.config.objective.kind == "dpo":
        return check_rank(job)
    opened, run, read = [], TrainStep.run, ImageStore.open
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageStore, "open", lambda *given: opened.append(1) or read(*given))
        patch.setattr(TrainStep, "run", lambda *given: (given[1] == 1 and opened.clear()) or run(*given))
        train_rank(job)
    torch.distributed.all_gather_object(counts := [0] * int(os.environ["WORLD_SIZE"]), len(opened))
    return counts


def test_a_run_checks_trains_resumes_and_exports(on_ranks, tmp_path):
    base, path = save_model(tmp_path / "idefics3", "idefics3", layers=1), write_records(tmp_path, 6)
    save_model(tmp_path / "qwen3_vl", "qwen3_vl"), write_records(tmp_path, 6, pairs=True)
    adapted = ["model.name=qwen3_vl", "model.lora_rank=2", "model.tower=lora", "model.projector=full"]
    run = [*SFT, "model.name=idefics3", "data.held_out_path=again.jsonl", "train.global_batch=6", "run.dir=run"]
    run += ["data.image_processor.size.longest_edge=16", "pipeline.schedule=1f1b", "sample.tokens=0"]
    (tmp_path / "again.jsonl").write_text(path.read_text())
    cases = {
        "check": [*PAIRS, *adapted],
        "first": [*run, "train.steps=1"],
        "resumed": [*run, "train.steps=2", "parallel.pipeline=1", "parallel.data=2"],
    }
    runs = on_ranks(check_or_train, 2, cases)
    assert runs["check"].value, runs["check"].out
    assert runs["first"].value[0] and not runs["first"].value[1]

    first, second = runs["resumed"].metrics
    original = AutoModelForImageTextToText.from_pretrained(base)
    small = AutoProcessor.from_pretrained(base, size={"longest_edge": 16})
    assert first["loss"] == pytest.approx(loss_of(original, small, path), rel=1e-5)
    assert second["loss"] == pytest.approx(first["held_out_loss"], rel=1e-5)

    export(tmp_path / "run", out := tmp_path / "out", ExportOptions())
    model, processor = AutoModelForImageTextToText.from_pretrained(out), AutoProcessor.from_pretrained(out)
    assert second["held_out_loss"] == pytest.approx(loss_of(model, processor, path), rel=1e-5)
    for name, weight in model.named_parameters():
        assert torch.equal(weight, original.get_parameter(name)) == ("vision_model" in name), name
    asked = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (9, 9), "red")}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(asked, **options)
    assert model.generate(**inputs, max_new_tokens=1).shape[1] == inputs["input_ids"].shape[1] + 1


def test_a_frozen_tower_drops_nothing_and_a_trained_one_follows_model_dropout():
    settings = {"model_type": "llava", "vision_config": {"model_type": "clip_vision_model", "attention_dropout": 0.5}}
    for tower, dropout, rate in (("frozen", 0.1, 0), ("full", 0.1, 0.1), ("full", None, 0.5), (None, 0.0, 0.5)):
        found = training_settings(settings, ModelConfig(tower=tower, dropout=dropout))
        assert found["vision_config"]["attention_dropout"] == rate


def test_what_is_planned_for_and_what_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "model", "qwen2_5_vl"), write_records(tmp_path, 18, pairs=True)

    def job_for(*settings):
        return read_job(load_config(None, [*PAIRS, "model.name=model", "train.global_batch=8", *settings]))

    job = job_for("model.tower=full", "optimizer.lr_scales=projector:3", "precision.keep_fp32=projector")
    assert job.flat and job.shares and job.config.precision.keep_fp32 == ["model.visual.merger"]
    scales = {"model.visual.patch_embed": 0.2, "model.visual.blocks": 0.2, "model.visual.merger": 3}
    assert job.config.optimizer.lr_scales == scales

    job = pickle.loads(pickle.dumps(job))  # As for ranks that are spawned.
    steps = FirstSteps(job, count_flops(job.model.build()))
    largest, batches = steps.largest(2), job.batches(HOST, steps.batching(2, reads_pixels=False))
    for each in (each for step in range(1, 200, 7) for each in batches.at(step)):
        for key in each.keys() & {"input_ids", "pixel_values"}:
            assert each[key].numel() <= largest[key].numel()

    # Without the model's own positions, a flat row would train another model.
    task = job.objective.task("dpo")
    assert not study_images(job.model.settings, replace(job.data.images, positions=None), task).flat

    measured = estimate_job(job.with_settings("precision", dtype="bf16"), Machine("H100", [8]), [1]).measurements[0]
    assert measured.input_bytes >= job.data.train.largest(job.config.train.rows, HOST)["pixel_values"].nbytes

    with pytest.raises(UsageError, match=r"parallel\.context=2 divides a row's tokens"):
        job.in_layout(replace(job.config.parallel, context=2))
    refused = {
        "model.compile=true": "cannot be used with model.compile",
        "model.tower=lora": "each need the other",
        "data.image_processor.sise=3": "has sise",
    }
    for setting, problem in refused.items():
        with pytest.raises(UsageError, match=problem):
            job_for(setting)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="is a batch norm"):
        patch.setattr(Qwen2_5_VLPatchMerger, "track_running_stats", True, raising=False)
        job_for()
    (tmp_path / "run.yaml").write_text("model: {name: model, tower: full}")
    with pytest.raises(UsageError, match=r"does not cover model\.tower"):
        request.estimate(tmp_path / "run.yaml", [], None, [8], "h100", None, {})
    (tmp_path / "text.jsonl").write_text(json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}))
    with pytest.raises(UsageError, match=r"model\.tower is for a run on answers about images"):
        job_for("data.path=text.jsonl", "model.tower=full")
