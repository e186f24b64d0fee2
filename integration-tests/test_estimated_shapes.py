"""The estimate's reading of a config, against the model that transformers builds from it."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from stageloom.profiler import estimate_profile

CHANGES = {"llama4_text": {"interleave_moe_layer_step": 2}, "ernie4_5_moe": {}}


@pytest.mark.parametrize("kind", CHANGES)
def test_the_estimate_counts_the_parameters_of_expert_models(kind):
    config = AutoConfig.for_model(kind, num_hidden_layers=4, **CHANGES[kind])
    with torch.device("meta"):
        real = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_config(config).parameters())
    profile = estimate_profile(json.loads(config.to_json_string()), "h100", 512, micro_batches=[1])
    kinds = profile.measurements[0].kinds
    size = sum(kinds[name].weights for name in profile.kinds) - sum(tie.weights for tie in profile.ties)
    assert size / 2 == pytest.approx(real, rel=1e-3)
