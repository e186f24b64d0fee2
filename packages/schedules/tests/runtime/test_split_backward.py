"""Which products are deferred, and that every use of a weight is right whether it is or not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stageloom.core import DotGrad, UsageError
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline, Schedule

from .reference import WIDTH, Apply, assert_matches, batches, counted, first, layer, mlp, squared_error

LATE = Schedule([(0, 3, 0)], [["0F0", "0I0", "0F1", "0I1", "0W0", "0W1"]])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.MultiheadAttention(WIDTH, 2, dtype=torch.float64)])

    def forward(self, h):
        h = h[:, None]
        return self.layers[0](h, h, h)[0][:, 0]


def _use(function):
    return lambda: Apply(lambda layers, h: function(h, layers[0].weight, layers[0].bias))


class Marked(torch.Tensor):
    pass


def _penalty(h, weight, bias):
    (slope,) = torch.autograd.grad(F.linear(h, weight, bias).tanh().sum(), h, create_graph=True)
    return slope


def _fast_weight(h, weight, bias):
    (step,) = torch.autograd.grad(F.linear(h, weight).tanh().sum(), weight, create_graph=True)
    return F.linear(h, weight - 0.1 * step)


DEFERRED = {
    "module": layer,
    "functional": _use(lambda h, w, b: F.linear(input=h[None], weight=w, bias=b)[0]),
    "conv1d": _use(lambda h, w, b: torch.addmm(b, h, w)),
    "matmul": _use(lambda h, w, b: h.expand(2, -1, -1).transpose(0, 1).matmul(w).sum(1)),
    "operator": _use(lambda h, w, b: (h @ w).relu_()),
    "embedding": _use(lambda h, w, b: h + F.embedding(torch.tensor([3, 0, 3], dtype=torch.int32), w, padding_idx=-4)),
    "attention": Attention,
    "gradient penalty": _use(_penalty),
}
NOT_DEFERRED = {
    "vector": _use(lambda h, w, b: h + F.linear(h[0], w)),
    "transposed": _use(lambda h, w, b: h @ w.T),
    "on the left": _use(lambda h, w, b: (w @ h.T).T),
    "einsum": _use(lambda h, w, b: torch.einsum("ij,kj->ik", h, w)),
    "scaled addmm": _use(lambda h, w, b: torch.addmm(b, h, w, alpha=2)),
    "matrix bias": _use(lambda h, w, b: torch.addmm(h, h, w)),
    "by frequency": _use(lambda h, w, b: h + F.embedding(torch.tensor([3, 0, 3]), w, scale_grad_by_freq=True)),
    "vmap": _use(lambda h, w, b: torch.vmap(lambda row: F.linear(row, w, b))(h)),
    "subclass": _use(lambda h, w, b: F.linear(h.as_subclass(Marked), w, b).as_subclass(torch.Tensor)),
    "fast weight": _use(_fast_weight),
}


@pytest.mark.parametrize("use", [*DEFERRED, *NOT_DEFERRED])
@pytest.mark.parametrize("schedule", [LATE, "1f1b"], ids=["split", "whole"])
def test_each_use_of_a_weight_matches(use, schedule, monkeypatch):
    monkeypatch.setattr("stageloom.schedules._runtime.stage.wgrad_store._SMALL_PRODUCT", 0)
    make = (DEFERRED | NOT_DEFERRED)[use]
    pipe = assert_matches(lambda: [first(), make(), layer()], [batches([3, 3])] * 2, squared_error, schedule=schedule)
    assert all(type(parameter) is nn.Parameter and not vars(parameter) for parameter in pipe.parameters())


@pytest.mark.parametrize("use", DEFERRED)
def test_no_weight_gradient_exists_before_its_w(use):
    if use == "attention" and not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this torch cannot show the products inside its attention, so the I computes them")
    block = DEFERRED[use]()
    matrices = [parameter for parameter in block.parameters() if parameter.dim() == 2]
    seen = []

    def loss_fn(output, microbatch):
        seen.append([matrix.grad for matrix in matrices])
        return squared_error(output, microbatch)

    Pipeline([first(), block, layer()], LATE).step(batches([3, 3]), loss_fn, counted)
    assert seen[1] == [None] * len(matrices)  # after the first I
    assert all(matrix.grad is not None for matrix in matrices)


def test_gradients_are_added_in_place():
    pipe = Pipeline(mlp(3), LATE, sink=DotGrad())
    pipe.step(batches([3, 3]), squared_error, counted)
    addresses = [parameter.grad.data_ptr() for parameter in pipe.parameters()]
    pipe.step(batches([3, 3]), squared_error, counted)
    assert addresses == [parameter.grad.data_ptr() for parameter in pipe.parameters()]


class Spoil(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


def test_a_gradient_that_is_overwritten_before_its_w_is_refused():
    block = Apply(lambda layers, h: (Spoil.apply(h) + layers[0](h.detach())) * 2)
    with pytest.raises(UsageError, match="modified in place"):
        Pipeline([first(), block, layer()], LATE).step(batches([3, 3]), squared_error)


def _autocast(kind, mode):
    def blocks():
        return [block.float() for block in mlp(4)]

    data = [{k: v.float() for k, v in microbatch.items()} for microbatch in batches([8] * 4)]
    torch.manual_seed(0)
    whole = nn.Sequential(*blocks())
    for microbatch in data:
        with torch.autocast("cpu", torch.bfloat16):
            loss, _ = squared_error(whole(microbatch), microbatch)
        (loss / 32).backward()
    torch.manual_seed(0)
    pipe = Pipeline(blocks(), kind, mode, kernels={})
    with torch.autocast("cpu", torch.bfloat16):
        assert pipe.evaluate(data, return_outputs=True).outputs[0].dtype == torch.bfloat16
        pipe.step(data, squared_error, counted)
    for name, parameter in pipe.named_parameters():
        # Ours skips one rounding to bfloat16, of each microbatch's weight gradient.
        expected = whole.get_parameter(name).grad
        torch.testing.assert_close(parameter.grad, expected, atol=float(expected.abs().max()) / 200, rtol=0)
    return [parameter.grad for parameter in pipe.parameters()]


def test_autocast_matches_and_replays_exactly():
    for plain, *others in run_ranks(lambda: [_autocast("zb-v", mode) for mode in ("none", "full", "advance")], 2):
        torch.testing.assert_close(others, [plain] * 2, atol=0, rtol=0)


class WithBatch(Apply):
    def forward(self, h, batch):
        return F.dropout(self.layers[0](h), 0.5) * batch["mask"][:, None]


def _compiled():
    def blocks():
        inner = torch.compile(lambda layers, h: F.dropout(layers[0](h).tanh(), 0.5), backend="aot_eager")
        made = [first(), torch.compile(WithBatch(None), backend="aot_eager"), layer(), Apply(inner)]
        made[2].compile(backend="aot_eager")
        return made

    for kind, mode in [("zb-v", "none"), ("dualpipe-v", "advance"), ("zb-h1", "full")]:
        assert_matches(blocks, [batches([3] * 4)], squared_error, schedule=kind, recompute=mode)


def test_compiled_blocks_with_dropout_and_recomputation():
    run_ranks(_compiled, 2, timeout=150)
