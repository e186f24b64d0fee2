import random

import pytest
import torch

from stageloom.backends.cpu import _kernels
from stageloom.backends.cpu._kernels import DTYPES, PRODUCTS, paths
from stageloom.core import UsageError, get_backend
from stageloom.core.devices import Groups, TorchOperators
from stageloom.core.testing.conformance._reference import assert_rounds_to

EVERY_PATH = [(dtype, path) for dtype in DTYPES for path in paths(dtype)]


def matrix(generator, rows, columns, dtype):
    """In any layout that autograd can produce. Positive, so that no sum cancels."""
    large = torch.rand(2 * max(rows, columns) + 1, 2 * max(rows, columns) + 1).to(dtype)
    dense = large.flatten()[3 : 3 + rows * columns]
    layouts = dense.view(rows, columns), dense.view(columns, rows).t(), large[:rows, 1 : 2 * columns + 1 : 2]
    return generator.choice([*layouts, large[:1, :columns].expand(rows, columns)])


@pytest.mark.parametrize(("dtype", "path"), EVERY_PATH, ids=str)
def test_every_path_is_right_in_every_layout(monkeypatch, dtype, path):
    monkeypatch.setattr(_kernels, "SMALL", 1)
    monkeypatch.setattr(_kernels, "_FEW_ROWS", 0)
    monkeypatch.setattr(_kernels, "_NARROW", 1)
    kernels = get_backend().kernels({f"{DTYPES[dtype]}.{product}": path for product in PRODUCTS})
    generator = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        rows, fan_in, fan_out = (generator.choice([1, 5, 16, 33]) for _ in range(3))
        shapes = (rows, fan_in), (fan_out, fan_in), (rows, fan_out)
        x, weight, gradient = (matrix(generator, *shape, dtype) for shape in shapes)
        bias = torch.rand(2 * fan_out).to(dtype)[::2]
        results = kernels.linear(x, weight, bias), kernels.input_gradient(gradient, weight)
        assert all(each._base is None and each.dtype is dtype for each in results)
        assert_rounds_to(results[0], x.double() @ weight.double().T + bias.double(), dtype)
        assert_rounds_to(results[1], gradient.double() @ weight.double(), dtype)
        both = kernels.lora_linear(x, weight, bias, x, weight), kernels.lora_input_gradient(*(gradient, weight) * 2)
        assert_rounds_to(both[0], 2 * x.double() @ weight.double().T + bias.double(), dtype)
        assert_rounds_to(both[1], 2 * gradient.double() @ weight.double(), dtype)
        into = torch.ones_like(weight, dtype=generator.choice([dtype, torch.float32, torch.float64]))
        kernels.add_weight_gradient(into, gradient, x)
        assert_rounds_to(into, 1 + gradient.double().T @ x.double(), dtype)


@pytest.mark.skipif("onednn" not in paths(torch.float32), reason="this torch has no oneDNN")
@pytest.mark.parametrize(("size", "calls"), [(32, 0), (256, 3)])
def test_only_large_products_go_to_onednn(size, calls):
    kernels = get_backend().kernels({f"float32.{product}": "onednn" for product in PRODUCTS})
    x = torch.ones(size, size)
    with torch.profiler.profile() as profile:
        kernels.add_weight_gradient(x.clone(), kernels.linear(x, x, None), kernels.input_gradient(x, x))
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == calls


def test_a_large_new_gradient_is_zeros_like_its_weight():
    weight = torch.nn.Parameter(torch.empty(4097, 2048, dtype=torch.bfloat16).t())
    weight.grad_dtype = torch.float32
    gradient = get_backend().kernels({}).new_gradient(weight)
    assert (gradient.dtype, gradient.stride(), gradient.requires_grad) == (torch.float32, weight.stride(), False)
    assert not gradient.any()


def test_rms_norm_on_strided_and_empty_rows_of_mixed_dtypes():
    torch.manual_seed(0)
    for rows, weight_dtype in ((3, torch.float32), (0, torch.float32), (3, torch.bfloat16), (3, torch.float64)):
        x, weight = torch.randn(8, rows, 2).permute(2, 1, 0).requires_grad_(), torch.randn(8).to(weight_dtype)
        inputs, gradient = [x, weight.requires_grad_()], torch.randn(rows, 8, 2).permute(2, 0, 1)
        copies = [each.detach().double().requires_grad_() for each in inputs]
        output, expected = get_backend().rms_norm(*inputs, 0.1), torch.rms_norm(copies[0], (8,), copies[1], 0.1)
        actual = output, *torch.autograd.grad(output, inputs, gradient.to(output))
        wanted = expected, *torch.autograd.grad(expected, copies, gradient.double())
        for ours, theirs in zip(actual, wanted, strict=True):
            torch.testing.assert_close(ours, theirs.to(ours))


