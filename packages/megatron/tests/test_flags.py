"""The flags that the planner prints for expert, context and sequence ranks, given to megatron-core."""

from dataclasses import fields
from functools import partial
from itertools import pairwise, product

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig, transformer_block

from stageloom.core.testing import run_ranks
from stageloom.megatron import get_forward_backward_func
from stageloom.profiler import Layout, estimate_profile, megatron_flags, price

from . import gpt
from .test_gradients import EXPERTS, _ScatteredNorm

SIZES = {"hidden_size": 16, "num_attention_heads": 4}
MIXTURE = SIZES | {"model_type": "mixtral", "num_hidden_layers": 4, "intermediate_size": 64, "vocab_size": 64}
MIXTURE |= {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}
#: These are the training script's, and not the model's.
SCRIPTS = {"micro_batch_size", "global_batch_size", "seq_length", "overlap_grad_reduce", "use_distributed_optimizer"}


def settings_for(dtype, **sizes):
    """Megatron-LM names a config's field after its flag."""
    profile = estimate_profile(MIXTURE, "h100", gpt.LENGTH, micro_batches=[1], expert=[2], context=[2], dtype=dtype)
    flags = megatron_flags(price(profile, Layout(schedule="1f1b", data=2, **sizes), global_batch=8))
    found = {
        flag[2:].replace("-", "_"): True if value.startswith("--") else int(value) if value.isdecimal() else value
        for flag, value in pairwise([*flags, "--"])
        if flag.startswith("--")
    }
    assert found.keys() <= SCRIPTS | {each.name for each in fields(TransformerConfig)}
    return {name: value for name, value in found.items() if name not in SCRIPTS}


def test_megatrons_config_takes_every_combination():
    for pipeline, tensor, expert, context in product((1, 2), repeat=4):
        settings = settings_for("bf16", pipeline=pipeline, tensor=tensor, expert=expert, context=context)
        config = TransformerConfig(num_layers=4, pipeline_dtype=torch.bfloat16, **SIZES, **EXPERTS, **settings)
        assert (config.expert_model_parallel_size, config.context_parallel_size) == (expert, context)
        assert config.sequence_parallel == (tensor > 1)


def _all_gather(parts, own, group):
    parts[group.rank()].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _reduce_scatter(into, parts, group):
    dist.all_reduce(sums := torch.cat(parts), group=group)
    into.copy_(sums.split([*map(len, parts)])[group.rank()])


def _step(settings):
    dist.all_gather, dist.reduce_scatter = _all_gather, _reduce_scatter  # gloo's take only equal sizes.
    gpt.layout(settings["tensor_model_parallel_size"], expert_model_parallel_size=2)
    spec = get_gpt_layer_local_spec(num_experts=4)
    transformer_block.LayerNormImpl = _ScatteredNorm
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = _ScatteredNorm
    data = partial(gpt.batches, replica=parallel_state.get_data_parallel_rank())
    model = gpt.build(spec=spec, **EXPERTS, **settings)
    expected = gpt.run(gpt.megatrons(), model, 2, data=data)
    gpt.assert_same(gpt.run(get_forward_backward_func(schedule="zb-h1"), model, 2, data=data), expected)


def test_the_flags_for_expert_and_tensor_ranks_train():
    settings = settings_for("fp32", tensor=2, expert=2, sequence_parallel=False)
    assert (settings["sequence_parallel"], settings["moe_token_dispatcher_type"]) == (True, "alltoall")
    run_ranks(_step, 4, settings, timeout=150)
