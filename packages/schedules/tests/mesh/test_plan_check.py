"""A wrong tensor plan is refused in the first step. A right one passes, and trains as if it had not been checked."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from packages.schedules.tests.mesh.models import PLAN, build, language_model, local, loss, mesh_of, text
from stageloom.core import UsageError, add_loss, current_step
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline

WIDTH = 16
MLP = {"*.up": "column", "*.down": "row"}


class Mlp(nn.Module):
    def __init__(self, middle=torch.relu, units=32, zero=False):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, units), nn.Linear(units, WIDTH)
        self.middle = middle
        if zero:
            nn.init.zeros_(self.down.weight)

    def forward(self, hidden):
        return hidden + self.down(self.middle(self.up(self.norm(hidden))))


class Bypassing(Mlp):
    def forward(self, hidden):
        return self.down(nn.functional.linear(hidden, self.up.weight, self.up.bias))


class Checkpointed(Mlp):
    def __init__(self, middle=torch.relu, reentrant=False):
        super().__init__(middle)
        self.reentrant = reentrant

    def forward(self, hidden):
        return checkpoint(super().forward, hidden, use_reentrant=self.reentrant)


class Remembering(Mlp):
    """State that changes in place, a cache that has a share's shape, and a buffer that the first forward makes."""

    def __init__(self):
        super().__init__()
        self.means, self.calls, self.cache = [], torch.zeros(()), {"ones": {}}

    def forward(self, hidden):
        units = self.up(hidden)
        hidden = self.down(units * self.cache["ones"].setdefault(len(units), torch.ones_like(units)))
        if not hasattr(self, "scale"):
            self.register_buffer("scale", hidden.detach().std())
        self.means.append(hidden.detach().mean(0))
        self.calls += 1
        return (hidden + sum(self.means)) / self.scale / self.calls.item()


class Routed(Mlp):
    """Attention with a key bias, whose gradient is all rounding, then experts, and every kind of state."""

    def __init__(self):
        super().__init__(nn.Dropout(0.3))
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(Mlp(zero=True) for _ in range(3))
        self.batch_norm, self.calls = nn.BatchNorm1d(WIDTH), 0

    def forward(self, hidden):
        self.calls += 1
        hidden = self.batch_norm(hidden.mul_(1 + random.random() / self.calls))
        heads = (each(hidden).unflatten(1, (-1, 4)).transpose(0, 1) for each in (self.query, self.key, self.value))
        mixed = nn.functional.scaled_dot_product_attention(*heads, dropout_p=0.2 * self.training)
        hidden = super().forward(hidden + self.out(mixed.transpose(0, 1).flatten(1)))
        gates, chosen = self.router(hidden).softmax(1).max(1)
        result = torch.zeros_like(hidden)
        for at, expert in enumerate(self.experts):
            result[chosen == at] = (gates[chosen == at, None] * expert(hidden[chosen == at])).to(result)
        return result


def fresh_mesh():  # A failure spends a mesh's groups.
    return DeviceMesh.from_group(dist.new_group(), "cpu", mesh_dim_names=("tensor",))


def squares(output, _):
    return output.float().square().sum(), len(output)


def first_step(blocks, plan, dtype=torch.float32, *, mesh=None, autocast=False, **options):
    torch.manual_seed(0)
    random.seed(0)
    blocks = nn.ModuleList([nn.Linear(WIDTH, WIDTH), *(make() for make in blocks)]).to(dtype)
    pipe = Pipeline(blocks, "zb-h1", mesh=mesh or fresh_mesh(), tensor_plan=plan, seed=1, kernels={}, **options)
    with torch.autocast("cpu", torch.bfloat16) if autocast else nullcontext():
        pipe.step(list(torch.randn(2, 24, WIDTH, dtype=dtype)), squares)
    return pipe


def test_wrong_plans_are_refused_on_every_rank():
    def across(hidden):
        return nn.functional.rms_norm(hidden, hidden.shape[-1:])

    def reporting(hidden):
        add_loss("size", hidden.square().mean() / 100, mean="microbatch")
        return hidden

    def check():
        softmax, misfit = partial(Mlp, nn.Softmax(-1)), r"block 1 \(Mlp\) fails when tensor_plan splits.*RuntimeError"
        for blocks, plan, dtype, says in (
            ([Mlp], MLP | {"*.norm": "between"}, torch.bfloat16, r"gradient of 1\.norm.* 100% away.*only for what"),
            # Only the second block of its kind is wrong.
            ([Mlp, softmax], MLP, torch.float32, r"block 2 \(Mlp\) computes: the output of 2\.down.*softmax"),
            ([partial(Mlp, nn.Softmax(-1), zero=True)], MLP, torch.float16, r"the output of 1\.down"),
            ([partial(Checkpointed, across)], MLP, torch.float32, r"the output of 1\.down"),
            ([partial(Mlp, across, 2048)], MLP, torch.bfloat16, r"the output of 1\.down"),
            ([partial(Mlp, reporting), Mlp], MLP, torch.float32, "the auxiliary loss 'size' is.*has whole"),
            ([Bypassing, Mlp], MLP, torch.float32, "the gradient of its input.*do not use its weight directly"),
            ([partial(nn.Linear, WIDTH, 8)], {"1": "column"}, torch.float32, "the loss is.*split_cross_entropy"),
            ([Mlp], {"*.up": "column"}, torch.float32, misfit),
            ([Mlp], {"*.down": "row"}, torch.float32, misfit),
            ([Mlp, Mlp], {"0": "column"}, torch.float32, "block 0.*still split"),
        ):
            with pytest.raises(UsageError, match=says):
                first_step(blocks, plan, dtype)
        with pytest.raises(UsageError, match=misfit):
            first_step([Mlp], {"*.up": "column"}, sample=torch.ones(2, WIDTH))
        for plan, says in (
            (PLAN | {"*.fused": "column"}, r"the output of 1\.attention\.out.*fused"),
            ({k: style for k, style in PLAN.items() if style != "between"}, r"head_norm\.weight.*the style 'between'"),
            ({k: style for k, style in PLAN.items() if style != "divide"}, "'divide' any size"),
        ):
            with pytest.raises(UsageError, match=says):
                build(fresh_mesh(), language_model(layers=1), tensor_plan=plan).step(text([4]), loss)
        # The head waits for a microbatch that has labels.
        with pytest.raises(UsageError, match="the loss is"):
            build(fresh_mesh(), language_model(layers=1)).step(
                text([4, 4, 4])[1:], lambda logits, each: (logits.sum() * (count := loss(logits, each)[1]), count)
            )

    run_ranks(check, 2)


