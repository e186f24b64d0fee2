"""What loses microsoft/mup's attributes, or silently changes its rules. The width ratio is 4 throughout."""

import copy
import io
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.testing import assert_close

from packages.mup.tests.mup_samples import MLP, Transformer, by_hand, inputs, on_meta, planned, scaled, settings, values
from stageloom.core import UsageError
from stageloom.mup import MuReadout, Scaling

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
RATES = {"fc1.weight": 1, "fc1.bias": 1, "fc2.weight": 0.25, "fc2.bias": 1, "readout.weight": 1, "readout.bias": 1}
LOADED = "taken as loaded"


@pytest.fixture(params=[nn.Linear, MuReadout])
def build(request):
    return partial(MLP, readout=request.param)


def assert_mup(model, weights):
    assert_close(model(inputs()), by_hand(weights, inputs()))


def test_deepcopy_and_an_averaged_model(build):
    model, scaling = scaled(build)
    weights = values(model)
    for twin in (copy.deepcopy(model), torch.optim.swa_utils.AveragedModel(model)):
        assert_mup(twin, weights)
        assert_mup(scaling.apply(twin), weights)
        assert list(settings(twin, scaling.param_groups(twin, lr=1.0)).values()) == list(RATES.values())


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_round_trip(build, assign):
    weights = values(scaled(build)[0])
    model, scaling = planned(build)
    assert list(weights) == list(model.state_dict())
    scaling.apply(model).load_state_dict(weights, assign=assign)
    assert_mup(scaling.apply(model), weights)
    assert settings(model, scaling.param_groups(model, lr=1.0)) == RATES


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("width", [4, 9, 32])
@pytest.mark.parametrize("steps", [0, 3])
def test_loading_and_then_applying(build, assign, width, steps):
    trained, scaling = scaled(lambda width: build(width, 64 * width), width)
    optimizer = torch.optim.AdamW(scaling.param_groups(trained, lr=1e-3))
    for _ in range(steps):
        trained(inputs()).square().sum().backward()
        optimizer.step()
    model, scaling = planned(lambda width: build(width, 64 * width), width)
    model.load_state_dict(values(trained), assign=assign)
    with pytest.warns(UserWarning, match=LOADED):
        scaling.apply(model)
    assert_close(values(model), values(trained), rtol=0, atol=0)
    assert torch.equal(model(inputs()), trained(inputs()))


def test_saving_the_whole_module_or_its_parameters(build):
    model, _ = scaled(build)
    for what, safely in ((model, False), (dict(model.named_parameters()), True)):
        torch.save(what, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=safely)
        assert_mup(model if safely else loaded, loaded if safely else values(model))


@pytest.mark.parametrize("applied_first", [True, False])
def test_the_meta_device_and_to_empty(build, applied_first):
    model, scaling = planned(partial(on_meta, build))
    (scaling.apply(model) if applied_first else model).to_empty(device="cpu")
    torch.manual_seed(0)
    for module in model.children():
        module.reset_parameters()
    expected = values(scaled(build)[0])
    assert_mup(model if applied_first else scaling.apply(model), expected)
    assert_mup(scaling.apply(model), expected)


def test_a_weight_that_was_sharded_by_hand(tmp_path):
    planned(MLP)[1].save_base_shapes(path := tmp_path / "mlp.bsh")
    model = MLP(32)
    model.fc2.weight = nn.Parameter(model.fc2.weight[:, :16].clone())
    with pytest.raises(UsageError, match=r"fc2\.weight looks like one rank's shard"):
        Scaling.from_base_shapes(model, path)
    scaling = Scaling.from_base_shapes(model, path, shapes={"fc2.weight": (32, 32)})
    assert scaling == planned(MLP)[1]
    assert settings(model, scaling.param_groups(model, lr=1.0)) == RATES


@pytest.mark.parametrize("compiled_first", [False, True])
def test_compiling(build, compiled_first):
    torch.manual_seed(0)
    model = torch.compile(build(32) if compiled_first else scaled(build)[0], backend="aot_eager", fullgraph=True)
    scaling = Scaling.from_models(model, on_meta(build, 8), on_meta(build, 16))
    assert_mup(scaling.apply(model), values(scaled(build)[0]))
    assert list(settings(model, scaling.param_groups(model, lr=1.0)).values()) == list(RATES.values())


def test_export_functional_call_and_script(build):
    model, _ = scaled(build)
    assert_mup(torch.export.export(model, (inputs(),)).module(), values(model))
    assert_mup(torch.jit.script(model), values(model))
    others = {name: 2 * tensor for name, tensor in values(model).items()}
    assert_mup(lambda x: torch.func.functional_call(model, others, x), others)


