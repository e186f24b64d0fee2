"""`stageloom train`, on one rank."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from stageloom.core import UsageError, get_backend
from stageloom.precision import MasterWeights
from stageloom.profiler import Plan
from stageloom.trainer._checkpoint.chunks import Record
from stageloom.trainer._checkpoint.extra import ExtraState
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._distributed.collectives import on_first_rank
from stageloom.trainer._export.description import describe
from stageloom.trainer._export.save import save_weights
from stageloom.trainer._model.build import Model
from stageloom.trainer._model.revisions import write_revisions
from stageloom.trainer._objectives.build import build_objective, open_reference
from stageloom.trainer._objectives.reference import Reference
from stageloom.trainer._optimizer.build import build_optimizer
from stageloom.trainer._precision.build import build_policy
from stageloom.trainer._run.folder import SUMMARY, TRACE
from stageloom.trainer._train.banner import describe_job, describe_plan
from stageloom.trainer._train.callbacks.evaluation import evaluate, write_sample
from stageloom.trainer._train.callbacks.logger import Recorder, open_recorder
from stageloom.trainer._train.identity import check_same_model, identify_model
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.build import build_blocks, build_pipeline
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.pipeline.typical import profile_typical, typical_seconds
from stageloom.trainer._train.progress import Progress
from stageloom.trainer._train.recovery.checkpointer import InMemoryCheckpointer
from stageloom.trainer._train.recovery.plan import earlier_plan, noting_pinned, was_replanned, with_kernels_of
from stageloom.trainer._train.recovery.resume import ResumePoint, open_memory, open_start
from stageloom.trainer._train.schema import Config
from stageloom.trainer._train.step import TrainStep, require_finite
from stageloom.trainer._train.summary import Predictions, StepMeter, Summary

_BEARS_ON_THE_RESULT = (
    *("optimizer.", "precision.", "hiddens.", "mup.", "train.global_batch"),
    *("model.function", "model.dropout", "model.lora_dropout", "model.balancing_weight"),
    *(f"objective.{key}" for key in ("reduction", "mtp_", "beta", "gamma", "loss_type", "label_", "sft_weight")),
)


def train_rank(job: Job) -> None:
    config = job.config
    if config.run.deterministic:
        get_backend().make_deterministic()
    with open_recorder(config) as recorder:
        memory = open_memory(job)
        earlier = earlier_plan(job, memory, recorder.say)
        with open_start(job, memory, recorder.say, same_plan=earlier.has_same_stages) as start:
            plan = earlier.usable
            if plan and earlier.is_new:
                recorder.replan(plan)  # Only now, when no snapshot of other stages is left.
            if start.step == config.train.steps and on_first_rank((config.run.folder / SUMMARY).exists):
                _leave_finished(config, start, recorder)
            elif plan and (start.saved or was_replanned(plan)):
                _train(job, start, plan, recorder)
            else:
                _train(with_kernels_of(earlier.stored, job) if start.saved else job, start, None, recorder)


def _leave_finished(config: Config, start: ResumePoint, recorder: Recorder) -> None:
    """With other settings it is a mistake, or a loop over learning rates would pass for a success."""
    changes = start.changes()
    message = (
        f"{config.run.folder} holds a run that has finished its {start.step} steps, so nothing was trained"
        f"{''.join(f'; {change}' for change in changes.values())}. "
        "Raise train.steps to go on with it, or start a new run with run.dir=..."
    )
    regrouped = "train.micro_batch" in changes and config.objective.reduction != "token"
    if regrouped or any(key.startswith(_BEARS_ON_THE_RESULT) for key in changes):
        raise UsageError(message)
    recorder.say(message)


def _train(job: Job, start: ResumePoint, plan: Plan | None, recorder: Recorder) -> None:
    config, before = job.config, Progress.read(start.saved.progress) if start.saved else None
    model, blocks = build_blocks(job, build_policy(config.precision))
    offset = before.examples - start.step * config.train.global_batch if before else 0
    if not start.is_restart:
        recorder.say(describe_job(job, model, offset))
    typical = None if plan else profile_typical(job, model, blocks)
    batches = TrainingBatches(job.data.train, config, get_backend().device, offset=offset)
    with build_pipeline(job, model, blocks, plan) as pipe:
        pipe.prediction = noting_pinned(pipe.prediction, job)
        pipe.deadline = partial(start.watchdog.deadline, pipe.prediction.step_seconds)
        replanned = was_replanned(pipe.prediction)
        if replanned or not start.is_restart:
            recorder.say(describe_plan(job, pipe))
        if before and ((plan and not replanned) or start.step == config.train.steps):
            figures = before.figures
        else:
            figures = Predictions.of(pipe.prediction, typical_seconds(job, pipe.prediction, typical))
        # The reference is the initial weights, so it is opened before any are restored.
        with open_reference(_covering(job, batches), pipe, recorder.say) as reference:
            steps = _Steps(job, model, pipe, reference, batches, recorder)
            optimizer = build_optimizer(job, model, pipe)
            summary = steps.run(start, optimizer, before, figures, new_plan=not (plan and before))
        save_weights(pipe, model, job.data.tokenizer, config.run.folder, optimizer.pairs())
        del optimizer
        writes = config.sample.tokens and config.objective.kind != "orm"
        recorder.finish(summary, write_sample(pipe, job) if writes else None)


def _describe(job: Job, model: Model) -> Record:
    """What an export needs beside a checkpoint's weights."""
    write_revisions(job.config.run.folder, job.commits)
    return describe(model, job.data.tokenizer, job.config.run.folder)


