"""The real W&B, offline, and the real MLflow, on a local store. `./dev trackers` runs this."""

import json
import os
import select
import shutil
import socket
import sqlite3
import struct
from contextlib import closing

import pytest

from packages.trainer.tests.faults import planted

pytestmark = [
    pytest.mark.skipif(not os.environ.get("REAL_TRACKERS"), reason="`./dev trackers` installs the libraries"),
    pytest.mark.usefixtures("forked_ranks"),
    pytest.mark.timeout(600),
]
SECRET = "s3cr3t-value"
SETTINGS = (
    *("tracking.to=wandb,mlflow", "tracking.project=mine", "tracking.timeout=100", "recovery.keep_last_step=false"),
    *("checkpoint.every=3", "checkpoint.keep=9", "pipeline.schedule=1f1b", "sample.prompt=${oc.env:MY_TOKEN}"),
    *("optimizer.warmup_ratio=0", "optimizer.min_lr_ratio=1"),
)
_BLOCK, _HEADER = 32768, 7


@pytest.fixture(autouse=True)
def _local_only(tmp_path, monkeypatch):
    """Each address that W&B has by default is replaced by a socket of ours, which must hear nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        variables = {
            **dict.fromkeys(("WANDB_BASE_URL", "WANDB__STATS_COREWEAVE_METADATA_BASE_URL"), address),
            **{f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")},
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "DO_NOT_TRACK": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MY_TOKEN": SECRET,
            "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield
        assert not select.select([server], [], [], 0)[0]


def wandb_records(path):
    """The file is in LevelDB's log format, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), _HEADER, b""
    while (at := at + (-at % _BLOCK if -at % _BLOCK < _HEADER else 0)) + _HEADER <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + _HEADER : at + _HEADER + size], at + _HEADER + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def in_wandb(run):
    """Each run's steps and losses, in the order in which they were sent."""
    found = {}
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        assert SECRET.encode() not in path.read_bytes()
        for record in wandb_records(path):
            assert not record.run.host
            if record.HasField("history"):
                row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
                rows = found.setdefault(path.stem, [])
                rows.append((row["step"], row["loss"]))
                assert row["_step"] == len(rows)  # The server drops a row whose count does not rise.
    return list(found.values())


def ask_mlflow(folder, query):
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        return store.execute(query).fetchall()


def in_mlflow(folder):
    assert SECRET.encode() not in (folder / "mlflow.db").read_bytes()
    query = "select step, value from metrics where key = 'loss' and run_uuid = '{}' order by timestamp, step"
    return [
        ask_mlflow(folder, query.format(run))
        for (run,) in ask_mlflow(folder, "select run_uuid from runs order by start_time")
    ]


def losses(command, run="run"):
    return [(line["step"], line["loss"]) for line in command.metrics(run)]


def test_one_run_goes_on_through_faults_a_resume_and_a_rewind(stageloom, tmp_path):
    run = tmp_path / "run"
    # The first fault goes back to the start, and the second to step 3.
    faults = planted(("kill", 0, "forward", 3), ("kill", 1, "forward", 6))
    first = stageloom("train", *SETTINGS, "train.steps=6", fault=faults).succeeds()
    assert "has failed, which" not in first.err
    assert in_wandb(run) == in_mlflow(tmp_path) == [losses(first)]

    sent = losses(stageloom("train", *SETTINGS, "train.steps=8").succeeds())
    assert in_wandb(run) == in_mlflow(tmp_path) == [sent]

    shutil.rmtree(run / "checkpoints/step-00000008")
    again = losses(stageloom("train", *SETTINGS, "train.steps=8", "optimizer.lr=1e-3").succeeds())
    assert again[7] != sent[7]
    assert in_wandb(run) == in_mlflow(tmp_path) == [[*sent, *again[6:]]]
    assert ask_mlflow(tmp_path, "select name, status from runs") == [("run", "FINISHED")]
    assert ask_mlflow(tmp_path, "select value from params where key = 'optimizer.lr'") == [("0.01",)]
    assert ask_mlflow(tmp_path, "select value from tags where key = 'now.optimizer.lr'") == [("0.001",)]

    shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("wandb"))
    stageloom("train", *SETTINGS, "train.steps=8", "optimizer.lr=1e-3", "run.dir=copy").succeeds()
    assert in_mlflow(tmp_path) == [[*sent, *again[6:]], again]
    assert in_wandb(tmp_path / "copy") == [again]


def test_the_same_command_sends_what_an_outage_lost(stageloom, tmp_path):
    (store := tmp_path / "mlflow.db").write_text("This is no database, though it is long enough to be taken for one.")
    failed = stageloom("train", *SETTINGS, "tracking.to=mlflow", "tracking.timeout=10").succeeds()
    assert "mlflow did not get every step" in failed.err
    store.unlink()
    stageloom("train", *SETTINGS, "tracking.to=mlflow").succeeds()
    assert in_mlflow(tmp_path) == [losses(failed)]
