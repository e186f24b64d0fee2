"""The files that describe a run: its config, its plan, its metrics and its summary. The first rank writes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Plan, write_plan
from stageloom.schedules import Pipeline, write_schedule
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._files import write_whole
from stageloom.trainer._log import log
from stageloom.trainer._run import folder
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.metrics import MetricsLog, json_figures
from stageloom.trainer._train.plan_request import kernels_record
from stageloom.trainer._train.summary import Summary


class RunLogger(Callback):
    """It begins once the pipeline is built, so that a run which cannot start leaves the folder as it was."""

    def __init__(self, config_text: str, new_plan: Plan | None) -> None:
        self._config_text, self._new_plan = config_text, new_plan
        self._log: MetricsLog | None = None

    def on_train_begin(self, state: TrainerState) -> None:
        run = state.folder
        with writing(run):
            if not state.metrics and (earlier := folder.set_aside(run)):
                log.info(
                    f"{run} held a run with no checkpoint, now in {earlier}. This one starts at step {state.step + 1}."
                )
            # A run that was stopped while it wrote its sample has weights and no summary.
            if (run / folder.SUMMARY).exists() or (
                state.step and not state.is_last_step and (run / folder.WEIGHTS).exists()
            ):
                # The run is being extended, and its old weights must not pass for its result.
                folder.set_aside(run, (folder.WEIGHTS, folder.SAMPLE, folder.SUMMARY))
            if self._new_plan:
                # The config marks a whole plan, so it is written last.
                (run / folder.CONFIG).unlink(missing_ok=True)
                store_plan(run, self._new_plan)
                store_kernels(run, state.pipeline)
            write_whole(run / folder.CONFIG, self._config_text.encode())
            self._log = MetricsLog(run, state.metrics or None)

    def on_log(self, state: TrainerState) -> None:
        assert self._log
        with writing(state.folder):
            self._log.write(
                json_figures(state.metrics) | ({"expert_load": state.expert_load} if state.expert_load else {})
            )

    def close(self) -> None:
        if self._log:
            self._log.close()


def store_plan(run: Path, plan: Plan) -> None:
    with writing(run):
        write_schedule(run / folder.SCHEDULE, plan.schedule)
        write_plan(run / folder.PREDICTION, plan)


def store_kernels(run: Path, pipe: Pipeline) -> None:
    with writing(run):
        folder.write_json(run / folder.KERNELS, kernels_record(pipe.kernels, get_backend().name, pipe.replans))


def store_summary(run: Path, summary: Summary, sample: str | None) -> None:
    """It marks the run as finished."""
    with writing(run):
        if sample is not None:
            write_whole(run / folder.SAMPLE, sample.encode())
        folder.write_json(run / folder.SUMMARY, asdict(summary))
    measured, predicted = (
        ", ".join(map(format_bytes, peaks)) for peaks in (summary.measured_peak_bytes, summary.predicted_peak_bytes)
    )
    corrected, first = summary.predicted_step_seconds, summary.first_predicted_step_seconds
    at_first = "" if first == corrected else f", and {first:.3g} s before the first step"
    log.info(f"step time    {summary.measured_step_seconds:.3g} s (predicted {corrected:.3g} s{at_first})")
    log.info(f"peak memory  {measured or 'not measured'} (predicted {predicted})")
    log.info(f"results      {run}")
    if sample is not None:
        log.info(f"\nThe model writes:\n\n{sample}")


@contextmanager
def writing(run: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write to run.dir {run}: {error.strerror}. Make room there, or choose another."
        ) from None
