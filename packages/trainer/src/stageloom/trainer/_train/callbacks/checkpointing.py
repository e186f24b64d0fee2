"""Restores a run's state, and keeps each step that ends: its tensors, its place in the data, and its parts' state."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from stageloom.trainer._checkpoint.chunks import Record
from stageloom.trainer._checkpoint.extra import ExtraState, Stateful, stateful_modules
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._distributed.collectives import on_first_rank
from stageloom.trainer._export.save import describe
from stageloom.trainer._log import log
from stageloom.trainer._model.model import Model
from stageloom.trainer._model.revisions import write_revisions
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._optimizer.build import class_name
from stageloom.trainer._optimizer.state import state_fields
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.identity import check_same_model, identify_model
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.metrics import json_figures
from stageloom.trainer._train.origin import missing
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.progress import Progress
from stageloom.trainer._train.recovery.checkpointer import InMemoryCheckpointer
from stageloom.trainer._train.recovery.resume import ResumePoint
from stageloom.trainer._train.step import TrainStep
from stageloom.trainer._train.summary import Predictions


def stateful_parts(objective: Objective, callbacks: Sequence[Callback]) -> dict[str, Objective | Callback]:
    """Those with a `state_dict` of their own, by the name that it is stored under."""
    found: dict[str, Objective | Callback] = {}
    if type(objective).state_dict is not Objective.state_dict:
        found["objective:"] = objective
    seen: Counter[str] = Counter()
    for callback in (each for each in callbacks if type(each).state_dict is not Callback.state_dict):
        seen[name := type(callback).__name__] += 1
        found[f"callback:{name}:{seen[name]}"] = callback
    return found


def layout_name(job: Job) -> str:
    """Under it each rank's own extra state is stored."""
    parallel = job.config.parallel
    others = "".join(f", {axis} {size}" for axis in ("expert", "context") if (size := getattr(parallel, axis)) > 1)
    return f"{parallel.pipeline}x{parallel.data}x{parallel.tensor}{others}"


class Checkpointing(Callback):
    """Every rank builds it together, which restores the step that the run starts from."""

    def __init__(
        self,
        job: Job,
        model: Model,
        pipe: PlannedPipeline,
        train_step: TrainStep,
        batches: TrainingBatches,
        start: ResumePoint,
        before: Progress | None,
        figures: Predictions,
    ) -> None:
        self._job, self._model, self._pipe, self._train_step = job, model, pipe, train_step
        self._batches, self._start, self._figures, self.progress = batches, start, figures, before
        optimizer = train_step.optimizer
        self._state = TrainingState(
            model.module,
            pipe,
            optimizer,
            start.hosts,
            frozen_too=model.spec.checkpoint is None,
            fields=partial(state_fields, job.config.optimizer),
        )
        parts = stateful_modules(model.module, pipe)
        for name, part in stateful_parts(job.objective, job.callbacks).items():
            # The loss is computed where the last block is.
            leads = part is job.objective and pipe.prediction.schedule.stages[-1].stop - 1 in pipe.local_blocks
            parts[name] = Stateful(type(part).__name__, part.state_dict, part.load_state_dict, leads)
        if not job.config.optimizer.is_built_in:
            parts["optimizer:"] = Stateful(
                "the optimizer", self._state.state_dict, self._state.load_state_dict, is_spread=True
            )
        self._extra = ExtraState(parts, pipe, layout_name(job))
        self._about = {
            **start.about,
            **identify_model(model),
            "groups": self._state.groups,
            "shapes": self._state.shapes,
        }
        self._about["optimizer"] = next(filter(None, pipe.gather(class_name(optimizer))))
        if saved := start.saved or start.origin:
            folder = start.origin.folder if start.origin else job.config.run.folder
            check_same_model(saved.about, self._about, folder, is_origin=bool(start.origin))
            try:
                self._state.restore(saved.index(), saved.fill)
            except FileNotFoundError:  # The other run has gone on, and pruned it while this one was being planned.
                if start.origin:
                    raise missing(str(job.config.checkpoint.init_from), folder) from None
                raise
            progress = Progress.read(saved.progress)
            # Callbacks belong to their own run, and so does another objective.
            is_other = saved.about["config"]["objective"]["kind"] != job.config.objective.kind
            left = ("callback:", *["objective:"] * is_other) if start.origin else ()
            self._extra.restore({key: text for key, text in progress.extra_state.items() if not key.startswith(left)})
            train_step.resume(start.step, progress.loss_scale, progress.update)
            log.info(start.describe())

    @contextmanager
    def protecting(self, state: TrainerState) -> Iterator[None]:
        """Around the steps. A failure inside it leaves the last finished step where a restart finds it."""
        job = self._job
        about = self._about | {"description": on_first_rank(partial(_describe, job, self._model))}
        may_write = job.model.runs_user_code or job.objective.writes_weights or bool(job.callbacks)
        last = state.step if state.stopping else state.steps
        with InMemoryCheckpointer(
            job.config, self._pipe, self._state, about, self._start, last, may_write=may_write
        ) as self._checkpointer:
            yield

    def on_before_update(self, state: TrainerState) -> None:
        self._checkpointer.before_update()

    def on_log(self, state: TrainerState) -> None:
        previous = (
            self.progress.metrics["step_seconds"] if self.progress and state.step > self._start.step + 1 else None
        )
        examples, scale = self._batches.consumed(state.step), self._train_step.loss_scale()
        extra, used = self._extra.record(), self._batches.used(state.step)
        metrics = json_figures(state.metrics)
        self.progress = Progress(
            metrics,
            examples,
            scale,
            self._figures,
            extra,
            previous,
            state.stopping,
            used,
            best=state.best,
            update=self._train_step.state(state.step),
        )
        self._checkpointer.keep(self.progress.record(), is_last=state.is_last_step)


def _describe(job: Job, model: Model) -> Record:
    """What an export needs beside a checkpoint's weights."""
    write_revisions(job.config.run.folder, job.commits)
    return describe(model, job.data.tokenizer, job.config.run.folder)
