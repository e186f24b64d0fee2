import shutil

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from packages.trainer.tests.data_samples import HOST, jsonl, saved_tokenizer
from stageloom.core import UsageError
from stageloom.trainer import Trainer, load_config
from stageloom.trainer._checkpoint.manifest import Checkpoint
from stageloom.trainer._train.job import read_job
from stageloom.trainer._train.loop import train_rank

USUAL = ["train.steps=6", "checkpoint.every=3", "checkpoint.keep=9", "pipeline.schedule=1f1b", "evaluation.tokens=0"]
THIRD = "checkpoint.init_from=source/checkpoints/step-00000003"
ROPE = "model.overrides.rope_scaling={rope_type: linear, factor: 2}"


def losses(lines):
    return [line[key] for line in lines for key in ("step", "loss", "grad_norm", "learning_rate")]


def files(folder):
    return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in (folder, *folder.rglob("*"))}


def tensors(folder):
    checkpoint = Checkpoint.read(folder)
    whole = {key: torch.empty(chunk.shape, dtype=chunk.dtype) for key, chunk in checkpoint.index().items()}
    chunks = (each._replace(offsets=(0,) * len(each.shape), sizes=each.shape) for each in checkpoint.index().values())
    checkpoint.fill([(chunk, whole[chunk.key]) for chunk in chunks])
    return whole


def with_events(job):
    """Gives the source's files. What a run's name says is done between the command's start and the ranks'."""
    run = job.config.run.folder
    source = run.with_name("source")
    if dist.get_rank() == 0 and run.name == "refused-pruned":
        shutil.rmtree(job.origin)
    if dist.get_rank() == 0 and run.name == "refused-damaged":
        next(job.origin.glob("rank-1-*/*")).write_bytes(b"")
    dist.barrier()
    train_rank(job)
    if dist.get_rank() == 0 and run.name == "source":
        for name in ("gone", "damaged"):
            shutil.copytree(source, run.with_name(name))
    if dist.get_rank() == 0 and run.name == "anew":
        shutil.copytree(run, cut := run.with_name("cut"))
        shutil.rmtree(cut / "checkpoints/step-00000002")
        (cut / "summary.json").unlink()
    dist.barrier()
    return files(source)


def test_a_new_run_starts_from_anothers_checkpoint(on_ranks, config_file, tmp_path):
    other = jsonl(tmp_path, [{"text": f"{number} squared is {number**2}"} for number in range(99)])
    pairs = jsonl(tmp_path, [{"prompt": "a", "chosen": "b", "rejected": "c"}], "pairs.jsonl")
    longer = [*USUAL, f"data.path={other}", "data.sequence_length=32", ROPE, "optimizer.beta1=0.999999"]
    anew = [*USUAL, "checkpoint.init_from=gone", "checkpoint.reset_step=true", "train.steps=2"]
    cases = {
        "source": [*USUAL, "optimizer.lr=1e-3"],
        "branch": [
            *USUAL,
            "optimizer.lr=1e-3",
            THIRD,
            "parallel.pipeline=1",
            "parallel.data=2",
            "parallel.shard=weights",
        ],
        "longer": [*longer, "checkpoint.init_from=source", "train.epochs=0.2"],
        "anew": anew,
        "refused-pruned": anew,
        "cut": anew,
        "refused-damaged": [*USUAL, "checkpoint.init_from=damaged", "train.steps=9"],
        "refused-occupied": [*USUAL, THIRD, "run.dir=anew"],
        "refused-dpo": [*USUAL, THIRD, "objective.kind=dpo", f"data.path={pairs}"],
        "refused-tokenizer": [*USUAL, THIRD, f"data.path={other}", f"data.tokenizer={saved_tokenizer(tmp_path)[0]}"],
        "refused-heads": [*USUAL, THIRD, "model.num_attention_heads=4"],
    }
    runs = on_ranks(with_events, 2, cases)
    assert runs["source"].value == runs["cut"].value
    assert losses(runs["branch"].metrics) == pytest.approx(losses(runs["source"].metrics[3:]), rel=1e-5)
    assert "the data goes on after 21 rows" in runs["branch"].out

    before, after = (
        tensors(tmp_path / each) for each in ("source/checkpoints/step-00000006", "longer/checkpoints/step-00000007")
    )
    for key in before:
        if key.startswith("optimizer.exp_avg."):
            torch.testing.assert_close(after[key], before[key], atol=2e-6, rtol=0)
    assert {float(value) for key, value in after.items() if key.startswith("optimizer.step.")} == {7}
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=256, rope_parameters=rope, **sizes)
    )
    model.load_state_dict({key[6:]: value for key, value in before.items() if key.startswith("model.")})
    total = count = 0
    for batch in read_job(load_config(config_file, longer)).batches(HOST).at(1):
        for inputs, labels, lengths in zip(batch["input_ids"], batch["labels"], batch["lengths"], strict=True):
            for own, wanted in zip(inputs.split(lengths), labels.split(lengths), strict=True):
                total += torch.nn.functional.cross_entropy(model(own[None]).logits[0], wanted, reduction="sum")
                count += int((wanted >= 0).sum())
    (total / count).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm()
    first = runs["longer"].metrics[0]
    assert [first["loss"], first["grad_norm"]] == pytest.approx([total.item() / count, norm.item()], rel=2e-6)
    assert [line["step"] for line in runs["longer"].metrics] == [7, 8]
    assert "optimizer.lr was 0.001 and is now 0.01" in runs["longer"].out

    assert [line["step"] for line in runs["anew"].metrics] == [1, 2]
    assert "the data goes on after 42 rows" in runs["anew"].out
    assert "resumed      step 1" in runs["cut"].out
    assert losses(runs["cut"].metrics) == losses(runs["anew"].metrics)
    assert "holds no checkpoint. That run keeps" in runs["refused-pruned"].refusal
    assert "step-00000006 is damaged" in runs["refused-damaged"].refusal
    assert (tmp_path / "damaged/checkpoints/step-00000006").exists()
    assert "began from gone, and not from source" in runs["refused-occupied"].refusal
    assert "dpo's reference is the model before any run" in runs["refused-dpo"].refusal
    assert "another tokenizer" in runs["refused-tokenizer"].refusal
    assert "num_attention_heads was 2 and is now 4" in runs["refused-heads"].refusal

    refusals = {"is at step 6, and this run would end at step 6": "new", "needs a folder of its own": "source"}
    for message, run in refusals.items():
        settings = [*USUAL, f"checkpoint.init_from={tmp_path}/source", f"run.dir={tmp_path / run}", "data.path=none"]
        with pytest.raises(UsageError, match=message):
            Trainer(load_config(config_file, settings)).fit()
