"""Expert ranks in the trainer, the experts' load, and DeepSeek's balancing by biases."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from stageloom.core import UsageError
from stageloom.trainer._model.expert_load import loads_in, track_loads
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.export import ExportOptions, export

from .model_samples import SIZES, pretrained

DATA = Path(__file__).parents[3] / "examples/data"
BIAS = "model.layers.{}.mlp.gate.e_score_correction_bias"
DEEPSEEK = {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 8,
    "num_key_value_heads": 4,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "v_head_dim": 4,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "vocab_size": 300,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def deepseek(folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **SIZES, **DEEPSEEK))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return [f"model.name={folder}", "data.tokenizer=bytes", "parallel.pipeline=1", "pipeline.schedule=zb-h1"]


def expert(ranks, data=None):
    return [f"parallel.expert={ranks}", f"parallel.data={data or ranks}"]


def test_a_run_saved_at_four_expert_ranks_goes_on_at_two_and_in_one_process(on_ranks, tmp_path):
    """Five microbatches of padded rows for the ranks, six experts, and a short last batch of held-out examples."""
    common = [*deepseek(tmp_path / "model"), "objective.kind=sft", f"data.path={DATA}/chat.jsonl", "data.packing=false"]
    common += ["data.sequence_length=64", "train.global_batch=9", "model.bias_rate=0.02", "train.steps=7"]
    common += ["checkpoint.every=2", "checkpoint.keep=4", "evaluation.every=3", "sample.tokens=2"]
    whole = on_ranks("train", 4, {"four": [*common, *expert(4), "pipeline.recompute=full"]})["four"].metrics
    for name in ("two", "one"):
        shutil.copytree(tmp_path / "four", tmp_path / name)
        (tmp_path / name / "summary.json").unlink()
        for later in sorted((tmp_path / name / "checkpoints").glob("step*"))[1:]:
            shutil.rmtree(later)
    runs = on_ranks("train", 2, {"two": [*common, *expert(2), "parallel.shard=optimizer"]})
    runs |= on_ranks("train", 1, {"one": common})
    for name, run in runs.items():
        assert "step 2" in run.out, run.out
        for found, expected in zip(run.metrics[2:], whole[2:], strict=True):
            assert found["step_seconds"] != expected["step_seconds"]
            assert found["expert_load"] == expected["expert_load"], name
            for key in expected.keys() & {"loss", "grad_norm", "held_out_loss"}:
                assert found[key] == pytest.approx(expected[key], rel=2e-5), (name, key)

    job = prepare_job(load_config(tmp_path / "tiny.yaml", [*common, f"run.dir={tmp_path / 'unused'}"]))
    tokens = sum(sum(row) for each in job.batches(torch.device("cpu")).at(1) for row in each["lengths"])
    assert [sum(counts) for counts in whole[0]["expert_load"].values()] == [2 * tokens] * 2
    stock, rows = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), job.batches(torch.device("cpu")).at(1)
    chosen = []
    stock.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, output: chosen.append(output[2].flatten()))
    for each in rows:
        for ids, (length,) in zip(each["input_ids"], each["lengths"], strict=True):
            stock(ids[None, :length])
    assert whole[0]["expert_load"]["model.layers.1.mlp.experts"] == torch.cat(chosen).bincount(minlength=6).tolist()

    export(tmp_path / "four", tmp_path / "exported", ExportOptions())
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported").state_dict()
    export(tmp_path / "one", tmp_path / "alone", ExportOptions())
    alone = AutoModelForCausalLM.from_pretrained(tmp_path / "alone").state_dict()
    for layer in range(2):
        loads = torch.tensor([line["expert_load"][f"model.layers.{layer}.mlp.experts"] for line in whole]).double()
        moved = 0.02 * (loads.mean(1, keepdim=True) - loads).sign().sum(0)
        torch.testing.assert_close(exported[BIAS.format(layer)], moved.float())
        name = f"model.layers.{layer}.mlp.experts.down_proj"
        torch.testing.assert_close(exported[name], alone[name], atol=1e-3, rtol=0)


def test_biases_move_by_default_only_from_scratch_and_a_resumed_run_keeps_its_rate(config_file, tmp_path):
    common = [*deepseek(tmp_path / "model"), f"run.dir={tmp_path / 'run'}"]
    model, scratch = AutoModelForCausalLM.from_pretrained(tmp_path / "model"), "model.from_scratch=true"

    def rate(*overrides, saved=None):
        if saved:
            (folder := tmp_path / "run/checkpoints/step-00000001").mkdir(parents=True, exist_ok=True)
            (folder / "manifest.json").write_text(json.dumps({"about": {"config": {"model": saved}}}))
        track_loads(model, prepare_job(load_config(config_file, [*common, *overrides])).model.config)
        return loads_in(model)[0][1].rate

    assert (rate(), rate(scratch)) == (0, 0.001)
    assert (rate(saved={"bias_rate": 0.02}), rate("model.bias_rate=0")) == (0.02, 0)
    assert (rate(scratch, saved={"bias_rate": None}), rate(scratch, saved={"from_scratch": True})) == (0.001, 0)


def test_expert_ranks_have_the_gradients_of_the_untouched_model(on_ranks, tmp_path):
    pretrained("mixtral", tmp_path / "model", num_local_experts=3)
    common = [f"model.name={tmp_path / 'model'}", "data.tokenizer=bytes", "parallel.pipeline=1", *expert(2)]
    common += ["train.global_batch=5"]
    pairs = ["objective.kind=dpo", f"data.path={DATA}/pairs.jsonl", "data.sequence_length=64"]
    cases = {
        "adapted": [*common, *pairs, "model.lora_rank=2", "model.lora_targets=[q_proj,gate_up_proj,down_proj]"],
        "quantized": [*common, "model.quantize=nf4", "model.lora_rank=2", "model.lora_targets=[q_proj,down_proj]"],
    }
    for name, outcome in on_ranks("check", 2, cases).items():
        assert outcome.value, (name, outcome.out)


def test_models_whose_experts_cannot_be_shared_out_are_refused_by_name(config_file, tmp_path):
    sizes = {"num_local_experts": 2, "intermediate_size": 8, "intermediate_size_mlp": 8, "num_key_value_heads": 2}
    AutoConfig.for_model("llama4_text", **SIZES, **sizes, vocab_size=300, head_dim=4).save_pretrained(tmp_path / "m")
    named = [f"model.name={tmp_path / 'm'}", "model.from_scratch=true", "data.tokenizer=bytes"]
    for overrides, reason in (([], "which has no experts"), (named, "layers of llama4_text have no experts that go")):
        with pytest.raises(UsageError, match=reason):
            prepare_job(load_config(config_file, [*overrides, *expert(2), f"run.dir={tmp_path / 'run'}"]))
