import pickle
import random
import shutil
from collections import Counter
from itertools import accumulate

import pytest
import torch.distributed as dist

from packages.trainer.tests.data_samples import HOST, chat, documents, jsonl
from stageloom.core import UsageError
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._data.batching import Batching
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.flat import largest_flat, most_tokens
from stageloom.trainer._data.megatron.stores import write_store
from stageloom.trainer._data.turns import Turns, whole_weights
from stageloom.trainer._train.configs.load import config_text, load_config
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.parts import prepare_tokens


def sources(**named):
    return [f"data.sources.{name}.{key}={value}" for name, keys in named.items() for key, value in keys.items()]


def prepared(*settings, **named):
    return prepare_tokens(load_config(None, [*settings, *sources(**named)]))


def texts(folder, letter, count, name=None):
    return jsonl(folder, [{"text": f"{letter}{at:06d}"} for at in range(count)], name or f"{letter}.jsonl")


def pairs(folder, letter, count):
    records = [{"prompt": f"{letter}{at}?", "chosen": " yes" * (1 + at % 3), "rejected": " no"} for at in range(count)]
    return jsonl(folder, records, f"{letter}.jsonl")


def read(split):
    return [bytes(inputs).rstrip(b"\xff").decode() for inputs, _ in documents(split)]


@pytest.mark.parametrize("given", [[70, 30], [0.5, 0.25, 0.2, 0.05], [1000, 3, 2, 1, 1, 1], [1234567, 7654321]])
def test_every_stretch_of_rows_has_the_weights(given):
    weights = whole_weights(dict(enumerate(given)))
    turns, slack = Turns(weights), 1 if len(given) == 2 else 2
    found = [turns.at(position) for position in range(3000)]
    for source, weight in enumerate(given):
        before = [0, *accumulate(each == source for each, _ in found)]
        assert [earlier for each, earlier in found if each == source] == list(range(before[-1]))
        assert turns.counts(2999)[source] == before[2999]
        assert all(abs(before[at + 1000] - before[at] - 1000 * weight / sum(given)) <= slack for at in range(2000))


def test_each_source_is_shuffled_whole_before_it_repeats(tmp_path):
    alone = prepared("data.sequence_length=8", "evaluation.tokens=0", f"data.path={texts(tmp_path, 'b', 41)}")
    write_store(alone.train.store, tmp_path / "b", 256, Task("pretrain", "text"))
    table = tmp_path / "a.dat"
    table.write_text("id,words\n" + "".join(f"{at},a{at:06d}\n" for at in range(301)))
    a, b = (
        {"path": table, "format": "csv", "columns": "text:words", "weight": 70},
        {"path": tmp_path / "b", "weight": 30},
    )
    data = prepared("data.sequence_length=8", "evaluation.tokens=0", b=b, a=a)

    def order(split, batch, steps):
        batches = TrainingBatches(split, HOST, batch=batch, batching=Batching(7), seed=3)
        rows = (row for step in steps for each in batches.at(step) for row in each["input_ids"].tolist())
        return [bytes(row[:7]).decode() for row in rows]

    rows = order(data.train, 10, range(1, 51))
    assert rows == order(pickle.loads(pickle.dumps(data.train)), 125, range(1, 5))
    assert Counter(row[0] for row in rows) == {"a": 350, "b": 150}
    assert sorted([row for row in rows if row[0] == "a"][:300]) == [f"a{at:06d}" for at in range(300)]
    assert [row for row in rows if row[0] == "b"] == order(alone.train, 150, [1])


@pytest.mark.parametrize("packing", ["true", "false"])
def test_chats_and_text_keep_their_own_labels(tmp_path, packing):
    chats = jsonl(tmp_path, [{"messages": chat(f"q{at}", "a" * (1 + at % 5))} for at in range(9)])
    book = tmp_path / "book.txt"
    book.write_text("All of this is learnt. " * 9)
    usual = ["objective.kind=sft", f"data.packing={packing}", "data.sequence_length=64", "evaluation.tokens=0"]
    mixed = prepared(*usual, chats={"path": chats}, book={"path": book}).train
    alone = [each for path in (book, chats) for each in documents(prepared(*usual, f"data.path={path}").train)]
    assert list(documents(mixed, 20, 20)) == alone
    ((flat,),) = Batching(20, flat=True).sweep(mixed, 20, HOST)
    assert flat["labels"].tolist() == [[label for _, labels in alone for label in labels]]
    assert most_tokens(mixed, shares=False) == max(largest_flat(mixed, 99, HOST, shares=False)["lengths"][0]) == 64
    assert ("position_ids" in mixed.largest(2, HOST)) == (packing == "true")


