"""Damaged data files, caches and saved weights give a result that can be used, or a refusal."""

import csv
import gzip
import io
import json
import os
import shutil

import numpy as np
import pyarrow.parquet
import pytest
from safetensors.torch import load_file

from packages.core.tests.fuzzing import fuzz, mutate_bytes, mutate_json, mutate_text
from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.data_samples import chat, documents, jsonl, prepared, seen
from packages.trainer.tests.model_samples import described
from stageloom.core import UsageError
from stageloom.trainer._data.megatron.stores import write_store
from stageloom.trainer._data.tokens.tokenizer import ByteTokenizer
from stageloom.trainer._export.save import save_weights
from stageloom.trainer._export.writers import ExportOptions
from stageloom.trainer._objectives.build import KINDS
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.reference_file import read_tables, write_tables
from stageloom.trainer._workflows.export import export

PAIR = {"system": "S", "question": "Q", "chosen": "Yes", "rejected": "No"}
SHAPES = {
    "sft": [
        {"text": "Some words"},
        {"messages": [*chat("Q", "A", [{"type": "text", "text": "R"}]), {"from": "gpt", "value": "B", "weight": 1}]},
        {"instruction": "Q", "input": "I", "output": "A", "history": [["R", "B"]], "system": "S", "tools": []},
        {"prompt": chat("Q", "A"), "completion": chat("R", "B")},
    ],
    "dpo": [
        PAIR,
        {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"conversations": chat("Q"), "chosen": chat("", "A")[1], "rejected": chat("", "B")[1]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
    ],
}


@pytest.fixture(autouse=True)
def _quick_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "fsync", lambda _: None)


def run(read, good, path, mutate, cases):
    outcomes = fuzz(read, good, path, mutate, cases=cases)
    print(path.name, dict(outcomes))
    return outcomes


def use(path, kind, **data):
    data = prepared(path, kind, length=8, **data)
    for inputs, labels in documents(data.train):
        assert all(0 <= token < 256 for token in inputs)
        assert all(0 <= token < 256 or token == -100 for token in labels)
    return data


@pytest.mark.parametrize("kind", SHAPES)
def test_record_shapes(tmp_path, kind):
    good = [json.dumps(record).encode() for record in SHAPES[kind]]
    assert len(run(lambda path: use(path, kind), good, tmp_path / "a.jsonl", mutate_json, 60)) == 2


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.jsonl.gz"])
def test_files_of_records(tmp_path, name):
    table = io.StringIO()
    csv.writer(table).writerows([["A title"], PAIR, PAIR.values(), ["", json.dumps(chat("Q")), 'A "b"\nc', "D"]])
    good, mutate = {
        "a.json": ([json.dumps(each, indent=1).encode() for each in ([PAIR] * 2, {"data": [PAIR]})], mutate_text),
        "a.csv": ([table.getvalue().encode(), table.getvalue().encode("utf-16")], mutate_text),
        "a.jsonl.gz": ([gzip.compress(json.dumps(PAIR).encode(), mtime=0)], mutate_bytes),
    }[name]
    assert run(lambda path: use(path, "dpo"), good, tmp_path / name, mutate, 40)["refused"]


def columnar(table, writer):
    file = io.BytesIO()
    with writer(file, table.schema) as opened:
        opened.write_table(table)
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_columnar_files(tmp_path, name):
    table = pyarrow.Table.from_pylist([{"messages": chat("Q" * count, "é"), "system": "S"} for count in (1, 2)])
    writers = [pyarrow.ipc.new_file, pyarrow.ipc.new_stream] if name == "a.arrow" else [pyarrow.parquet.ParquetWriter]

    def mutate(data, random):
        at = random.randint(0, len(data))
        return data[:at] + mutate_bytes(data[at:], random)

    def read(path):
        try:
            use(path, "sft")
        except UsageError as error:
            # pyarrow reserves the length that a message claims before it reads it, and touches none of that memory.
            if "malloc of size" not in str(error):
                raise

    good = [columnar(table, writer) for writer in writers]
    assert len(run(read, good, tmp_path / name, mutate, 60)) == 2


