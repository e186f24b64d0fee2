"""Everything that a run writes or prints goes through here, and only the first rank's recorder does anything."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict

import torch.distributed as dist

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Plan, write_plan
from stageloom.schedules import write_schedule
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._files import write_whole
from stageloom.trainer._run import folder
from stageloom.trainer._train.callbacks.display import Display
from stageloom.trainer._train.load import config_text
from stageloom.trainer._train.metrics import MetricsLog, StepMetrics
from stageloom.trainer._train.pipeline.plan import kernels_record
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.schema import Config
from stageloom.trainer._train.summary import Summary


class Recorder:
    """Records nothing. The ranks after the first have this one."""

    def say(self, text: str) -> None: ...

    def begin(self, pipe: PlannedPipeline, last: StepMetrics | None, *, new_plan: bool) -> None: ...

    def replan(self, plan: Plan) -> None: ...

    def step(self, metrics: StepMetrics) -> None: ...

    def finish(self, summary: Summary, sample: str | None) -> None: ...


class FolderRecorder(Recorder):
    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        self._config = config
        self._folder = config.run.folder
        self._cleanup = cleanup
        self._display = Display(config.train.steps)

    def say(self, text: str) -> None:
        self._display.say(text)

    def begin(self, pipe: PlannedPipeline, last: StepMetrics | None, *, new_plan: bool) -> None:
        """Called once the pipeline is built, so that a run which cannot start leaves the folder as it was."""
        self._display = Display(self._config.train.steps)  # A resume may have counted the steps of its epochs anew.
        self._cleanup.callback(self._display.end_bar)
        with self._writing():
            if not last and (earlier := folder.set_aside(self._folder)):
                self.say(
                    f"{self._folder} held a run with no checkpoint, now in {earlier}. This one starts from step 1."
                )
            has_steps_left = last is not None and last.step < self._config.train.steps
            # A run that was stopped while it wrote its sample has weights and no summary.
            if (self._folder / folder.SUMMARY).exists() or (
                has_steps_left and (self._folder / folder.WEIGHTS).exists()
            ):
                # The run is being extended, and its old weights must not pass for its result.
                folder.set_aside(self._folder, (folder.WEIGHTS, folder.SAMPLE, folder.SUMMARY))
            if new_plan:
                # The config marks a whole plan, so it is written last.
                (self._folder / folder.CONFIG).unlink(missing_ok=True)
                self.replan(pipe.prediction)
                folder.write_json(self._folder / folder.KERNELS, kernels_record(pipe.kernels, get_backend().name))
            write_whole(self._folder / folder.CONFIG, config_text(self._config).encode())
            self._log = MetricsLog(self._folder, last)
        self._cleanup.callback(self._log.close)

    def replan(self, plan: Plan) -> None:
        with self._writing():
            write_schedule(self._folder / folder.SCHEDULE, plan.schedule)
            write_plan(self._folder / folder.PREDICTION, plan)

    def step(self, metrics: StepMetrics) -> None:
        with self._writing():
            self._log.write(metrics)
        self._display.show(metrics)

    def finish(self, summary: Summary, sample: str | None) -> None:
        self._display.end_bar()
        with self._writing():
            if sample is not None:
                write_whole(self._folder / folder.SAMPLE, sample.encode())
            folder.write_json(self._folder / folder.SUMMARY, asdict(summary))
        measured, predicted = (
            ", ".join(map(format_bytes, peaks)) for peaks in (summary.measured_peak_bytes, summary.predicted_peak_bytes)
        )
        self.say(
            f"step time    {summary.measured_step_seconds:.3g} s (predicted {summary.predicted_step_seconds:.3g} s)"
        )
        self.say(f"peak memory  {measured} (predicted {predicted})")
        self.say(f"results      {self._folder}")
        if sample is not None:
            self.say(f"\nThe model writes:\n\n{sample}")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"cannot write to run.dir {self._folder}: {error.strerror}. Make room there, or choose another."
            ) from None


@contextmanager
def open_recorder(config: Config) -> Iterator[Recorder]:
    with ExitStack() as cleanup:
        yield FolderRecorder(config, cleanup) if dist.get_rank() == 0 else Recorder()
