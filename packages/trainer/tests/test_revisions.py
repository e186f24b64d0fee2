"""A run stays on its hub commit. The hub's own client reads a cache that the test lays out, and calls no server."""

import shutil
from unittest.mock import MagicMock

import pytest
from huggingface_hub import constants, errors

from packages.trainer.tests import model_samples as samples
from packages.trainer.tests.data_samples import saved_tokenizer
from stageloom.core import UsageError
from stageloom.trainer import _hub as hub
from stageloom.trainer._model.revisions import write_revisions
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.job import read_job

FIRST, SECOND = "a" * 40, "b" * 40


def publish(cache, commit, **sizes):
    repository = cache / "models--someone--model"
    folder, tokenizer = saved_tokenizer(cache / commit)
    samples.pretrained("llama", folder, vocab_size=len(tokenizer), **sizes)
    shutil.move(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


def test_a_later_push_changes_a_new_run_only(config_file, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache := tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def job(run, *others):
        (tmp_path / run).mkdir(exist_ok=True)
        return read_job(load_config(config_file, ["model.name=someone/model", f"run.dir={tmp_path / run}", *others]))

    publish(cache, FIRST)
    write_revisions(tmp_path / "old", job("old").commits)
    publish(cache, SECOND, num_hidden_layers=3)
    jobs = job("old"), job("new"), job("chosen", f"model.revision={FIRST}")
    assert [(each.config.model.revision, each.blocks) for each in jobs] == [(FIRST, 4), (SECOND, 5), (FIRST, 4)]


def test_a_gated_model_is_named_as_one(config_file, monkeypatch):
    def gated(*_, **__):
        raise errors.GatedRepoError("gated", response=MagicMock())

    monkeypatch.setattr(hub, "snapshot_download", gated)
    with pytest.raises(UsageError, match=r"is gated\. Accept its terms"):
        read_job(load_config(config_file, ["model.name=someone/model"]))