def test_arrow_values_that_cannot_be_followed(tmp_path):
    words = columnar(pyarrow.table({"text": ["a" * 77, "b"]}), pyarrow.ipc.new_file)
    offsets = (np.array([0, middle, 78], "<i4").tobytes() for middle in (77, 2**30))
    date = columnar(pyarrow.table({"text": pyarrow.array([2**31 - 1], pyarrow.date32())}), pyarrow.ipc.new_file)
    for data in (words.replace(*offsets), date):
        (tmp_path / "a.arrow").write_bytes(data)
        with pytest.raises(UsageError, match="cannot be read as Arrow"):
            use(tmp_path / "a.arrow", "pretrain")


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("pretrain", "a.idx"),
        ("pretrain", "a.bin"),
        ("dpo", "a_packed_chosen_input_ids_document.idx"),
        ("dpo", "a_packed_rejected_labels_document.bin"),
    ],
)
def test_megatron_files(tmp_path, kind, name):
    records = [{**PAIR, "text": "words " * count} for count in (1, 3, 2)]
    store = prepared(jsonl(tmp_path, records), kind, length=8).train.store
    write_store(store, tmp_path / "a", 256, KINDS[kind](ObjectiveConfig()).task(kind))

    def read(_):
        data = use(tmp_path / "a", kind)
        assert (np.diff(data.train.store.offsets) > 0).all()
        if name == "a.idx":
            found = data.train.store
            assert (
                np.concatenate([found.tokens(*found.span(each)) for each in range(found.documents)]) == tokens
            ).all()

    tokens = store.tokens(0, len(store))
    assert run(read, [(tmp_path / name).read_bytes()], tmp_path / name, mutate_bytes, 40)["refused"]


@pytest.mark.parametrize("name", ["manifest.json", "offsets.bin", "marks.bin"])
def test_the_data_cache_gives_the_same_rows_whatever_happens_to_it(tmp_path, name):
    path = jsonl(tmp_path, [PAIR] * 3)
    data = prepared(path, "sft", packing=True)
    file, expected = data.train.store.entry.folder / name, (seen(data), list(data.lines))
    del data

    def read(_):
        again = prepared(path, "sft", packing=True)
        assert (seen(again), list(again.lines)) == expected

    mutate = mutate_json if name == "manifest.json" else mutate_bytes
    assert set(run(read, [file.read_bytes()], file, mutate, 20)) == {"accepted"}


def test_the_reference_cache_is_as_it_was_written_or_refused(tmp_path):
    path, table = tmp_path / "reference.cache", np.arange(8, dtype=np.float32).reshape(4, 2)
    write_tables(path, {"train": table}, {"data": "x"})

    def mutate(data, random):
        size = int.from_bytes(data[:8], "little")
        if random.random() < 0.3:
            return mutate_bytes(data, random)
        header = data[8 : 8 + size].replace(b"F32", random.choice([b"F32", b"F32", b"I32", b"BF16", b"F8_E4M3"]))
        header = mutate_json(header.replace(b"[4,2]", random.choice([b"[4,2]", b"[4,4]", b"[8,4]"])), random)
        return len(header).to_bytes(8, "little") + header + data[8 + size :]

    def read(path):
        assert {name: each.tolist() for name, each in read_tables(path, {"data": "x"}).items()} == {
            "train": table.tolist()
        }

    assert run(read, [path.read_bytes()], path, mutate, 300)["refused"]


@pytest.mark.parametrize("model", [{}, {"lora_rank": 2}])
def test_the_saved_weights_manifest(tmp_path, model):
    samples.pretrained("llama", tmp_path / "base", num_hidden_layers=1)
    model = samples.built(tmp_path / "base", **model)
    with samples.pipeline(model) as pipe:
        path = save_weights(pipe, model, ByteTokenizer(), tmp_path / "run") / "weights.json"
    expected = {name: tensor.shape for name, tensor in load_file(tmp_path / "base/model.safetensors").items()}
    # As in version 1, whose damage no checksum stops.
    manifest = {key: value for key, value in json.loads(path.read_text()).items() if key != "sha256"} | {"version": 1}
    fold = {"parameter": "model.norm.weight", "factor": 0.5, "stop": None, "offset": 0.0}
    folded = manifest if "lora" in manifest else {**manifest, "mup": {"version": 1, "untie": False, "folds": [fold]}}

    def read(_):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        export(tmp_path / "run", tmp_path / "out", ExportOptions())
        assert {name: each.shape for name, each in load_file(tmp_path / "out/model.safetensors").items()} == expected

    assert len(run(read, [json.dumps(each).encode() for each in (manifest, folded)], path, mutate_json, 20)) == 2


def test_a_pretrained_models_config(tmp_path):
    samples.pretrained("qwen3_moe", tmp_path)
    path, config = tmp_path / "config.json", samples.configured(tmp_path)
    assert len(run(lambda _: described(config), [path.read_bytes()], path, mutate_json, 20)) == 2
