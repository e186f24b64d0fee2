import json

import pytest

from packages.profiler.tests.samples import LLAMA_70B
from stageloom.core import UsageError
from stageloom.profiler import Layout, estimate_profile, price
from stageloom.profiler._internal import DEVICES

GPT_22B = {"model_type": "gpt2", "n_head": 64, "n_embd": 6144, "n_layer": 48, "vocab_size": 51200}
MIXTRAL = {**LLAMA_70B, "model_type": "mixtral", "num_hidden_layers": 32, "hidden_size": 4096, "vocab_size": 32000}
MIXTRAL |= {"intermediate_size": 14336, "num_attention_heads": 32, "num_local_experts": 8, "num_experts_per_tok": 2}
SHEET = {"name": "Mine", "memory": "80 GiB", "peak_flops": 312e12, "matmul_flops": 271.2e12}
SHEET |= {"memory_bandwidth": "2039 GB/s", "within_node_bandwidth": 300e9, "between_nodes_bandwidth": "25GB/s"}


def kinds_at(profile, tensor=1, parallel=False):
    settings = ((each.setting.tensor, each.setting.sequence_parallel, each.kinds) for each in profile.measurements)
    return next(kinds for *sizes, kinds in settings if sizes == [tensor, parallel])


@pytest.mark.parametrize(("config", "published"), [(LLAMA_70B, 70_553_706_496), (MIXTRAL, 46_702_792_704)])
def test_the_weights_are_the_published_parameter_count(config, published):
    profile = estimate_profile(config, "h100", 1024, micro_batches=[1])
    assert sum(kinds_at(profile)[kind].weights for kind in profile.kinds) == 2 * published
    assert (profile.source, len(profile.kinds)) == ("estimated", config["num_hidden_layers"] + 2)


@pytest.mark.parametrize(
    ("attention", "tensor", "parallel", "factor"),
    [
        ("explicit", 1, False, 34 + 5 * 64 * 2048 / 6144),
        ("explicit", 8, False, 10 + 24 / 8 + 5 * 64 * 2048 / 6144 / 8),
        ("explicit", 8, True, (34 + 5 * 64 * 2048 / 6144) / 8),
        ("selective", 8, False, 10 + 24 / 8),
        ("selective", 8, True, 34 / 8),
    ],
)
def test_activations_follow_the_formulas_of_korthikanti_et_al(attention, tensor, parallel, factor):
    profile = estimate_profile(GPT_22B, "a100", 2048, micro_batches=[4], attention=attention)
    assert kinds_at(profile, tensor, parallel)["layer"].activation == pytest.approx(2048 * 4 * 6144 * factor)


@pytest.mark.parametrize(
    ("attention", "mode", "seconds"), [("explicit", "layers", 18.13), ("selective", "none", 13.75)]
)
def test_a_published_175b_run(attention, mode, seconds):
    config = {**GPT_22B, "n_head": 96, "n_embd": 12288, "n_layer": 96}
    profile = estimate_profile(config, "a100", 2048, micro_batches=[1], dtype="fp16", attention=attention)
    sizes = {"pipeline": 8, "tensor": 8, "sequence_parallel": mode == "none", "split": (5, *[4] * 22, 5)}
    plan = price(profile, Layout(schedule="interleaved", recompute=mode, **sizes), global_batch=64)
    assert plan.step_seconds == pytest.approx(seconds, rel=0.036)
    assert "estimate for A100" in plan.notes[0]


def test_dense_expert_and_sliding_layers_are_different_kinds():
    mixed = {**MIXTRAL, "num_hidden_layers": 4, "first_k_dense_replace": 1, "sliding_window": 256}
    mixed["layer_types"] = ["full_attention"] * 3 + ["sliding_attention"]
    profile = estimate_profile(mixed, "910b", 4096, micro_batches=[1])
    assert profile.kinds == ["embedding", "layer", "expert layer", "expert layer", "sliding expert layer", "head"]
    kinds = kinds_at(profile)
    assert kinds["layer"].work < kinds["sliding expert layer"].work < kinds["expert layer"].work


def test_a_sheet_of_ones_own_stands_for_a_known_device(tmp_path):
    (tmp_path / "sheet.json").write_text(json.dumps(SHEET), "utf-8-sig")
    own, known = (estimate_profile(GPT_22B, device, 2048) for device in (tmp_path / "sheet.json", DEVICES["a100"]))
    assert (own.measurements, own.network, own.device_memory) == (known.measurements, known.network, 80 * 2**30)
    assert own.about["hardware"] == "Mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peak_flops": 312}, "312 TFLOPS is 312e12"),
        ({"memory": 80}, "Give a unit"),
        ({"memory_bandwith": 1}, "Did you mean 'memory_bandwidth'"),
        ({"version": 2}, "reads version 1"),
    ],
)
def test_a_wrong_sheet_is_refused(tmp_path, change, message):
    (tmp_path / "sheet.json").write_text(json.dumps(SHEET | change))
    with pytest.raises(UsageError, match=message):
        estimate_profile(GPT_22B, tmp_path / "sheet.json", 2048)


@pytest.mark.parametrize(
    ("config", "device", "message"),
    [
        ({"model_type": "resnet"}, "a100", "no hidden_size"),
        ({**GPT_22B, "is_encoder_decoder": True}, "a100", "Only transformer decoders"),
        ({**GPT_22B, "n_layer": 10**6}, "a100", "number of layers"),
        ({**GPT_22B, "n_embd": "wide"}, "a100", "must be a whole number"),
        (GPT_22B, "h10", "Did you mean 'h100'"),
    ],
)
def test_what_cannot_be_estimated_is_refused(config, device, message):
    with pytest.raises(UsageError, match=message):
        estimate_profile(config, device, 2048)


def test_an_unfamiliar_model_is_refused_or_noted():
    def notes(**changes):
        return estimate_profile({**LLAMA_70B, **changes}, "a100", 512, micro_batches=[1]).notes

    assert notes() == ()
    assert "does not know this model type" in notes(model_type="mine")[0]
    for changes, message in [
        ({"ffn_config": {"moe_num_experts": 16}}, "'ffn_config' but no num_experts"),
        ({"num_experts": 8}, "no num_experts_per_tok"),
        ({"layer_types": ["conv", "full_attention"]}, "Only transformer decoders"),
    ]:
        with pytest.raises(UsageError, match=message):
            notes(**changes)


def test_a_sheet_with_a_rate_in_bits_is_refused(tmp_path):
    sheet = {**vars(DEVICES["a100"]), "between_nodes_bandwidth": "200 Gb/s"}
    (tmp_path / "sheet.json").write_text(json.dumps(sheet))
    with pytest.raises(UsageError, match="between_nodes_bandwidth: '200 Gb/s' looks like bits"):
        estimate_profile(GPT_22B, tmp_path / "sheet.json", 2048)
