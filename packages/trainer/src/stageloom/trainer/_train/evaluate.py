"""`stageloom eval`, on one rank. It runs forwards only, builds no optimizer, and writes nothing."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import SGD

from stageloom.core import UsageError, get_backend
from stageloom.precision import MasterWeights
from stageloom.profiler import Plan, read_plan
from stageloom.schedules import BlockCost, Costs, Schedule, generate, place
from stageloom.trainer._checkpoint.best import StepChoice
from stageloom.trainer._checkpoint.extra import ExtraState, Stateful, stateful_modules
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._checkpoint.manifest import Checkpoint, DamagedError
from stageloom.trainer._checkpoint.state import TrainingState
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._distributed.collectives import on_all, on_first_rank
from stageloom.trainer._log import log
from stageloom.trainer._model.flops import count_flops
from stageloom.trainer._model.model import Model
from stageloom.trainer._run.folder import PREDICTION
from stageloom.trainer._run.saved import saved_steps, saved_value
from stageloom.trainer._train.callbacks.checkpointing import layout_name
from stageloom.trainer._train.callbacks.evaluation import Evaluation
from stageloom.trainer._train.identity import (
    check_origin_fits,
    check_same_model,
    config_record,
    identify,
    identify_model,
)
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.metrics import HELD_OUT, json_figures
from stageloom.trainer._train.origin import missing
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.build import place_model
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.pipeline.typical import FirstSteps
from stageloom.trainer._train.progress import Progress

_NEXT_LINE = "\n" + " " * 13
#: How the advice begins when a checkpoint is of another model. It is meant for training.
_TO_TRAIN = "Change that back to"
_TO_SCORE = "Give the run's own settings to score its checkpoint, or --step 0 to score the model that these name."


def evaluate_rank(job: Job, step: StepChoice = None) -> dict[str, Any]:
    """The step and its held-out figures, under their keys in metrics.jsonl."""
    config, held_out = job.config, job.data.held_out
    assert held_out is not None
    if config.run.deterministic:
        get_backend().make_deterministic()
    try:
        saved, source = on_first_rank(lambda: _choose(job, step), patient=True)
        if saved:
            on_all(partial(_verify, saved), patient=True)
        model, blocks = build_blocks(job)
        # With the run's microbatches and kernels, sums round as they did in it.
        plan = on_first_rank(lambda: _plan_of_the_run(job))
        kernels = job.plan.kernels if job.plan.kernels is not None else plan.profile.kernels if plan else {}
        rows = plan.layout.micro_batch if plan and not config.train.micro_batch else config.train.rows
        layout = config.parallel.layout(micro_batch=rows)
        log.info(f"model        {model.describe()}\nweights      {source}\nprecision    {config.precision.dtype}")
        log.info(f"layout       {layout}\ndata         {_NEXT_LINE.join(job.data.lines)}")
        with place_model(job, model, blocks, _by_weights(job, blocks), kernels, layout.shard) as pipe:
            batching = FirstSteps(job, count_flops(model)).batching(rows, reads_pixels=0 in pipe.local_blocks)
            batches = job.batches(get_backend().device, batching)
            with job.objective.running(job.context(pipe, batches)):
                if saved:
                    _restore(job, model, pipe, saved)
                figures = Evaluation(held_out, job.objective, batches, 0).figures(pipe)
            return {"step": pipe.step_index} | json_figures({HELD_OUT + name: each for name, each in figures.items()})
    except UsageError as error:
        if _TO_TRAIN in str(error):
            raise UsageError(str(error).partition(_TO_TRAIN)[0] + _TO_SCORE) from None
        raise


def _choose(job: Job, asked: StepChoice) -> tuple[Checkpoint | None, str]:
    """The checkpoint, if any, and where the weights come from in words."""
    folder, model = job.config.run.folder, job.config.model
    checkpoints, initial = CheckpointManager(folder), "the initial ones, drawn at random"
    if model.is_pretrained or model.function:
        initial = f"those of {model.name or model.function}"
        initial += f", with the adapter {model.lora_adapter}" if model.lora_adapter else ""
    if is_own := asked != 0 and bool(asked or checkpoints.steps()):
        path = checkpoints.path(checkpoints.find(asked))
    elif named := job.config.checkpoint.init_from:
        path = _origin(folder, named)
    else:
        return None, initial + f", since {folder} has no checkpoint" * (asked is None)
    try:
        saved = Checkpoint.read(path)
    except DamagedError as error:
        raise _damaged(path, error) from None
    identity, was = identify(job), saved.about["identity"]
    is_other = any(was.get(key, identity[key]) != identity[key] for key in ("weights", "whole_weights", "adapter"))
    if is_other and is_own and asked is None and model.is_pretrained:
        return None, f"{initial}, since the run in {folder} began from others"
    notes = check_origin_fits(saved.about, config_record(job.config), identity, path)
    return saved, _NEXT_LINE.join([f"step {saved.progress['step']}, from {path}", *notes])


def _origin(run: Path, named: str) -> Path:
    """The other run may have gone on, so a run that began from it says from which step."""
    began = saved_value(run, "origin") or {}
    path = Path(began["checkpoint"]) if began and Path(began["named"]) == Path(named) else user_path(named)
    if not (found := saved_steps(path)):
        raise missing(named, path)
    return found[0]


def _damaged(path: Path, error: DamagedError) -> UsageError:
    return UsageError(f"{path} is damaged: {error}. Choose another with --step.")


def _verify(saved: Checkpoint) -> None:
    try:
        saved.verify(slice(dist.get_rank(), None, dist.get_world_size()))
    except DamagedError as error:
        raise _damaged(saved.folder, error) from None


def _plan_of_the_run(job: Job) -> Plan | None:
    with suppress(UsageError):
        plan = read_plan(job.config.run.folder / PREDICTION)
        made_for = plan.profile.about.get("hardware"), plan.profile.about.get("dtype"), plan.global_batch
        if made_for == (get_backend().describe(), job.config.precision.dtype, job.config.train.global_batch):
            return plan
    return None


def _by_weights(job: Job, blocks: Sequence[nn.Module]) -> Schedule:
    """Only its stages are used. With no activations to keep, the weights are what fills a rank, so nothing is timed."""
    sizes = (max(1, sum(each.nbytes for each in chain(block.parameters(), block.buffers()))) for block in blocks)
    costs = Costs(blocks=tuple(BlockCost(forward=size, backward_input=size, backward_weight=0) for size in sizes))
    return generate("gpipe", place("gpipe", job.config.parallel.pipeline, len(blocks), costs=costs), 1)


def _restore(job: Job, model: Model, pipe: PlannedPipeline, saved: Checkpoint) -> None:
    """With an optimizer of no parameters, only the weights are read."""
    nothing, hosts = MasterWeights(SGD([{"params": []}], lr=0)), [""] * dist.get_world_size()
    state = TrainingState(model.module, pipe, nothing, hosts, frozen_too=model.spec.checkpoint is None)
    about = {"config": config_record(job.config), "shapes": state.shapes, **identify_model(model)}
    check_same_model(saved.about, about | {"optimizer": saved.about.get("optimizer", "AdamW")}, job.config.run.folder)
    state.restore(saved.index(), saved.fill)
    objective, parts = job.objective, stateful_modules(model.module, pipe)
    if saved.about["config"]["objective"]["kind"] == job.config.objective.kind:
        parts["objective:"] = Stateful("the objective", objective.state_dict, objective.load_state_dict)
    ExtraState(parts, pipe, layout_name(job)).restore(Progress.read(saved.progress).extra_state)
    pipe.step_index = saved.progress["step"]
