"""Damaged files are refused, or give something that can be priced, drawn and written again."""

import json
import math
from dataclasses import asdict, replace

import pytest

from packages.core.tests.fuzzing import fuzz, mutate_json, mutate_text
from packages.profiler.tests.samples import LLAMA_70B
from packages.profiler.tests.test_files import TINKER
from stageloom.profiler import (
    Layout,
    estimate_profile,
    find_plans,
    megatron_flags,
    price,
    read_plan,
    read_profile,
    write_plan,
    write_profile,
)
from stageloom.profiler._internal import DEVICES
from stageloom.schedules import write_svg

DENSE = {**LLAMA_70B, "num_hidden_layers": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
EXPERTS = {**DENSE, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 64, "mlp_only_layers": [0]}
LATENT = {**DENSE, "num_attention_heads": 1, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 4, "layer_types": ["sliding_attention"]}
ESTIMATED = estimate_profile(DENSE, "a100", 512, micro_batches=[1])
PROFILES = [ESTIMATED, replace(ESTIMATED, source="measured", tensor_sizes=(1, 2))]
BESIDE = {
    "profiled_data.csv": TINKER,
    "model_info_seq4096.json": '{"seq_length": 4096, "bf16": true, "num_layers": 2}',
    "p2p_intra_node.csv": "1,2,4\n3,6,9\n",
}


def check(outcomes):
    print(outcomes)
    assert outcomes["accepted"]
    assert outcomes["refused"]


def use_plan(plan, folder):
    assert 0 < plan.step_seconds < math.inf
    assert 0 < plan.tokens_per_second < math.inf
    assert min(plan.peak_bytes) >= 0
    write_svg(folder / "plan.svg", {plan.profile.label: plan.simulation}, memory_limit=plan.memory_limit)
    write_plan(folder / "again.json", plan)
    assert all(word.isascii() and " " not in word for word in megatron_flags(plan))


def use_profile(profile, folder):
    limit = profile.device_memory or None
    for plan in find_plans(profile, devices=4, global_batch=4, memory_limit=limit, schedules=["1f1b"], top=1).plans:
        use_plan(plan, folder)


def test_profiles(tmp_path):
    samples = []
    for each in PROFILES:
        write_profile(path := tmp_path / "profile.json", each)
        samples.append(path.read_bytes())
    check(fuzz(lambda path: use_profile(read_profile(path), tmp_path), samples, path, mutate_json, cases=30))


def test_plans(tmp_path):
    samples = []
    for each in PROFILES:
        ranking = find_plans(each, devices=4, global_batch=4, memory_limit="80GiB", pipeline=[2], schedules=["zb-h1"])
        write_plan(path := tmp_path / "plan.json", ranking.plans[0], ranking=ranking)
        samples.append(path.read_bytes())
    check(fuzz(lambda path: use_plan(read_plan(path), tmp_path), samples, path, mutate_json, cases=50))


@pytest.mark.parametrize("name", BESIDE)
def test_tinkers_files(tmp_path, name):
    def read(_):
        use_profile(read_profile(tmp_path), tmp_path)

    for file, text in BESIDE.items():
        (tmp_path / file).write_text(text)
    check(fuzz(read, [BESIDE[name].encode()], tmp_path / name, mutate_text, cases=20))


def test_device_sheets(tmp_path):
    def read(path):
        use_profile(estimate_profile(DENSE, path, 512, micro_batches=[1]), tmp_path)

    sheet = {**asdict(DEVICES["h100"]), "version": 1, "memory": "80 GiB", "within_node_bandwidth": "450 GB/s"}
    check(fuzz(read, [json.dumps(sheet).encode()], tmp_path / "sheet.json", mutate_json, cases=25))


def test_model_configs(tmp_path):
    def read(path):
        try:
            config = json.loads(path.read_bytes())
        except (ValueError, RecursionError):  # The caller parses the file.
            return
        profile = estimate_profile(config, "a100", 512, micro_batches=[1])
        use_plan(price(profile, Layout(pipeline=2, schedule="1f1b"), global_batch=2), tmp_path)

    samples = [json.dumps(each).encode() for each in (DENSE, EXPERTS, LATENT, {"text_config": DENSE})]
    check(fuzz(read, samples, tmp_path / "config.json", mutate_json, cases=30))
