"""Saving and loading under the unsplit model's keys."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.schedules import Pipeline
from stageloom.schedules._runtime.model import state_dict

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
    body[2].register_buffer("codes", torch.full((9,), seed).to(torch.uint16))  # torch cannot unpickle this dtype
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
    state_dict._PIECE_ELEMENTS = 7
    (model, blocks), pipe = _model(0), _pipeline(0, "1f1b")
    unsplit(blocks, batches([3, 4]), squared_error)
    pipe.step(batches([3, 4]), squared_error)
    _update([*model.parameters(), *pipe.parameters()])
    expected, own, whole = dict(model.state_dict()), pipe.state_dict(), pipe.full_state_dict()
    assert list(whole) == ([] if dist.get_rank() else list(expected))
    _same(whole, {key: expected[key] for key in whole})
    _same(own, {key: expected[key] for key in own})
    assert set().union(*pipe.gather(set(own))) == expected.keys()
    for kind, saved in (("1f1b", own), ("zb-v", expected)):
        other = _pipeline(1, kind)
        other.load_state_dict(saved)
        found = other.state_dict()
        _same(found, {key: expected[key] for key in found})


def test_a_trained_state_is_the_unsplit_models_and_loads_in_another_placement():
    run_ranks(_round_trip, 2)


def _unlike_paths(seed):
    """A wrapper that hides itself from the keys, and a hook that saves a copy of a tied weight."""
    torch.manual_seed(seed)
    wrapped = checkpoint_wrapper(nn.Sequential(linear(), nn.BatchNorm1d(4, dtype=torch.float64)))
    model = nn.Sequential(first(), nn.Sequential(wrapped, linear()))
    model[1][1].weight = model[0].layers[0].weight
    model[1][1].register_state_dict_post_hook(lambda _, saved, at, __: saved.update(_copy(saved, f"{at}weight")))
    return model


def _copy(saved, key):
    return {key: saved[key].clone()}


def _keys_unlike_paths():
    model, pipe = _unlike_paths(0), Pipeline(_unlike_paths(0), "1f1b")
    unsplit(model, batches([3]), squared_error)
    pipe.step(batches([3]), squared_error)
    _update([*model.parameters(), *pipe.parameters()])
    expected = model.state_dict()
    _same(pipe.full_state_dict(), {} if dist.get_rank() else expected)
    other = Pipeline(_unlike_paths(1), "1f1b")
    other.load_state_dict(expected)
    _same(other.full_state_dict(), {} if dist.get_rank() else expected)


def test_keys_that_are_unlike_the_tensors_paths_are_saved_and_loaded():
    run_ranks(_keys_unlike_paths, 2)


def test_buffers_that_were_set_after_the_start_are_saved():
    model, blocks = _model(0)
    model.register_buffer("steps", torch.zeros(1))
    model.head.register_buffer("mean", None)
    pipe = Pipeline(blocks, "1f1b", model=model)
    model.steps, model.head.mean = torch.ones(1), torch.ones(2)
    _same(pipe.full_state_dict(), model.state_dict())
    pipe.load_state_dict(pipe.state_dict() | {"head.mean": torch.zeros(2)})
    assert not model.head.mean.any()


def _shares_in_a_file():
    def blocks(seed):
        torch.manual_seed(seed)
        return nn.Sequential(first(), linear(outputs=1))  # The second replica has no row of the last block.

    mesh, file = init_device_mesh("cpu", (2,), mesh_dim_names=("data",)), io.BytesIO()
    pipe, other = (Pipeline(blocks(seed), "1f1b", mesh=mesh, shard="optimizer") for seed in (0, 1))
    torch.save(pipe.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    other.load_state_dict(saved)
    _same(other.full_state_dict(), {} if dist.get_rank() else blocks(0).state_dict())
    for value in pipe.state_dict().values():  # torch's distributed checkpoints load in place
        value.to_local().zero_()
    assert not any(value.any() for value in pipe.full_state_dict().values())
    with pytest.raises(UsageError, match="one rank's share"):
        Pipeline(blocks(0), "1f1b", split=[1, 1]).load_state_dict(saved)


def test_each_replicas_share_goes_through_a_file():
    run_ranks(_shares_in_a_file, 2)


def test_a_declared_tie_between_factories_is_saved_under_both_keys():
    saved = Pipeline([first, linear], tied=[("0.layers.0.weight", "1.weight")]).full_state_dict()
    nn.Sequential(first(), linear()).load_state_dict(saved)
    assert torch.equal(saved["0.layers.0.weight"], saved["1.weight"])


def _misfits():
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


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    _misfits()
    run_ranks(_misfits, 2)  # The head is on the second, and the first must not go on with its own part.
