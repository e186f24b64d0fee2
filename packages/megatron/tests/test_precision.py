from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module as MegatronsModule
from megatron.core.utils import unwrap_model
from torch import nn

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.megatron import Float16Module, get_forward_backward_func
from stageloom.precision import Policy

from . import gpt

Output = namedtuple("Output", "latent prediction")


def _error(result, expected):
    wanted = dict(expected.gradients)
    difference = sum((gradient - wanted[name]).square().sum() for name, gradient in result.gradients)
    return (difference / sum(wanted[name].square().sum() for name, _ in result.gradients)).sqrt().item()


def _pipelined():
    gpt.layout()
    exact = gpt.unpipelined({"tied": True})
    gpt.layout(1, 2, 2)
    settings = {"tied": True, "bf16": True, "pipeline_dtype": torch.bfloat16, "ddp": {"grad_reduce_in_fp32": True}}
    errors = {"megatron": _error(gpt.run(gpt.megatrons(), gpt.build(wrap=MegatronsModule, **settings)), exact)}
    policies = {
        "plain": None,
        "islands": Policy(dtype="bf16", keep_fp32=["final_layernorm", "position_embeddings", "mlp"]),
        "autocast": Policy(dtype="bf16", param_dtype="fp32"),
    }
    for name, policy in policies.items():
        model = gpt.build(wrap=partial(Float16Module, policy=policy), **settings)
        assert unwrap_model(model) == [gpt.bare(chunk) for chunk in model]
        layer = gpt.bare(model[0]).decoder.layers[0]
        wide = [each.weight.dtype is torch.float32 for each in (layer.mlp.linear_fc1, layer.self_attention.linear_qkv)]
        assert wide == [name != "plain", name == "autocast"]
        errors[name] = _error(gpt.run(get_forward_backward_func(recompute="advance"), model), exact)
    misspelt = Policy(dtype="bf16", keep_fp32=["final_layernorm", "finl_layernorm"])
    model = gpt.build(wrap=partial(Float16Module, policy=misspelt), **settings)
    with pytest.raises(UsageError, match="'finl_layernorm', which matches nothing on any stage"):
        gpt.run(get_forward_backward_func(), model)
    return errors


def test_a_pipelined_gpt_is_as_near_to_fp32_as_under_megatrons_wrapper():
    for errors in run_ranks(_pipelined, 2):
        assert all(1e-4 < error < 1.5 * errors["megatron"] for error in errors.values()), errors


class Video(nn.Module):
    def __init__(self, with_ae=True):
        super().__init__()
        self.ae = nn.Linear(4, 4) if with_ae else None
        self.predictor = nn.Linear(4, 4)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, *, video):
        latent = self.ae(video) if self.ae else video
        return Output(latent, self.predictor(latent) * self.scale)


def _config(**settings):
    return TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1, **settings)


@pytest.mark.parametrize("dtype", ["fp32", "float", "FP32", torch.float32])
def test_an_fp32_autoencoder_from_the_settings(dtype):
    config, video = _config(bf16=True), torch.randn(2, 4)
    config.ae = SimpleNamespace(dtype=dtype)
    model = Video()
    exact = model.ae(video)
    wrapped = Float16Module(config, model)
    assert model.predictor.weight.dtype is model.scale.dtype is torch.bfloat16
    output = wrapped(video=video)
    assert torch.equal(output.latent, exact)
    assert output.prediction.dtype is torch.float32
    assert wrapped(video=video, fp32_output=False).prediction.dtype is torch.bfloat16
    assert list(wrapped.state_dict()) == list(model.state_dict())
    assert Float16Module(config, nn.Linear(4, 4))(video).dtype is torch.float32
    assert Float16Module(config, Video(with_ae=False))(video=video).prediction.dtype is torch.float32


@pytest.mark.parametrize("settings", [{}, {"ae": {}}, {"ae": {"dtype": "bf16"}}])
def test_any_other_autoencoder_is_16_bit(settings):
    wrapped = Float16Module(_config(fp16=True), Video(), settings=settings)
    assert wrapped.fp16
    assert wrapped.module.ae.weight.dtype is torch.float16


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({}, {}, "needs a dtype"),
        ({"bf16": True, "fp32_residual_connection": True}, {}, "fp32_residual_connection"),
        ({"fp16": True}, {"policy": Policy(dtype="bf16")}, "Make them agree"),
        ({"fp16": True}, {"policy": Policy(dtype="fp16", keep_fp32="predictr")}, "predictor"),
        ({"bf16": True}, {"settings": {"ae": {"dtype": "fp23"}}}, "ae.dtype must be"),
    ],
)
def test_mistakes(config, arguments, message):
    with pytest.raises(UsageError, match=message):
        Float16Module(_config(**config), Video(), **arguments)


def test_the_loss_mask_still_counts_tokens():
    class Counting(nn.Linear):
        def forward(self, *, video, loss_mask):
            return super().forward(video), loss_mask.sum()

    wrapped = Float16Module(_config(fp16=True), Counting(4, 4))
    assert wrapped(video=torch.ones(4), loss_mask=torch.ones(70_001))[1] == 70_001
