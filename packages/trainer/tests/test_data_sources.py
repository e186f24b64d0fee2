"""Which files a path names."""

import sys

import pytest

from packages.trainer.tests.data_samples import chat, jsonl, prepared, seen, stored
from stageloom.core import UsageError


def files(folder, *names):
    for name in names:
        jsonl(folder, [{"text": name}], name)


def names(path, **options):
    data = prepared(path, length=1, **options)
    return [text.removesuffix("<|end|>") for text in stored(data)], "\n".join(list(data.lines))


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl"])
def test_files_are_read_in_the_order_of_their_numbers(tmp_path, pattern):
    files(tmp_path, "part-10.jsonl", "part-2.jsonl", "sub/a.jsonl", ".hidden.jsonl", "README.md", "script.py")
    found, notes = names(tmp_path / pattern)
    assert found == ["part-2.jsonl", "part-10.jsonl", "sub/a.jsonl"]
    assert ("1 file of no known type left out" in notes) == (not pattern)


def test_each_text_file_is_a_document(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "b.md").write_text("two\n")
    assert stored(prepared(tmp_path, length=1)) == ["one<|end|>", "two<|end|>"]


def test_a_folder_with_splits_is_not_trained_on_whole(tmp_path):
    files(tmp_path, "train-1.jsonl", "train-2.jsonl", "test.jsonl")
    found, notes = names(tmp_path)
    assert found == ["train-1.jsonl", "train-2.jsonl"]
    assert "1 file of other splits left out" in notes
    assert names(tmp_path, split="train-2")[0] == ["train-2.jsonl"]


@pytest.mark.parametrize(
    ("train", "test"),
    [("train_test/train.jsonl", "train_test/test.jsonl"), ("train/train-0.jsonl", "test/train-0.jsonl")],
)
def test_the_word_train_elsewhere_in_a_path_does_not_let_a_test_file_in(tmp_path, train, test):
    files(tmp_path, train, test)
    assert (names(tmp_path)[0], names(tmp_path, split="test")[0]) == ([train], [test])


@pytest.mark.parametrize("other", ["testing", "my_evaluation", "held-out", "TestSet", "val/0"])
def test_other_names_for_held_out_files(tmp_path, other):
    files(tmp_path, "trainset.jsonl", f"{other}.jsonl")
    assert names(tmp_path)[0] == ["trainset.jsonl"]
    assert f"{other}.jsonl is trained on too" in names(tmp_path / "**/*.jsonl")[1]


def test_a_test_file_that_a_pattern_takes_in_is_pointed_out(tmp_path):
    files(tmp_path, "train.jsonl", "test.jsonl")
    assert "test.jsonl is trained on too" in names(tmp_path / "*.jsonl")[1]
    # With evaluation turned off, as here, it is still kept out.
    found, notes = names(tmp_path / "*.jsonl", held_out_path=str(tmp_path / "test.jsonl"))
    assert (found, "trained on" in notes) == (["train.jsonl"], False)


def test_held_out_files_are_not_trained_on(tmp_path):
    files(tmp_path, "a.jsonl", "b.jsonl", "test.jsonl")
    for apart in ({"held_out_split": "test"}, {"held_out_path": str(tmp_path / "test.jsonl")}):
        found, notes = names(tmp_path, held_out=10, **apart)
        assert found == ["a.jsonl", "b.jsonl"]
        assert "1 held-out file left out" in notes
    assert "also trained on" in names(tmp_path / "a.jsonl", held_out=10, held_out_path=str(tmp_path / "a.jsonl"))[1]
    assert "both trained on and held out" in names(tmp_path / "a.jsonl", held_out=10, held_out_path=str(tmp_path))[1]


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("missing.jsonl", {}, "does not exist"),
        ("*.csv", {}, "matches no file"),
        ("", {}, "both records and text"),
        ("", {"split": "dev"}, "no file with dev"),
        ("", {"split": "train[:10%]"}, "A slice needs the datasets library"),
        ("a.jsonl", {"split": "test"}, "has no splits"),
    ],
)
def test_a_path_that_cannot_be_followed(tmp_path, path, options, message):
    files(tmp_path, "a.jsonl", "notes.txt")
    with pytest.raises(UsageError, match=message):
        prepared(tmp_path / path, **options)


def test_a_hub_name_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match=r"not a file or folder here.*pip install datasets"):
        prepared("owner/name")


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    library = pytest.importorskip("datasets")
    monkeypatch.setattr(library.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    return library


def test_a_folder_that_datasets_saved(tmp_path, datasets, monkeypatch):
    rows = datasets.Dataset.from_list([{"messages": chat(f"Q{number}", f"A{number}")} for number in range(5)])
    splits = datasets.DatasetDict(train=rows.select([3, 0, 2]), test=rows.select([4, 1]))
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 2, "test": 1})
    monkeypatch.setitem(sys.modules, "datasets", None)
    data = prepared(tmp_path / "saved", "sft", held_out=10, held_out_split="test")
    assert seen(data) == [f"User: Q{number}\n\nAssistant:« A{number}<|end|>»" for number in (3, 0, 2)]
    assert seen(data, data.held_out) == [f"User: Q{number}\n\nAssistant:« A{number}<|end|>»" for number in (4, 1)]
    with pytest.raises(UsageError, match="has no split dev; choose from train, test"):
        prepared(tmp_path / "saved", "sft", split="dev")


def test_a_data_set_that_datasets_loads(tmp_path, datasets):
    jsonl(tmp_path, [{"text": letter} for letter in "abcd"], "set/train.jsonl")
    name = f"hf:{tmp_path / 'set'}"
    assert names(name)[0] == list("abcd")
    # Slices share their files, and must not share a cache entry.
    assert names(name, split="train[:2]")[0] == list("ab")
    assert names(name, split="train[2:]")[0] == list("cd")
    with pytest.raises(UsageError, match="`datasets` cannot load it"):
        names(name, split="dev")