def test_rms_norm_has_gradients_of_gradients():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (4,))]

    def penalised(output):
        gradients = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        return gradients, torch.autograd.grad(output.sum() + sum(each.square().sum() for each in gradients), inputs)

    expected = penalised(torch.rms_norm(inputs[0], (4,), inputs[1], 0.1))
    torch.testing.assert_close(penalised(get_backend().rms_norm(*inputs, 0.1)), expected)


def test_attention_refuses_a_second_derivative_that_it_would_drop():
    x = torch.randn(1, 2, 4, 8, dtype=torch.float16, requires_grad=True)
    with pytest.raises(UsageError, match="no second derivative"):
        torch.autograd.grad(get_backend().attention(x, x, x).sum(), x, create_graph=True)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", ["swiglu", "rotary"])
def test_swiglu_and_rotary_on_views_with_gradients_of_gradients(name, order):
    torch.manual_seed(0)
    x, (cos, sin) = torch.randn(2, 5, 3, 12).double().requires_grad_(), torch.randn(2, 2, 5, 6).double()
    found = []
    for operators in (get_backend(), TorchOperators()):
        first, second = x.transpose(1, 2).chunk(2, -1)
        output = operators.swiglu(first, second) if name == "swiglu" else operators.rotary(first, cos, sin)
        (gradient,) = torch.autograd.grad(output.mul_(2).sin().sum(), x, create_graph=order > 1)
        found.append((output, gradient, *(torch.autograd.grad(gradient.square().sum(), x) if order > 1 else ())))
    torch.testing.assert_close(*found)


def test_the_operators_step_aside_for_a_transform_and_a_compiler():
    x, backend = torch.randn(3, 1, 2, 4, 6), get_backend()

    def layer(x, operators=backend):
        return operators.rotary(operators.swiglu(operators.rms_norm(x, x[0, 0, 0], 0.1), x), x[0, :1], x[0, 1:])

    expected = torch.stack([layer(each, TorchOperators()) for each in x])
    torch.testing.assert_close(torch.vmap(layer)(x), expected)
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x[0]), expected[0])


def test_swiglu_keeps_only_its_operands():
    assert saved_bytes(get_backend().swiglu, torch.ones(8, 8), torch.ones(8, 8)) == 2 * 8 * 8 * 4


def saved_bytes(function, *inputs):
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.data_ptr(), x), lambda x: x):
        function(*(each.requires_grad_() for each in inputs))
    return sum(each.nbytes for each in saved.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_operators_save_half_the_bytes(dtype):
    backend = get_backend()
    for function, shapes in (
        (backend.attention, [(2, 4, 32, 32)] * 3),
        (lambda x, weight: backend.rms_norm(x, weight, 1e-6), [(64, 128), (128,)]),
    ):
        narrow, wide = (
            saved_bytes(function, *(torch.ones(x, dtype=to) for x in shapes)) for to in (dtype, torch.float32)
        )
        assert narrow <= 0.51 * wide


def test_widened_attention_on_transposed_heads_and_empty_rows():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 7, heads, 8).half().transpose(1, 2).requires_grad_() for heads in (4, 1, 1)]
    copies = [each.detach().double().requires_grad_() for each in inputs]
    mask = torch.arange(7) >= 2  # Padded on the left, so that the first queries see nothing.
    output = get_backend().attention(*inputs, mask=mask, causal=True)
    both = mask & torch.ones(7, 7, dtype=torch.bool).tril()
    expected = torch.nn.functional.scaled_dot_product_attention(*copies, both, enable_gqa=True)
    actual = output, *torch.autograd.grad(output.sum(), inputs)
    for ours, theirs in zip(actual, (expected, *torch.autograd.grad(expected.sum(), copies)), strict=True):
        assert_rounds_to(ours, theirs.detach(), torch.float16)


def test_a_small_seed_gives_torchs_own_stream():
    get_backend().seed(1234)
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1234)))


@pytest.mark.parametrize("sizes", [(3,), (17, 0, 40, 5), (600, 1)])
def test_groups_of_any_size_run_in_few_shapes_and_see_only_their_own_rows(monkeypatch, sizes):
    kernels, seen = _kernels._Chosen({}), []
    linear = kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda rows, *rest: seen.append(len(rows)) or linear(rows, *rest))
    inputs, gradient, weights = (
        torch.randn(*shape).double() for shape in ((sum(sizes), 4),) * 2 + ((len(sizes), 4, 4),)
    )
    inputs[0] = torch.inf
    groups, into = Groups(torch.tensor(sizes).cumsum(0).int()), torch.zeros_like(weights)
    parts = list(zip(inputs.split(sizes), gradient.split(sizes), weights, strict=True))
    torch.testing.assert_close(
        kernels.grouped_linear(inputs, weights, groups), torch.cat([x @ w.T for x, _, w in parts]), equal_nan=True
    )
    assert all(rows % 16 == 0 or rows == len(inputs) for rows in seen)
    kernels.add_grouped_weight_gradient(into, gradient, inputs, groups)
    torch.testing.assert_close(into, torch.stack([g.T @ x for x, g, _ in parts]), equal_nan=True)