def test_code_that_runs_only_in_training_or_only_later_is_checked_too():
    class Late(Mlp):
        wrong = False

        def forward(self, hidden):
            units = self.up(hidden)
            units = units * (torch.rand_like(units) > 0.1)
            return self.down(units.softmax(-1) if self.training and Late.wrong else units.relu())

    def check():
        pipe, data = first_step([Late], MLP), list(torch.randn(2, 24, WIDTH))
        pipe.step(data, squares)
        Late.wrong = True
        for run in (lambda: pipe.step(data, squares), lambda: first_step([Late], MLP)):
            with pytest.raises(UsageError, match=r"the output of 1\.down"):
                run()

    run_ranks(check, 2)


def test_a_refusal_reaches_the_other_stages():
    def check():
        with pytest.raises(UsageError, match=r"the gradient of 2\.norm"):
            first_step([Mlp, Mlp], MLP | {"2.norm": "between"}, mesh=mesh_of(pipeline=2, tensor=2))

    run_ranks(check, 4)


def test_a_right_plan_passes_and_leaves_no_trace():
    def state(plan, **options):
        pipe = first_step([Routed, Remembering, Checkpointed], plan, mesh=mesh_of(tensor=2), **options)
        tensors = [local(t) for p in pipe.parameters() for t in (p, p.grad) if t is not None]
        tensors += [*dict(pipe.named_buffers()).values(), torch.get_rng_state()]
        return [t.tolist() for t in tensors], random.random(), pipe.block(1).calls, pipe.block(1).middle.training

    def check():
        plan = MLP | dict.fromkeys(("*.query", "*.key", "*.value"), "column") | {"*.out": "row"}
        for options in ({}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"autocast": True}):
            assert state(plan, **options) == state(plan, check_tensor_plan=False, **options), options

    run_ranks(check, 2)


def test_a_block_that_checkpoints_itself_reports_its_loss_once():
    class Reporting(Mlp):
        def inner(self, hidden):
            add_loss("size", hidden.square().sum())
            return super().forward(hidden)

        def forward(self, hidden):
            return checkpoint(self.inner, hidden, use_reentrant=False)

    def check():
        results = []
        for checked in (True, False):
            first_step([Reporting], MLP, check_tensor_plan=checked, on_step=results.append)
        assert results[0] == results[1]

    run_ranks(check, 2)


def test_what_cannot_be_compared_is_refused_unless_the_check_is_off():
    def own_sum(hidden):
        total = hidden.detach().square().sum(-1, keepdim=True)
        dist.all_reduce(total)
        return hidden / total

    def functional_sum(hidden):
        return hidden / all_reduce(hidden.detach().square().sum(-1, keepdim=True), "sum", dist.group.WORLD)

    class SummingBackward(Mlp):
        def forward(self, hidden):
            shared = hidden.clone()
            shared.register_hook(lambda gradient: (dist.all_reduce(total := gradient.clone()), total)[1])
            return self.down(nn.functional.linear(shared, self.up.weight, self.up.bias))

    def needs_ranks(hidden):
        return hidden / current_step().tensor.size

    def check():
        linear = partial(nn.Linear, WIDTH, WIDTH)
        for blocks, plan, says in (
            ([partial(Mlp, own_sum)], MLP, "calls torch.distributed's all_reduce"),
            ([partial(Mlp, functional_sum)], MLP, "calls torch.distributed's all_reduce"),
            ([SummingBackward], MLP, "calls torch.distributed's all_reduce"),
            ([partial(Mlp, needs_ranks)], MLP, "does not run unsplit"),
            ([partial(Checkpointed, reentrant=True)], MLP, "use_reentrant"),
            ([partial(Mlp, lambda h: h * torch.poisson(torch.ones_like(h)))], MLP, "differs between two unsplit runs"),
            ([linear, nn.ReLU, linear], {"1": "column", "3": "row"}, "still split|different inputs"),
        ):
            with pytest.raises(UsageError, match=f"tensor_plan cannot be checked on block.*({says})"):
                first_step(blocks, plan)
        first_step([linear, nn.ReLU, linear], {"1": "column", "3": "row"}, check_tensor_plan=False)

    run_ranks(check, 2)
