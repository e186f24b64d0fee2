"""Every layout gives the unsplit model's losses, gradients and weights."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from packages.schedules.tests.mesh.models import (
    assert_trains_alike,
    build,
    labelled,
    language_model,
    loss,
    mesh_of,
    own,
    text,
    whole,
)
from stageloom.core import DotGrad
from stageloom.core.testing import run_ranks
from stageloom.schedules import Op, Pipeline, Schedule, Stage, generate, place
from stageloom.schedules._runtime.parallel.collectives import AxisGroup
from stageloom.schedules._runtime.pipeline import executor
from stageloom.schedules._runtime.stage.wgrad_store import WeightGradStore

SHARDS = ["none", "optimizer", "weights"]
# Replicas with different numbers of microbatches, and with none.
UNEVEN = [(2, 2), (3, 1), (0, 2), (1, 4)]


def test_pipeline_and_data():
    def check(shard):
        mesh, options = mesh_of(pipeline=2, data=2), {"shard": shard, "bucket_size": 1500}
        assert_trains_alike(mesh, UNEVEN[1:], schedule="zb-h1", model={"dropout": 0.3}, **options)
        assert_trains_alike(mesh, UNEVEN[:2], schedule="zb-v", recompute="advance", counted=False, **options)
        value = generate("interleaved", place("interleaved", 2, 4), 4)
        frozen = {"frozen": ("0.", "1.", "2.attention"), "dropout": 0.3}
        assert_trains_alike(mesh, UNEVEN[2:], schedule=value, recompute="full", model=frozen, shard=shard)

    run_ranks(lambda: list(map(check, SHARDS)), 4, timeout=150)


def test_tied_copies_stay_equal_to_the_bit_over_20_adam_steps():
    def check():
        mesh, blocks = mesh_of(pipeline=2, data=2), language_model().float()
        pipe, start = build(mesh, blocks, "zb-h1", bucket_size=600), blocks[0].table.weight.tolist()
        optimizer = torch.optim.Adam(pipe.parameters(), lr=0.01)
        for step in range(20):
            pipe.step(own(mesh, text([3, 4, 5, 6], step), (2, 2)), loss, labelled)
            optimizer.step()
            optimizer.zero_grad()
        return start, blocks[0].table.weight.tolist()

    (start, first), *others = run_ranks(check, 4)
    assert first != start
    assert [found for _, found in others] == [first] * 3


def test_three_replicas_without_a_pipeline():
    def check():
        for shard in SHARDS:
            assert_trains_alike(mesh_of(data=3), [(1, 2, 1), (2, 0, 1)], schedule="1f1b", shard=shard, bucket_size=900)
        AxisGroup.on_host = lambda *_: False  # The collectives and the waits that a device gets.
        assert_trains_alike(mesh_of(data=3), [(1, 2, 1), (2, 0, 1), (1, 1, 1)], schedule="1f1b", shard="optimizer")

    run_ranks(check, 3)


def test_nothing_else_holds_a_tensor_once_it_is_summed_gathered_or_scattered():
    def check():
        pipe = build(mesh_of(tensor=2), language_model())
        axis = pipe._engine.parallel.tensor

        def used(start, *sizes):
            tensors = [torch.ones(size) for size in sizes]
            axis.wait(start(*tensors))
            return [StorageWeakRef(each.untyped_storage()) for each in tensors]

        cases = [(axis.start_sum, 8), (axis.start_gather, 8, 4), (axis.start_scatter, 4, 8)]
        with axis.counting_bytes():
            return max([all(each.expired() for each in used(*case)) for _ in range(100)].count(False) for case in cases)

    assert max(run_ranks(check, 2)) <= 2  # The wait is bounded, and a busy machine may outlast it.


def test_pipeline_and_tensor():
    def check():
        mesh = mesh_of(pipeline=2, tensor=2)
        assert_trains_alike(mesh, [(3,), (2,)], schedule="zb-h1")
        assert_trains_alike(mesh, [(3,), (1,)], schedule="zb-v", recompute="advance", counted=False)
        # A first layer in which only a bias trains, and the first tensor rank alone adds it.
        frozen = ("0.", "1.n", "1.g", "1.u", "1.s", "1.attention.f", "1.attention.h", "1.attention.out.w", "1.down")
        assert_trains_alike(mesh, [(2,), (2,)], schedule="1f1b", model={"frozen": frozen})
        assert_trains_alike(mesh_of(tensor=4), [(1,)], schedule="gpipe")
        assert_trains_alike(mesh_of(tensor=2, data=2), UNEVEN[1:3], shard="weights", bucket_size=2000)
        order = "0F0 0F1 0R1 0I0 0B1 0W0"
        saving = Schedule([(0, 4, 0)], [order], [[2, 0]], [[(0, 0, 9, 1), (0, 2, 9, 9)]])
        assert_trains_alike(mesh_of(tensor=2, data=2), [(2, 2)] * 2, schedule=saving, shard="weights", bucket_size=2000)

    run_ranks(check, 4, timeout=150)


@pytest.mark.parametrize(("axis", "shard"), [("tensor", "none"), ("data", "optimizer")])
def test_the_weight_gradients_wait_for_their_w_and_buckets_do_not_wait_for_the_step(axis, shard):
    def check():
        events = []

        def noting(function, describe):
            return lambda *args: (events.append(describe(*args)), function(*args))[1]

        order = "0F0 1F0 0F1 1F1 1I0 0I0 1I1 1W0 1W1 0I1 0W0 0W1"
        schedule = Schedule([Stage(0, 1, 0), Stage(1, 4, 0)], [map(Op.parse, order.split())])
        pipe = build(mesh_of(**{axis: 2}), language_model(), schedule, shard=shard, bucket_size=600)
        executor._perform = noting(executor._perform, lambda _, instruction, *__: instruction.op)
        WeightGradStore.add = noting(WeightGradStore.add, lambda *_: "product")
        AxisGroup.start_scatter = noting(AxisGroup.start_scatter, lambda *_: "reduce")
        pipe.step(text([4, 4, 4])[::2], loss, labelled)
        return events

    events = run_ranks(check, 2)[0]
    running = [next(op for op in reversed(events[: at + 1]) if not isinstance(op, str)) for at in range(len(events))]
    products = [op for event, op in zip(events, running, strict=True) if event == "product"]
    # For each microbatch: the embedding, the head and five matrices a layer. The first has a sixth.
    assert [op.kind for op in products] == ["W"] * (2 * (2 + 2 * 5) + 2)
    if axis == "data":
        reductions = [op for event, op in zip(events, running, strict=True) if event == "reduce"]
        assert {(op.kind, op.microbatch) for op in reductions} == {("W", 1)}
        # Some travel while products of their own stage are still to come.
        last_stage = [event for event, op in zip(events, running, strict=True) if op == reductions[0]]
        assert "product" in last_stage[last_stage.index("reduce") :]


class Table(nn.Linear):
    def forward(self, _):
        return self.weight


def test_a_weight_that_is_handed_on_outlives_its_resharding():
    def check():
        order = map(Op.parse, ["0F0", "1F0", "1I0", "0B0", "1W0"])
        blocks = [Table(3, 4, bias=False), nn.Linear(3, 1, bias=False)]
        schedule = Schedule([Stage(0, 1, 0), Stage(1, 2, 0)], [order])
        pipe = Pipeline(blocks, schedule, mesh=mesh_of(data=2), shard="weights", kernels={})
        pipe.step([None], lambda output, _: (output.sum(), 1))
        torch.testing.assert_close(whole(blocks[1].weight.grad)[0], whole(blocks[0].weight).sum(0))

    run_ranks(check, 2)


def test_costs_are_measured_on_split_blocks():
    def check():
        blocks = [nn.Sequential(nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False))]
        options = {"tensor_plan": {"0.0": "column", "0.1": "row"}, "sample": torch.ones(2, 4), "kernels": {}}
        return Pipeline(blocks, "1f1b", mesh=mesh_of(tensor=2), **options).costs

    first, second = run_ranks(check, 2)
    assert first == second
    assert first.blocks[0].state == 32 * 4 * 4  # Half of the weights, with their gradients and Adam's two states.


def test_a_sharded_optimizer_holds_a_share_and_a_write_to_it_is_used():
    def check():
        for shard in SHARDS[1:]:
            blocks = language_model()
            pipe = build(mesh_of(data=2), blocks, shard=shard)
            assert {id(p) for p in blocks.parameters()} == {id(p) for p in pipe.parameters()}
            assert all(isinstance(parameter, DTensor) for parameter in pipe.parameters())
            table = dict(pipe.named_parameters())["0.table.weight"]
            assert (table.shape, len(table.to_local())) == ((11, 5), 6 - dist.get_rank())
            optimizer = torch.optim.AdamW([table])
            pipe.step(text([4]), loss)
            optimizer.step()
            assert optimizer.state[table]["exp_avg"].to_local().shape == table.to_local().shape
            table.detach().to_local().zero_()
            assert pipe.evaluate(text([4]), loss).loss == pytest.approx(torch.tensor(11.0).log().item())

    run_ranks(check, 2)


class Noisy(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.up, self.down, self.checkpoints = nn.Linear(6, 64), nn.Linear(64, 6), checkpoints
        self.masks = []

    def inner(self, hidden):
        inside = nn.functional.dropout(self.up(hidden), 0.5, self.training)
        outside = nn.functional.dropout(self.down(inside), 0.5)
        if self.training:  # The check of the plan is not.
            self.masks.append((inside == 0, outside == 0))
        return outside

    def forward(self, hidden):
        return checkpoint(self.inner, hidden, use_reentrant=False) if self.checkpoints else self.inner(hidden)


def test_dropout_differs_between_tensor_ranks_only_where_they_hold_different_things():
    def check():
        found = []
        for checkpoints, recompute in ((False, "none"), (True, "none"), (False, "full")):
            torch.manual_seed(0)
            blocks = nn.ModuleList([Noisy(checkpoints), Noisy(checkpoints)]).double()
            plan = {"*.up": "column", "*.down": "row"}
            pipe = Pipeline(blocks, "zb-h1", recompute, mesh=mesh_of(tensor=2), tensor_plan=plan, seed=1, kernels={})
            pipe.step([torch.ones(8, 6).double()] * 2, lambda output, _: (output.square().sum(), 1))
            found.append((blocks[1].masks[:2], [whole(parameter.grad) for parameter in pipe.parameters()]))
        return found

    first, second = run_ranks(check, 2)
    (inside, outside), (next_inside, _) = first[0][0]
    assert not torch.equal(inside, second[0][0][0][0])
    assert not torch.equal(inside, next_inside)
    assert torch.equal(outside, second[0][0][0][1])
    for _, gradients in first[1:]:
        torch.testing.assert_close(gradients, first[0][1], atol=1e-12, rtol=0)


def test_a_loss_fn_draws_alike_on_all_tensor_ranks_after_a_split_head():
    def check():
        draws = []
        pipe = build(mesh_of(tensor=2), language_model(layers=1))
        pipe.step(text([4, 4]), lambda *args: (draws.append(torch.rand(()).item()), loss(*args))[1])
        return draws[-2:]  # The check of the plan comes first.

    first, second = run_ranks(check, 2)
    assert first == second
    assert len(set(first)) == 2


class Counting(nn.Linear):
    """Sums a statistic over the replicas once a step."""

    total = 0

    def finish_step(self, step):
        dist.all_reduce(seen := torch.tensor(1 + dist.get_rank()), group=step.replicas)
        self.total += int(seen)


class Recording(DotGrad):
    def complete(self, parameters):
        self.completed = [parameter.grad.clone() for parameter in parameters]


def test_a_sink_and_finish_step_see_the_whole_step_and_sums_repeat_to_the_bit():
    def check():
        mesh, sink, block = mesh_of(data=3), Recording(), Counting(2, 1, bias=False)
        pipe = Pipeline([block], "1f1b", mesh=mesh, sink=sink, reduction="microbatch", kernels={})
        inputs = [torch.full((1, 2), float(at)) for at in range(4)]
        pipe.step(own(mesh, inputs, (3, 0, 1)), lambda output, _: (output.sum(), 2))
        assert (block.total, sink.completed[0].tolist()) == (6, [[0.75, 0.75]])
        runs = []
        for late in range(3):
            blocks = language_model().float()
            blocks[2].register_forward_hook(lambda *_, late=late: time.sleep(0.02 * (dist.get_rank() == late)))
            pipe = build(mesh, blocks, bucket_size=300)
            pipe.step(own(mesh, text([5] * 6), (2, 2, 2)), loss, labelled)
            runs.append(torch.cat([p.grad.flatten() for p in pipe.parameters() if p.grad is not None]))
        return runs

    first, *others = (run for runs in run_ranks(check, 3) for run in runs)
    assert all(torch.equal(first, other) for other in others)
