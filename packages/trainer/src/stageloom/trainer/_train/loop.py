"""A run, on one rank."""

import gc
import json
import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Plan
from stageloom.trainer._distributed.collectives import gather, on_first_rank
from stageloom.trainer._export.save import save_weights
from stageloom.trainer._log import log
from stageloom.trainer._model.expert_load import loads_in
from stageloom.trainer._run.folder import SUMMARY
from stageloom.trainer._train.banner import describe_job, describe_plan
from stageloom.trainer._train.callback import Callback, TrainerState
from stageloom.trainer._train.callbacks.best import BestStep, best_so_far, is_out_of_patience
from stageloom.trainer._train.callbacks.checkpointing import Checkpointing
from stageloom.trainer._train.callbacks.display import Display
from stageloom.trainer._train.callbacks.evaluation import Evaluation
from stageloom.trainer._train.callbacks.experts import ExpertLoads
from stageloom.trainer._train.callbacks.logger import RunLogger, store_plan, store_summary
from stageloom.trainer._train.callbacks.replanning import Replanning
from stageloom.trainer._train.callbacks.samples import Samples
from stageloom.trainer._train.callbacks.tracing import Tracing
from stageloom.trainer._train.callbacks.tracking import Tracking
from stageloom.trainer._train.configs.load import config_text
from stageloom.trainer._train.identity import changed_parts, result_changes
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.metrics import json_figures
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.build import build_pipeline
from stageloom.trainer._train.pipeline.choosing import longest_seconds
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.progress import Progress
from stageloom.trainer._train.recovery.plan import earlier_plan, noting_pinned, was_replanned, with_kernels_of
from stageloom.trainer._train.recovery.resume import ResumePoint, open_memory, open_start
from stageloom.trainer._train.step import TrainStep
from stageloom.trainer._train.summary import Predictions, StepMeter


class Outcome(NamedTuple):
    """What the ranks hand back to the process that started them."""

    summary: dict[str, Any]
    #: Of the last step.
    extra_state: dict[str, str]


def train_rank(job: Job) -> Outcome:
    folder = job.config.run.folder
    if job.config.run.deterministic:
        get_backend().make_deterministic()
    if job.config.data.function and len(set(gather(job.data.train.fingerprint))) > 1:
        raise UsageError(
            "the ranks have different Datasets, so one would train on what another holds out. Under torchrun each "
            "process makes its own: seed any random_split alike, and give every rank the whole Dataset."
        )
    memory = open_memory(job)
    earlier = earlier_plan(job, memory)
    is_restart = _is_restart()
    with (
        Tracking(job.config.tracking, folder, is_restart=is_restart) as tracking,
        open_start(job, memory, same_plan=earlier.has_same_stages) as start,
    ):
        job, plan = job.with_settings("train", steps=start.steps), earlier.usable
        before = Progress.read(start.saved.progress) if start.saved else None
        if plan and earlier.is_new and not dist.get_rank():
            store_plan(folder, plan)  # Only now, when no snapshot of other stages is left.
        is_finished = on_first_rank((folder / SUMMARY).exists)
        # A run that a callback has stopped goes on only when the user starts it again.
        gave_up = is_out_of_patience(job, best_so_far(job, before))
        stays_stopped = bool(before and before.stopped and (not is_finished or is_restart or gave_up))
        if before and is_finished and (stays_stopped or start.step == start.steps):
            _leave_finished(job, start, gave_up=gave_up)
            last = before
            if not dist.get_rank():
                tracking.start()
        elif plan and (start.saved or was_replanned(plan)):
            last = _train(job, start, before, plan, stays_stopped, tracking)
        else:
            job = replace(job, plan=replace(job.plan, most_rows=earlier.most_rows))
            job = with_kernels_of(earlier.stored, job) if before else job
            last = _train(job, start, before, None, stays_stopped, tracking)
        return Outcome(on_first_rank(lambda: json.loads((folder / SUMMARY).read_bytes())), last.extra_state)


