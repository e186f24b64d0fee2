"""Against values that microsoft/mup and NeMo gave. STAGELOOM_GOLDEN names the folder with mup.json and mlp.bsh."""

import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn

from packages.mup.tests.mup_samples import MLP, Transformer, planned, scaled, settings, values
from stageloom.mup import Initializers, MuReadout, Scaling, readout_multiplier

FOLDER = Path(os.environ.get("STAGELOOM_GOLDEN", "absent"))
pytestmark = pytest.mark.skipif(not (FOLDER / "mup.json").exists(), reason="STAGELOOM_GOLDEN has no mup.json")
MODELS = {
    "mlp": (MLP, 32),
    "mlp_uneven": (lambda width: MLP(width, min(width, 16)), 32),
    "mlp_at_base": (MLP, 8),
    "transformer": (Transformer, 32),
    "transformer_tied": (partial(Transformer, tied=True), 32),
}
INITS = {
    "normal_std_1": lambda init, tensor: init.normal_(tensor),
    "xavier_normal": lambda init, tensor: init.xavier_normal_(tensor),
    "kaiming_normal_fan_in": lambda init, tensor: init.kaiming_normal_(tensor),
    "kaiming_normal_fan_out": lambda init, tensor: init.kaiming_normal_(tensor, mode="fan_out"),
}


@pytest.fixture(scope="module")
def golden():
    return json.loads((FOLDER / "mup.json").read_text())


@pytest.mark.parametrize("case", MODELS)
def test_multipliers(golden, case):
    expected = golden["models"][case]
    model, scaling = planned(*MODELS[case])
    before = values(model.double())
    scaling.apply(model, rescale=True)
    assert readout_multiplier(model.readout) == expected["readout_multiplier"]
    assert list(scaling.parameters) == list(expected["parameters"])
    for name, entry in expected["parameters"].items():
        assert list(scaling[name].base_shape) == entry["base_shape"]
        # microsoft/mup rescales a tied embedding, which the file marks as its bug.
        factor = 1 if (case, name) == ("transformer_tied", "tok.weight") else entry["rescale_factor"]
        torch.testing.assert_close(model.get_parameter(name).data, before[name] * factor, rtol=1e-14, atol=0)
        for key in ("MuAdam", "MuAdamW", "MuSGD", "nemo_MuAdam", "nemo_MuAdamW", "nemo_MuSGD"):
            kind = key.rpartition("Mu")[2]
            groups = scaling.param_groups(
                model, kind, lr=0.01, weight_decay=0.1, scale_weight_decay="nemo_MuAdam" not in key
            )
            groups = getattr(torch.optim, kind)(groups).param_groups
            assert {option: settings(model, groups, option)[name] for option in entry[key]} == approx(entry[key], 1e-14)
        for key, std in entry.get("init_std", {}).items():
            torch.manual_seed(0)
            drawn = INITS[key](Initializers(scaling, model), model.get_parameter(name)).detach().clone()
            torch.manual_seed(0)
            torch.testing.assert_close(drawn, torch.empty_like(drawn).normal_(0, std), rtol=1e-12, atol=0)
            model.get_parameter(name).data.copy_(before[name] * factor)


@pytest.mark.parametrize(
    ("key", "readout"),
    [
        ("mup_logits", nn.Linear),
        ("mup_logits", MuReadout),
        ("mup_logits_output_mult_2", partial(MuReadout, output_mult=2)),
        ("nemo_logits", MuReadout),
    ],
)
def test_logits(golden, key, readout):
    case = {name: torch.tensor(value) for name, value in golden["readout_forward"].items()}
    model, _ = scaled(partial(MLP, readout=readout))
    model.readout.load_state_dict({"weight": case["weight"], "bias": case["bias"]})
    assert torch.equal(model.readout(case["x"]), case[key])


def test_logits_without_a_scaling(golden):
    case = {name: torch.tensor(value) for name, value in golden["readout_forward"].items()}
    readout = MuReadout(32, 3, shared=True)
    readout.load_state_dict({"bias": case["bias"]})
    with pytest.warns(UserWarning, match="no Scaling"):
        assert torch.equal(readout(case["x"], case["weight"]), case["nemo_logits_without_infshape"])


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_trajectory(golden, kind):
    case, model = golden["trajectory"], MLP(32).double()
    scaling = Scaling.from_base_shapes(model, FOLDER / "mlp.bsh")
    scaling.apply(model, rescale=True)
    for k, parameter in enumerate(model.parameters()):
        parameter.data.view(-1).copy_(0.25 * torch.sin(0.7 * torch.arange(parameter.numel()).double() + k))
    optimizer = getattr(torch.optim, kind)(scaling.param_groups(model, kind, lr=0.01, weight_decay=0.1))
    x, losses = torch.tensor(case["x"]).double(), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), torch.tensor(case["labels"]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == approx(case[f"Mu{kind}"]["loss_before_each_step"], 1e-12)
    assert model(x).tolist() == [approx(row, 1e-12) for row in case[f"Mu{kind}"]["logits_after_4_steps"]]


def test_the_file_is_written_as_microsoft_mup_writes_it(tmp_path):
    planned(MLP)[1].save_base_shapes(tmp_path / "ours.bsh")
    ours, theirs = (path.read_text().splitlines() for path in (tmp_path / "ours.bsh", FOLDER / "mlp.bsh"))
    assert ours[3:] == [line for line in theirs if not line.startswith("#")]
