import pytest
import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.precision import Policy, apply_policy, find_range_fault

X = torch.ones(2, 4)


def chain(*gains):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in gains))
    for layer, gain in zip(model, gains, strict=True):
        layer.weight.detach().copy_(torch.eye(4) * gain)
    return model


@pytest.mark.parametrize(
    ("gains", "loss_scale", "expected"),
    [
        ((1, 300, 300, 300), 1, ("2", "overflow", "output")),
        ((1e-4, 1e-4, 1), 1, ("1", "underflow", "output")),
        ((1, 1e5), 1, ("1", "overflow", "parameter")),
        ((1, 1e-3, 1), 1e-6, ("0", "underflow", "gradient")),
        ((1, 100, 1), 1e4, ("0", "overflow", "gradient")),
    ],
)
def test_the_first_fault_is_named(gains, loss_scale, expected):
    model = chain(*gains)
    fault = find_range_fault(model, lambda: (model(X).sum() * loss_scale).backward())
    assert (fault.module, fault.kind, fault.tensor) == expected
    assert find_range_fault(model, lambda: (model(X).sum() * loss_scale).backward(), dtype="bf16") is None
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(("keep", "module"), [([], "1"), (["0"], "1"), (["1"], "2"), (["1", "2"], None)])
def test_under_a_policy_islands_are_passed_over(keep, module):
    model = apply_policy(chain(300, 300, 1e-3, 1), Policy("fp16", keep_fp32=keep))
    fault = find_range_fault(model, lambda: model(X))
    assert (fault and fault.module) == module
    assert model(X).isfinite().all() == (fault is None)


def test_the_message_and_a_run_that_calls_nothing():
    model = chain(300, 300)
    assert "1: its output overflows fp16 (largest magnitude 9e+04)" in str(find_range_fault(model, lambda: model(X)))
    with pytest.raises(UsageError, match="did not call the model"):
        find_range_fault(model, lambda: None)
