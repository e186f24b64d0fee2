"""A user's own model, from `model.function`."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.model_samples import assert_near, token_loss
from stageloom.core import UsageError
from stageloom.precision import Policy
from stageloom.trainer._data.tokens.tokenizer import ByteTokenizer
from stageloom.trainer._export.save import save_weights
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._workflows.export import export

EXAMPLE = Path(__file__).parents[3] / "examples/own_model.py"
BATCH = samples.microbatch(((3, 6), (5,)), vocabulary=256)
SOURCE = """
import torch
from torch import nn

class Embed(nn.Embedding):
    def forward(self, microbatch):
        return {"hidden": super().forward(microbatch["input_ids"])}

class Head(nn.Linear):
    def forward(self, value):
        return super().forward(value["hidden"].tanh())

def tied(vocabulary):
    with torch.device("meta"):
        blocks = nn.Sequential(Embed(vocabulary, 4), Head(4, vocabulary))
    blocks[1].weight = blocks[0].weight
    return blocks

def narrow():
    return [nn.Embedding(256, 4), nn.Linear(4, 100)]

def few():
    return [nn.Embedding(100, 4), nn.Linear(4, 256)]

def frozen():
    return nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 256)).requires_grad_(False)

def whole():
    return nn.Linear(4, 4)

def sized(vocabulary, intermediate_size=5, **others):
    return [nn.Embedding(vocabulary, intermediate_size), nn.Linear(intermediate_size, others["hidden_size"])]

def needy(width):
    pass

def short():
    return [nn.Embedding(256, 4), nn.Sequential(nn.Linear(4, 255))]

def broken():
    return 1 / 0
"""


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_the_example_keeps_packed_documents_apart():
    model = samples.built(None, function=f"{EXAMPLE}:blocks", hidden_size=6, num_hidden_layers=2)
    torch.manual_seed(0)
    plain = nn.ModuleList(runpy.run_path(str(EXAMPLE))["blocks"](256, 6, 2)).double()
    logits = [
        plain[4](plain[3](plain[2](plain[1](plain[0](document[None]), {}), {})))[0]
        for document in samples.documents(BATCH)
    ]
    (samples.separate_loss(logits, BATCH) / BATCH["tokens"]).backward()
    with samples.pipeline(model, Policy(torch.float64)) as pipe:
        pipe.step([BATCH], token_loss)
        samples.assert_same_gradients(pipe, plain, 1e-12)
        assert_near(torch.cat(model.run_documents(samples.documents(BATCH))[0]), torch.cat(logits), 1e-12)


@pytest.mark.parametrize("function", ["mine.py:tied", "mine:tied"])
def test_blocks_on_the_meta_device_that_give_their_own_logits(function, tmp_path):
    model = samples.built(None, function=function)
    with samples.pipeline(model) as pipe:
        pipe.step([BATCH], token_loss)
        save_weights(pipe, model, ByteTokenizer(), tmp_path / "run")
        export(tmp_path / "run", tmp_path / "out", ExportOptions())
        plain = sys.modules["mine"].tied(256).to_empty(device="cpu")
        plain[1].weight = plain[0].weight
        plain.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
        nn.functional.cross_entropy(plain(BATCH).mT, BATCH["labels"]).backward()
        samples.assert_same_gradients(pipe, plain, 1e-5)
        assert_near(samples.outputs(pipe, {"input_ids": BATCH["input_ids"]}), plain(BATCH)[:, -1], 1e-6)


def test_a_reward_model_swaps_the_last_linear_layer_for_an_fp32_score():
    model = samples.built(None, "orm", function=f"{EXAMPLE}:blocks", hidden_size=6, num_hidden_layers=1)
    batch = samples.microbatch(((4,), (2,)), vocabulary=256)
    expected = torch.stack(model.run_documents(samples.documents(batch))[0])
    with samples.pipeline(model, Policy("bf16")) as pipe:
        assert_near(samples.outputs(pipe, batch), expected, 0.05)
    assert [parameter.dtype for parameter in model.module.parameters()][-2:] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("mine.py", "must be FILE.py:FUNCTION"),
        ("absent.py:blocks", "not a file"),
        ("absent:blocks", "No module named 'absent'"),
        ("mine.py:absent", "has no function or class called absent"),
        ("mine.py:narrow", "100 logits for a vocabulary of 256"),
        ("mine.py:few", "embeds 100 tokens of a vocabulary of 256"),
        ("mine.py:frozen", "nothing to train"),
        ("mine.py:whole", "must return a list"),
        ("mine.py:needy", "parameter width, which needs a default.*vocabulary, sequence_length, num_hidden"),
        ("mine.py:broken", r"mine\.py, line \d+: ZeroDivisionError"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(UsageError, match=message):
        samples.built(None, function=function)


def test_a_null_key_leaves_the_functions_default():
    for size, expected in ((None, 5), (7, 7)):
        model = samples.built(None, function="mine.py:sized", hidden_size=300, intermediate_size=size)
        assert model.module[1].weight.shape == (300, expected)


def test_too_few_logits_from_a_block_that_is_not_a_linear_layer():
    model = samples.built(None, function="mine.py:short")
    with pytest.raises(UsageError, match="gives 255 logits for a vocabulary of 256"):
        model.blocks[1](model.blocks[0](BATCH), BATCH)
