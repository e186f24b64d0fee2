import codecs
import json
import math
import random
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.testing import assert_close

from packages.mup.tests.mup_samples import MLP, Transformer, by_hand, inputs, on_meta, planned, scaled, settings, values
from stageloom.core import UsageError
from stageloom.mup import Depth, Initializers, MuReadout, Scaling, attention_scale, readout_multiplier

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Zoo(nn.Module):
    """Only planned, never run."""

    def __init__(self, width):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, width, 3), nn.Conv2d(width, width, 3)
        self.depthwise, self.decode = nn.Conv2d(width, width, 3, groups=width), nn.ConvTranspose2d(width, 3, 3)
        self.expand, self.lstm = nn.ConvTranspose1d(3, width, 3), nn.LSTM(7, width)
        self.positions = nn.Parameter(torch.zeros(1, 6, width))
        self.moe = nn.ModuleDict({"gate": nn.Linear(width, width // 4), "experts": nn.Module()})
        self.moe.experts.up = nn.Parameter(torch.zeros(width // 4, 5, width))
        self.moe.experts.down_bias = nn.Parameter(torch.zeros(width // 4, width))


class Attention(nn.Module):
    def __init__(self, width, own_rule=False):
        super().__init__()
        self.head_dim, self.mlp = width // 2, MLP(width)
        self.scaling = attention_scale(self.head_dim, 4) if own_rule else self.head_dim**-0.5


def test_any_widths_follow_the_paper():
    generator = random.Random(0)
    for _ in range(20):
        base, own = ([generator.randint(4, 40) for _ in range(2)] for _ in range(2))
        first, second = own[0] / base[0], own[1] / base[1]
        model = MLP(*own)
        before, scaling = values(model), Scaling.from_models(model, MLP(*base), MLP(41, 42))
        factors = {"fc2.bias": first**0.5, "readout.weight": second**0.5, "readout.bias": second**0.5}
        expected = {name: tensor * factors.get(name, 1) for name, tensor in before.items()}
        assert_close(scaling.apply(scaling.apply(model, rescale=True))(inputs()), by_hand(expected, inputs(), second))
        for kind, rates in (
            ("adam", [1, 1, 1 / first, 1, 1, 1]),
            ("sgd", [first, first, second / first, second, second, 1]),
        ):
            groups = scaling.param_groups(model, kind, lr=1.0, weight_decay=1.0)
            assert list(settings(model, groups).values()) == approx(rates)
            assert list(settings(model, groups, "weight_decay").values()) == approx([1 / rate for rate in rates])


@pytest.mark.parametrize("delta", [None, Transformer(16)])
def test_nothing_changes_at_the_base_width(delta):
    model, tokens = Transformer(8), torch.arange(6)[None]
    logits, scaling = model(tokens), Scaling.from_models(model, Transformer(8), delta)
    assert torch.equal(scaling.apply(model)(tokens), logits)
    (group,) = scaling.param_groups(model, lr=0.5, weight_decay=0.1, scale_eps=True)
    assert (group["lr"], group["weight_decay"], group["eps"]) == (0.5, 0.1, 1e-8)


def test_roles_of_other_layers():
    _, scaling = planned(Zoo)
    assert {name: scale.role for name, scale in scaling.parameters.items() if "bias" not in name} == {
        **dict.fromkeys(
            ["positions", "stem.weight", "depthwise.weight", "expand.weight", "lstm.weight_ih_l0"], "input"
        ),
        **dict.fromkeys(["conv.weight", "lstm.weight_hh_l0", "moe.experts.up"], "hidden"),
        "decode.weight": "readout",
        "moe.gate.weight": "router",
    }
    assert (scaling["moe.gate.bias"].role, scaling["moe.experts.down_bias"].role) == ("fixed", "vector")
    assert scaling.readouts == {"decode": 0.25, "moe.gate": 0.25}


def test_initial_values_are_the_base_models_but_for_hidden_matrices():
    (base, _), (model, scaling) = scaled(Zoo, 8), scaled(Zoo, 128)
    for name, parameter in model.named_parameters():
        if base.get_parameter(name).numel() >= 32 and parameter.any():
            ratio = (parameter.abs().max() / base.get_parameter(name).abs().max()).item()
            assert ratio == approx(0.25 if scaling[name].role == "hidden" else 1, 0.15), name


def test_overriding_roles_and_naming_readouts():
    model, scaling = planned(MLP, roles={"readout": "hidden", "fc1.*": "fixed"}, init="constant", output_mult=3)
    scaling.apply(model, rescale=True)
    assert (readout_multiplier(model.readout), scaling["readout.weight"].init_scale) == (1, 0.5)
    assert list(settings(model, scaling.param_groups(model, "sgd", lr=1.0)).values()) == [1, 1, 1, 4, 0.25, 1]

    class Borrower(nn.Module):
        def forward(self, input_, weight):
            return input_ @ weight.T

    for readouts in (["head"], {"head": "embed.weight"}):
        build = lambda width: nn.ModuleDict({"embed": nn.Embedding(3, width), "head": Borrower()})  # noqa: E731
        model, _ = scaled(build, readouts=readouts, output_mult=3)
        weight = model.embed.weight
        assert_close(model.head(weight=weight, input_=weight), 0.75 * weight @ weight.T)
        assert_close(model.head(weight, weight=weight), 0.75 * weight @ weight.T)
    with pytest.raises(UsageError, match="no readout"):
        planned(build)


@pytest.mark.parametrize("own_rule", [False, True])
def test_attention_scales_with_one_over_the_head_size(own_rule, tmp_path):
    model, scaling = scaled(partial(Attention, own_rule=own_rule))
    assert scaling.apply(model).scaling == approx(2 / 16)
    scaling.save_base_shapes(tmp_path / "a.bsh")
    model = Attention(32)
    assert Scaling.from_base_shapes(model, tmp_path / "a.bsh", base_head_dim=4).apply(model).scaling == approx(2 / 16)


@pytest.mark.parametrize("alpha", [0.5, 1.0])
def test_depth(alpha):
    model = Transformer(32, 8)
    depth = Depth("blocks", ["proj", "down"], alpha=alpha)
    scaling = Scaling.from_models(model, Transformer(8, 2), Transformer(16, 2), depth=depth)
    down, hidden = scaling.apply(scaling.apply(model)).blocks[7].down, torch.randn(128)
    assert_close(down(hidden), (down.weight @ hidden + down.bias) * 4**-alpha)
    groups = scaling.param_groups(model, lr=1.0, weight_decay=1.0, eps=1.0, scale_eps=True)
    found = [settings(model, groups, key) for key in ("lr", "weight_decay", "eps")]
    for name, expected in {
        "blocks.7.up.weight": [4 ** (alpha - 2), 4, 4 ** (-1 - alpha)],
        "blocks.7.ln1.weight": [4 ** (alpha - 1), 1, 4 ** (-1 - alpha)],
        **{name: [1, 1, 0.25] for name in ("tok.weight", "ln_f.bias", "readout.weight")},
    }.items():
        assert [each[name] for each in found] == approx(expected), name
    assert settings(model, scaling.param_groups(model, "sgd", lr=1.0))["blocks.7.up.weight"] == 4 ** (2 * alpha - 1)


@pytest.mark.parametrize("adjust", [None, "match_rms_adamw"])
def test_muons_updates_have_the_spectral_norm_that_mup_wants(adjust):
    norms = []
    for widths in ((8, 8), (32, 32), (32, 8), (8, 32)):
        model = MLP(*widths)
        scaling = Scaling.from_models(model, MLP(8), MLP(16))
        groups = scaling.param_groups(model, "muon", lr=0.1, weight_decay=0.0, adjust_lr_fn=adjust)
        rest = scaling.param_groups(model, "adamw", lr=0.1, exclude=groups)
        assert (list(settings(model, groups)), len(settings(model, rest))) == (["fc2.weight"], 5)
        weight = nn.init.zeros_(model.fc2.weight)
        weight.grad = torch.ones_like(weight)
        torch.optim.Muon(groups).step()
        norms.append(torch.linalg.matrix_norm(weight, 2).item() / math.sqrt(widths[1] / widths[0]))
    assert norms == approx([norms[0]] * 4, 0.05)


def test_the_users_own_groups():
    model, scaling = scaled()
    own = [{"params": model.fc2.parameters(), "lr": 2.0, "tag": 1}, {"params": model.fc1.weight, "weight_decay": 0}]
    groups = scaling.param_groups(model, lr=1.0, weight_decay=0.1, params=own, scale_weight_decay=False)
    found = [(group["lr"], group["weight_decay"], group.get("tag")) for group in groups]
    assert found == [(0.5, 0.1, 1), (2, 0.1, 1), (1, 0, None)]
    with pytest.raises(UsageError, match="scaled already"):
        scaling.param_groups(model, lr=1.0, params=groups)


@pytest.mark.parametrize(
    "name", ["normal_", "trunc_normal_", "xavier_normal_", "xavier_uniform_", "kaiming_normal_", "kaiming_uniform_"]
)
def test_initializers_draw_as_torchs_do_at_the_base_shape(name):
    model = Zoo(128)
    scaling = Scaling.from_models(model, base := Zoo(32), Zoo(64))
    for path, factor in (("stem.weight", 1), ("conv.weight", 0.5), ("decode.weight", 1)):
        drawn = getattr(Initializers(scaling, model), name)(model.get_parameter(path)).detach().clone()
        assert drawn.std().item() == approx(factor * getattr(nn.init, name)(base.get_parameter(path)).std().item(), 0.1)
        assert torch.equal(scaling.apply(model).get_parameter(path), drawn)


def test_a_readout_alone():
    readout = MuReadout(8, 3, output_mult=2)
    with pytest.warns(UserWarning, match="no Scaling") as caught:
        logits = [readout(torch.ones(8)) for _ in range(2)]
    assert len(caught) == 1
    assert_close(logits[1], 2 * readout.weight.sum(1) + readout.bias)
    assert not scaled(partial(MLP, readout=partial(MuReadout, zero_init=True)))[0](inputs()).any()


def test_the_table_and_the_stored_form():
    model = Transformer(32, 4)
    scaling = Scaling.from_models(model, Transformer(8, 2), Transformer(16), depth=Depth("blocks", "down"))
    rows = [line.split() for line in str(scaling).splitlines()]
    assert ["blocks.*.up.weight", "hidden", "128x32", "32x8", "1", "0.25", "4"] in rows
    assert ["readout.weight", "readout", "11x32", "-x8", "2", "1", "1"] in rows
    assert ["blocks.*.down", "output", "0.5"] in rows
    stored = json.loads(json.dumps(scaling.to_dict()))
    assert stored == scaling.to_dict()
    assert Scaling.from_dict(stored) == scaling != planned(Transformer)[1]
    for damaged, message in (({"version": 2}, "version 2"), ({"inputs": {"readout": "x"}}, "damaged")):
        with pytest.raises(UsageError, match=message):
            Scaling.from_dict(stored | damaged)


def test_base_shapes_files(tmp_path):
    model, scaling = planned(partial(Transformer, tied=True))
    scaling.save_base_shapes(path := tmp_path / "a.bsh")
    text = path.read_text()
    assert "pos.weight:\n- null\n- 8\ntok.weight:\n- null\n- 8\n" in text
    for data in (
        codecs.BOM_UTF8 + text.replace("\n", "\r\n\r\n").encode(),
        text.replace("null", "None").encode("utf-16"),
        text.replace("tok.weight", "readout.weight").encode(),
    ):
        path.write_bytes(data)
        assert Scaling.from_base_shapes(model, path) == scaling
    for wrong, message in (
        ("", "not a base-shapes file"),
        ("a: [0]", "line 1: a has '0'"),
        ("a: [1]\na: [1]", "second time"),
        ("a: " + "[" * 50 + "]" * 50, "nested"),
        ("a: !!python/object/apply:os.getcwd []", "lacks the model's"),
        (text + "more: [8]", "the model lacks more"),
    ):
        path.write_text(wrong)
        with pytest.raises(UsageError, match=message):
            Scaling.from_base_shapes(model, path)
    assert Scaling.from_base_shapes(model, path, partial=True) == scaling


MISTAKES = {
    "does not know extra.weight": lambda m, s: s.apply(m.add_module("extra", nn.Linear(2, 2)) or m),
    "does not know more.weight": lambda m, s: s.param_groups(m.add_module("more", nn.Linear(2, 2)) or m, lr=1),
    "a Scaling for each width": lambda m, s: s.apply(MLP(16)),
    "pass them as params=": lambda m, s: s.param_groups(m.parameters(), lr=1),
    "optimizer must be one of": lambda m, s: s.param_groups(m, "lion", lr=1),
    "no rule for RMSprop": lambda m, s: s.attach(torch.optim.RMSprop(m.parameters()), m),
    "fc1.weight is not one": lambda m, s: s.attach(torch.optim.Muon([m.fc1.weight]), m),
    "unless its mean is 0": lambda m, s: Initializers(s, m).uniform_(m.fc2.weight),
    "by position": lambda m, s: m.readout(input=torch.ones(32)),
    "have the same shapes": lambda m, s: Scaling.from_models(m, MLP(8), MLP(8)),
    "unless depth= says": lambda m, s: Scaling.from_models(Transformer(32, 2), Transformer(8)),
    "matches nothing": lambda m, s: planned(MLP, roles={"fc3": "hidden"}),
    "choose from fixed": lambda m, s: planned(MLP, roles={"fc2": "matrix"}),
    "cannot be a readout": lambda m, s: planned(Transformer, roles={"tok": "readout"}),
    "a layer's modules are ln1": lambda m, s: planned(Transformer, depth=Depth("blocks", "mlp")),
    r"grows along axes \[0, 1, 2\]": lambda m, s: planned(lambda w: on_meta(nn.Bilinear, w, w, w)),
    "does not exist": lambda m, s: Scaling.from_base_shapes(m, "absent.bsh"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(UsageError, match=message):
        MISTAKES[message](*scaled())


def test_a_width_that_the_delta_model_forgot():
    with pytest.warns(UserWarning, match="change it in the delta model too"):
        Scaling.from_models(MLP(32), MLP(8), MLP(8, 16))
