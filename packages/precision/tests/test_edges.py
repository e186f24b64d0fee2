"""What a policy does to the values that pass between modules."""

import copy
import inspect
import random
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from stageloom.core import UsageError
from stageloom.precision import Policy, apply_policy

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
Pair = namedtuple("Pair", "value other")


@dataclass(frozen=True)
class Record:
    value: object


class Spy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, *, extra=None):
        self.seen, self.extra = x, extra
        return x + self.linear(x)


class Model(nn.Module):
    def __init__(self, call=lambda module, x: module(x)):
        super().__init__()
        self.ae, self.net = Spy(), Spy()
        self.call = call

    def forward(self, x, *, extra=None):
        return self.net(self.call(self.ae, 2 * x - 1) * 0.5, extra=extra)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_without_an_island_it_equals_a_hand_cast_model(dtype):
    model, x = Model(), torch.randn(4, 8)
    expected = copy.deepcopy(model).to(dtype)(x.to(dtype)).float()
    output = apply_policy(model, Policy(dtype))(x=x)
    assert output.dtype is FP32
    assert torch.equal(output, expected)


CALLS = {
    "plain": lambda module, x: module(x),
    "keyword": lambda module, x: module(x=x),
    "checkpoint": lambda module, x: checkpoint(module, x, use_reentrant=False),
    "reentrant": lambda module, x: checkpoint(module, x, use_reentrant=True),
    "its own part": lambda module, x: x + module.linear(x),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_an_island_gives_the_bits_of_casts_placed_by_hand(call, autocast):
    model, x = Model(CALLS[call]), torch.randn(4, 8, requires_grad=True)
    ae, net = copy.deepcopy(model.ae), copy.deepcopy(model.net).to(BF16)
    expected = net((ae(2 * x - 1) * 0.5).to(BF16)).float()
    expected.square().sum().backward()
    apply_policy(model, Policy("bf16", keep_fp32=["ae"]))
    with torch.autocast("cpu", enabled=autocast):
        output = model(x)
    output.square().sum().backward()
    assert torch.equal(output, expected)
    assert torch.equal(model.ae.linear.weight.grad, ae.linear.weight.grad)
    assert torch.equal(model.net.linear.weight.grad, net.linear.weight.grad)


def test_an_island_in_an_fp32_model_leaves_the_rest_to_autocast():
    model = apply_policy(Model(), Policy("fp32", keep_fp32="ae"))
    with torch.autocast("cpu"):
        assert [part.linear(torch.randn(2, 8)).dtype for part in (model.ae, model.net)] == [FP32, BF16]


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(torch.eye(8) * 1000)

    def encode(self, x):
        return x @ self.basis @ self.basis

    def decode(self, z):
        return z @ self.basis.inverse() / 1000

    def forward(self, x):
        return self.decode(self.encode(x))


def test_an_island_past_the_fp16_range_takes_half_inputs_and_ignores_autocast():
    model = apply_policy(nn.ModuleDict({"ae": Autoencoder(), "net": Spy()}), Policy("fp16", keep_fp32="ae"))
    x = torch.randn(4, 8).half()
    with torch.autocast("cpu", FP16):
        latent = model.ae.encode(x)
        assert 65504 < latent.abs().max() < torch.inf
        assert model.net(model.ae.decode(latent)).dtype is FP16
        torch.testing.assert_close(model.ae(x), x.float())


def test_a_last_islands_output_is_never_rounded():
    model = nn.Sequential(OrderedDict(net=nn.Linear(8, 8), ae=nn.Linear(8, 8), act=nn.ReLU()))
    model.ae.weight.detach().mul_(1e7)
    output = apply_policy(model, Policy("fp16", keep_fp32="ae"))(torch.randn(4, 8))
    assert 65504 < output.max() < torch.inf


WRAPPERS = [
    (lambda v: (v, 1), lambda c: c[0]),
    (lambda v: ["a", v], lambda c: c[1]),
    (lambda v: {"k": v}, lambda c: c["k"]),
    (lambda v: defaultdict(list, k=v), lambda c: c["k"]),
    (lambda v: UserDict(k=v), lambda c: c["k"]),
    (lambda v: MappingProxyType({"k": v}), lambda c: c["k"]),
    (lambda v: deque([v]), lambda c: c[0]),
    (lambda v: Pair(v, None), lambda c: c.value),
    (Record, lambda c: c.value),
    (lambda v: SimpleNamespace(value=v), lambda c: c.value),
]


@pytest.mark.parametrize("keep", [[], ["ae"]])
@pytest.mark.parametrize("seed", range(12))
def test_keywords_and_any_nesting(seed, keep):
    wrappers = random.Random(seed).choices(WRAPPERS, k=4)
    given = [torch.randn(2), torch.arange(999, 1001), torch.tensor([True]), torch.randn(2, dtype=torch.complex64)]
    for wrap, _ in wrappers:
        given = wrap(given)
    model = apply_policy(Model(), Policy("bf16", keep_fp32=keep))
    model(torch.randn(2, 8), extra=given)
    seen = model.net.extra
    for _, unwrap in reversed(wrappers):
        assert type(seen) is type(given)
        seen, given = unwrap(seen), unwrap(given)
    assert (seen[0].dtype, given[0].dtype) == (BF16, FP32)
    assert all(new is old for new, old in zip(seen[1:], given[1:], strict=True))


def test_an_input_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(UsageError, match="contains itself"):
        apply_policy(Model(), Policy("bf16"))(torch.randn(2, 8), extra=loop)


class Angles(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, 8, 2) / 8))

    def forward(self, positions):
        return (positions.float()[:, None] @ self.inv_freq[None]).repeat(1, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(8, 8)

    def forward(self, x, angles):
        self.angles = angles
        rotated = x * angles.cos()
        return x + functional.scaled_dot_product_attention(rotated, rotated, self.value(x))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.ae, self.table, self.layers = Spy(), Angles(), nn.ModuleList([Attention(), Attention()])
        self.register_buffer("offset", torch.randn(8))

    def forward(self, x, positions):
        x, angles = self.ae(x) + self.offset, self.table(positions)
        for layer in self.layers:
            x = layer(x, angles)
        return x


@pytest.mark.parametrize(
    "policy", [Policy("bf16"), Policy("fp16", keep_fp32="ae"), Policy("bf16", param_dtype="fp32")], ids=repr
)
def test_rotary_angles_are_exact_at_position_8191(policy):
    model, x, positions = Rotary(), torch.randn(1, 2, 8), torch.tensor([8190, 8191])
    expected, angles = model(x, positions), model.layers[1].angles
    apply_policy(model, policy).load_state_dict(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(model(x, positions), expected, atol=0.1, rtol=0.03)
    assert torch.equal(model.layers[1].angles, angles)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(8))
        self.blur = torch.randn(8, 8)

    def forward(self, x):
        return x @ self.blur + self.table


@pytest.mark.parametrize(
    "layer",
    [
        Positions,
        lambda: nn.BatchNorm1d(8),
        lambda: nn.BatchNorm1d(8, affine=False),
        lambda: nn.InstanceNorm1d(8, affine=True, track_running_stats=True),
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    ],
)
@pytest.mark.parametrize("stored", ["bf16", "fp32"])
def test_layers_with_tables_keep_the_activations_narrow(layer, stored):
    model, x = nn.Sequential(nn.Linear(8, 8), layer(), nn.Identity()), torch.randn(4, 8, 8)
    plain = copy.deepcopy(model)
    apply_policy(model, Policy("bf16", param_dtype=stored))
    assert model[:2].eval()(x).dtype is BF16
    output = model.train()(x)
    output.sum().backward()
    torch.testing.assert_close(output, plain(x), atol=0.1, rtol=0.05)
    if hasattr(model[1], "running_var"):
        torch.testing.assert_close(model[1].running_var, plain[1].running_var, atol=0.01, rtol=0)


def test_norms_as_islands_inside_torchs_own_layer():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, norm_first=True), torch.randn(4, 2, 8)
    expected = model(x)
    apply_policy(model, Policy("bf16", keep_fp32=nn.LayerNorm))
    torch.testing.assert_close(model(x), expected, atol=0.05, rtol=0.05)


