"""`stageloom profile` on real ranks, and a run on the plan that follows from it."""

import json

import pytest

from packages.trainer.tests.model_samples import pretrained
from stageloom.profiler import Layout, Repeats, find_plans, price, read_plan, read_profile, write_plan
from stageloom.schedules import read_schedule
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.measure import profile_model
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.report.pages import run_page

MODEL = ["model.tie_word_embeddings=true", "model.num_hidden_layers=4", "data.sequence_length=64"]
KILL_AT_FOUR_ROWS = """
    import os, signal
    from stageloom.trainer._data.split import TokenSplit
    largest = TokenSplit.largest
    def dying(self, rows, device):
        return os.kill(os.getpid(), signal.SIGKILL) if rows == 4 else largest(self, rows, device)
    TokenSplit.largest = dying
"""


def test_a_killed_profile_resumes_and_its_plan_trains_within_the_limit(stageloom, forked_ranks, tmp_path):
    arguments = [*MODEL, "precision.dtype=bf16", "--prof-mbs-list", 2, 4, "--prof-repeat-times", 2]
    assert stageloom("profile", *arguments, fault=KILL_AT_FOUR_ROWS).wait().status == 1
    partial = read_profile(tmp_path / "runs/profile")
    assert partial.network.within_node.latency > 0

    resumed = stageloom("profile", *arguments).succeeds()
    assert "2/2 microbatch 4 x 64: layer" in resumed.out
    assert "1/2 microbatch" not in resumed.out
    profile = read_profile(tmp_path / "runs/profile")
    assert profile.measurements[:1] == partial.measurements
    assert profile.kinds == ["embedding", *["layer"] * 4, "head"]
    assert profile.measurements[1].kinds["layer"].repeats == 2
    assert len(read_profile(tmp_path / "runs/profile/profiled_data.csv").measurements) == 2

    free = price(profile, Layout(pipeline=2, micro_batch=4, schedule="1f1b"), global_batch=12)
    limit = round(0.75 * max(free.peak_bytes))
    [plan] = find_plans(profile, devices=2, global_batch=12, memory_limit=limit, pipeline=[2], micro_batch=[4]).plans
    write_plan(tmp_path / "plan.json", plan)
    run = stageloom("train", *MODEL, "--plan", "plan.json", "parallel.pipeline=2").succeeds()
    assert "precision    bf16" in run.out
    assert read_schedule(tmp_path / "run/schedule.json") == plan.schedule
    assert run.metrics()[0]["tokens_per_second"] * run.metrics()[0]["step_seconds"] == pytest.approx(12 * 64)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert max(summary["measured_peak_bytes"]) <= limit
    # Each operation is charged two hidden states that only some hold.
    spare = 2 * profile.measurements[1].kinds["layer"].output
    predicted, measured = summary["predicted_peak_bytes"], summary["measured_peak_bytes"]
    assert all(0.98 * real <= guess for guess, real in zip(predicted, measured, strict=True))
    # The plan varies with the timings, and a rare one prices one of its ranks a fifth too high.
    assert any(guess <= 1.05 * real + spare for guess, real in zip(predicted, measured, strict=True))
    parts = read_plan(tmp_path / "run/prediction.json").parts
    assert parts["optimizer"] > 0
    assert summary["first_predicted_step_seconds"] == pytest.approx(sum(parts.values()))

    page = run_page(tmp_path / "run")
    for expected in (f"{summary['loss']:.4f}", "held out loss", "rank 1, measured", "Timeline", "tie_word_embeddings"):
        assert expected in page


def test_dense_expert_and_multi_token_layers_are_profiled_apart_without_weights(config_file, tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [0, 1]}
    model = {"model_type": "qwen3_moe", "num_hidden_layers": 5, "intermediate_size": 32, **sizes, **experts}
    (tmp_path / "config.json").write_text(json.dumps(model))
    overrides = [f"model.name={tmp_path}", "data.tokenizer=bytes", "objective.mtp_depth=2", "model.balancing_weight=0"]
    job = prepare_job(load_config(config_file, overrides), weights=False)
    profile = profile_model([job], *build_blocks(job), [1], Repeats(count=1))
    assert profile.kinds[:6] == ["embedding", "layer", "layer", *["expert layer"] * 3]
    assert [kind.rstrip(" 2") for kind in profile.kinds[6:]] == ["multi-token layer", "multi-token layer", "head"]
    kinds = profile.measurements[0].kinds
    assert kinds["expert layer"].weights - kinds["layer"].weights == 4 * (4 * 16)  # the router


def test_expert_and_context_ranks_are_measured_on_one_rank(stageloom, tmp_path):
    pretrained("mixtral", tmp_path / "mixtral")
    model = [f"model.name={tmp_path / 'mixtral'}", "data.tokenizer=bytes", "parallel.pipeline=1"]
    options = "--prof-mbs-list", "1", "--prof-repeat-times", "1"
    stageloom("profile", *model, "parallel.expert=2", "parallel.context=2", *options).succeeds()
    profile = read_profile(tmp_path / "runs/profile")
    layers = {(m.setting.expert, m.setting.context): m.kinds[profile.kinds[1]] for m in profile.measurements}
    whole, divided, shared = layers[1, 1], layers[2, 1], layers[1, 2]
    config = json.loads((tmp_path / "mixtral/config.json").read_text())
    experts = config["num_local_experts"] * 3 * config["hidden_size"] * config["intermediate_size"] * 4
    assert divided.expert_weights == whole.weights - divided.weights == experts / 2
    assert (
        divided.dispatched
        == 2 * layers[2, 2].dispatched
        == 16 * config["num_experts_per_tok"] * config["hidden_size"] * 4
    )
    assert shared.attended > 0 == whole.attended
    assert shared.activation < 0.7 * whole.activation
    plan = price(profile, Layout(data=2, expert=2, context=2, schedule="1f1b"), global_batch=2)
    assert plan.layout.devices == 4
