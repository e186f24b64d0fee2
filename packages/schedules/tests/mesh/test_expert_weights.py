"""Expert ranks against the unsplit model in float64."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stageloom.core import UsageError, add_loss, current_step
from stageloom.core.testing import run_ranks
from stageloom.schedules import Costs, Pipeline, Schedule, TensorSplit, expert_linear
from stageloom.schedules._runtime.parallel import collectives, expert_dispatch
from stageloom.schedules._runtime.pipeline.overlap import plan_overlaps
from stageloom.schedules._runtime.stage.block_stage import BlockStage

WIDTH = 6


class Looped(nn.Module):
    """It knows nothing of stageloom."""

    def __init__(self, count):
        super().__init__()
        self.num_experts = count
        self.up, self.down = nn.Parameter(torch.randn(count, 4, WIDTH)), nn.Parameter(torch.randn(count, WIDTH, 4))

    def forward(self, hidden, indices, weights):
        output = torch.zeros_like(hidden)
        for expert in range(self.num_experts):
            tokens, slots = torch.where(indices == expert)
            result = (hidden[tokens] @ self.up[expert].T).tanh() @ self.down[expert].T
            output.index_add_(0, tokens, result * weights[tokens, slots, None])
        return output


class Grouped(Looped):
    def forward(self, hidden, indices, weights):
        rows = hidden.repeat_interleave(indices.shape[1], 0)
        rows = expert_linear(expert_linear(rows, self.up, indices).tanh(), self.down, indices)
        return (rows.view(*indices.shape, WIDTH) * weights[..., None]).sum(1)


class Layer(nn.Module):
    checkpoints = False

    def __init__(self, experts, chosen_from):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, chosen_from), experts
        self.seen, self.rows = 0, nn.Buffer(torch.zeros(()))

    def forward(self, hidden):
        weights, indices = (probabilities := self.router(hidden).softmax(-1)).topk(2)
        if step := current_step():
            add_loss("spread", probabilities.square().sum(), mean="microbatch")
            self.seen += 0 if step.replaying else len(hidden)
            self.rows += len(hidden)
        self.spread = None if step else probabilities.square().sum()
        if self.checkpoints:
            return hidden + checkpoint(self.experts, hidden, indices, weights, use_reentrant=False)
        return hidden + self.experts(hidden, indices, weights)


def build(kind, count=5, chosen_from=5):
    """The first layer's input wants no gradient."""
    torch.manual_seed(0)
    return nn.Sequential(*(Layer(kind(count), chosen_from) for _ in range(2))).double()


def loss_fn(output, microbatch):
    """A microbatch of one row has nothing to learn from."""
    return (output.square().sum(), len(microbatch)) if len(microbatch) > 1 else (0, 0)


def compare(sizes, kind, rows, schedule="zb-h1", recompute=None, count=5, chosen_from=5, **options):
    """`rows` has each replica's microbatches' sizes."""
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    blocks, whole = build(kind, count, chosen_from), build(Looped, count, chosen_from)
    everyones = [[torch.randn(size, WIDTH, dtype=torch.float64) for size in own] for own in rows]
    replica = 0
    for name in (name for name in sizes if name in ("dp", "ep")):
        replica = replica * sizes[name] + mesh.get_local_rank(name)
    own, every = everyones[replica], [each for own in everyones for each in own]
    tokens, loss, objective = sum(len(each) for each in every if len(each) > 1), 0, 0
    for each in every:
        loss += loss_fn(whole(each), each)[0] / tokens
        objective += sum(layer.spread for layer in whole) / len(every)
    (loss + objective).backward()
    with Pipeline(blocks, schedule, recompute, mesh=mesh, experts=["*.experts"], timeout=60, **options) as pipe:
        result = pipe.step(own, loss_fn, lambda each: len(each) * (len(each) > 1))
        assert (result.loss, result.objective) == pytest.approx((loss.item(), (loss + objective).item()), rel=1e-12)
        for name, parameter in pipe.named_parameters():
            torch.testing.assert_close(parameter.grad.full_tensor(), whole.get_parameter(name).grad)
        norm = torch.nn.utils.get_total_norm([each.grad for each in whole.parameters()])
        assert pipe.grad_norm() == pytest.approx(float(norm), rel=1e-12)
        assert {pipe.block(at).seen for at in pipe.local_blocks} == {sum(map(len, own))}
        assert {pipe.block(at).rows.item() for at in pipe.local_blocks} == {sum(map(len, own))}
        evaluated = pipe.evaluate(own, loss_fn, return_outputs=True)
        assert evaluated.loss == pytest.approx(loss.item(), rel=1e-12)
        torch.testing.assert_close(evaluated.outputs, [whole(each) for each in own])