def test_an_error_leaves_autocast_and_the_modes_as_they_were():
    model = apply_policy(Model(), Policy("bf16", keep_fp32="ae"))
    with torch.autocast("cpu"):
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.randn(2, 3))
        assert torch.is_autocast_enabled("cpu")
    with pytest.raises(RuntimeError, match="dtype"):
        torch.ones(2, 2) @ torch.ones(2, 2).half()


def test_signatures_are_kept_and_a_layer_can_be_called_directly():
    model = apply_policy(Model(), Policy("bf16", keep_fp32="ae"))
    assert list(inspect.signature(model.forward).parameters) == ["x", "extra"]
    assert list(inspect.signature(model.net.linear.forward).parameters) == ["input"]
    assert model.net.linear(input=torch.randn(2, 8)).dtype is BF16


@pytest.mark.parametrize("keep", [[], ["ae"]])
@pytest.mark.parametrize("graph_break", [False, True])
def test_a_compiled_model_gives_the_same_bits(keep, graph_break):
    def call(module, x):
        if graph_break:
            torch._dynamo.graph_break()
        return module(x)

    torch.compiler.reset()
    model, x = apply_policy(Model(call), Policy("bf16", keep_fp32=keep)), torch.randn(2, 8)
    compiled = torch.compile(model, backend="eager", fullgraph=not graph_break)
    with torch.no_grad(), torch.autocast("cpu"):
        assert torch.equal(compiled(x), model(x))


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.ae, self.project = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        hidden, target = inputs
        return self.project(self.ae(hidden)), target


class TargetFirst(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs[1]), inputs[0]


@pytest.mark.parametrize("keep", [[], ["0.ae"], ["1.ae"]])
def test_a_tensor_that_blocks_only_pass_along_is_not_rounded(keep):
    target = torch.tensor([1.2345678, 999.0])
    blocks = nn.Sequential(Projecting(), Projecting(), TargetFirst(4, 4))
    blocks[1].register_forward_hook(lambda _, __, output: output[::-1])
    hidden, passed = apply_policy(blocks, Policy(dtype="bf16", keep_fp32=keep))((torch.ones(1, 4), target))
    assert hidden.dtype is torch.float32
    assert torch.equal(passed, target)


def test_a_scripted_module_runs_unless_it_has_parameters():
    inputs, layer = torch.randn(3, 4), nn.Linear(4, 4)
    plain, scripted = (
        apply_policy(nn.Sequential(make(nn.Tanh()), layer, make(nn.Tanh())), Policy(dtype="bf16"))(inputs)
        for make in (lambda module: module, torch.jit.script)
    )
    torch.testing.assert_close(scripted, plain, rtol=0, atol=0)
    with pytest.raises(UsageError, match="0 is scripted"):
        apply_policy(nn.Sequential(torch.jit.script(nn.Linear(4, 4))), Policy(dtype="bf16"))