@pytest.mark.parametrize("rows", [["data.packing=true"], ["data.packing=false"], ["objective.kind=sft"]])
def test_no_source_trains_on_what_another_holds_out(tmp_path, rows):
    def record(at):
        return {"prompt": f"r{at:03d}", "completion": "abc"} if "sft" in rows[0] else {"text": f"r{at:03d}abc"}

    def numbers(split):
        return {int(text[1:4]) for text in read(split)}

    first, second = list(range(100)), random.Random(0).sample(range(50, 250), 200)
    named = {"a": {"path": jsonl(tmp_path, map(record, first), "a.jsonl")}}
    named["b"] = {"path": jsonl(tmp_path, map(record, second), "b/all.jsonl").parent}
    named["c"] = {"path": jsonl(tmp_path, map(record, range(300, 310)), "c.jsonl")}
    named["c"]["held_out_path"] = jsonl(tmp_path, map(record, range(400, 405)), "b/extra.jsonl")
    data = prepared(*rows, "data.sequence_length=8", "evaluation.tokens=71", **named)
    trained, held_out = numbers(data.train), numbers(data.held_out)
    assert held_out >= {*first[-8:], *second[-8:], *range(400, 405)}
    assert not trained & held_out
    assert len({*range(250), *range(300, 310)} - trained - held_out) <= 2  # A last row of text is short of a label.
    assert any("left out, for holding what another source holds out" in line for line in data.lines)


def test_the_end_of_a_lone_text_is_not_trained_on_through_its_folder(tmp_path):
    (tmp_path / "all").mkdir()
    for name, text in {"1.txt": "a" * 900 + "X" * 100, "2.txt": "b" * 2000}.items():
        (tmp_path / "all" / name).write_text(text)
    data = prepared("data.sequence_length=10", one={"path": tmp_path / "all/1.txt"}, all={"path": tmp_path / "all"})
    letters = Counter("".join(read(data.train)))
    assert (letters["X"], letters["a"]) == (0, 2 * 890)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.path=x"], "pass data.path= to clear it"),
        (["data.sources.a.weight=null"], "data.sources.a has no weight"),
        (["data.sources.a.weight=-1"], "data.sources.a.weight must be a finite number"),
        (["data.sources.a.weight=70%"], "must be a number"),
        (["data.sources.a.path=b.jsonl"], "data.sources.a and data.sources.b have the same rows"),
        (["data.sources.a.skip_bad_records=maybe"], "must be true or false"),
        (["data.sources.a.weight=1e-9"], "less than one row"),
        (["data.sources.a.packing=true"], "unknown key data.sources.a.packing"),
        (["data.sources.a.format=xml"], "data.sources.a.format=xml is not supported"),
        (["data.sources.a=a.jsonl"], "data.sources.a has no path"),
        (["data.sources.a.columns=text:words"], "a.jsonl, line 1: data.sources.a.columns names"),
        (["data.sources.a.held_out_path=b.jsonl", "evaluation.tokens=0"], "all of data.sources.b is held out"),
        (["data.sources.a.held_out_path=copy.jsonl", "data.packing=false"], "all of data.sources.b is held out"),
    ],
)
def test_mistakes_name_the_source(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    texts(tmp_path, "b", 40, "copy.jsonl")
    named = {name: {"path": texts(tmp_path, name, 40).name, "weight": 1} for name in "ab"}
    with pytest.raises(UsageError, match=message):
        prepared(*sources(**named), "data.sequence_length=8", *settings)


def test_a_sources_names_stay_as_they_were_typed(tmp_path):
    (file := tmp_path / "mix.yaml").write_text("data: {sources: {a: {path: 007, subset: no, weight: 1e-1}}}")
    b = {"path": "*.jsonl", "split": "2023.10", "weight": "010", "skip_bad_records": "true", "columns": "{text: 1}"}
    config = load_config(file, sources(b=b))
    config.check()
    file.write_text(config_text(config))
    for loaded in (config, load_config(file, [])):
        loaded.check()
        (_, light, first), (_, heavy, second) = loaded.data.mixed()
        assert (first.path, first.subset, light, heavy) == ("007", "no", 0.1, 10)
        assert (second.path, second.split, second.columns) == ("*.jsonl", "2023.10", {"text": "1"})
        assert second.skip_bad_records is True


def noting_rows(job):
    """Gives the rows that the ranks have trained on. The run "resumed" goes on from the first checkpoint of "two"."""
    run, rows, prepare = job.config.run.folder, [], job.objective.prepare
    if run.name == "resumed" and dist.get_rank() == 0:
        shutil.copytree("two/checkpoints/step-00000002", "resumed/checkpoints/step-00000002")
    dist.barrier()

    def noted(microbatches, split):
        own = [bytes(row[:7]) for each in microbatches for row in each["input_ids"].tolist()]
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), own)
        rows.extend(row.decode() for each in everyones[: job.config.parallel.data] * (split == "train") for row in each)
        return prepare(microbatches, split)

    if job.objective.records == "text":
        job.objective.prepare = noted
    train_rank(job)
    return rows


