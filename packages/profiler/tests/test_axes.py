"""Expert, context and sequence parallelism and sharded weights, in prices, estimates and Megatron's flags."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from packages.profiler.tests.samples import FREE, block, profile
from stageloom.core import UsageError
from stageloom.profiler import (
    Layout,
    Link,
    Network,
    estimate_profile,
    find_plans,
    megatron_flags,
    price,
    read_plan,
    write_plan,
)

EXAMPLES = Path(__file__).parents[3] / "examples"
QWEN, DEEPSEEK, LLAMA = (
    json.loads((EXAMPLES / f"{name}.json").read_text()) for name in ("qwen3-30b-a3b", "deepseek-v3", "llama-8b")
)
NODES = Network(devices_per_node=4, within_node=Link.of(100, latency=0), between_nodes=Link.of(10, latency=0))


def priced(layer, network, *, source="measured", microbatches=1, **sizes):
    layout = Layout(schedule="1f1b", **sizes)
    whole = profile({"layer": layer}, network=network, source=source)
    [each] = whole.measurements
    at = replace(each.setting, expert=layout.expert, context=layout.context)
    divided = replace(whole, measurements=(replace(each, setting=at),))
    return price(divided, layout, global_batch=layout.data * microbatches)


@pytest.mark.parametrize(
    ("sizes", "one_way"),
    [
        ({"data": 4, "expert": 4}, 600 / 100),
        ({"data": 8, "expert": 4}, 600 / 100),
        ({"data": 8, "expert": 8}, 400 / 10),
        ({"data": 2, "expert": 2, "context": 4}, 400 / 10),  # Context ranks fill each node.
    ],
)
def test_tokens_reach_their_experts_by_the_links_that_lie_between(sizes, one_way):
    assert priced(block(dispatched=800), NODES, **sizes).step_seconds == pytest.approx(3 + 4 * one_way)


def test_context_traffic_is_all_to_alls_for_a_pipeline_and_a_ring_for_megatron():
    layer = block(attended=800)
    assert priced(layer, NODES, context=4).step_seconds == pytest.approx(3 + 2 * 600 / 100)
    assert priced(layer, NODES, context=8).step_seconds == pytest.approx(3 + 2 * 400 / 10)
    # Seven hops on the slow link, once forwards and twice backwards, of which little is hidden.
    assert priced(layer, NODES, context=8, source="estimated").step_seconds == pytest.approx(3 + 3 * 70, abs=0.5)


def test_experts_are_summed_and_sharded_among_their_own_replicas():
    layer = block(weights=100, gradients=100, optimizer_state=200, expert_weights=80, expert_gradients=80)
    network = Network(within_node=Link.of(1, latency=0))
    plain = priced(layer, network, data=4, expert=2, context=2)
    assert plain.layout.devices == 8
    assert plain.parts["reduction"] == pytest.approx(2 * 20 * 7 / 8 + 2 * 80 * 3 / 4)
    [stage] = priced(layer, network, data=4, expert=2, context=2, shard="weights").stages
    assert (stage.weights, stage.optimizer_state) == pytest.approx((20 / 8 + 80 / 4, 40 / 8 + 160 / 4))


def test_sharded_weights_are_whole_for_two_blocks_and_travel_for_every_microbatch():
    layer = block(weights=100, gradients=100, optimizer_state=200)

    def at(link, microbatches):
        layers = profile({"layer": layer}, {"layer": 20}, link=link, source="measured", about={"backend": "cpu"})
        layout = Layout(pipeline=2, data=4, shard="weights", schedule="gpipe")
        return price(layers, layout, global_batch=4 * microbatches)

    assert at(FREE, 1).peak_bytes[0] == pytest.approx(10 * 400 / 4 + 2 * 100 + 2.25 * 100)
    slow = Link.of(75, latency=0)  # A second for each gather or scatter.
    assert at(slow, 3).step_seconds - at(slow, 2).step_seconds == pytest.approx(10 * (3 + 3))


@pytest.mark.parametrize(("config", "billions"), [(QWEN, 30.5), (DEEPSEEK, 671), (LLAMA, 8.03)])
def test_the_examples_have_their_published_sizes_however_the_experts_are_divided(config, billions):
    found = estimate_profile(config, "h100", 2048, micro_batches=[1])
    for each in (each for each in found.measurements if each.setting.tensor == 1):
        blocks = [each.kinds[kind] for kind in found.kinds]
        weights = sum(b.weights + b.expert_weights * (each.setting.expert - 1) for b in blocks)
        assert weights / 2e9 == pytest.approx(billions, rel=0.002)


def test_a_long_row_is_split_when_nothing_else_fits_and_its_plan_can_be_read(tmp_path):
    config = {**LLAMA, "num_hidden_layers": 2}
    found = estimate_profile(config, "h100", 2**17, micro_batches=[1], stack="stageloom")
    sizes = {"devices": 4, "global_batch": 4, "memory_limit": "26GiB", "tensor": [1], "schedules": ["1f1b"], "top": 1}
    assert not find_plans(found, context=[1], **sizes).plans
    [plan] = find_plans(found, **sizes).plans
    assert plan.layout.context > 1
    assert plan.tokens_per_second == pytest.approx(4 * 2**17 / plan.step_seconds)
    write_plan(tmp_path / "plan.json", plan)
    again = read_plan(tmp_path / "plan.json")
    assert (again.layout, again.peak_bytes, again.step_seconds) == (plan.layout, plan.peak_bytes, plan.step_seconds)


def test_a_bucket_is_not_priced_on_top_of_the_activations_that_its_backward_has_freed():
    small = LLAMA | {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 256}
    found = estimate_profile(small, "h100", 4096, micro_batches=[1], stack="stageloom")
    alone, replicated = (
        price(found, Layout(data=data, schedule="1f1b", shard="none"), global_batch=2 * data).peak_bytes
        for data in (1, 2)
    )
    assert replicated == alone


def test_a_plan_with_none_of_the_later_fields_is_read_at_the_price_that_it_was_written_with(tmp_path):
    stored = read_plan(Path(__file__).parents[3] / "integration-tests/stored/0.1.0/plan.json")
    plan = price(replace(stored.profile, about={}), stored.layout, global_batch=stored.global_batch)
    write_plan(tmp_path / "plan.json", plan)
    assert read_plan(tmp_path / "plan.json").peak_bytes == plan.peak_bytes


def test_megatrons_flags_have_the_axes_and_only_equal_shares():
    def flags(length=4096, config=QWEN, dtype="bf16", **sizes):
        axes = {axis: [sizes.get(axis, 1)] for axis in ("expert", "context")}
        found = estimate_profile(config | {"num_hidden_layers": 2}, "h100", length, dtype=dtype, **axes)
        return " ".join(megatron_flags(price(found, Layout(schedule="1f1b", **sizes), global_batch=12)))

    text = flags(data=4, expert=4, context=2, tensor=2, sequence_parallel=False)
    for expected in ("expert-model-parallel-size 4", "context-parallel-size 2", "sequence-parallel", "type alltoall"):
        assert expected in text
    with pytest.raises(UsageError, match="128 experts among 3"):
        flags(data=3, expert=3)
    with pytest.raises(UsageError, match="two equal parts"):
        flags(4098, context=2)
    assert "--cp-comm-type" not in text
    windowed = LLAMA | {"model_type": "mistral", "sliding_window": 1024}
    assert "--cp-comm-type all_gather" in flags(config=windowed, context=2)
    sinks = QWEN | {"model_type": "gpt_oss", "sliding_window": 128}
    assert "--cp-comm-type a2a" in flags(config=sinks, context=2)
    with pytest.raises(UsageError, match="4 key heads among 8"):
        flags(config=sinks, context=8)
    with pytest.raises(UsageError, match="experts that have biases"):
        flags(config=sinks, tensor=2)
    assert "--moe-grouped-gemm" in text
    assert "--moe-grouped-gemm" not in flags(dtype="fp16")
    with pytest.raises(UsageError, match="no fp32"):
        flags(dtype="fp32", context=2)
    with pytest.raises(UsageError, match="in fp16"):
        flags(dtype="fp16", data=2, expert=2)
