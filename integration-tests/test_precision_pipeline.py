"""Precision policies on the Pipeline's ranks."""

import copy
import math
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from torch import nn

from stageloom.core.testing import run_ranks
from stageloom.precision import LossScaler, MasterWeights, Policy, apply_policy
from stageloom.schedules import Pipeline, measure_costs

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        self.seen = x.detach()
        self.gave = x + self.linear(x).tanh()
        return self.gave


class Conditioned(nn.Module):
    """Takes the island's input from the microbatch."""

    def __init__(self):
        super().__init__()
        self.net, self.ae = Residual(), Residual()

    def forward(self, hidden, batch):
        return hidden + self.net(self.ae(batch))


class HandsOn(Residual):
    def forward(self, x):
        return super().forward(x), x


class Joins(Conditioned):
    def forward(self, pair):
        return super().forward(*pair)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def batches(count=4):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(4, 8, generator=generator) for _ in range(count)]


def loss_fn(output, batch):
    assert output.dtype is FP32
    return (output - batch).square().sum(), len(batch)


def boundaries(blocks, value):
    """The dtype that each block hands on, when they are called as a Pipeline calls them."""
    batch, dtypes = value, []
    for block in blocks:
        value = block(value, batch=batch) if type(block) is Conditioned else block(value)
        dtypes.append(value.dtype if isinstance(value, torch.Tensor) else tuple(each.dtype for each in value))
    return dtypes


@pytest.mark.parametrize("container", [list, nn.ModuleList, lambda blocks: nn.Sequential(*blocks)])
@pytest.mark.parametrize(
    ("kinds", "keep", "expected"),
    [
        ([Residual, Residual, Residual], [], [BF16, BF16, FP32]),
        ([Residual, Residual, Residual], ["0"], [BF16, BF16, FP32]),
        ([Residual, Residual, Residual], ["1"], [BF16, BF16, FP32]),
        ([Residual, Residual, Residual, Residual], ["0", "1"], [FP32, BF16, BF16, FP32]),
        ([nn.Flatten, Residual, Residual, nn.ReLU], ["1"], [FP32, BF16, BF16, FP32]),
        ([nn.Flatten, Residual, Residual], [], [FP32, BF16, FP32]),
        ([Residual, nn.Tanh, Residual, Residual], ["0", "2"], [FP32, FP32, BF16, FP32]),
        ([Residual, Conditioned, Conditioned, Residual], ["*.ae"], [BF16, BF16, BF16, FP32]),
        ([HandsOn, Joins, Residual], ["ae"], [(BF16, FP32), BF16, FP32]),
        ([HandsOn, Joins, Residual], [], [(BF16, FP32), BF16, FP32]),
    ],
)
def test_boundaries_are_16_bit_except_inside_an_island(kinds, keep, expected, container):
    blocks = apply_policy(container([kind() for kind in kinds]), Policy("bf16", keep_fp32=keep))
    (x,) = batches(1)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert boundaries(blocks, x) == expected
        for block in blocks:
            if isinstance(block, Conditioned):
                assert torch.equal(block.ae.seen, x if keep or type(block) is Joins else x.to(BF16))


def test_an_input_that_was_written_to_is_handed_on_as_written():
    class Writes(Residual):
        def forward(self, x):
            return x.mul_(2), x

    blocks = apply_policy([Writes(), Joins()], Policy("bf16", keep_fp32="ae"))
    (x,) = batches(1)
    expected = x.to(BF16) * 2
    assert torch.equal(blocks[0](x)[1], expected)
    assert torch.equal(x, expected)


def by_hand(ae, middle, last, x):
    hidden = ae(x).to(BF16)
    return last(hidden + middle.net(middle.ae(x).to(BF16))).float()


