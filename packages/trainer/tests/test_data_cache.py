"""The cache holds each result once, never a stale or partial one."""

import gzip
import hashlib
import os
import pickle
import subprocess
import sys
import time

import pytest

from packages.trainer.tests.data_samples import CHATML, chat, jsonl, prepared, saved_tokenizer, seen, stored
from stageloom.core import UsageError
from stageloom.trainer._commands.machine import cache as cache_command
from stageloom.trainer._data.stores import cache
from stageloom.trainer._data.stores.encoder import RecordEncoder
from stageloom.trainer._log import show_log

RECORDS = [{"text": f"Document {number}"} for number in range(300)]
DOCUMENTS = [f"{record['text']}<|end|>" for record in RECORDS]
# The real command. With half the tokens written it says so, and waits for a line.
WRITER = """
import sys
from stageloom.trainer._cli import main
from stageloom.trainer._data.stores import cache
from stageloom.trainer._data.stores import encoder as encoder

def add_record(self, record, add=encoder.RecordEncoder.add_record):
    if record["text"] == "Document 150":
        self.flush()
        print("halfway", flush=True)
        input()
    add(self, record)

def locked(folder, lock=cache._locked):
    print("locking", flush=True)
    return lock(folder)

encoder.RecordEncoder.add_record, cache._locked = add_record, locked
main()
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGELOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "data-v1"


@pytest.fixture
def writer(tmp_path):
    (tmp_path / "config.yaml").write_text(f"data: {{path: {jsonl(tmp_path, RECORDS)}}}")
    started = []

    def start():
        command = [sys.executable, "-c", WRITER, "prepare", tmp_path / "config.yaml"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert started[-1].stdout.readline() == "locking\n"
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def entry(data):
    return data.train.store.entry.folder


def folders(root):
    return [path for path in root.iterdir() if path.is_dir()]


def test_the_same_content_is_tokenised_once(tmp_path, monkeypatch):
    first = prepared(jsonl(tmp_path, [*RECORDS, {"text": ""}]))
    monkeypatch.setattr(RecordEncoder, "add_record", None)
    again = prepared(jsonl(tmp_path, [*RECORDS, {"text": ""}], "moved.jsonl"), length=7, held_out=20)
    assert (entry(again), stored(again)) == (entry(first), DOCUMENTS)
    assert list(again.lines)[1] == "301 records (text): 1 dropped (empty)"


@pytest.mark.parametrize("remembered", [False, True])
def test_an_edit_that_keeps_the_size_and_time_is_noticed(tmp_path, monkeypatch, remembered):
    if remembered:
        monkeypatch.setattr(cache, "_LARGE_BYTES", 0)
        monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0.02)
    fingerprints = set()
    for text in ("one", "two"):
        path = jsonl(tmp_path, [{"text": text}])
        os.utime(path, (0, 0))
        time.sleep(0.03)
        data = prepared(path, length=1)
        assert stored(data) == [f"{text}<|end|>"]
        fingerprints.add(data.train.fingerprint)
    assert len(fingerprints) == 2


def test_many_small_files_are_not_hashed_at_every_start(tmp_path, monkeypatch):
    paths = [jsonl(tmp_path, [{"text": text}], f"{text}.jsonl") for text in ("a", "b" * 99, "c")]
    monkeypatch.setattr(cache, "_LARGE_BYTES", paths[0].stat().st_size + 1)
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    expected = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    assert cache.Cache(tmp_path).contents(paths) == expected
    monkeypatch.setattr(cache, "_hash", None)
    assert cache.Cache(tmp_path).contents(paths) == expected


def test_a_tokenizer_is_known_by_its_content(tmp_path):
    path = jsonl(tmp_path, [{"messages": chat("the cat", "sat")}])

    def entry_with(folder, *arguments):
        return entry(prepared(path, "sft", tokenizer=saved_tokenizer(folder, *arguments)[0]))

    first = entry_with(tmp_path)
    assert entry_with(tmp_path / "elsewhere") == first
    others = [entry_with(tmp_path, "metaspace"), entry_with(tmp_path, "byte-level", f"!{CHATML}")]
    assert len({first, *others, entry(prepared(path, "sft"))}) == 4


def test_each_setting_gets_what_it_would_get_from_an_empty_cache(tmp_path):
    records = [{"prompt": "abcdef", "chosen": "<|end|>GH", "rejected": "I", "other": "J"}] * 3
    path = jsonl(tmp_path, [*records, {"prompt": "a", "chosen": "B", "rejected": "C", "other": "D"}])
    settings = [{"kind": kind, "length": length} for kind in ("sft", "dpo", "orm") for length in (8, 64)]
    for change in ({"too_long": "drop"}, {"special_tokens": "parse"}, {"columns": {"chosen": "other"}}):
        settings.append({"kind": "sft", "length": 8, **change})
    for number, each in enumerate(settings):
        fresh = prepared(path, **each, cache_dir=str(tmp_path / f"empty{number}"))
        assert seen(prepared(path, **each)) == seen(fresh)


@pytest.mark.parametrize("name", ["tokens.bin", "offsets.bin", "manifest.json"])
def test_an_entry_that_was_cut_short_is_built_again(tmp_path, name):
    path = jsonl(tmp_path, RECORDS)
    os.truncate(entry(prepared(path)) / name, 16)
    assert stored(prepared(path)) == DOCUMENTS


def test_an_entry_with_a_changed_token_or_version_is_built_again(tmp_path):
    path = jsonl(tmp_path, RECORDS)
    for name, old, new in (("tokens.bin", b"150", b"151"), ("manifest.json", b'"version": 1', b'"version": 2')):
        file = entry(prepared(path)) / name
        good = file.read_bytes()
        file.write_bytes(good.replace(old, new))
        assert cache.read_entry(file.parent) is None
        assert (stored(prepared(path)), file.read_bytes()) == (DOCUMENTS, good)


def test_clearing_spares_what_is_in_use_being_built_recent_or_not_ours(tmp_path, root, writer, capsys):
    def command(**options):
        show_log()
        cache_command(**options)
        return capsys.readouterr().out

    building = writer()
    assert building.stdout.readline() == "halfway\n"
    used, old, recent = (prepared(jsonl(tmp_path, RECORDS[:n], f"{n}.jsonl"), length=4) for n in (1, 2, 3))
    # A spawned rank has only a copy.
    used, old, recent = pickle.loads(pickle.dumps(used)), entry(old), entry(recent)
    for path in (old, *old.iterdir()):
        os.utime(path, (0, time.time() - 3 * 86400))
    (root / "mine").mkdir()
    assert "2.jsonl, pretrain, bytes\n" in command()
    assert ": 1 entry removed" in command(clear=True, older_than=2)
    assert (old.exists(), recent.exists()) == (False, True)
    assert command(clear=True).count("in use") == 2
    assert (recent.exists(), stored(used)) == (False, DOCUMENTS[:1])
    assert "300 records" in building.communicate("\n", timeout=60)[0]
    del used
    assert ": 2 entries removed" in command(clear=True)
    assert folders(root) == [root / "mine"]


def test_clearing_goes_by_what_a_folder_holds_and_not_by_its_name(tmp_path, root):
    damaged, added_to, linked = (entry(prepared(jsonl(tmp_path, RECORDS[:count]), length=4)) for count in (1, 2, 3))
    (damaged / "manifest.json").write_text("{")
    linked.symlink_to(linked.rename(tmp_path / "elsewhere"))
    theirs = [added_to / "notes.txt", root.with_name("data-v2") / damaged.name / "tokens.bin"]
    for digit, name in enumerate(("manifest.json", "images/1.png", "tokens.bin", "tokens.bin/1.png")):
        theirs.append(root / (str(digit) * 32) / name)
    for path in theirs:
        jsonl(path.parent, [{}], path.name)
    cache_command(clear=True)
    assert not damaged.exists()
    assert all(path.exists() for path in (*theirs, linked / "tokens.bin"))


def test_a_failure_leaves_nothing(tmp_path, root):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(tmp_path, RECORDS).read_bytes())[:-9])
    with pytest.raises(UsageError, match="cut short"):
        prepared(tmp_path / "a.jsonl.gz")
    assert folders(root) == []


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, root, monkeypatch):
    path, flush = jsonl(tmp_path, RECORDS), RecordEncoder.flush
    monkeypatch.setattr(RecordEncoder, "flush", lambda self: (flush(self), jsonl(tmp_path, RECORDS[:5])))
    with pytest.raises(UsageError, match="changed while it was being read"):
        prepared(path)
    assert folders(root) == []


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    path = jsonl(tmp_path, RECORDS)
    with pytest.raises(UsageError, match=r"cannot be written.*data\.cache_dir"):
        prepared(path, cache_dir=str(path))


def test_a_killed_writer_leaves_no_lock_and_no_entry(tmp_path, root, writer):
    process = writer()
    assert process.stdout.readline() == "halfway\n"
    process.kill()
    process.wait()
    assert [folder.suffix for folder in folders(root)] == [".partial"]
    data = prepared(tmp_path / "data.jsonl")
    assert (stored(data), folders(root)) == (DOCUMENTS, [entry(data)])


def test_a_second_writer_waits_and_uses_the_work_of_the_first(tmp_path, root, writer):
    first = writer()
    assert first.stdout.readline() == "halfway\n"
    second = writer()
    time.sleep(0.2)
    outputs = [process.communicate("\n", timeout=60)[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    # The second never said that it was halfway.
    assert outputs[0] == outputs[1]
    assert "300 records" in outputs[0]
    data = prepared(tmp_path / "data.jsonl")
    assert (stored(data), folders(root)) == (DOCUMENTS, [entry(data)])


def test_tokenised_records_are_written_in_order_and_not_held(tmp_path, monkeypatch):
    held, flush = [], RecordEncoder.flush
    monkeypatch.setattr(RecordEncoder, "flush", lambda self: held.append(len(self._waiting)) or flush(self))
    records = [{"text": "first"}, *[{"input_ids": list(b"then")}] * 50, {"text": "last"}]
    assert stored(prepared(jsonl(tmp_path, records), length=4)) == ["first<|end|>", *["then"] * 50, "last<|end|>"]
    assert max(held) <= 2
