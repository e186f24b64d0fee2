"""Saving and loading under the unsplit model's keys."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline
from stageloom.schedules._runtime import state

from .reference import batches, first, layer, linear, squared_error, unsplit


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("unsaved", torch.ones(1), persistent=False)

    def forward(self, hidden):
        self.calls += 1
        return hidden

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, saved):
        self.calls = saved["calls"]


def _model(seed):
    torch.manual_seed(seed)
    body = nn.Sequential(layer(), nn.BatchNorm1d(4, dtype=torch.float64), Counting())
    model = nn.ModuleDict({"stem": first(), "body": body, "head": linear(), "spare": linear()})
    model.head.weight = model.stem.layers[0].weight
    return model, [model.stem, body[0], nn.Sequential(body[1], body[2]), model.head]


def _pipeline(seed, kind):
    model, blocks = _model(seed)
    return Pipeline(blocks, kind, model=model)


def _update(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.data -= parameter.grad


def _same(found, expected):
    found, expected = dict(found), dict(expected)
    assert found.pop("body.2._extra_state", None) == expected.pop("body.2._extra_state", None)
    torch.testing.assert_close(found, expected, atol=1e-12, rtol=0)


def _round_trip():
    state._PIECE_ELEMENTS = 7
    (model, blocks), pipe = _model(0), _pipeline(0, "1f1b")
    unsplit(blocks, batches([3, 4]), squared_error)
    pipe.step(batches([3, 4]), squared_error)
    _update([*model.parameters(), *pipe.parameters()])
    expected, own, whole = dict(model.state_dict()), pipe.state_dict(), pipe.full_state_dict()
    assert list(whole) == ([] if dist.get_rank() else list(expected))
    _same(whole, {key: expected[key] for key in whole})
    _same(own, {key: expected[key] for key in own})
    assert set().union(*pipe.gather(set(own))) == expected.keys() - {"spare.weight", "spare.bias"}
    for kind, saved in (("1f1b", own), ("zb-v", expected)):
        other = _pipeline(1, kind)
        other.load_state_dict(saved)
        found = other.state_dict()
        _same(found, {key: expected[key] for key in found})


def test_a_trained_state_is_the_unsplit_models_and_loads_in_another_placement():
    run_ranks(_round_trip, 2)


def test_a_declared_tie_between_factories_is_saved_under_both_keys():
    saved = Pipeline([first, linear], tied=[("0.layers.0.weight", "1.weight")]).full_state_dict()
    nn.Sequential(first(), linear()).load_state_dict(saved)
    assert torch.equal(saved["0.layers.0.weight"], saved["1.weight"])


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    pipe, good = _pipeline(0, "1f1b"), _model(1)[0].state_dict()
    before = pipe.full_state_dict()
    for bad, message in (
        ({**good, "module.head.bias": 0}, r"has module\.head\.bias, which the model has not"),
        ({key: value for key, value in good.items() if key != "head.bias"}, r"lacks head\.bias"),
        ({**good, "head.bias": torch.ones(1)}, r"head\.bias has shape \(1,\)"),
        ({**good, "head.bias": torch.ones(4, device="meta")}, r"head\.bias has no values"),
    ):
        with pytest.raises(UsageError, match=message):
            pipe.load_state_dict(bad)
    _same(pipe.full_state_dict(), before)
