"""A user's own blocks on context ranks, against the same blocks in plain autograd."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn import functional

from stageloom.core import RankError, UsageError, add_loss, add_metric, collect_auxiliary
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline, context_attention, join_tokens, split_tokens, sum_tokens

VOCABULARY, WIDTH, SIZE = 11, 6, 2
causal = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


class First(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.tokens, self.positions, self.fault = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(16, WIDTH), fault

    def forward(self, batch):
        tokens = split_tokens(batch["tokens"])
        own = torch.arange(tokens.shape[1])
        positions = own if self.fault == "positions" else split_tokens(torch.arange(batch["tokens"].shape[1]), dim=0)
        if self.fault == "table":
            return self.tokens(tokens) + self.positions.weight[: len(own)]
        return self.tokens(tokens) + self.positions(positions)


class Layer(nn.Module):
    """Attention with a gain for each head, a running sum along the row, and a loss of its own."""

    def __init__(self, heads, shared, fault):
        super().__init__()
        self.query, self.out = nn.Linear(WIDTH, heads * SIZE), nn.Linear(heads * SIZE, WIDTH)
        self.key, self.value = nn.Linear(WIDTH, shared * SIZE), nn.Linear(WIDTH, shared * SIZE)
        self.gains, self.fault = nn.Parameter(torch.randn(heads, 1, 1)), fault

    def forward(self, hidden, batch):
        length = batch["tokens"].shape[1]
        operands = [
            each(hidden).unflatten(2, (-1, SIZE)).transpose(1, 2) for each in (self.query, self.key, self.value)
        ]
        if self.fault == "attention":
            attended = causal(*operands) * self.gains
        else:
            attended = context_attention(lambda *each: causal(*each[:3]) * each[3], *operands, length, self.gains)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        hidden = hidden + 0.1 * split_tokens(join_tokens(hidden, length).cumsum(1))
        real = split_tokens(torch.ones(1, length, 1), fill=0)
        size = (hidden.square() * real).sum()
        size = size if self.fault == "partial" else sum_tokens(size)
        add_loss("size", size.sqrt(), weight=0.1, mean="microbatch")
        return hidden


def build(heads=2, shared=2, fault=None):
    torch.manual_seed(0)
    layers = [Layer(heads, shared, fault) for _ in range(2)]
    return [block.double() for block in (First(fault), *layers, nn.Linear(WIDTH, VOCABULARY))]


def count(batch):
    return int((batch["labels"] >= 0).sum())


def loss_fn(logits, batch):
    losses = functional.cross_entropy(logits.mT, split_tokens(batch["labels"], fill=-100), reduction="none")
    return join_tokens(losses, batch["labels"].shape[1]).sum(), count(batch)


def batches(seed=0):
    """Some rows are shorter than the number of ranks, and in one the first rank alone has labels."""
    draw = partial(torch.randint, VOCABULARY, generator=torch.Generator().manual_seed(seed))
    made = [{"tokens": draw((2, length)), "labels": draw((2, length))} for length in (7, 1, 2, 6, 4)]
    made[-1]["labels"][:, 1:] = -100
    return made


def unsplit(blocks, microbatches, reduction):
    objective = 0
    for batch in microbatches:
        with collect_auxiliary() as terms:
            hidden = blocks[0](batch)
            for layer in blocks[1:-1]:
                hidden = layer(hidden, batch)
        total = functional.cross_entropy(blocks[-1](hidden).mT, batch["labels"], reduction="sum")
        divisor = sum(map(count, microbatches)) if reduction == "token" else count(batch) * len(microbatches)
        objective += total / divisor + sum(0.1 * term.total for term in terms) / len(microbatches)
    objective.backward()
    return objective.item()


def compare(mesh, heads, shared, reduction, *arguments, **options):
    whole, replicas = nn.Sequential(*build(heads, shared)), mesh["dp"].size()
    microbatches = [each for replica in range(replicas) for each in batches(replica)]
    expected = unsplit(list(whole), microbatches, reduction)
    with Pipeline(build(heads, shared), *arguments, mesh=mesh, reduction=reduction, kernels={}, **options) as pipe:
        result = pipe.step(batches(mesh.get_local_rank("dp")), loss_fn, count)
        assert (result.objective, result.count) == (pytest.approx(expected, rel=1e-12), sum(map(count, microbatches)))
        assert result.divisors["size"] == len(microbatches)
        for name, parameter in pipe.named_parameters():
            found = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
            torch.testing.assert_close(found, whole.get_parameter(name).grad, rtol=1e-10, atol=1e-12)
        assert all(module.training for index in pipe.local_blocks for module in pipe.block(index).modules())


def compare_layouts():
    mesh = partial(init_device_mesh, "cpu", mesh_dim_names=("pp", "dp", "cp"))
    four = mesh((1, 1, 4))
    compare(four, 8, 2, "token", "1f1b")
    compare(four, 6, 3, "microbatch", "zb-h1", "full")
    compare(mesh((2, 1, 2)), 6, 3, "token", "zb-v", "advance")
    compare(mesh((1, 2, 2)), 2, 1, "microbatch", "gpipe", shard="weights")


def test_split_rows_have_the_unsplit_gradients_whatever_does_not_divide():
    run_ranks(compare_layouts, 4)


class Draws(nn.Module):
    def forward(self, hidden):
        self.draw = torch.rand(()).item()  # As LayerDrop does at a rate of zero.
        return hidden + (torch.randint_like(hidden, 3) + torch.poisson(hidden.detach().abs())) * self.training


class Branch(nn.Module):
    """It adds so little that the loss hardly shows it."""

    def __init__(self, inner, gain=1e-9):
        super().__init__()
        self.inner, self.gain = inner.double(), gain

    def forward(self, hidden):
        return hidden + self.gain * self.inner(hidden.mT).mT


class Counting(nn.Module):
    def forward(self, hidden, batch):
        add_metric("ones", hidden.shape[1], batch["tokens"].shape[1])
        return hidden


def skipping(logits, batch):
    labels = split_tokens(batch["labels"], fill=-100)
    total = functional.cross_entropy(logits.mT, labels, reduction="sum")
    return sum_tokens(total if (labels >= 0).any() else logits.new_zeros(())), count(batch)


def with_branch(branch):
    *others, last = build()
    return [*others, branch, last]


def zeroed(blocks, pattern):
    for name, weight in nn.Sequential(*blocks).named_parameters():
        weight.data.mul_(pattern not in name)
    return blocks


def refusals():
    def refused(words, blocks, microbatches=None, loss=loss_fn):
        # A failed step closes its groups.
        mesh = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("context",))
        with Pipeline(blocks, "1f1b", mesh=mesh, kernels={}) as pipe:
            with pytest.raises((UsageError, RankError), match=words):
                pipe.step(microbatches or batches(), loss, count)
            assert all(parameter.grad is None for parameter in pipe.parameters())

    rank, drawing = dist.get_rank(), Draws()
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("context",))
    with Pipeline([*build(), drawing], "1f1b", mesh=mesh, kernels={}) as pipe:
        pipe.step(batches(), loss_fn, count)
        assert len(set(pipe.gather(drawing.draw))) == 2, "each rank's tokens have dropout masks of their own"
    refused("is not what whole rows give", build(fault="positions"))
    refused(r"output of 1.out \(Linear", zeroed(build(fault="attention"), ".out."))
    refused(r"output of 0 \(First", zeroed(build(fault="table"), "positions"))
    refused("Conv1d", with_branch(Branch(nn.Conv1d(WIDTH, WIDTH, 3, padding=1))))
    refused("BatchNorm1d", with_branch(Branch(nn.BatchNorm1d(WIDTH))))
    refused("fails on a context rank's tokens", with_branch(Branch(nn.LayerNorm(7))))
    refused("'ones' has one context rank's total", with_branch(Counting()), batches()[3:])
    refused("is not what whole rows give", build(fault="attention"), batches()[1:])
    with Pipeline(zeroed(build(fault="attention"), ".out."), "1f1b", mesh=mesh, kernels={}) as pipe:
        pipe.step(batches()[1:2], loss_fn, count)  # Rows of one token show nothing.
        assert not pipe.block(1).out.weight.any()
        with pytest.raises(UsageError, match="is not what whole rows give"):
            pipe.step(batches(), loss_fn, count)
    refused("differ on 'size'", build(fault="partial"))
    refused("on some context ranks only", build(), batches()[-1:], loss=skipping)
    refused("passed different microbatches", build(), batches(rank))
    refused("no block calls split_tokens", [Whole()], loss=lambda output, batch: (output.sum(), count(batch)))
    refused("of shapes", build(), batches()[rank : rank + 1])


class Whole(nn.Embedding):
    def __init__(self):
        super().__init__(VOCABULARY, WIDTH)

    def forward(self, batch):
        return super().forward(batch["tokens"])


def test_what_would_look_along_one_ranks_tokens_is_refused_before_any_gradient():
    run_ranks(refusals, 2)


class Sometimes(nn.Module):
    """A running sum on some calls, of whole rows or wrongly of the rank's own tokens."""

    def __init__(self, when, *, joins):
        super().__init__()
        self.when, self.joins, self.calls = when, joins, 0

    def forward(self, hidden, batch):
        self.calls += 1
        if not self.when(self, batch):
            return hidden
        return split_tokens(join_tokens(hidden, batch["tokens"].shape[1]).cumsum(1)) if self.joins else hidden.cumsum(1)