def _covering(job: Job, batches: TrainingBatches) -> Job:
    """The job with enough steps to meet every example that this run will, though its batch size has changed."""
    train = job.config.train
    steps = -(-batches.consumed(train.steps) // train.global_batch)
    return replace(job, config=replace(job.config, train=replace(train, steps=steps)))


@dataclass(frozen=True)
class _Steps:
    job: Job
    model: Model
    pipe: PlannedPipeline
    reference: Reference
    batches: TrainingBatches
    recorder: Recorder

    def run(
        self,
        start: ResumePoint,
        optimizer: MasterWeights,
        progress: Progress | None,
        figures: Predictions,
        *,
        new_plan: bool,
    ) -> Summary:
        job, pipe, config = self.job, self.pipe, self.job.config
        objective = build_objective(job)
        stepper = TrainStep(pipe, optimizer, config, objective, self.reference)
        state, extra = TrainingState(self.model, pipe, optimizer, start.hosts), ExtraState(self.model.module, pipe)
        about = {**start.about, **identify_model(job, self.model), "groups": state.groups, "shapes": state.shapes}
        if start.saved and progress:
            check_same_model(start.saved.about, about, config.run.folder)
            state.restore(start.saved.dtypes(), start.saved.fill)
            extra.restore(progress.extra_state)
            stepper.resume(start.step, progress.loss_scale)
            self.recorder.say(start.describe())
        self.recorder.begin(pipe, progress.metrics if progress else None, new_plan=new_plan)
        about["description"] = on_first_rank(partial(_describe, job, self.model))
        steps = range(start.step + 1, config.train.steps + 1)
        meter = StepMeter(steps, figures, trace=config.run.trace)
        with (
            InMemoryCheckpointer(config, pipe, state, about, start, self.recorder.say) as checkpointer,
            closing(self.batches.prefetched(steps)) as batches,
        ):
            for step in steps:
                trace = config.run.folder / TRACE if step == meter.traced_step else None
                with pipe.deadline(), meter.watching(step):
                    metrics = stepper.run(step, partial(next, batches), trace, checkpointer.before_update)
                meter.add(metrics.step_seconds)
                if job.data.held_out is not None and _evaluates_at(step, config):
                    held_out = evaluate(pipe, job.data.held_out, config, objective, self.reference)
                    require_finite("held-out loss", held_out["loss"], step)
                    metrics = replace(metrics, held_out=held_out)
                previous = progress.metrics.step_seconds if progress and step > steps.start else None
                examples, scale = self.batches.consumed(step), stepper.loss_scale()
                progress = Progress(metrics, examples, scale, figures, extra.record(), previous)
                checkpointer.keep(progress.record())
                self.recorder.step(metrics)
        return meter.summarize(metrics if steps or not progress else progress.metrics)


def _evaluates_at(step: int, config: Config) -> bool:
    return step % (config.evaluation.every or config.train.steps) == 0 or step == config.train.steps
