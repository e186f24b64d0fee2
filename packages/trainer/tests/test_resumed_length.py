"""What a resumed run counts from the step where it resumes: its epochs, and the step to trace."""

import json
from contextlib import suppress

from stageloom.trainer._checkpoint.manifest import Checkpoint
from stageloom.trainer._train.callbacks.logger import RunLogger
from stageloom.trainer._train.loop import train_rank


def stopping(job):
    """Fails after the step that `sample.prompt` names, which leaves that step in host memory."""
    record = RunLogger.on_log

    def step(self, state):
        record(self, state)
        if str(state.step) == job.config.sample.prompt and not (marker := job.config.run.folder / "stopped").exists():
            marker.touch()
            raise InterruptedError

    RunLogger.on_log = step
    with suppress(InterruptedError):
        train_rank(job)
    RunLogger.on_log = record


def test_epochs_and_the_trace_count_from_the_resume(on_ranks, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 8)
    run = ["run.dir=run", "objective.kind=sft", "data.path=rows.jsonl", "evaluation.tokens=0", "pipeline.schedule=1f1b"]
    more = [*run, "train.epochs=3", "train.global_batch=4", "run.trace=true", "sample.prompt=5"]
    cases = {"first": [*run, "train.epochs=1", "train.global_batch=2"], "more": more, "restart": more, "again": more}
    runs = on_ranks(stopping, 1, cases)

    # Four steps of 2 rows, and then four of 4.
    assert [len(each.metrics) for each in runs.values()] == [4, 5, 8, 8]
    assert Checkpoint.read(tmp_path / "run/checkpoints/step-00000008").progress["examples"] == 3 * 8
    assert "8 steps of 4 rows: 3 epochs" in runs["more"].out
    assert "resumed      step 5, from host memory\n" in runs["restart"].out
    assert "step 8/8" in runs["restart"].out
    assert "has finished its 8 steps, so nothing was trained." in runs["again"].out
    assert json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"]


def without_summary(job):
    """As a run is left that was stopped while it wrote its sample."""
    (job.config.run.folder / "summary.json").unlink(missing_ok=True)
    stopping(job)


def test_the_weights_of_a_shorter_run_do_not_pass_for_the_result(on_ranks, tmp_path):
    run = ["run.dir=run", "evaluation.tokens=0", "pipeline.schedule=1f1b", "checkpoint.every=1", "sample.prompt=3"]
    on_ranks(without_summary, 1, {"first": [*run, "train.steps=1"], "more": [*run, "train.steps=4"]})
    assert not (tmp_path / "run/weights").exists()
