"""Under torch's own DDP, FSDP2 and tensor parallelism, on two ranks, against the model in one piece."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from packages.mup.tests.mup_samples import MLP, by_hand, inputs, on_meta, planned, scaled, settings, values
from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.mup import MuReadout, Scaling


def sharded(model, mesh):
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


def tensor_parallel(model, mesh):
    styles = {"fc1": ColwiseParallel(), "fc2": RowwiseParallel()}
    if type(model.readout) is nn.Linear:
        styles["readout"] = RowwiseParallel(input_layouts=Replicate())
    return parallelize_module(model, mesh, styles)


def replicated(model, _):
    return nn.parallel.DistributedDataParallel(model)


def trajectory(forward, groups):
    optimizer, logits = torch.optim.AdamW(groups, foreach=False), []
    for _ in range(3):
        logits.append(forward(inputs().double()))
        logits[-1].square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(logits).detach()


def by_the_paper(build):
    torch.manual_seed(0)
    weights = {name: tensor.double() for name, tensor in values(build(32)).items()}
    for name in ("fc2.bias", "readout.weight", "readout.bias"):
        weights[name] *= 2
    ratios = {name: 4 if name == "fc2.weight" else 1 for name in weights}
    groups = [
        {"params": weights[n].requires_grad_(), "lr": 0.05 / m, "weight_decay": 0.1 * m} for n, m in ratios.items()
    ]
    return trajectory(partial(by_hand, weights), groups)


def check_layouts():
    mesh = init_device_mesh("cpu", (2,))
    for build in (MLP, partial(MLP, readout=MuReadout)):
        expected = by_the_paper(build)
        for layout in (sharded, tensor_parallel, replicated):
            for applied_first in (True, False):
                model, first = planned(build)
                model = layout(first.apply(model.double()) if applied_first else model.double(), mesh)
                scaling = Scaling.from_models(model, on_meta(build, 8), on_meta(build, 16))
                assert scaling == first
                found = trajectory(
                    scaling.apply(model), scaling.param_groups(model, "adamw", lr=0.05, weight_decay=0.1)
                )
                assert_close(found, expected, msg=f"{layout.__name__}, applied first: {applied_first}")
    weights = values(scaled()[0])
    loaded, scaling = planned(MLP)
    loaded.load_state_dict(weights)
    with pytest.warns(UserWarning, match="taken as loaded"):
        scaling.apply(sharded(loaded, mesh))
    assert_close(loaded(inputs()), by_hand(weights, inputs()))


def check_plain_shards(path):
    shards, rates = MLP(16, 32), {"fc2.weight": 0.25}
    with pytest.warns(UserWarning, match="If one of them is a shard"):
        Scaling.from_base_shapes(shards, path)
    shards.fc2.weight.tensor_model_parallel = True
    with pytest.raises(UsageError, match="shard"):
        Scaling.from_base_shapes(shards, path)
    whole = {name: parameter.shape for name, parameter in on_meta(MLP, 32).named_parameters()}
    for scaling in (Scaling.from_base_shapes(shards, path, shapes=whole), planned(MLP)[1]):
        assert settings(shards, scaling.param_groups(shards, lr=1.0)) == dict.fromkeys(whole, 1) | rates


def check_vocabulary_parallel():
    rank, group = dist.get_rank(), dist.group.WORLD
    torch.manual_seed(0)
    weight, bias, hidden, factors = (torch.randn(size).requires_grad_() for size in ((6, 32), 6, (4, 32), (4, 6)))
    logits, rows = hidden @ weight.T / 2 + bias, slice(3 * rank, 3 * rank + 3)
    for_hidden, for_weight, for_bias = torch.autograd.grad((logits * factors).sum(), (hidden, weight, bias))
    for gather in (True, False):
        for shared in (False, True):
            options = {"shared": shared, "output_mult": 2, "group": group, "gather_output": gather}
            model, _ = scaled(lambda w, o=options: nn.Sequential(nn.Embedding(3, w), MuReadout(w, 6, **o)))
            assert all(parameter.tensor_model_parallel for parameter in model[1].parameters())
            readout = copy.deepcopy(model)[1]
            drawn = [torch.empty(3), torch.empty(3)]
            dist.all_gather(drawn, readout.bias.detach())
            assert not torch.equal(*drawn)
            own = model[0].weight if shared else readout.weight
            own.data, readout.bias.data = weight.data[rows], bias.data[rows]
            found, seen = readout(hidden, own if shared else None), slice(None) if gather else rows
            assert_close(found, logits[:, seen])
            gradients = torch.autograd.grad((found * factors[:, seen]).sum(), (hidden, own, readout.bias))
            assert_close(gradients, (for_hidden, for_weight[rows], for_bias[rows]))
    with pytest.raises(UsageError, match="pad the vocabulary"):
        MuReadout(8, 7, group=group)


def check_all(path):
    check_layouts()
    check_plain_shards(path)
    check_vocabulary_parallel()


def test_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELOOM_BACKEND", "cpu")
    planned(MLP)[1].save_base_shapes(tmp_path / "mlp.bsh")
    run_ranks(check_all, 2, tmp_path / "mlp.bsh", timeout=150)
