"""The unsplit model, run by plain autograd, and the comparison with it."""

import copy
import inspect

import torch
from torch import nn

from stageloom.core import collect_auxiliary, get_backend
from stageloom.schedules import Pipeline
from stageloom.schedules._runtime.stage.blocks import block_seed, derive_seed

SEED = 7
WIDTH = 4


def unsplit(blocks, microbatches, loss_fn, step=0):
    """One backward over the whole step. Each block starts from the seed that the pipeline documents for it."""
    total, count, extra = 0.0, 0.0, {}
    for index, microbatch in enumerate(microbatches):
        value = microbatch
        for at, block in enumerate(blocks):
            get_backend().seed(block_seed(derive_seed(SEED, step), index, at))
            forward = getattr(block, "_orig_mod", block).forward
            with collect_auxiliary() as terms:
                value = (
                    block(value, batch=microbatch) if "batch" in inspect.signature(forward).parameters else block(value)
                )
            for term in terms:
                extra.setdefault((term.name, at), []).append(term)
        loss, tokens = loss_fn(value, microbatch)
        total, count = total + loss, count + float(tokens)
    objective = loss = total / count if count else total * 0
    for terms in extra.values():
        if terms[0].weight is not None:
            objective = objective + terms[0].weight * _mean(terms, count, len(microbatches))
    if getattr(objective, "requires_grad", False):
        objective.backward()
    return float(torch.as_tensor(loss).detach())


def _mean(terms, main_count, microbatches):
    if terms[0].mean == "microbatch":
        return sum(term.total / (1 if term.count is None else term.count) for term in terms) / microbatches
    count = main_count if terms[0].count is None else sum(float(term.count) for term in terms)
    return sum(term.total for term in terms) / count if count else sum(term.total for term in terms) * 0


def assert_same_gradients(pipe, blocks, tolerance=1e-12):
    expected = dict(nn.ModuleList(blocks).named_parameters())
    for name, parameter in pipe.named_parameters():
        wanted = expected[name].grad
        assert (parameter.grad is None) == (wanted is None), f"{name}: {parameter.grad} against {wanted}"
        if wanted is not None:
            found, wanted = parameter.grad.to_dense(), wanted.to_dense()
            scale = max(1.0, float(wanted.abs().max()))
            assert float((found - wanted).abs().max()) <= tolerance * scale, f"{name}: {found} against {wanted}"
    owned = {id(p) for index in pipe.local_blocks for p in blocks[index].parameters()}
    assert len(owned) == len(list(pipe.parameters()))


def assert_matches(make_blocks, steps, loss_fn, *, count_fn=None, tolerance=1e-12, **options):
    """Run the steps with no zero_grad between them. Loss, gradients and buffers must equal the unsplit model's."""
    torch.manual_seed(0)
    whole = make_blocks()
    torch.manual_seed(0)
    pipe = Pipeline(make_blocks(), seed=SEED, **options)
    for step, microbatches in enumerate(steps):
        expected = unsplit(whole, copy.deepcopy(microbatches), loss_fn, step)
        result = pipe.step(copy.deepcopy(microbatches), loss_fn, count_fn=count_fn)
        assert abs(result.loss - expected) <= tolerance * max(1.0, abs(expected))
        assert_same_gradients(pipe, whole, tolerance)
    buffers = dict(nn.ModuleList(whole).named_buffers())
    for name, buffer in pipe.named_buffers():
        torch.testing.assert_close(buffer, buffers[name], atol=tolerance, rtol=tolerance)
    return pipe


def linear(inputs=WIDTH, outputs=WIDTH, bias=True):
    return nn.Linear(inputs, outputs, bias=bias, dtype=torch.float64)


class Apply(nn.Module):
    """A block from a function of (layers, input)."""

    def __init__(self, function, layers=1):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(linear() for _ in range(layers))

    def forward(self, value):
        return self.function(self.layers, value)


def first():
    return Apply(lambda layers, microbatch: layers[0](microbatch["x"]).tanh())


def layer():
    return Apply(lambda layers, h: h + layers[1](layers[0](h).tanh()), 2)


def mlp(blocks=8):
    return [first(), *(layer() for _ in range(blocks - 1))]


def batches(lengths, valid=None, seed=1):
    """Microbatches of the given lengths, in which the first `valid` rows count."""
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "x": torch.randn(length, WIDTH, dtype=torch.float64, generator=generator),
            "y": torch.randn(length, WIDTH, dtype=torch.float64, generator=generator),
            "ids": torch.randint(0, WIDTH, (length,), generator=generator),
            "mask": torch.arange(length) < count,
        }
        for length, count in zip(lengths, valid or lengths, strict=True)
    ]


def squared_error(output, microbatch):
    return ((output - microbatch["y"]).square().sum(-1) * microbatch["mask"]).sum(), microbatch["mask"].sum()


def counted(microbatch):
    return int(microbatch["mask"].sum())
