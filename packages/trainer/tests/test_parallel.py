"""Data and tensor parallelism in the trainer, against one process and against the unsplit model."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from stageloom.core import UsageError
from stageloom.profiler import Layout, Repeats, find_plans, read_plan, write_plan
from stageloom.trainer._export.saved import SavedWeights
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.trainer import prepare_job

from .model_samples import FAMILIES, pretrained

EXAMPLES = Path(__file__).parents[3] / "examples"
PAIRS, CHAT = (f"data.path={EXAMPLES / 'data' / name}.jsonl" for name in ("pairs", "chat"))
TIED = ["train.steps=10", "model.tie_word_embeddings=true", "evaluation.every=5", "sample.tokens=3"]


def layout(pipeline=1, data=1, tensor=1, shard="none"):
    sizes = {"pipeline": pipeline, "data": data, "tensor": tensor, "shard": shard}
    return [f"parallel.{name}={size}" for name, size in sizes.items()]


def train_and_compare_copies(job):
    """Train, and return each rank's hash of its part of the tied weight."""
    from stageloom.trainer._distributed.shards import pieces
    from stageloom.trainer._train import loop

    save, found = loop.save_weights, []

    def noting(pipe, *others):
        tied = dict(pipe.named_parameters()).get("model.embed_tokens.weight")
        own = [(at, values.float().numpy().tobytes()) for at, values in pieces(tied)] if tied is not None else []
        found.extend(piece for part in pipe.gather(own) for piece in part)
        return save(pipe, *others)

    loop.save_weights = noting
    try:
        loop.train_rank(job)
    finally:
        loop.save_weights = save
    dist.barrier()
    return found


def figures(outcome, *names):
    return [line[name] for line in outcome.metrics for name in names if name in line]


def assert_same_run(tmp_path, name, found, expected, tolerance=2e-5):
    assert [sorted(line) for line in found.metrics] == [sorted(line) for line in expected.metrics], name
    names = [key for key in expected.metrics[-1] if "loss" in key or key == "grad_norm"]
    assert figures(found, *names) == pytest.approx(figures(expected, *names), rel=tolerance, abs=tolerance), name
    copies = {}
    for offsets, values in found.value:
        assert copies.setdefault(offsets, values) == values, name


@pytest.mark.slow
def test_all_three_axes_together_have_the_losses_and_the_weights_of_one_process(on_ranks, tmp_path):
    one = on_ranks(train_and_compare_copies, 1, {"one": TIED})["one"]
    # test_matrix.py has every two of the three axes.
    cube = [*TIED, *layout(2, 2, 2, "weights"), "pipeline.schedule=zb-h1"]
    runs = on_ranks(train_and_compare_copies, 8, {"cube": cube})
    weights = SavedWeights.read(tmp_path / "one/weights")
    for name, found in runs.items():
        assert_same_run(tmp_path, name, found, one)
        assert len(found.value) == 8
        assert (tmp_path / name / "sample.txt").read_text() == (tmp_path / "one" / "sample.txt").read_text()
        saved = SavedWeights.read(tmp_path / name / "weights")
        assert (saved.manifest["ties"], saved.tensors.entries.keys()) == (
            weights.manifest["ties"],
            weights.tensors.entries.keys(),
        )
        for key in weights.tensors.entries:
            torch.testing.assert_close(saved.tensors.read(key), weights.tensors.read(key), atol=2e-4, rtol=0)


def test_check_passes_for_every_family_split_among_tensor_ranks(on_ranks, tmp_path):
    small = ["train.global_batch=4", "pipeline.schedule=zb-h1"]

    def named(family, *others):
        if not (tmp_path / family).exists():
            pretrained(family, tmp_path / family, max_position_embeddings=128, vocab_size=601)
        return [f"model.name={tmp_path / family}", "data.tokenizer=bytes", *layout(1, 1, 2), *small, *others]

    pairs = [PAIRS, "data.sequence_length=128"]
    cases = {
        "llama": named("llama", "objective.mtp_depth=2"),
        "mistral": named("mistral", *pairs, "objective.kind=orm"),
        "qwen2": named("qwen2", "model.lora_rank=2"),
        "one key head": [*layout(1, 1, 2), *small, "model.num_key_value_heads=1"],
        "gemma": named("gemma", *pairs, "objective.kind=simpo"),
        "gemma2": named("gemma2", CHAT, "data.sequence_length=128", "objective.kind=sft"),
        "gemma3_text": named("gemma3_text", *pairs, "objective.kind=dpo"),
        "gpt2": named("gpt2"),
        "gpt2-lora": named("gpt2", "model.lora_rank=2"),
        "mixtral": named("mixtral", *layout(1, 2, 1, "optimizer")),
        "qwen3_moe": named("qwen3_moe"),
    }
    assert set(FAMILIES) - set(cases) == {"qwen3"}  # Its layers are those of qwen3_moe's dense ones.
    assert {name: outcome.out for name, outcome in on_ranks("check", 2, cases).items() if not outcome.value} == {}


def profile_plan_and_train(job):
    from stageloom.trainer._train.loop import train_rank
    from stageloom.trainer._train.pipeline.blocks import build_blocks
    from stageloom.trainer._train.pipeline.measure import profile_model

    built = build_blocks(job)
    layouts = [Layout(), Layout(tensor=2, sequence_parallel=False)]
    profile, losses = profile_model([job], *built, [2], Repeats(count=1), layouts=layouts), {}
    for sizes in ({"data": [2], "shard": ["optimizer"]}, {"tensor": [2]}):
        plan = find_plans(profile, devices=2, global_batch=8, schedules=["zb-v"], **sizes).plans[0]
        assert not any("estimated" in note for note in plan.notes)
        name = next(iter(sizes))
        write_plan(path := Path(f"{name}-{dist.get_rank()}.json"), plan)
        train_rank(
            prepare_job(load_config(Path("tiny.yaml"), [f"pipeline.plan={path}", f"run.dir={name}", "train.steps=1"]))
        )
        dist.barrier()
        losses[str(read_plan(f"{name}/prediction.json").layout)] = json.loads(Path(name, "summary.json").read_text())
    return {layout: summary["loss"] for layout, summary in losses.items()}


def test_the_planners_data_and_tensor_plans_run(on_ranks):
    losses = on_ranks(profile_plan_and_train, 2, {"plans": ["run.seed=0"]})["plans"].value
    assert list(losses) == [
        "pipeline 1, data 2, tensor 1, microbatch 2, sharded optimizer",
        "pipeline 1, data 1, tensor 2, microbatch 2",
    ]
    assert max(losses.values()) - min(losses.values()) < 1e-5


@pytest.mark.parametrize(
    ("overrides", "says"),
    [
        (["parallel.tensor=4"], "does not divide the model's 2 attention heads. Choose from 1, 2"),
        (["parallel.tensor=2", f"model.function={EXAMPLES / 'own_model.py'}:blocks"], "does not know how to split"),
        (["parallel.tensor_plan=*.up:column"], "is for model.function"),
        (["parallel.tensor_plan=*.up:colum"], "Did you mean column"),
        (["parallel.data=5"], "needs a microbatch for each replica"),
        (["parallel.shard=zero"], "parallel.shard"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_before_any_rank_starts(config_file, overrides, says):
    with pytest.raises(UsageError, match=says):
        prepare_job(load_config(config_file, overrides))
