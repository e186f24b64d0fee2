"""Trackers that fail or hang, and what is kept from them. test_trackers.py has the real libraries."""

import io
import sys

import psutil
import pytest

from stageloom.core import UsageError
from stageloom.trainer import Trainer, load_config
from stageloom.trainer._tracking.secrets import public_settings
from stageloom.trainer._tracking.sender import Sent, new_rows

LIBRARIES = {
    # It holds the interpreter's lock, so not even its own timer can end it.
    "wandb": "import ctypes, os; open('hung', 'w').write(str(os.getpid())); ctypes.PyDLL(None).sleep(999)",
    "mlflow": "raise ConnectionError('no answer from https://me:hunter2@tracker.invalid/api?token=abc')",
}
BEGUN = """
import sys, time
from pathlib import Path
from stageloom.trainer._train.callbacks.tracking import Tracking
sys.path.insert(0, "libraries")
start = Tracking.start

def start_and_see_both_fail(self):
    import select
    start(self)
    select.select([self._senders["mlflow"].stdout], [], [])
    while not (Path("hung").exists() and Path("hung").read_text()):
        time.sleep(0.05)

Tracking.start = start_and_see_both_fail
"""


@pytest.mark.usefixtures("forked_ranks")
def test_trackers_that_hang_and_fail_do_not_stop_the_run(stageloom, tmp_path, monkeypatch):
    (folder := tmp_path / "libraries").mkdir()
    for name, code in LIBRARIES.items():
        (folder / f"{name}.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    settings = "tracking.to=wandb,mlflow", "tracking.timeout=1", "parallel.pipeline=1", "evaluation.tokens=0"
    run = stageloom("train", *settings, "train.steps=2", fault=BEGUN).succeeds()
    assert len(run.metrics()) == 2
    assert run.err.count("ConnectionError: no answer from https://***@tracker.invalid/api?***") == 1
    assert "wandb did not get every step within tracking.timeout" in run.err
    assert "mlflow did not get every step" in run.err
    assert not psutil.pid_exists(int((tmp_path / "hung").read_text()))


def test_a_missing_extra_is_refused_before_the_data_is_read(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()  # As the library leaves one in the working folder.
    config = load_config(None, ["tracking.to=wandb", "data.path=nowhere"])
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    with pytest.raises(UsageError, match="`pip install wandb`"):
        Trainer(config).fit()
    with pytest.raises(UsageError, match="no effect without a tracker"):
        load_config(None, ["tracking.project=mine"])


def test_secrets_stay_out_of_the_settings(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setenv("TOKENIZER_NAME", "my-tokenizer")
    callbacks = {"note": {"class": "a.py:B", "hook": "xoxb", "every": 3, "password": 1234}}
    data = {"path": "s3://me:p@ss@bucket/a?sig=1", "split": "x-hf_abcdefgh", "tokenizer": "my-tokenizer"}
    assert list(public_settings({"train": {"callbacks": callbacks}, "data": data}).values()) == [
        *("a.py:B", "***", 3, "***"),
        *("s3://***@bucket/a?***", "x-***", "my-tokenizer"),
    ]


def test_a_step_is_sent_again_only_if_its_figures_have_changed(tmp_path):
    log = io.BytesIO(b'{"step": 1, "loss": 2, "mfu": 0.1, "grad_norm": null}\n{"step": 2, "loss": 1}\n{"step": 3, "lo')
    sent = Sent(tmp_path / "sent.txt")
    sent.begin("id")
    sent.add(list(new_rows(log)))
    assert log.read() == b'{"step": 3, "lo'
    del sent
    sent, rows = Sent(tmp_path / "sent.txt"), [(1, {"loss": 2, "mfu": 0.3}), (2, {"loss": 1}), (2, {"loss": 1.5})]
    assert (sent.run, sent.count, *map(sent.has, rows)) == ("id", 2, True, True, False)
    sent.keep(1)
    assert (sent.count, *map(sent.has, rows)) == (1, True, False, False)