class Discarding(nn.Module):
    def forward(self, hidden, batch):
        total = join_tokens(hidden, batch["tokens"].shape[1]).sum()
        return hidden + 0 * total if dist.get_rank() else hidden


def seeded(batch):
    with torch.random.fork_rng([]):
        torch.manual_seed(int(batch["tokens"].sum()))
        return torch.rand(()) < 0.5


def paths():
    def run(block, steps=2, *, frozen=False):
        random.seed(3)
        blocks = with_branch(block)
        nn.Sequential(*blocks[:-1]).requires_grad_(not frozen)
        mesh = DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("context",))
        with Pipeline(blocks, "1f1b", mesh=mesh, kernels={}, timeout=60) as pipe:
            for _ in range(steps):
                blocks[-1].zero_grad()
                try:
                    pipe.step(batches()[::3], loss_fn, count)
                except (UsageError, RankError) as error:
                    assert blocks[-1].weight.grad is None
                    return f"step {pipe.step_index}: {error}"
        return "ran"

    rules = {
        "step 0": lambda _, batch: batch["tokens"].shape[1] == 6,
        "step 1": lambda self, _: self.calls == 3,
        "step 1: with": lambda *_: 0.3 < random.random() < 0.4,
    }
    for words, when in rules.items():
        assert run(Sometimes(when, joins=True)) == "ran"
        found = run(Sometimes(when, joins=False), frozen=True)
        assert found.startswith(words) and "(Sometimes) is not what whole rows give" in found
    assert "(Sometimes) is not" in run(Sometimes(lambda self, _: self.training and torch.rand(()) < 2, joins=False))
    for rate, words in ((0, "ran"), (0.01, "step 0: block 3 (Sometimes) draws a random number for whole rows")):
        assert words in run(Sometimes(lambda *_, rate=rate: torch.rand(()) >= rate, joins=True), 1)
    assert run(Sometimes(lambda _, batch: seeded(batch), joins=True), 1) == "ran"
    apart = Sometimes(lambda self, _: self.calls != 3 + dist.get_rank(), joins=True)
    for block in (apart, Discarding()):
        assert "the context ranks take different paths through block 3" in run(block)
    assert run(torch.jit.script(nn.Linear(WIDTH, WIDTH).double()), 1) == "ran"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_branch_is_checked_when_it_is_first_taken_and_ranks_that_part_are_refused():
    run_ranks(paths, 2)
