import gzip
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow
import pytest

from packages.trainer.tests.data_samples import chat, jsonl, prepared, saved_tokenizer, sentence
from packages.trainer.tests.image_samples import save_model, write_records
from stageloom.core import UsageError
from stageloom.trainer._data import encoding, room, workers
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.parts import prepare_tokens

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers forked")
# The real command, whose workers say who they are and then stay busy.
STUCK = """
import os, time
from stageloom.trainer._cli import main
from stageloom.trainer._data import encoding

def encode(self, batch, encode=encoding.SourceReader._encode, parent=os.getpid()):
    if os.getpid() != parent:
        os.write(1, b"%d\\n" % os.getpid())
        while os.getppid() == parent:
            time.sleep(0.02)
    return encode(self, batch)

encoding.SourceReader._encode, encoding._BATCH_BYTES, encoding.usable_cores = encode, 200, lambda: 2
main()
"""


@pytest.fixture(autouse=True)
def forks(tmp_path, monkeypatch):
    """Small batches and three cores. Gives the workers' ids."""
    started, start = [], workers._start
    monkeypatch.setenv("STAGELOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(encoding, "_BATCH_BYTES", 2000)
    monkeypatch.setattr(encoding, "usable_cores", lambda: 3)
    monkeypatch.setattr(workers, "_start", lambda work, own: (start(work, own), started.append(own[-1]._pid)))
    return started


def files(data):
    return {path.name: path.read_bytes() for path in data.train.store.entry.folder.iterdir()}


@pytest.mark.parametrize("kind", ["sft", "pretrain"])
def test_any_number_of_workers_writes_the_same_cache(tmp_path, forks, monkeypatch, kind):
    generator, tokenizer = random.Random(0), saved_tokenizer(tmp_path, "metaspace")[0]
    if kind == "sft":
        records = [{"messages": chat(sentence(generator), sentence(generator, 0, 30))} for _ in range(150)]
        records[70::9] = [{"text": "of the other kind"}] * 9
        records[141] = {"prompt": "</s>", "completion": "late", "system": "columns", "answer": "unused"}
        records[142] = {"messages": json.loads("[" * 600 + "]" * 600)}
        path = jsonl(tmp_path, records)
    else:
        path = tmp_path / "texts"
        path.mkdir()
        for name, words in enumerate([20_000, 0, 5, 9000]):
            (path / f"{name}.txt").write_text(sentence(generator, words, words) + " </s>" * (name == 3))
    options = {"tokenizer": tokenizer, "skip_bad_records": True, "length": 40}
    together = prepared(path, kind, **options)
    assert (count := len(forks))
    assert files(together) == files(prepared(path, kind, workers=1, cache_dir=str(tmp_path / "one"), **options))
    monkeypatch.setattr(encoding, "_BATCH_BYTES", 1 << 30)
    whole = prepared(path, kind, cache_dir=str(tmp_path / "whole"), **options)
    assert together.train.store.entry.facts == whole.train.store.entry.facts
    assert len(forks) == count
    assert not any(Path(f"/proc/{pid}").exists() for pid in forks)


def test_the_first_mistake_is_the_one_reported(tmp_path, forks):
    path = tmp_path / "data.jsonl.gz"
    lines = [b'{"text": "%s"}\n' % (b"x" * 2000)] * 530
    lines[518] = lines[519] = b"{\n"
    path.write_bytes(gzip.compress(b"".join(lines))[:-9])
    with pytest.raises(UsageError, match="line 519: not valid JSON"):
        prepared(path)
    with pytest.raises(UsageError, match="cut short"):
        prepared(path, skip_bad_records=True)
    assert forks


@pytest.mark.parametrize("event", ["ctrl-c", "worker killed", "command killed"])
def test_no_worker_outlives_the_command(tmp_path, event):
    path = jsonl(tmp_path, [{"text": f"Document {number}"} for number in range(99)])
    command = [sys.executable, "-c", STUCK, "prepare", f"data.path={path}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        pids = [int(process.stdout.readline()) for _ in range(2)]
        if event == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        for pid in {"worker killed": pids, "command killed": [process.pid]}.get(event, ()):
            os.kill(pid, signal.SIGKILL)
        # The pipes end only when the workers have closed them too.
        errors = process.communicate(timeout=60)[1]
    assert process.returncode
    assert "Traceback" not in errors
    assert ("died while it was tokenising" in errors) == (event == "worker killed")
    assert any(path.is_dir() for path in (tmp_path / "cache/data-v1").iterdir()) == (event == "command killed")


@pytest.mark.parametrize("batches", [130, 1024], ids=["sampled", "read whole"])
def test_only_tokens_that_cannot_fit_are_refused(tmp_path, monkeypatch, batches):
    def attempt(free, *settings):
        monkeypatch.setattr(room, "free_bytes", lambda _: free)
        return prepare_tokens(load_config(None, [f"data.cache_dir={tmp_path / str(free)}", *settings]))

    monkeypatch.setattr(room, "_SAMPLED_BATCHES", batches)
    monkeypatch.setattr("stageloom.core._text._CHUNK", 8000)  # Files are read ahead by four batches.
    monkeypatch.setattr(encoding, "usable_cores", lambda: 1)
    # The start has far more tokens for its size than the rest.
    lines = [{"text": "x" * 1000}] * 40 + [{"text": "x" * 91, "other": "y" * 900}] * 1000
    path, size = jsonl(tmp_path, lines), 40 * 1009 + 1000 * 100 + 8
    data = attempt(size, f"data.path={path}")
    assert sum(len(content) for name, content in files(data).items() if name.endswith(".bin")) == size
    with pytest.raises(UsageError, match=r"the tokens of data.path .* would take about .* data.cache_dir"):
        attempt(size // 4, f"data.path={path}")
    assert not any(each.is_dir() for each in Path(tmp_path, str(size // 4), "data-v1").iterdir())
    attempt(size // 4, f"data.path={path}", "data.check_disk=false")
    attempt(size // 4, f"data.path={path}")  # It is in the cache now.
    if batches == 1024:
        both = f"data.sources.a.path={path}", f"data.sources.b.path={jsonl(tmp_path, lines[1:], 'b.jsonl')}"
        with pytest.raises(UsageError, match=r"data.sources.a.path .* and data.sources.b.path"):
            attempt(size + size // 2, *both)


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_file, pyarrow.ipc.new_stream])
def test_an_arrow_file_of_one_batch_is_sized(tmp_path, monkeypatch, writer):
    table = pyarrow.table({"text": ["x" * 1000] * 1000})
    with writer(path := str(tmp_path / "all.arrow"), table.schema) as file:
        file.write_table(table)
    monkeypatch.setattr(room, "free_bytes", lambda _: 400_000)
    with pytest.raises(UsageError, match=r"would take about 9\d\d\.\d+ KiB"):
        prepare_tokens(load_config(None, [f"data.path={path}", f"data.cache_dir={tmp_path / 'cache'}"]))


def test_sizing_a_source_with_images_does_not_mark_another_as_having_them(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_AMPLE", 1 << 80)
    model, words = (
        save_model(tmp_path / "model", "llava", weights=False),
        jsonl(tmp_path, [{"messages": chat("q", "a")}]),
    )
    usual = [f"model.name={model}", "objective.kind=sft", "evaluation.tokens=0", f"data.cache_dir={tmp_path / 'cache'}"]
    both = f"data.sources.a.path={words}", f"data.sources.b.path={write_records(tmp_path)}"
    assert prepare_tokens(load_config(None, [*usual, *both])).lines[-1].startswith("12 images")
    assert not prepare_tokens(load_config(None, [*usual, f"data.path={words}"])).images