def _is_restart() -> bool:
    return on_first_rank(lambda: os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0")


def _leave_finished(job: Job, start: ResumePoint, *, gave_up: bool) -> None:
    """With other settings it is a mistake, or a loop over learning rates would pass for a success."""
    assert start.saved
    changes, parts = start.changes(), changed_parts(start.saved.about, start.about)
    end = f"stopped early at step {start.step}" if gave_up else f"finished its {start.step} steps"
    keys = " and ".join(["evaluation.patience"] * gave_up + ["train.steps"] * (start.step == start.steps))
    message = (
        f"{job.config.run.folder} holds a run that has {end}, so nothing was trained"
        f"{''.join(f'; {change}' for change in (*changes.values(), *parts))}. "
        f"Raise {keys or 'train.steps'} to go on with it, or start a new run with run.dir=..."
    )
    if parts or result_changes(changes, by_token=job.objective.reduction == "token"):
        raise UsageError(message)
    log.info(message)


def _train(
    job: Job, start: ResumePoint, before: Progress | None, plan: Plan | None, stopped: bool, tracking: Tracking
) -> Progress:
    config, folder = job.config, job.config.run.folder
    model, blocks = build_blocks(job)
    offset = start.examples - start.step * config.train.global_batch
    if not start.is_restart:
        log.info(describe_job(job, model, offset))
    with build_pipeline(job, model, blocks, plan) as pipe, ExitStack() as cleanup:
        pipe.prediction = noting_pinned(pipe.prediction, job)
        pipe.deadline = lambda: start.watchdog.deadline(longest_seconds(pipe.prediction, pipe.predicted_seconds))
        batches = job.batches(get_backend().device, pipe.batching, offset=offset, skipped=start.skipped)
        replanned = was_replanned(pipe.prediction)
        if replanned or not start.is_restart:
            log.info(describe_plan(job, pipe))
        steps = range(start.step + 1, 1 + (start.step if stopped else start.steps))
        if before and ((plan and not replanned) or not steps):
            figures = before.figures
        else:
            figures = Predictions.of(pipe.prediction, pipe.prediction.step_seconds)
        cleanup.enter_context(job.objective.running(job.context(pipe, batches, folder, steps.start)))
        train_step, meter = TrainStep(job, model, pipe), StepMeter(steps, figures, trace=config.run.trace)
        checkpointing = Checkpointing(job, model, pipe, train_step, batches, start, before, figures)
        state = TrainerState(
            step=start.step,
            steps=start.steps,
            rank=dist.get_rank(),
            folder=folder,
            pipeline=pipe,
            optimizer=train_step.optimizer,
            stopping=stopped,
            best=best_so_far(job, before, start.changes()),
        )
        state.metrics = dict(before.metrics) if before else {}

        callbacks: list[Callback] = [
            *job.callbacks,
            samples := Samples(job, model),
            Replanning(job, pipe, meter, resumed=bool(plan and before)),
            checkpointing,
        ]
        if job.data.held_out is not None:
            callbacks.insert(
                0, evaluation := Evaluation(job.data.held_out, job.objective, batches, config.evaluation.every)
            )
            if state.best and config.evaluation.figure:
                callbacks.insert(1, BestStep(job, state.best, partial(evaluation.figures, pipe)))
        if loads_in(model.module):
            callbacks.insert(0, ExpertLoads(model.module, config.parallel.ranks // config.parallel.pipeline))
        if meter.traced_step:
            callbacks.append(Tracing(meter.traced_step))
        if not state.rank:
            logger = RunLogger(config_text(config), None if plan and before else pipe.prediction)
            display = Display(start.steps, job.data.speed_unit, lambda at: batches.consumed(at) / len(batches.split))
            callbacks += [cleanup.enter_context(closing(logger)), tracking, cleanup.enter_context(closing(display))]
        # The logger clears the folder of an earlier run's files before any other callback writes to it.
        _call(sorted(callbacks, key=lambda each: not isinstance(each, RunLogger)), "on_train_begin", state)
        gc.collect()  # The models that were built to be measured or compared hold tensors in cycles.
        with checkpointing.protecting(state), closing(batches.prefetched(steps)) as microbatches:
            for state.step in steps:
                _call(callbacks, "on_step_begin", state)
                before_update = partial(_call, callbacks, "on_before_update", state)
                with pipe.deadline(), meter.watching(state.step):
                    own = train_step.run(state.step, partial(next, microbatches), state.trace, before_update)
                meter.add(own["step_seconds"], updated=own["grad_norm"] is not None)
                state.metrics = dict(own)
                _call(callbacks, "on_step_end", state)
                if job.callbacks:
                    _agree(pipe, state, own)
                _call(callbacks, "on_log", state)
                if state.stopping:
                    break

        save_weights(pipe, model, job.data.tokenizer, folder, train_step.optimizer.pairs())
        sample = samples.write(pipe)
        summary = meter.summarize(state.metrics, state.best)
        _call(callbacks, "on_train_end", state)
        pipe.gather(None)  # The summary marks the run as finished, so no rank may have anything left to fail at.
        if not state.rank:
            store_summary(folder, summary, sample)
    assert checkpointing.progress
    return checkpointing.progress


def _call(callbacks: Sequence[Callback], hook: str, state: TrainerState) -> None:
    for callback in callbacks:
        getattr(callback, hook)(state)


def _agree(pipe: PlannedPipeline, state: TrainerState, own: dict[str, Any]) -> None:
    """Any rank may stop the run or add a metric. Where several add one, the first's holds."""
    everyones = pipe.gather((state.stop_requested, json_figures(state.metrics, but=own)))
    state.stopping = any(stop for stop, _ in everyones)
    state.metrics = own | {name: value for _, added in reversed(everyones) for name, value in added.items()}
