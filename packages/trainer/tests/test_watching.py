"""The best step, stopping early, saving by the clock, and samples."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from packages.trainer.tests.forked import read_metrics
from stageloom.core import UsageError
from stageloom.trainer import Callback, Trainer, load_config
from stageloom.trainer._checkpoint.best import Best
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._export.choosing import open_saved
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._train.recovery import checkpointer

USUAL = ["evaluation.every=1", "evaluation.tokens=16", "pipeline.schedule=1f1b", "train.global_batch=2"]
SCORED = [*USUAL, "evaluation.best=own_accuracy", "checkpoint.keep=2", "checkpoint.every=3", "train.steps=10"]
SCORED += ["model.dropout=0.2"]
SCORES = (math.nan, 0.5, math.inf, 0.5, 0.1, 0.2, 0.51, 0.3)


class Scores(Callback):
    """Only the last rank knows the figure."""

    def on_step_end(self, state):
        if state.rank == 1:
            state.metrics["held_out_own_accuracy"] = SCORES[state.step - 1]


class Clock(Callback):
    """A step takes a minute on the first rank's clock, and an hour on the other's."""

    now = 0

    def on_step_begin(self, state):
        self.now += 3600 if state.rank else 60


def watched(job):
    run, real = job.config.run.folder, checkpointer.time
    if dist.get_rank() == 0 and run.name == "rewound":
        shutil.copytree(run.with_name("patient"), run)
        (run / "summary.json").unlink()
        shutil.rmtree(run / "checkpoints/step-00000007")
    dist.barrier()
    clock = Clock()
    checkpointer.time = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=real.perf_counter)
    try:
        summary = train_rank(replace(job, callbacks=[Scores(), clock] * ("refused" not in run.name))).summary
    finally:
        checkpointer.time = real
    best = open_saved(run, "best").step if summary["best_step"] else None
    samples = sorted(path.name for path in run.glob("samples/*"))
    return SimpleNamespace(summary=summary, kept=CheckpointManager(run).steps()[::-1], best=best, samples=samples)


def test_the_best_step_patience_the_clock_and_samples(on_ranks, tmp_path):
    patient = [*SCORED, "run.dir=patient", "evaluation.min_delta=0.1", "sample.tokens=1", "sample.every=7"]
    lowest = [*SCORED, "evaluation.direction=min", "recovery.keep_last_step=false", "train.steps=6"]
    timed = ["evaluation.best=null", "evaluation.direction=null", "evaluation.every=0", "checkpoint.every=0"]
    timed += ["checkpoint.minutes=3.5", "checkpoint.keep=9", "sample.tokens=2", "sample.every=3"]
    cases = {
        "lowest": lowest,
        "timed": [*lowest, *timed],
        "stopped": [*patient, "evaluation.patience=2"],
        "again": [*patient, "evaluation.patience=2"],
        "resumed": [*patient, "evaluation.patience=5"],
        "rewound": [*patient, "evaluation.patience=4", "run.dir=rewound", "train.steps=6"],
        "unasked": [*USUAL, "train.steps=7", "checkpoint.keep=1", "run.dir=lowest"],
        "rescaled": [*lowest, "train.steps=8", "checkpoint.keep=1", "run.dir=lowest", "objective.reduction=microbatch"],
        "refused": [*USUAL, "evaluation.best=accuracy"],
    }
    runs = on_ranks(watched, 2, cases)
    found = {
        name: (run.value.summary["steps"], run.value.best, run.value.kept) for name, run in runs.items() if run.value
    }
    assert found == {
        "lowest": (6, 5, [5, 6]),
        "timed": (6, None, [4, 6]),
        "stopped": (4, 2, [2, 3, 4]),
        "again": (4, 2, [2, 3, 4]),
        # 0.51 is the best, and too small a gain to count. Step 6 may be gone back to, and its best is step 2.
        "resumed": (7, 7, [2, 6, 7]),
        "rewound": (6, 2, [2, 6]),
        "unasked": (7, 5, [5, 7]),
        # 0.3 is not compared with step 5's 0.1, whose checkpoint stays.
        "rescaled": (8, 8, [5, 8]),
    }
    assert "The checkpoint of step 5, the best until now, stays" in runs["rescaled"].out
    assert "is the best of steps 8 to 8" in runs["rescaled"].out
    assert [line["loss"] for line in runs["timed"].metrics] == [line["loss"] for line in runs["lowest"].metrics]
    assert runs["timed"].value.samples == ["step-00000003.txt", "step-00000006.txt"]
    assert (tmp_path / "timed/samples/step-00000006.txt").read_bytes() == (tmp_path / "timed/sample.txt").read_bytes()
    assert runs["resumed"].value.summary["best_value"] == 0.51
    assert "held_out_own_accuracy has not improved by more than 0.1 in 2 evaluations" in runs["stopped"].out
    assert "stopped early at step 4, so nothing was trained. Raise evaluation.patience to" in runs["again"].out
    assert (runs["resumed"].value.samples, runs["rewound"].value.samples) == (["step-00000007.txt"], [])
    assert (runs["refused"].refusal, runs["refused"].metrics) == (
        "evaluation.best=accuracy is no figure of this run. It has loss.",
        [],
    )


STUCK_SAVE = """
import os, signal, threading
from stageloom.trainer._checkpoint import manager
from stageloom.trainer._train.callbacks.evaluation import Evaluation
from stageloom.trainer._train.step import TrainStep

