"""A run whose last step is only in host memory, after its folder has been moved, copied or restored."""

import errno
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from packages.trainer.tests.test_recovery import exact, saved
from stageloom.core import UsageError
from stageloom.trainer._checkpoint.chunks import Chunk
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._run.folder import make_run_id, renew_run_id
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.metrics import MetricsLog

QUICK = ["pipeline.schedule=1f1b", "evaluation.tokens=0", "train.steps=7", "checkpoint.every=0"]


def cut_log(folder, steps):
    log = Path(folder, "metrics.jsonl")
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:steps]))


def restore_a_backup():
    """The run goes elsewhere, and a copy from its second step takes its place."""
    Path("replaced").rename("aside")
    shutil.copytree("aside", "replaced")
    cut_log("replaced", 2)


#: What the user does before the case of this name.
BEFORE = {
    "moved": lambda: (shutil.copytree("old", "moved"), shutil.rmtree("old")),
    "linked": lambda: Path("target").symlink_to(Path("target").rename("linked")),
    "copy": lambda: shutil.copytree("original", "copy", copy_function=os.link),
    "refused-rival": lambda: (shutil.copytree("original", "rival"), cut_log("rival", 2)),
    "backup": restore_a_backup,
}


def as_a_user(job):
    """A refused run's disk fills as it logs step 5, so nothing saves that step. Returns the runs in memory."""
    name, write = job.config.sample.prompt, MetricsLog.write

    def write_until_full(log, metrics):
        if name.startswith("refused") and metrics["step"] == 5:
            raise OSError(errno.ENOSPC, "full")
        write(log, metrics)

    dist.barrier()
    if dist.get_rank() == 0:
        BEFORE.get(name, int)()
        renew_run_id(job.config.run.folder)
    dist.barrier()
    with patch.object(MetricsLog, "write", write_until_full):
        train_rank(job)
    dist.barrier()
    return len(list(Path(job.config.recovery.memory_dir).glob("*")))


def test_each_folder_finds_the_steps_that_its_log_leads_up_to_and_no_others(on_ranks, tmp_path):
    def case(name, folder, memory, *others):
        return name, [*QUICK, f"sample.prompt={name}", f"run.dir={folder}", f"recovery.memory_dir={memory}", *others]

    cases = [
        case("calm", "calm", "memory"),
        *(case("refused-old", "old", "a"), case("moved", "moved", "elsewhere")),
        *(case("refused-target", "target", "b"), case("linked", "target", "b")),
        *(case("refused-original", "original", "c"), case("refused-rival", "rival", "c", "optimizer.lr=0.1")),
        *(case("copy", "copy", "c"), case("original", "original", "c")),
        *(case("refused-replaced", "replaced", "d"), case("backup", "replaced", "d"), case("aside", "aside", "d")),
    ]
    runs = on_ranks(as_a_user, 2, dict(cases))
    for name in ("moved", "linked", "copy", "original", "aside"):
        assert "resumed      step 5" in runs[name].out, name
    for name in ("moved", "linked", "copy", "original", "aside", "backup"):
        assert exact(runs[name].metrics) == exact(runs["calm"].metrics), name
    assert "resumed" not in runs["backup"].out + runs["refused-rival"].out
    assert not list((tmp_path / "a").iterdir())
    # The rival's memory stays to the end.
    left = {"linked": 0, "copy": 2, "original": 1, "backup": 1, "aside": 0}
    assert {name: runs[name].value for name in left} == left
    assert all("holds steps for another run" in runs[name].out for name in ("copy", "backup"))
    assert not (tmp_path / "copy/metrics.jsonl").samefile(tmp_path / "original/metrics.jsonl")


def test_a_copy_that_shares_the_checkpoints_through_a_link_is_refused(tmp_path):
    run = tmp_path / "run"
    for folder in (run, tmp_path / "scratch"):
        folder.mkdir()
    (run / "checkpoints").symlink_to(tmp_path / "scratch")
    run_id = renew_run_id(run)
    shutil.copytree(run, tmp_path / "copy", symlinks=True)
    with pytest.raises(UsageError, match=f"shares its checkpoints with {run} through"):
        renew_run_id(tmp_path / "copy")
    assert renew_run_id(run.rename(tmp_path / "renamed")) == run_id


ABOUT = {"groups": [[0]], "lineage": "one", "config": {"checkpoint": {"keep": 1}}}
HELD = [(Chunk("w", torch.int64, (), (), ()), torch.tensor(1))]


def test_a_part_that_a_copy_has_cut_short_replaces_no_checkpoint(tmp_path):
    make_run_id(tmp_path)
    checkpoints = CheckpointManager(tmp_path)
    for step in (1, 2):
        checkpoints.partial("one", step).add(0, {0}, HELD, ABOUT, {"step": step})
    os.truncate(next(checkpoints.partial("one", 2).path.glob("*/*.distcp")), 10)
    checkpoints.tidy()
    assert saved(tmp_path, "") == ["step-00000001"]