def with_inputs_that_want_gradients():
    """The second rank borrows a leaf, and then repeats a microbatch that has a graph behind it."""
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    blocks, whole, rank = build(Grouped), build(Looped), dist.get_rank()
    data, scale = torch.randn(3, 4, WIDTH).double(), torch.ones(()).double().requires_grad_()

    def objective(every):
        return sum(loss_fn(whole(each), each)[0] / 4 + sum(layer.spread for layer in whole) for each in every) / 3

    with Pipeline(blocks, "1f1b", mesh=mesh, experts=["*.experts"], timeout=60) as pipe:
        leaves = [] if rank else [each.clone().requires_grad_() for each in data]
        pipe.step(leaves, loss_fn, len)
        if leaves:
            torch.testing.assert_close(leaves[0].grad, torch.autograd.grad(objective(leaves), leaves)[0])
        pipe.step([each * scale for each in data[rank::2]], loss_fn, len)
        torch.testing.assert_close(scale.grad, torch.autograd.grad(objective(data * scale), scale)[0])


def on_two_ranks():
    with_inputs_that_want_gradients()
    compare({"ep": 2}, Looped, [[7, 1, 3], [4]], "1f1b")
    compare({"ep": 2}, Grouped, [[], [5, 0, 2]], recompute="full")
    expert_dispatch.CHUNKED_BYTES = 0
    compare({"ep": 2}, Grouped, [[7, 3], [4, 9]], "1f1b", shard="optimizer")
    compare({"ep": 2}, Looped, [[7, 3], [4, 9]], chosen_from=3)  # The second rank gets no token.
    Layer.checkpoints = True
    compare({"ep": 2}, Grouped, [[7, 3], [4]], "1f1b", chosen_from=3)


def on_four_ranks():
    expert_dispatch.CHUNKED_BYTES = 0
    compare({"ep": 4}, Grouped, [[3, 5], [4], [], [2, 2]])  # The last rank holds no expert.
    compare({"dp": 2, "ep": 2}, Grouped, [[3, 5], [4], [2], []], shard="weights")
    compare({"ep": 2, "dp": 2}, Looped, [[3, 5], [4], [2], [6]], shard="optimizer")
    compare({"pp": 2, "ep": 2}, Grouped, [[3, 5, 2], [4]], recompute="full")
    plan = {"*.experts": TensorSplit(dims={"up": 1, "down": 2}, input="whole", output="sum")}
    compare({"ep": 2, "tp": 2}, Grouped, [[3, 5], [4]], tensor_plan=plan)


@pytest.mark.parametrize(("ranks", "cases"), [(2, on_two_ranks), (4, on_four_ranks)])
def test_gradients_losses_and_norm_are_the_unsplit_models(ranks, cases):
    run_ranks(cases, ranks)


class Mixed(Layer):
    """Its router's weight gets one gradient in the I and one in the W."""

    def forward(self, hidden):
        return super().forward(hidden) * self.router.weight.cos().mean()


def order_of_work(cases):
    """For each case, the events of a step and its gradients."""
    from stageloom.core.devices import TorchKernels

    events, expert_dispatch.CHUNKED_BYTES, found = [], 0, []

    def note(owner, name, event, after=False):
        def noting(*args, own=getattr(owner, name), **options):  # noqa: B008
            events.append("" if after else event)
            result = own(*args, **options)
            events.append(event if after else "")
            return result

        setattr(owner, name, noting)

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    note(collectives.AxisGroup, "start_all_to_all", "(")
    note(expert_dispatch._Trip, "wait", ")", after=True)
    note(TorchKernels, "grouped_linear", "x")
    note(TorchKernels, "add_grouped_weight_gradient", "w")
    for name, event in {"forward": " F", "backward": " B", "weight_gradients": " W"}.items():
        note(BlockStage, name, event)
    for row, costs in cases:
        torch.manual_seed(0)
        blocks, schedule = [Mixed(Grouped(4), 4).double() for _ in range(2)], Schedule.from_order([row], split=[2])
        torch.manual_seed(dist.get_rank())
        microbatches = [torch.randn(64, WIDTH).double().requires_grad_() for _ in range(schedule.microbatches)]
        with Pipeline(blocks, schedule, mesh=mesh, experts=["*.experts"], kernels={}, costs=costs) as pipe:
            pipe.step(microbatches, loss_fn, len)
            events.clear()
            pipe.step(microbatches, loss_fn, len)
            found.append(("".join(events).split(), [each.grad.to_local().tolist() for each in pipe.parameters()]))
    return found


