"""A chunk with no TransformerBlock is recomputed whole, on the batch that it first read."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.router import TopKRouter
from torch import nn

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.hiddens import get_hiddens_module
from stageloom.megatron import get_forward_backward_func

from . import gpt


class Chunk(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.net = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        self.given = [None]

    def set_input_tensor(self, given):
        self.given = given

    def forward(self, x):
        hidden, skip = (x, x.clone()) if self.given[0] is None else self.given
        with tensor_parallel.get_cuda_rng_tracker().fork():
            noise = torch.rand_like(skip)
        return [self.net(hidden) + skip * noise, skip.tanh()]


def _data():
    generator = torch.Generator().manual_seed(0)
    reused = torch.empty(8, 4)
    while True:
        yield {"x": reused.normal_(generator=generator), "y": torch.randn(8, 4, generator=generator)}


def _step(iterator, model):
    batch = next(iterator)
    target = batch.pop("y")

    def loss(outputs):
        mean = (outputs[0] * outputs[1] - target).square().mean()
        return mean, {"loss": mean.item()}

    return model(batch.pop("x").clone()), loss


def _train(model, step=_step, **options):
    gpt.seed()
    model, data = copy.deepcopy(model), _data()
    function = get_forward_backward_func(**options)
    arguments = {"num_microbatches": 4, "seq_length": 1, "micro_batch_size": 8}
    reports = [function(forward_step_func=step, data_iterator=data, model=model, **arguments) for _ in range(3)]
    return reports, [p.grad for p in model.parameters()], list(model.buffers()), next(data), torch.rand(2)


def _replays():
    gpt.layout(1, 2)
    model = Chunk(gpt.make_config())
    expected = _train(model, schedule="1f1b")
    assert all(gradient.any() for gradient in expected[1][:1])
    for schedule, recompute in ("1f1b", "full"), ("zb-h2", "advance"), ("auto", "advance"):
        torch.testing.assert_close(_train(model, schedule=schedule, recompute=recompute), expected, rtol=0, atol=0)
    elsewhere, calls = _data(), itertools.count()

    def reads_elsewhere(_, model):
        return _step(elsewhere, model)

    def reads_more(iterator, model):
        if next(calls) >= 2 - dist.get_rank():
            next(iterator)
        return _step(iterator, model)

    for step in reads_elsewhere, reads_more:
        with pytest.raises(UsageError, match="another result when it was recomputed"):
            _train(model, step, schedule="1f1b", recompute="full")
    _check_codebook()


class Quantized(Chunk):
    def __init__(self, config):
        super().__init__(config)
        self.hiddens = get_hiddens_module(
            {"transform": {"q": {"cls_name": "vq", "hidden_size": 4, "codebook_size": 4}}}
        )

    def forward(self, x):
        hidden, skip = super().forward(x)
        return [self.hiddens(hidden[:, None])["z"][:, 0], skip]


def _check_codebook():
    """A recomputation that runs ahead of its backward must not count its vectors again."""
    model, states = Quantized(gpt.make_config()), []
    for recompute in ("none", "advance"):
        gpt.seed()
        each, function = copy.deepcopy(model), get_forward_backward_func(schedule="1f1b", recompute=recompute)
        sizes = {"num_microbatches": 4, "seq_length": 1, "micro_batch_size": 8}
        function(forward_step_func=_step, data_iterator=_data(), model=each, **sizes)
        each.hiddens.step()
        states.append(each.hiddens.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


class Routed(Chunk):
    def __init__(self, config):
        super().__init__(config)
        self.router = TopKRouter(config, ProcessGroupCollection.use_mpu_process_groups())

    def forward(self, x):
        hidden, skip = super().forward(x)
        return [hidden * self.router(hidden[:, None])[0], skip]


def _counted_tokens():
    gpt.layout()
    biased = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid", "add_bias_linear": False}
    model, counts = Routed(gpt.make_config(hidden_size=4, num_moe_experts=4, **biased)), []
    for recompute in ("none", "full"):
        gpt.seed()
        get_forward_backward_func(recompute=recompute)(
            forward_step_func=_step,
            data_iterator=_data(),
            model=model,
            num_microbatches=np.int64(2),
            seq_length=1,
            micro_batch_size=8,
        )
        counts.append(model.router.local_tokens_per_expert.clone())
    assert counts[0].sum() == 2 * 8 * 2
    assert torch.equal(counts[1], 2 * counts[0])


def test_a_replayed_router_counts_each_token_once():
    run_ranks(_counted_tokens, 1)


def test_a_replay_sees_the_same_batch_and_random_numbers_and_leaves_no_trace():
    run_ranks(_replays, 2)


def _frozen():
    def freeze(_, chunk):
        for name, parameter in gpt.named(chunk):
            parameter.requires_grad_("layers.3" in name or "layers.1.mlp.linear_fc2" in name)
        return chunk

    gpt.layout()
    expected = gpt.unpipelined({"wrap": freeze})
    gpt.layout(1, 2)
    for recompute in ("none", "advance"):
        function = get_forward_backward_func(schedule="zb-h1", recompute=recompute)
        gpt.assert_same(gpt.run(function, gpt.build(wrap=freeze)), expected)


def test_trained_layers_after_frozen_ones():
    run_ranks(_frozen, 2)
