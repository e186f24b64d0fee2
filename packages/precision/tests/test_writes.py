"""What is written to an input that was cast, and to weights that a pipeline has taken over."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from stageloom.core import UsageError
from stageloom.core.testing import run_ranks
from stageloom.precision import MasterWeights, Policy, apply_policy


class Writing(nn.Linear):
    def forward(self, microbatch):
        microbatch["y"], microbatch["moved"] = microbatch["y"] * 3, microbatch.pop("old")
        microbatch["pair"][0].zero_()
        microbatch["list"].append(1)
        return super().forward(microbatch["x"])


def test_writes_to_inputs_that_were_cast_reach_the_callers():
    x, old, kept = (torch.full((2,), 1.001) for _ in range(3))
    microbatch = {"x": x, "y": torch.ones(2), "old": old, "pair": (torch.ones(2),), "list": [kept]}
    apply_policy(nn.Sequential(Writing(2, 2), nn.Linear(2, 2)), Policy(dtype="bf16"))(microbatch)
    assert microbatch["y"].tolist() == [3, 3]
    assert not microbatch["pair"][0].any()
    assert "old" not in microbatch
    assert list(map(id, (microbatch["x"], microbatch["moved"], *microbatch["list"]))) == list(
        map(id, (x, old, kept, 1))
    )


class Doubling(nn.Linear):
    breaks = False

    def forward(self, hidden, extra):
        hidden.mul_(2)
        if self.breaks:
            torch._dynamo.graph_break()
        extra["y"].add_(1)
        extra["new"] = extra.pop("old")
        extra["list"].append(1)
        return super().forward(hidden)


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.ae, self.inner = nn.Linear(2, 2), Doubling(2, 2)

    def forward(self, x, extra):
        hidden = self.ae(x)
        return self.inner(hidden, extra) + hidden * extra["y"]


@pytest.mark.parametrize("way", ["eager", "inference", "compiled", "graph break", "compiled forward"])
def test_writes_to_cast_arguments_are_those_of_the_plain_model(way):
    def run(model):
        extra = {"y": torch.ones(2), "old": torch.full((2,), 1.001), "list": [torch.full((2,), 1.001)]}
        with torch.inference_mode(way == "inference"):
            extra["others"] = (torch.full((2,), 1.001), (1, "a"), None)
            output = model(torch.ones(1, 2), extra)
        return extra, output, output.requires_grad and torch.autograd.grad(output.sum(), [*model.ae.parameters()])

    torch.manual_seed(0)
    torch.compiler.reset()
    plain = Reusing()
    model = apply_policy(copy.deepcopy(plain), Policy("bf16", keep_fp32="ae"))
    model.inner.breaks = way == "graph break"
    if way == "compiled forward":
        model.inner.forward = torch.compile(model.inner.forward, backend="aot_eager", fullgraph=True)
    elif way in ("compiled", "graph break"):
        model.compile(backend="aot_eager", fullgraph=way == "compiled")
    found, expected = run(model), run(plain)
    torch.testing.assert_close(found[1:], expected[1:], atol=0.03, rtol=0.03)
    torch.testing.assert_close(found[0]["y"], expected[0]["y"])
    assert found[0].keys() == expected[0].keys()
    assert torch.equal(found[0]["list"][0], expected[0]["list"][0])
    assert torch.equal(found[0]["others"][0], expected[0]["others"][0])
    assert found[0]["list"][1] == 1


def _early_masters():
    from stageloom.schedules import Pipeline

    def train(**options):
        torch.manual_seed(dist.get_rank())
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).bfloat16()
        optimizer = MasterWeights(torch.optim.SGD(model.parameters(), 0.1))
        pipe = Pipeline(model, "1f1b", kernels={}, **options)
        pipe.step([torch.ones(2, 4, dtype=torch.bfloat16)], lambda output, _: (output.sum(), 2))
        optimizer.step()
        return pipe.gather(model[0].weight.tolist())

    one, other = train(mesh=init_device_mesh("cpu", (2,), mesh_dim_names=("data",)))
    assert one == other
    with pytest.raises(UsageError, match="is trained on another rank"):
        train()


def test_masters_from_before_a_pipeline_follow_the_first_replica_and_revive_no_other_ranks_weights():
    pytest.importorskip("stageloom.schedules")
    run_ranks(_early_masters, 2)