def test_casting(build):
    model, _ = scaled(build)
    expected = by_hand(values(model), inputs())
    assert_close(model.bfloat16()(inputs().bfloat16()).float(), expected, rtol=0, atol=0.01)


SCHEDULES = {
    "lambda": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 0.9**step),
    "one cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, max_lr=0.1, total_steps=9),
    "cyclic": lambda optimizer: schedulers.CyclicLR(optimizer, 0.001, 0.1, step_size_up=2),
    "cosine with a floor": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 5, eta_min=0.004),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("names", [list(RATES), ["fc2.weight"]], ids=["all", "only hidden"])
@pytest.mark.parametrize("from_groups", [False, True])
def test_schedules_keep_the_ratios(schedule, names, from_groups):
    model, scaling = scaled()
    params = [model.get_parameter(name) for name in names]
    given = scaling.param_groups(model, lr=0.01, params=params) if from_groups else params
    optimizer, plain = scaling.attach(torch.optim.AdamW(given, lr=0.01), model), torch.optim.AdamW(params, lr=0.01)
    both = schedule(optimizer), schedule(plain)
    for step in range(7):
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.step(), plain.step()
        expected = {name: plain.param_groups[0]["lr"] * RATES[name] for name in names}
        assert settings(model, optimizer.param_groups) == approx(expected)
        for scheduler in both:
            scheduler.step()


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_that_flattens_unattached_groups_is_noticed(name):
    model, scaling = scaled()
    apart = [
        scaling.param_groups(model, lr=lr, params=part.parameters()) for lr, part in ((1, model.fc1), (0.01, model.fc2))
    ]
    optimizer = torch.optim.AdamW([*apart[0], *apart[1]])
    scheduler = SCHEDULES[name](optimizer)
    with nullcontext() if name == "lambda" else pytest.raises(UsageError, match="left muP's ratios"):
        optimizer.step(), scheduler.step(), optimizer.step()


@pytest.mark.parametrize("attached", [False, True])
def test_separate_calls_at_one_rate_each_follow_their_own_schedule(attached):
    model, scaling = scaled()
    calls = [scaling.param_groups(model, lr=0.01, params=part.parameters()) for part in (model.fc1, model.fc2)]
    optimizer = torch.optim.AdamW([*calls[0], *calls[1]])
    optimizer = scaling.attach(optimizer, model) if attached else optimizer
    schedulers.LambdaLR(optimizer, [lambda _: 1, lambda _: 0.1, lambda _: 0.1])
    optimizer.step()
    expected = {"fc1.weight": 0.01, "fc1.bias": 0.01, "fc2.weight": 0.00025, "fc2.bias": 0.001}
    assert settings(model, optimizer.param_groups) == approx(expected)


def test_one_bound_on_separate_calls_that_each_have_one_scale():
    model, scaling = scaled()

    def step(attach):
        calls = [scaling.param_groups(model, lr=0.01, params=[part.weight]) for part in (model.fc1, model.fc2)]
        optimizer = attach(torch.optim.AdamW([*calls[0], *calls[1]]))
        schedulers.OneCycleLR(optimizer, max_lr=0.5, total_steps=10)
        optimizer.step()
        return settings(model, optimizer.param_groups)

    assert step(lambda each: scaling.attach(each, model)) == approx({"fc1.weight": 0.02, "fc2.weight": 0.005})
    with pytest.raises(UsageError, match="left muP's ratios"):
        step(lambda each: each)


def test_a_call_without_an_unscaled_group_adds_none_to_what_was_stored():
    model, scaling = scaled()

    def attached():
        calls = [scaling.param_groups(model, lr=0.01, params=[part.weight]) for part in (model.fc1, model.fc2)]
        return scaling.attach(torch.optim.AdamW([*calls[0], *calls[1]]), model)

    optimizer = attached()
    usual = optimizer.defaults | {"mup_source": "0 at 0.01"}  # As release 0.1.0 wrote them.
    groups = [usual | {"params": [at], "lr": 0.004, "mup_lr_scale": scale} for at, scale in enumerate((1.0, 0.25))]
    optimizer.load_state_dict({"state": {}, "param_groups": groups})
    optimizer.step()
    assert settings(model, optimizer.param_groups) == approx({"fc1.weight": 0.004, "fc2.weight": 0.001})
    schedulers.LambdaLR(optimizer := attached(), [lambda _: 1, lambda _: 0.1])
    with pytest.raises(UsageError, match="Make all groups in one call"):
        optimizer.step()


def test_a_plateau_schedule_runs_to_its_end_unattached():
    model, scaling = planned(MLP, 128)
    optimizer = torch.optim.AdamW(scaling.param_groups(model, lr=1e-3))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(10):
        optimizer.step(), scheduler.step(1.0)
    assert max(group["lr"] for group in optimizer.param_groups) < 2e-8