def test_no_layout_batch_or_resume_changes_the_order(on_ranks, tmp_path):
    usual = ["data.path=", "data.sequence_length=8", "pipeline.schedule=1f1b", "evaluation.every=0"]
    usual += ["checkpoint.every=2", "checkpoint.keep=3", "evaluation.tokens=79"]
    a, b = {"path": texts(tmp_path, "a", 900), "weight": 70}, {"path": texts(tmp_path, "b", 100), "weight": 30}
    text = [*usual, "train.global_batch=300", "train.micro_batch=150", "train.steps=4"]
    mixed, replicas = [*text, *sources(a=a, b=b)], ["parallel.pipeline=1", "parallel.data=2"]
    dpo = [*usual, "objective.kind=dpo", "data.sequence_length=32", "train.epochs=1", "train.micro_batch=auto"]
    dpo += sources(p={"path": pairs(tmp_path, "p", 12), "weight": 1}, q={"path": pairs(tmp_path, "q", 11), "weight": 2})
    later = ["checkpoint.init_from=two/checkpoints/step-00000002", "train.steps=3", "optimizer.lr=0"]
    cases = {
        "one": mixed,
        "two": [*mixed, *replicas],
        "resumed": [*mixed, "train.global_batch=600", "train.steps=3"],
        "reweighted": [*mixed, *later, "data.sources.a.weight=0"],
        "alone": [*text, *later, f"data.path={b['path']}"],
        "cached": [*dpo, *replicas],
        "live": [*dpo, *replicas, "objective.reference=live"],
    }
    runs = on_ranks(noting_rows, 2, cases)
    rows = runs["one"].value
    assert rows == runs["two"].value == rows[:600] + runs["resumed"].value
    assert {sum(row[0] == "a" for row in rows[at : at + 1000]) for at in range(201)} == {700}
    assert "a 70%, 0.945 times over; b 30%, 4.04 times over" in runs["one"].out

    # Under other weights, or alone, a source goes on where it stood.
    assert runs["reweighted"].value[:180] == runs["alone"].value[:180] == [row for row in rows[600:] if row[0] == "b"]
    last, reweighted, alone = (runs[name].metrics[-1] for name in ("one", "reweighted", "alone"))
    assert last["held_out_loss"] == pytest.approx(0.7 * last["held_out_loss/a"] + 0.3 * last["held_out_loss/b"])
    assert reweighted["held_out_loss/a"] != reweighted["held_out_loss/b"] == pytest.approx(alone["held_out_loss"])

    cached, live = (runs[name].metrics for name in ("cached", "live"))
    assert [line["loss"] for line in cached] == pytest.approx([line["loss"] for line in live], abs=1e-5)
    assert len(cached) == 3
    for key in ("held_out_rewards/chosen/p", "held_out_rewards/chosen/q"):
        assert cached[-1][key] == pytest.approx(live[-1][key], abs=1e-4)
