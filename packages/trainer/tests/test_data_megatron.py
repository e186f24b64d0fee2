"""Megatron's .bin and .idx. Some tests need megatron-core itself, which `./dev test` installs."""

import random
import struct

import numpy as np
import pytest
import torch

from packages.trainer.tests.data_samples import chat, documents, jsonl, prepared, seen, sentence
from stageloom.core import UsageError
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.megatron.stores import write_store
from stageloom.trainer._objectives.build import KINDS
from stageloom.trainer._objectives.config import ObjectiveConfig

GENERATOR = random.Random(0)
TEXTS = [sentence(GENERATOR) for _ in range(20)]
PAIRS = [{"prompt": text, "chosen": "Yes", "rejected": text[::-1]} for text in TEXTS]
RECORDS = {
    "pretrain": [{"text": text} for text in TEXTS],
    "sft": [{"messages": chat(text, "A", "R", text)} for text in TEXTS],
    "dpo": PAIRS,
}


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr("stageloom.trainer._data.megatron.indexed.BLOCK", 7)
    monkeypatch.setattr("stageloom.trainer._data.megatron.stores.BLOCK", 7)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("megatron.core.datasets.indexed_dataset")


def written(tmp_path, kind, vocabulary=256, name="set"):
    data = prepared(jsonl(tmp_path, RECORDS[kind]), kind, held_out=50)
    write_store(data.train.store, tmp_path / name, vocabulary, KINDS[kind](ObjectiveConfig()).task(kind))
    return data


def contents(data):
    store = data.train.store
    return [store.tokens(*store.span(each)).tolist() for each in range(store.documents)]


def build(theirs, prefix, dtype, documents):
    """Each document is a list of sequences."""
    builder = theirs.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.parametrize("path", ["set", "set*"])
def test_what_is_written_trains_as_its_source_did(tmp_path, kind, path):
    source = written(tmp_path, kind)
    data = prepared(tmp_path / path, kind, held_out=50)
    assert list(documents(data.train)) == list(documents(source.train))
    assert list(documents(data.held_out)) == list(documents(source.held_out))


def test_shards_of_two_dtypes_are_mapped_and_not_copied(tmp_path):
    source = written(tmp_path, "pretrain", name="shards/1")
    written(tmp_path, "pretrain", 70_000, "shards/2")
    data = prepared(tmp_path / "shards")
    assert contents(data) == contents(source) * 2
    assert (data.train.store.entry.folder / "tokens.bin").stat().st_size == 0


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("idx", lambda data: b"x" + data[1:], "does not start as a Megatron index"),
        ("idx", lambda data: data[:17] + b"\7" + data[18:], "dtype code 7"),
        ("idx", lambda data: data[:18] + struct.pack("<Q", 1 << 60) + data[26:], "is cut short"),
        ("idx", lambda data: data[:34] + struct.pack("<i", 1000) + data[38:], "do not follow one another"),
        ("idx", lambda data: data[:-8] + struct.pack("<q", 99), "out of order"),
        ("bin", lambda data: data[:-2], "bytes of tokens"),
        ("bin", lambda data: data[:-2] + struct.pack("<H", 300), "has the token 300.*data.tokenizer"),
    ],
)
def test_damage_is_refused(tmp_path, suffix, damage, message):
    written(tmp_path, "pretrain")
    path = tmp_path / f"set.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=message):
        prepared(path)


def test_files_for_another_objective_or_with_shifted_labels_are_refused(tmp_path):
    written(tmp_path, "sft")
    for kind in ("pretrain", "dpo"):
        with pytest.raises(UsageError, match=f"hold examples for objective.kind=sft, which objective.kind={kind}"):
            prepared(tmp_path / "set", kind)
    labels = tmp_path / "set_packed_labels_document.bin"
    np.roll(np.fromfile(labels, "<i4"), -1).tofile(labels)
    with pytest.raises(UsageError, match="document 1: the labels do not match"):
        prepared(tmp_path / "set", "sft")


@pytest.mark.parametrize("vocabulary", [256, 65_499, 65_500])
def test_megatron_reads_our_text_and_writes_the_same_bytes(tmp_path, theirs, vocabulary):
    written(tmp_path, "pretrain", vocabulary)
    expected = [[*text.encode(), 255] for text in TEXTS]
    for mmap in (True, False):
        dataset = theirs.IndexedDataset(str(tmp_path / "set"), mmap=mmap)
        assert [dataset[index].tolist() for index in range(len(dataset))] == expected
    build(theirs, tmp_path / "theirs", theirs.DType.optimal_dtype(vocabulary), [[each] for each in expected])
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"set.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


def test_megatron_reads_our_pairs(tmp_path, theirs):
    written(tmp_path, "dpo")
    for side in ("chosen", "rejected"):
        stem = tmp_path / f"set_packed_{side}"
        tokens, labels = (theirs.IndexedDataset(f"{stem}_{part}_document") for part in ("input_ids", "labels"))
        assert len(tokens) == len(labels) == len(PAIRS)
        for index, pair in enumerate(PAIRS):
            prompt, answer = [*pair["prompt"].encode()], [*pair[side].encode(), 255]
            assert tokens[index].tolist() == prompt + answer
            assert labels[index].tolist() == [-100] * len(prompt) + answer


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_we_read_megatrons_text(tmp_path, theirs, dtype):
    generator = random.Random(0)
    # Documents of several sentences, and of none.
    corpus = [
        [generator.choices(range(128), k=generator.randint(1, 9)) for _ in range(generator.randint(0, 3))]
        for _ in range(40)
    ]
    build(theirs, tmp_path / "theirs", dtype, corpus)
    data = prepared(tmp_path / "theirs", length=8)
    assert contents(data) == [[token for each in document for token in each] for document in corpus if document]
    assert list(data.lines)[1] == f"40 records: {corpus.count([])} dropped (empty)"


def test_we_read_megatrons_examples(tmp_path, theirs):
    build(theirs, tmp_path / "theirs_packed_input_ids_document", np.int32, [[[*b"abCD"]], [[*b"eFgH"]]])
    labels = [[[-100, -100, *b"CD"]], [[-100, *b"F", -100, *b"H"]]]
    build(theirs, tmp_path / "theirs_packed_labels_document", np.int64, labels)
    assert seen(prepared(tmp_path / "theirs", "sft")) == ["ab«CD»", "e«F»g«H»"]


def test_held_out_examples_are_left_out_of_a_pattern(tmp_path):
    for name in "ab":
        data = prepared(jsonl(tmp_path, [{"prompt": "Q", "completion": name}]), "sft")
        write_store(data.train.store, tmp_path / name, 256, Task("sft", "answers"))
    data = prepared(tmp_path / "*.bin", "sft", 10, held_out_path=str(tmp_path / "b"))
    assert (seen(data), seen(data, data.held_out)) == (["Q«a<|end|>»"], ["Q«b<|end|>»"])
