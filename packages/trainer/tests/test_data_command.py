"""`stageloom prepare`."""

import sys
from itertools import count
from types import SimpleNamespace

import pytest

from packages.trainer.tests.data_samples import chat, jsonl, prepared, seen
from stageloom.trainer._cli import main
from stageloom.trainer._data import encoding, tokenising


@pytest.fixture
def prepare(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.yaml").write_text("objective: {kind: sft}")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stageloom", "prepare", "config.yaml", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_shows_the_counts_and_what_is_learnt(tmp_path, prepare):
    path = jsonl(tmp_path, [{"messages": chat("Q\x1b[2J", "café [red]", "R", "B")}, {"messages": chat("Q")}])
    status, out, _ = prepare("data.path=data.jsonl", "--show", "5", "--megatron", "out/chats")
    assert status == 0
    assert "2 records (messages): 1 dropped (no answer)" in out
    assert out.endswith("User: Q\\x1b[2J\n\nAssistant:[[ café [red]<|end|>]]\n\nUser: R\n\nAssistant:[[ B<|end|>]]\n")
    assert seen(prepared("out/chats", "sft")) == seen(prepared(path, "sft"))


def test_a_bad_record_is_one_message(tmp_path, prepare):
    jsonl(tmp_path, [{"messages": chat("Q", "A")}, {"messages": 3}])
    status, out, err = prepare("data.path=data.jsonl")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith('error: data.jsonl, line 2: "messages" is 3, and should be a list.')


def test_each_source_of_a_mix_is_shown_and_written(tmp_path, prepare):
    for name, size in (("a", 30), ("b", 10)):
        jsonl(tmp_path, [{"prompt": f"{name}{at}", "completion": "!"} for at in range(size)], f"{name}.jsonl")
    sources = "data.sources={a: {path: a.jsonl, weight: 1}, b: {path: b.jsonl, weight: 1}}"
    settings = "objective.kind=sft", "evaluation.tokens=0", "train.epochs=3", "train.global_batch=4"
    status, out, _ = prepare(sources, *settings, "--megatron", "out")
    assert not status
    assert "a 50%, 2 times over; b 50%, 6 times over" in out
    assert "--- b, example 1: 4 tokens, 2 learnt\nb0[[!<|end|>]]" in out
    assert seen(prepared(tmp_path / "out_b", "sft")) == seen(prepared(tmp_path / "b.jsonl", "sft"))


def test_progress_rises_across_files(tmp_path, prepare, monkeypatch):
    for name in "abcd":
        jsonl(tmp_path, [{"text": f"{name} shows progress"}], f"{name}.jsonl")
    monkeypatch.setattr(encoding, "_BATCH_BYTES", 1)
    monkeypatch.setattr(tokenising, "time", SimpleNamespace(monotonic=count(step=10).__next__))
    _, _, err = prepare("data.path=*.jsonl")
    assert [line.split()[1] for line in err.splitlines()] == ["25%", "50%", "75%", "100%"]