def sized(**sizes):
    return Costs(blocks=(replace(Costs.unit(1).blocks[0], **sizes),) * 2)


def test_weight_gradients_run_while_rows_travel_if_there_is_room_and_no_sum_changes():
    row = "0F0 0I0 0F1 0W0 0I1 0F2 0I2 0W1 0F3 0W2 0I3 0W3"
    cases = [("0F0 0B0", None), (row, None), (row, sized(transient_weight=9, transient_input=9, transient_forward=9))]
    cases += [("0F0 0I0 0F1 0I1 0W0 0F2 0I2 0W1 0F3 0I3 0W2 0W3", sized(activation=4, transient_weight=3))]
    plain = "(()xx()xx())"
    for (whole, _), (hidden, sums), (tight, same), (partly, _) in run_ranks(order_of_work, 2, cases):
        assert whole == ["F" + plain * 2, "B" + "(()xx(ww)xx(ww))" * 2]
        # The first I shows which weights only a W adds to. An I that a W does not follow has none in it.
        assert hidden[:2] == ["F" + plain * 2, "B" + plain * 2] == [tight[0], hidden[4]]
        assert hidden[2:4] == ["F" + "((ww)xx()xx()ww)" * 2, "W"], "an earlier microbatch's, in a forward"
        assert hidden[6:8] == ["B" + "((ww)xx()xx()ww)" * 2, "W"], "and in an I"
        assert hidden[10:] == ["B" + "(()xx()xx()wwww)" * 2, "W"], "the I's own"
        assert tight[6:8] == ["B" + plain * 2, "W" + "w" * 8]
        assert partly[3] == "B" + plain + "((wwww)xx()xx()wwww)", "once the last block has freed its activations"
        assert sums == same


class Rounding(Layer):
    """Autocast is on around its experts alone, so its router's products are in fp32."""

    def forward(self, hidden):
        weights, indices = self.router(hidden).softmax(-1).topk(2)
        with torch.autocast("cpu", torch.bfloat16):
            return hidden + self.experts(hidden, indices, weights)


class Selective(Layer):
    """Its recomputation is given the forward's products in their order, so no other may come between them."""

    def forward(self, hidden):
        keeping = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        return checkpoint(super().forward, hidden, use_reentrant=False, context_fn=keeping)


def early_and_late():
    from stageloom.core.devices import TorchKernels

    # As the CPU's and an accelerator's kernels do for some shapes and dtypes.
    TorchKernels.add_weight_gradient = lambda _, into, gradient, inputs: into.add_(torch.mm(gradient.t(), inputs))
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("ep",))
    schedule = Schedule.from_order(["0F0 0I0 0F1 0W0 0I1 0W1"], split=[2])
    for kind in (Rounding, Selective):
        found = []
        for costs in (None, sized(transient_weight=9, transient_input=9, transient_forward=9)):
            torch.manual_seed(0)
            blocks = [kind(Looped(4), 4) for _ in range(2)]
            with Pipeline(blocks, schedule, mesh=mesh, experts=["*.experts"], kernels={}, costs=costs) as pipe:
                pipe.step(torch.randn(2, 64, WIDTH).unbind(), loss_fn, len)
                found.append([each.grad.to_local() for each in pipe.parameters()])
        torch.testing.assert_close(*found, rtol=0, atol=0, msg=lambda text, name=kind.__name__: f"{name}: {text}")


def test_an_early_w_and_the_modes_that_a_block_enters_leave_each_other_alone():
    run_ranks(early_and_late, 2)


