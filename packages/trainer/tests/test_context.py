"""Rows that are split among context ranks, against the unsplit model and against one process."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from packages.models.tests.tiny import tiny_config
from stageloom.core import UsageError
from stageloom.models._rows.packing import context_problem
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.trainer import prepare_job

from .model_samples import pretrained

EXAMPLES = Path(__file__).parents[3] / "examples"
PAIRS, CHAT = (
    [f"data.path={EXAMPLES / 'data' / name}.jsonl", "data.sequence_length=301"] for name in ("pairs", "chat")
)
SMALL = ["parallel.pipeline=1", "pipeline.schedule=zb-h1", "train.global_batch=3", "model.num_hidden_layers=1"]
SPLIT = [*SMALL, "parallel.context=2"]
OWN = """
from torch import nn
from stageloom.schedules import join_tokens, split_tokens

class Mixer(nn.Linear):
    def forward(self, hidden, batch):
        return super().forward(hidden + split_tokens(join_tokens(hidden, batch["input_ids"].shape[1]).cumsum(1)))

class Unaware(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden + 0.1 * hidden.cumsum(1))

def aware(vocabulary, kind=Mixer):
    return [nn.Embedding(vocabulary, 8), kind(8, 8), nn.Linear(8, vocabulary, bias=False)]

def unaware(vocabulary):
    return aware(vocabulary, Unaware)
"""


def test_split_rows_have_the_unsplit_gradients(on_ranks, tmp_path):
    # Its tables change at 16 tokens, which no rank's own tokens reach.
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pretrained("mistral", tmp_path / "mistral", max_position_embeddings=16, rope_parameters=rope)
    (tmp_path / "own.py").write_text(OWN)
    cases = {
        "ahead": ["data.sequence_length=17", "objective.mtp_depth=2", "model.num_key_value_heads=1"],
        "chat": [*CHAT, "objective.kind=sft", "objective.reduction=microbatch", "pipeline.recompute=full"],
        "dpo": [*PAIRS, "objective.kind=dpo", "objective.sft_weight=0.3"],
        "reward": [*PAIRS, "objective.kind=orm"],
        "window": ["model.name=mistral", "data.tokenizer=bytes", "data.sequence_length=21"],
        "own": ["model.function=own.py:aware"],
        "refused": ["model.function=own.py:unaware"],
    }
    outcomes = on_ranks("check", 2, {name: [*SPLIT, *own] for name, own in cases.items()})
    assert "(Unaware) is not what whole rows give" in outcomes.pop("refused").refusal
    for name, outcome in outcomes.items():
        assert outcome.value, (name, outcome.out)


def test_a_run_logs_and_writes_what_one_process_does_and_resumes_its_run(on_ranks, tmp_path):
    common = ["sample.tokens=3", "sample.prompt=a", "data.sequence_length=15", "train.steps=2", "checkpoint.every=1"]
    one = on_ranks("train", 1, {"one": [*SMALL, *common]})["one"]
    shutil.copytree(tmp_path / "one", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed/checkpoints").iterdir()))
    runs = on_ranks("train", 2, {"two": [*SPLIT, *common], "resumed": [*SPLIT, *common]})
    same = [a["step_seconds"] == b["step_seconds"] for a, b in zip(runs["resumed"].metrics, one.metrics, strict=True)]
    assert same == [True, False], "only the second step is run again"
    for name, run in runs.items():
        for found, expected in zip(run.metrics, one.metrics, strict=True):
            for line in (found, expected):
                line["tokens"] = line["tokens_per_second"] * line["step_seconds"]
            keys = {"loss", "grad_norm", "held_out_loss", "tokens"} & expected.keys()
            assert [found[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)
        assert "held_out_loss" in keys
        assert (tmp_path / name / "sample.txt").read_text() == (tmp_path / "one/sample.txt").read_text()


@pytest.mark.parametrize(
    ("kind", "words"), [("lfm2", "Lfm2ShortConv"), ("llama4_text", "Llama4TextAttention"), ("bloom", "interface")]
)
def test_a_model_that_looks_along_a_row_itself_is_named(kind, words):
    assert words in context_problem(tiny_config(kind))


def test_the_probe_finds_what_only_a_split_breaks(monkeypatch):
    """Rotary positions that count from the row's start are right for packed documents."""
    config, own = tiny_config("llama"), LlamaRotaryEmbedding.forward
    assert context_problem(config) is None

    def counting(self, x, position_ids):
        return own(self, x, torch.arange(x.shape[1])[None])

    monkeypatch.setattr(LlamaRotaryEmbedding, "forward", counting)
    assert "something before its LlamaAttention" in context_problem(config)


def test_each_rank_needs_a_head(config_file):
    with pytest.raises(UsageError, match="need an attention head for each of their 4 ranks"):
        prepare_job(load_config(config_file, [*SMALL, "parallel.context=4"]))
