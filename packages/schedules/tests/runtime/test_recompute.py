"""A dropped block runs again exactly as it did, exactly once, and leaves no trace."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.schedules import KINDS, RECOMPUTE_MODES, Pipeline, Schedule

from .reference import Apply, assert_matches, batches, first, layer, mlp, squared_error


def _noisy():
    return [first(), *(Apply(lambda layers, h: h + F.dropout(layers[0](h), 0.5)) for _ in range(5))]


def _two_noisy_steps(kind, mode, seed=0):
    torch.manual_seed(0)
    pipe = Pipeline(_noisy(), kind, mode, seed=seed)
    before = torch.get_rng_state()
    losses = [pipe.step(batches([4]) * 5, squared_error).loss for _ in range(2)]
    assert torch.equal(torch.get_rng_state(), before)
    return losses, {name: parameter.grad for name, parameter in pipe.named_parameters()}


def test_dropout_depends_on_seed_and_step_but_not_on_the_schedule():
    losses, gradients = _two_noisy_steps("gpipe", "none")
    assert len({*losses, *_two_noisy_steps("gpipe", "none", seed=1)[0]}) == 4
    for kind in ("1f1b", "interleaved", "zb-v"):
        for plain, *others in run_ranks(lambda k: [_two_noisy_steps(k, mode) for mode in RECOMPUTE_MODES], 3, kind):
            torch.testing.assert_close(others, [plain] * 3, atol=0, rtol=0)
            torch.testing.assert_close(
                plain, (losses, {name: gradients[name] for name in plain[1]}), atol=0, rtol=1e-12
            )


def test_each_microbatch_and_block_draws_its_own_numbers():
    draws = []
    blocks = [first(), *(Apply(lambda _, h: (draws.append(torch.rand(()).item()), h)[1]) for _ in range(3))]
    Pipeline(blocks, "1f1b").step(batches([1]) * 4, squared_error)
    assert len(set(draws)) == 12


def test_a_block_that_only_hands_its_input_on_to_autograd_runs_once():
    calls = []

    def teacher(layers, h):
        calls.append(h)
        with torch.no_grad():
            return h, layers[0](h)

    def blocks():
        return [first(), Apply(teacher), Apply(lambda layers, both: layers[0](both[0]) * both[1])]

    assert_matches(blocks, [batches([2] * 3)], squared_error, schedule="zb-h1", recompute="full")
    calls.clear()
    Pipeline(blocks(), "1f1b", "full").step(batches([2] * 3), squared_error)
    assert len(calls) == 3


def _forward_counts(kind, mode):
    blocks, calls = mlp(), Counter()
    for index, block in enumerate(blocks):
        block.register_forward_hook(lambda *_, index=index: calls.update([index]))
    pipe = Pipeline(blocks, kind, mode)
    pipe.step(batches([2] * 6), squared_error)
    schedule = pipe.schedule_for(6)
    expected = {
        index: sum(1 + (index - stage.start < schedule.dropped(s, m)) for m in range(6))
        for s, stage in enumerate(schedule.stages)
        for index in range(stage.start, stage.stop)
        if index in pipe.local_blocks
    }
    assert calls == expected
    assert mode != "full" or set(calls.values()) == {12}


def test_a_dropped_block_runs_forward_exactly_twice():
    run_ranks(lambda: [_forward_counts(kind, mode) for kind in KINDS for mode in RECOMPUTE_MODES], 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_that_checkpoints_itself_runs_twice_under_a_split_backward(reentrant):
    calls = []

    def inner(layers, h):
        calls.append(1)
        return layers[2](layers[1](layers[0](h).tanh()).tanh())

    block = Apply(lambda layers, h: checkpoint(inner, layers, h, use_reentrant=reentrant), 3)
    Pipeline([first(), block], Schedule([(0, 2, 0)], [["0F0", "0I0", "0W0"]])).step(batches([2]), squared_error)
    assert len(calls) == 2


class Average(nn.Module):
    """Uses a large buffer, which every second call rebinds."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(20_000, dtype=torch.float64))
        self.register_buffer("calls", None)

    def forward(self, h):
        self.calls = torch.tensor(0) if self.calls is None else self.calls + 1
        if self.calls % 2:
            self.table = self.table * 0.9 + h.detach().mean()
        return h * self.table[:4]


@pytest.mark.parametrize("mode", ["full", "advance"])
def test_running_statistics_update_once_and_replay_as_they_were(mode):
    def blocks():
        return [first(), nn.BatchNorm1d(4, dtype=torch.float64), Average(), layer()]

    run_ranks(
        lambda: assert_matches(blocks, [batches([3] * 5)], squared_error, schedule="gpipe", recompute=mode).close(), 2
    )


class OwnNoise(Apply):
    def __init__(self):
        super().__init__(None)
        self.generator = torch.Generator().manual_seed(3)

    def forward(self, h):
        return self.layers[0](h) * torch.rand(4, generator=self.generator) * random.random()


def test_other_generators_replay_too():
    found = []
    for mode in ("none", "full"):
        torch.manual_seed(0)
        random.seed(0)
        pipe = Pipeline([first(), OwnNoise()], "gpipe", mode)
        pipe.step(batches([2] * 3), squared_error)
        found.append([[parameter.grad for parameter in pipe.parameters()], random.random()])
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("last", [False, True])
def test_a_block_with_hidden_state_is_refused(last):
    scales = iter(range(1, 100))
    blocks = [first(), Apply(lambda layers, h: layers[0](h) * next(scales)), *([] if last else [layer()])]
    with pytest.raises(UsageError, match="block 1 gave another result"):
        Pipeline(blocks, "gpipe", "full").step(batches([2] * 2), squared_error)


def test_a_first_block_may_write_to_its_microbatch():
    def blocks():
        return [Apply(lambda layers, microbatch: layers[0](microbatch["x"].mul_(2))), layer()]

    assert_matches(blocks, [batches([2] * 3)], squared_error, schedule="gpipe", recompute="full")


def test_a_microbatch_that_changes_before_the_replay_is_refused():
    def loss_fn(output, microbatch):
        microbatch["x"].zero_()
        return squared_error(output, microbatch)

    with pytest.raises(UsageError, match="between a block's forward and its recomputation"):
        Pipeline(mlp(2), "gpipe", "full").step(batches([2]), loss_fn)