def test_a_w_starts_early_only_where_the_message_can_wait_for_it():
    schedule = Schedule.from_order(["0F0 0F1 0I0 0W0 0I1 0W1", "1F0 1I0 1W0 1F1 1I1 1W1"], split=[1, 1])
    # The first rank idles until the last gradient comes, and has a whole W to spare after the first.
    early = [set(map(str, plan_overlaps(schedule, rank, None, [rank]))) for rank in range(2)]
    assert early == [{"0I0", "0I1"}, {"1I0"}]


class Normalising(Looped):
    def forward(self, hidden, indices, weights):
        return super().forward(hidden, indices, weights / weights.sum(1, keepdim=True))


class WithTable(Looped):
    def __init__(self, count):
        super().__init__(count)
        self.scales = nn.Buffer(torch.ones(count))

    def forward(self, hidden, indices, weights):
        return super().forward(hidden, indices, weights * self.scales[indices])


class Counting(WithTable):
    def forward(self, hidden, indices, weights):
        self.scales[indices] += 1
        return Looped.forward(self, hidden, indices, weights)


class Dense(Looped):
    def forward(self, hidden, indices, weights):
        return hidden * self.up.mean((0, 1)) * weights.sum(1, keepdim=True)


class WithCapacity(Looped):
    def forward(self, hidden, indices, weights):
        places = nn.functional.one_hot(indices, len(self.up)).sum(1).cumsum(0).gather(1, indices)
        return super().forward(hidden, indices, weights * (places <= 2 * len(hidden) / len(self.up)))


class Bypassing(Layer):
    def forward(self, hidden):
        return hidden * self.experts.up.mean()


class Penalised(Layer):
    def forward(self, hidden):
        return super().forward(hidden) + sum(each.square().sum() for each in self.parameters())


class Skipping(Layer):
    def forward(self, hidden):
        return self.router(hidden) if dist.get_rank() else super().forward(hidden)


class Repeating(Layer):
    """The ranks make as many calls in a step, but not for each microbatch."""

    def forward(self, hidden):
        once = super().forward(hidden)
        return super().forward(once) if len(hidden) % 2 == dist.get_rank() else once


class Choosing(Layer):
    """Each rank drops the result of another call, whose rows are as many."""

    def forward(self, hidden):
        return [super().forward(hidden), super().forward(hidden)][dist.get_rank()]


class Dropping(Layer):
    def forward(self, hidden):
        result = super().forward(hidden)
        return self.router(hidden) if dist.get_rank() else result


def refusals():
    cases = [(build(kind), "*.experts") for kind in (Normalising, WithTable, Dense, WithCapacity, Counting)]
    cases += [(build(Looped), "0.router"), (build(Looped, 2, 9), "*.experts"), (build(Looped, 5, 4), "0")]
    kinds = Bypassing, Penalised, Skipping, Repeating, Choosing, Dropping
    cases += [([kind(Looped(2), 2).double()], "0.experts") for kind in kinds]
    found = []
    for blocks, pattern in cases:
        group = dist.new_group()  # A failure closes it.
        mesh = dist.DeviceMesh.from_group(group, "cpu", mesh_dim_names=("ep",))
        with (
            pytest.raises(Exception, match="expert") as caught,
            Pipeline(blocks, "1f1b", mesh=mesh, experts=[pattern]) as pipe,
        ):
            pipe.step([torch.randn(rows, WIDTH, dtype=torch.float64) for rows in (9, 8)], loss_fn, len)
        found.append(str(caught.value))
    return found


def test_what_cannot_be_shared_out_is_refused():
    reasons = [*["other results than the whole"] * 4, "changes the buffer scales", "other arguments", "outside the 2"]
    reasons += ["first dimension", "read outside", "0.experts.(up|down) gets a gradient", "in different calls"]
    reasons += [
        "calls 0.experts, and another has finished its block without that call",
        *["different calls' results"] * 2,
    ]
    for found in run_ranks(refusals, 2):
        for message, reason in zip(found, reasons, strict=True):
            assert re.search(reason, message)


def test_expert_linear_refuses_an_expert_that_the_weight_lacks():
    with pytest.raises(UsageError, match="outside the 2"):
        expert_linear(torch.ones(2, 3), torch.ones(2, 4, 3), torch.tensor([0, 2]))
