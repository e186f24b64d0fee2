import math
import warnings

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.megatron import apply_mup, get_forward_backward_func

from . import gpt

MATRICES = ("linear_qkv.weight", "linear_proj.weight", "linear_fc1.weight", "linear_fc2.weight")


def _by_hand(model, width, head_ratio):
    """Table 8 of the muP paper, for a model drawn with one deviation at every width."""
    for chunk in model:
        for name, parameter in gpt.named(chunk):
            parameter.data /= math.sqrt(width) if name.endswith(MATRICES) else 1
        gpt.bare(chunk).output_layer.register_forward_pre_hook(lambda _, args: (args[0] / width,))
        for layer in gpt.bare(chunk).decoder.layers:
            layer.self_attention.core_attention.softmax_scale /= math.sqrt(head_ratio)
    return model


def _rates(groups, model):
    rates = {id(parameter): (g["lr"], g["weight_decay"]) for g in groups for parameter in g["params"]}
    return {name: rates[id(parameter)] for chunk in model for name, parameter in gpt.named(chunk)}


def _sharded(folder):
    path, expected = folder / "base.bsh", {}
    gpt.layout(2)
    for tied in (False, True):
        expected[tied] = gpt.run(gpt.megatrons(), _by_hand(gpt.build(tied=tied, hidden_size=32), 4, 4))
        scaling = apply_mup(gpt.build(tied=tied, hidden_size=32), 8, rescale=True).scalings[0]
        if torch.distributed.get_rank() == 0:
            scaling.save_base_shapes(path.with_stem(f"base{tied}"))
    assert scaling["decoder.layers.3.mlp.linear_fc2.weight"].shape == (32, 128)
    gpt.layout(2, 2, 2)
    for tied in (False, True):
        narrow = gpt.build(tied=tied, hidden_size=8, ddp=False)
        for base, options in (
            (8, {"base_head_dim": 2}),
            (narrow, {}),
            (path.with_stem(f"base{tied}"), {"base_head_dim": 2}),
        ):
            model = gpt.build(tied=tied, hidden_size=32)
            apply_mup(model, base, **options, rescale=True)
            mup = apply_mup(model, base, **options)  # which changes nothing more
            gpt.assert_same(gpt.run(get_forward_backward_func(schedule="interleaved"), model), expected[tied])
            rates = _rates(mup.param_groups("adamw", lr=1.0, weight_decay=0.1), model)
            assert rates == {name: (0.25, 0.4) if name.endswith(MATRICES) else (1.0, 0.1) for name in rates}
    undrawn = gpt.build(tied=True, hidden_size=32, perform_initialization=False)
    for base in (path.with_stem("baseTrue"), narrow):
        assert apply_mup(undrawn, base, base_head_dim=2, rescale=False).scalings == mup.scalings
    config = OptimizerConfig(lr=1.0, min_lr=0.5, weight_decay=0.1, clip_grad=0.0)
    optimizer = get_megatron_optimizer(config, model, mup.config_overrides(config), use_gloo_process_groups=False)
    OptimizerParamScheduler(optimizer, 0.0, 1.0, 0.5, 0, 10, "linear", 0.1, 0.1, 10, "constant").step(5)
    for name, rate in _rates(optimizer.param_groups, model).items():
        decay = 0.1 * ("embedding" in name)
        assert rate == pytest.approx((0.75 / 4, 0.4) if name.endswith(MATRICES) else (0.75, decay)), name
    with pytest.raises(UsageError, match="hidden size"):
        apply_mup(model, 0.5)
    with pytest.raises(UsageError, match="takes a GPTModel"):
        apply_mup(torch.nn.Linear(2, 2), 8)


def test_shards_and_stages_are_scaled_as_the_whole_model_is(tmp_path):
    run_ranks(_sharded, 4, tmp_path, timeout=150)


def _change_of_logits(width, scaled):
    """How far three Adam steps move the logits of a vocabulary-parallel readout."""
    torch.manual_seed(0)
    model = [gpt.make_chunk(gpt.make_config(num_layers=1, hidden_size=width, num_attention_heads=width // 8))]
    groups = apply_mup(model, 16).param_groups("adam", lr=3e-3) if scaled else model[0].parameters()
    optimizer, batch = torch.optim.Adam(groups, lr=3e-3), next(gpt.batches(1))
    before = gpt.call_model(model[0], batch).detach()
    assert before.shape[-1] == gpt.VOCABULARY // parallel_state.get_tensor_model_parallel_world_size()
    for _ in range(3):
        gpt.run(get_forward_backward_func(), model, 1)
        optimizer.step()
    return (gpt.call_model(model[0], batch) - before).std().item()


def _new_or_loaded():
    # With two layers and a ratio of 4, Megatron's smaller output matrices have just the size that muP gives the rest.
    # Neither drawn attention sinks nor a larger tied embedding is a mark of training.
    config = gpt.make_config(num_layers=2, hidden_size=64, softmax_type="learnable", embedding_init_method_std=1.0)
    new, loaded = (gpt.make_chunk(config, tied=True) for _ in range(2))
    before = new.decoder.layers[0].mlp.linear_fc1.weight.detach().clone()
    with warnings.catch_warnings(action="error"):
        apply_mup(new, 16)
    loaded.load_state_dict(new.state_dict())
    with pytest.warns(UserWarning, match="taken as loaded"):
        apply_mup(loaded, 16)
    for model in (new, loaded):
        assert torch.equal(model.decoder.layers[0].mlp.linear_fc1.weight, before / 2)


def _coordinates():
    gpt.layout(2)
    mixed = {"num_moe_experts": 2, "add_bias_linear": False, "mtp_num_layers": 1, "qk_layernorm": True}
    scaling = apply_mup(gpt.build(hidden_size=32, **mixed), 16, rescale=True).scalings[0]
    assert scaling["decoder.layers.0.mlp.experts.local_experts.1.linear_fc1.weight"].shape == (128, 32)
    assert scaling["mtp.layers.0.eh_proj.weight"].role == "hidden"
    assert scaling.readouts["decoder.layers.0.mlp.router"] == scaling.readouts["output_layer"] == 0.5
    _new_or_loaded()
    shared = mixed | {"moe_shared_expert_intermediate_size": 32, "moe_shared_expert_gate": True}
    scaling = apply_mup(gpt.build(hidden_size=32, **shared), 16, rescale=True).scalings[0]
    gate = scaling["decoder.layers.0.mlp.shared_experts.gate_weight"]
    assert (gate.role, gate.fan_in, gate.fan_out) == ("hidden", 2, 1)
    return [_change_of_logits(256, scaled) / _change_of_logits(16, scaled) for scaled in (True, False)]


def test_updates_keep_their_size_as_the_model_widens():
    scaled, plain = run_ranks(_coordinates, 2)[0]
    assert 0.5 < scaled < 2 < 5 < plain