def test_a_tensor_as_the_rate():
    model, scaling = scaled()
    rate = torch.tensor(1.0)
    optimizer = scaling.attach(torch.optim.AdamW(model.parameters(), lr=rate), model)
    optimizer.step()
    assert settings(model, scaling.param_groups(model, lr=rate)) == settings(model, optimizer.param_groups) == RATES
    assert rate == 1


def test_the_default_decay_is_torchs():
    model, scaling = scaled()
    for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Muon):
        usual = kind([model.fc2.weight]).defaults
        (group,) = scaling.param_groups(model, kind.__name__, lr=1.0, params=[model.fc2.weight])
        assert group["weight_decay"] * group["lr"] == usual["weight_decay"]


def test_no_rate_named_parameters_and_a_path(tmp_path):
    model, scaling = scaled()
    with pytest.raises(UsageError, match="pass lr="):
        scaling.param_groups(model)
    for groups in (
        scaling.attach(torch.optim.AdamW(model.named_parameters()), model).param_groups,
        torch.optim.AdamW(scaling.param_groups(model, lr=1e-3, params=model.named_parameters())).param_groups,
    ):
        named = {name: group["lr"] for group in groups for name in group["param_names"]}
        assert named == settings(model, groups) == {name: 1e-3 * ratio for name, ratio in RATES.items()}
    scaling.save_base_shapes(tmp_path / "mlp.bsh")
    assert Scaling.from_base_shapes(model, tmp_path / "mlp.bsh") == scaling


def test_adding_a_group():
    model, scaling = scaled()
    optimizer = scaling.attach(torch.optim.AdamW([*model.fc1.parameters()], lr=1.0), model)
    optimizer.add_param_group({"params": model.fc2.parameters()})
    optimizer.add_param_group({"params": model.readout.parameters(), "lr": 3.0})
    optimizer.step()
    assert settings(model, optimizer.param_groups) == RATES | {"readout.weight": 3, "readout.bias": 3}
    with pytest.raises(UsageError, match="not the model's"):
        optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})


def test_a_shared_readout_with_its_default_bias():
    def build(width):
        embedding = nn.Embedding(11, width)
        return nn.Sequential(embedding, MuReadout(width, 11, shared=embedding))

    model, scaling = planned(build)
    embedding, readout = scaling.apply(model, rescale=True)
    expected = embedding.weight[:2] @ embedding.weight.T / 4 + readout.bias
    assert_close(readout(embedding(torch.arange(2))), expected)


def test_a_tied_embedding_keeps_its_scale():
    model, scaling = planned(partial(Transformer, tied=True))
    before, hidden = model.tok.weight.detach().clone(), torch.randn(32)
    scaling.apply(model)
    assert torch.equal(model.tok.weight, before)
    assert_close(model.readout(hidden), before @ hidden / 4)


@pytest.mark.parametrize("experts", [lambda width: 3, lambda width: width // 2], ids=["fixed", "growing"])
def test_stacked_experts(experts):
    def build(width):
        model = MLP(width)
        model.stack = nn.Parameter(torch.zeros(experts(width), 2 * width, width))
        return model

    model, scaling = scaled(build)
    assert [settings(model, scaling.param_groups(model, kind, lr=1.0))["stack"] for kind in ("sgd", "adam")] == [
        1,
        0.25,
    ]


def test_the_module_prefix_is_removed_whole():
    def build(width):
        model = nn.Sequential(OrderedDict(encoder=nn.Module(), module=MLP(width)))
        model.encoder.scale = nn.Parameter(torch.ones(width))
        return model

    wrapped = nn.Sequential(OrderedDict(module=build(32)))
    scaling = Scaling.from_models(wrapped, build(8), build(16))
    assert list(scaling.parameters) == ["encoder.scale", *(f"module.{name}" for name in RATES)]
    weights = values(scaling.apply(wrapped).module.module)
    assert_mup(wrapped.module.module, weights)


def test_a_base_of_another_rank():
    base = MLP(8)
    base.fc1.weight = nn.Parameter(torch.zeros(8, 5, 1))
    with pytest.raises(UsageError, match=r"fc1\.weight has 2 axes in the model and 3 in the base model"):
        Scaling.from_models(MLP(32), base, MLP(16))


def test_a_scripted_readout_is_refused():
    def build(width):
        return nn.Sequential(nn.Linear(3, width), torch.jit.script(nn.Linear(width, 2)))

    with pytest.raises(UsageError, match="1 is scripted"):
        Scaling.from_models(model := build(16), build(4), build(8), readouts=["1"]).apply(model)