write, figures, run = manager.write_part, Evaluation.figures, TrainStep.run
fails = lambda: (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0")
manager.write_part = lambda *given: threading.Event().wait() if fails() else write(*given)
Evaluation.figures = lambda self, pipe: figures(self, pipe) | {"error": pipe.step_index}
TrainStep.run = lambda self, step, *given: (
    os.kill(os.getpid(), signal.SIGKILL) if step == 4 and fails() else run(self, step, *given)
)
"""


@pytest.mark.usefixtures("forked_ranks")
def test_a_rank_dies_with_the_best_checkpoint_half_written(stageloom, tmp_path):
    """The ranks have gone two steps further by then."""
    settings = [*USUAL, "evaluation.best=error", "checkpoint.keep=1", "train.steps=4", "model.num_hidden_layers=1"]
    stageloom("train", *settings, fault=STUCK_SAVE).succeeds()
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3, 4]
    assert CheckpointManager(tmp_path / "run").steps() == [4, 1]
    assert open_saved(tmp_path / "run", "best").step == 1


def test_nothing_is_best_until_a_figure_is_finite():
    best = Best("held_out_loss", False, "").after(1, math.nan, 0).after(2, None, 0).after(3, -math.inf, 0)
    assert (best.step, best.value, best.waited) == (0, None, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("evaluation.best=true", "must name a held-out figure"),
        ("evaluation.best=rewards/chosen", "set evaluation.direction"),
        ("evaluation.direction=max", "no effect without evaluation.best"),
        ("evaluation.min_delta=0.1", "no effect without evaluation.patience"),
        ("evaluation.patience=2 evaluation.every=0", "evaluation.every must be more than 0"),
        ("evaluation.best=loss evaluation.tokens=0", "evaluation.tokens must be more than 0"),
        ("sample.every=2", "needs sample.tokens"),
        ("checkpoint.minutes=0", "checkpoint.minutes must be"),
        ("objective.kind=orm data.path=examples/data/pairs.jsonl sample.every=1 sample.tokens=1", "cannot write"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(config_file, tmp_path, settings, message, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    with pytest.raises(UsageError, match=message):
        Trainer(
            load_config(config_file, [f"run.dir={tmp_path}/run", "data.sequence_length=99", *settings.split()])
        ).fit()
    assert not (tmp_path / "run").exists()
