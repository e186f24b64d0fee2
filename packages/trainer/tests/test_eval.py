"""`stageloom eval`, against the training run's own figures and transformers' forward."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM

from packages.trainer.tests.data_samples import jsonl
from packages.trainer.tests.model_samples import pretrained
from stageloom.core import UsageError
from stageloom.trainer import load_config
from stageloom.trainer._checkpoint.best import step_choice
from stageloom.trainer._train.evaluate import evaluate_rank
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.scoring import scoring_job
from stageloom.trainer._workflows.export import ExportOptions, export

PAIRS = Path(__file__).parents[3] / "examples/data/pairs.jsonl"
USUAL = ["train.steps=2", "checkpoint.every=1", "checkpoint.keep=3", "evaluation.every=1", "train.global_batch=3"]
USUAL += ["evaluation.tokens=50", "pipeline.schedule=1f1b"]
SHARDED = ["parallel.pipeline=1", "parallel.data=2", "parallel.shard=weights"]
SPLIT = ["parallel.pipeline=1", "parallel.tensor=2"]


def files(folder):
    return {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


def train_or_score(job):
    """sample.prompt, which no figure depends on, says which to do."""
    if (asked := job.config.sample.prompt) == "The ":
        return train_rank(job).summary
    dist.barrier()
    before = files(job.config.run.folder)
    figures = evaluate_rank(job, None if asked == "newest" else step_choice(asked))
    assert files(job.config.run.folder) == before
    return figures


def scoring(run, step, *settings):
    return [*settings, f"run.dir={run}", f"sample.prompt={step}"]


def held_out(line):
    return {name: value for name, value in line.items() if name == "step" or name.startswith("held_out_")}


def test_checkpoints_and_an_exported_adapter_score_as_in_training(on_ranks, stageloom, config_file, tmp_path):
    pretrained("llama", base := tmp_path / "base")
    rows = [[40 + (row * 7 + at * at) % 50 for at in range(5 + row)] for row in range(5)]
    train, test = (tmp_path / name for name in ("train", "test"))
    for folder, records in ((train, [[3, 4] * 5] * 9), (test, rows)):
        folder.mkdir()
        jsonl(folder, [{"input_ids": each, "labels": each} for each in records])
    data = ["objective.kind=sft", "data.tokenizer=bytes", f"data.held_out_path={test}", "pipeline.schedule=1f1b"]
    lora = [*USUAL, *data, f"data.path={train}", f"model.name={base}", "model.lora_rank=2", "optimizer.lr=0.1"]
    # The highest loss counts as the best, so that it is not the last step's.
    lora += ["evaluation.best=loss", "evaluation.direction=max", "checkpoint.keep=1"]
    half = [*USUAL, "precision.dtype=bf16", "model.dropout=0.1", "train.micro_batch=auto"]
    dpo = [*USUAL, "objective.kind=dpo", f"data.path={PAIRS}", "data.sequence_length=99", "evaluation.tokens=200"]
    cases = {
        "run": lora,
        "best": scoring("run", "best", *lora, *SHARDED),
        "half": half,
        "newest": scoring("half", "newest", *half),
        "dpo": dpo,
        "origin": scoring("dpo", 0, *half, "precision.dtype=fp32", "checkpoint.init_from=half"),
        "split": scoring("dpo", 1, *dpo, *SPLIT),
        "initial": scoring("dpo", 0, *dpo),
        "refused-origin": scoring("dpo", 0, *half, "checkpoint.init_from=half/checkpoints/step-00000009"),
        "refused-step": scoring("dpo", 9, *dpo),
        "refused-best": scoring("dpo", "best", *dpo),
        "refused-model": scoring("dpo", "newest", *dpo, "model.num_attention_heads=4"),
    }
    runs = on_ranks(train_or_score, 2, cases)
    assert runs["newest"].value == held_out(runs["half"].metrics[1])
    assert runs["origin"].value == pytest.approx(held_out(runs["half"].metrics[1]), rel=2e-3)
    assert runs["split"].value == pytest.approx(held_out(runs["dpo"].metrics[0]), rel=1e-4, abs=1e-5)
    assert runs["initial"].value["held_out_rewards/margins"] == 0 != runs["split"].value["held_out_rewards/margins"]
    assert "holds no checkpoint. That run keeps" in runs["refused-origin"].refusal
    assert "no checkpoint of step 9; it has 1, 2" in runs["refused-step"].refusal
    assert "evaluation.best=loss" in runs["refused-best"].refusal
    assert "num_attention_heads was 2 and is now 4. Give the run's own settings" in runs["refused-model"].refusal
    best = max(runs["run"].metrics, key=lambda line: line["held_out_loss"])
    assert runs["run"].value["best_step"] == best["step"] == 1
    assert runs["best"].value == pytest.approx(held_out(best), rel=1e-6)

    last, _ = export(tmp_path / "run", tmp_path / "last", ExportOptions(adapters_apart=True))
    assert "not the best. --step best takes step 1" in last[-1]
    adapter = tmp_path / "adapter"
    notes, _ = export(tmp_path / "run", adapter, ExportOptions(adapters_apart=True, step="best"))
    assert notes[-1].startswith("That is step 1")
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).double()
    total = sum(model(ids := torch.tensor([row]), labels=ids).loss.item() * (len(row) - 1) for row in rows)
    assert best["held_out_loss"] == pytest.approx(total / sum(len(row) - 1 for row in rows), rel=1e-5)
    # With no data.path, and in the folder of a run that began without the adapter.
    config_file.write_text("run: {dir: run}\ndata: {sequence_length: 16}")
    scored = stageloom("eval", *data, f"model.name={adapter}", "--out", "scores.json").succeeds()
    assert f"with the adapter {adapter}, since the run in run began from others" in scored.out
    assert float(scored.out.split()[-1]) == pytest.approx(best["held_out_loss"], rel=1e-6)
    assert json.loads((tmp_path / "scores.json").read_text()) == pytest.approx(held_out(best) | {"step": 0}, rel=1e-6)
    with pytest.raises(UsageError, match="is not the checkpoint that --step best means"):
        export(tmp_path / "run/checkpoints/step-00000002", tmp_path / "other", ExportOptions(step="best"))


def test_a_text_that_is_given_alone_is_scored_to_its_end(tmp_path):
    (text := tmp_path / "book.txt").write_text("Forty bytes, in rows of sixteen at most.")
    settings = [f"data.held_out_path={text}", "data.sequence_length=16", "pipeline.schedule=gone.json"]
    held_out = scoring_job(load_config(None, settings), read_job).data.held_out
    labels = held_out.microbatch(range(len(held_out)), torch.device("cpu"))["labels"]
    assert bytes(labels[labels >= 0].tolist()).startswith(text.read_bytes()[1:])