def compare(schedule, recompute, autocast):
    torch.manual_seed(0)
    parts = OrderedDict(ae=nn.Sequential(Residual(), Residual()), middle=Conditioned(), last=Residual())
    model = nn.ModuleDict(parts)
    plain = copy.deepcopy(model)
    for part in (plain.middle.net, plain.last):
        for parameter in part.to(BF16).parameters():
            parameter.grad_dtype = FP32
    for x in batches():
        (loss_fn(by_hand(*plain.values(), x), x)[0] / 16).backward()
    blocks = [Wrapper(model.ae[0]), model.ae[1], model.middle, Wrapper(model.last)]
    apply_policy(model, Policy("bf16", keep_fp32=["ae", "*.ae"], reduce_dtype="fp32"), blocks=blocks)
    assert boundaries(blocks, batches()[0]) == [FP32, BF16, BF16, FP32]
    with Pipeline(blocks, schedule, recompute, model=model, kernels={}) as pipe:
        with torch.autocast("cpu", enabled=autocast):
            pipe.step(batches(), loss_fn, len)
        for name, parameter in pipe.named_parameters():
            # A deferred product is summed in fp32 without first being rounded, as autograd's is.
            tolerance = 1e-5 if parameter.dtype is FP32 else 1e-2
            torch.testing.assert_close(parameter.grad, plain.get_parameter(name).grad, atol=tolerance, rtol=tolerance)


def test_gradients_equal_those_of_an_unsplit_model_cast_by_hand():
    def rank():
        for schedule in ("1f1b", "zb-h1", "zb-v"):
            for recompute in ("none", "full", "advance"):
                for autocast in (False, True):
                    compare(schedule, recompute, autocast)

    run_ranks(rank, 2)


def test_deferred_gradients_add_up_in_fp32():
    def rank():
        model = apply_policy(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), Policy("bf16"))
        for parameter in model.parameters():
            parameter.detach().fill_(1)
        with Pipeline(model, "zb-h1") as pipe:
            MasterWeights(torch.optim.SGD(pipe.parameters()))
            pipe.step([torch.ones(1, 1)] * 301, lambda output, _: (output.sum(), 1))
            return [parameter.grad.item() for parameter in pipe.parameters()]

    first, second = run_ranks(rank, 2)
    assert [*first, *second] == pytest.approx([1, 1, 2, 1], rel=1e-6)


def test_overflow_on_the_first_stage_alone_skips_the_step_on_both():
    def rank():
        torch.manual_seed(0)
        pipe = Pipeline(apply_policy(nn.Sequential(Residual(), Residual()), Policy("fp16")), "zb-h1")
        optimizer, scaler = MasterWeights(torch.optim.AdamW(pipe.parameters())), LossScaler(8, hysteresis=1)
        weight, history = next(pipe.parameters()), []
        for inject in (True, False):
            before = weight.detach().clone()
            pipe.step(batches(), loss_fn, len, loss_scale=scaler.scale)
            if inject and dist.get_rank() == 0:
                weight.grad[0, 0] = math.inf
            history.append((scaler.step(optimizer), scaler.scale, torch.equal(weight, before)))
            optimizer.zero_grad()
        return history

    assert run_ranks(rank, 2) == [[(False, 4, True), (True, 4, False)]] * 2


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", torch.empty(8))
        self.reset_parameters()

    def reset_parameters(self):
        self.inv_freq.copy_(10000 ** -(torch.arange(8, device="cpu") / 8))

    def forward(self, x):
        return x * (8191 * self.inv_freq).cos()


def test_a_model_from_the_meta_device():
    def rank():
        with torch.device("meta"):
            model = nn.Sequential(Residual(), Table(), Residual(), Table())
        apply_policy(model, Policy("bf16", keep_fp32="0", reduce_dtype="fp32"))
        with Pipeline(model, "1f1b") as pipe:
            assert math.isfinite(pipe.step(batches(), loss_fn).loss)
            assert [torch.equal(table, Table().inv_freq) for _, table in pipe.named_buffers()] == [True]
            return {(parameter.dtype, parameter.grad.dtype) for parameter in pipe.parameters()}

    assert run_ranks(rank, 2) == [{(FP32, FP32)}, {(BF16, FP32)}]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_measured_state_is_what_training_with_master_weights_holds(device):
    def build():
        return apply_policy(nn.Sequential(Residual(), Residual()), Policy("bf16", keep_fp32="0", reduce_dtype="fp32"))

    with torch.device(device):
        measured = build()
    costs = measure_costs(measured, batches()[0], loss_fn, kernels={})
    model = build()
    optimizer = MasterWeights(torch.optim.AdamW(model.parameters()))
    model(batches()[0]).sum().backward()
    optimizer.step()
    held = {
        tensor
        for parameter, master in optimizer.pairs()
        for tensor in (parameter, parameter.grad, master, *optimizer.state[master].values())
        if tensor.dim()
    }
    assert sum(block.state for block in costs.blocks) == sum(tensor.nbytes for tensor in held)
