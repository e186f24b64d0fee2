"""`stageloom mup sweep`: many short runs on one set of ranks. Each result is stored as soon as it is known."""

import hashlib
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch.distributed as dist

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Plan
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._model.build import Model
from stageloom.trainer._model.sizes import Size, resized
from stageloom.trainer._mup.config import MupConfig
from stageloom.trainer._objectives.build import build_objective, open_reference
from stageloom.trainer._optimizer.build import build_optimizer
from stageloom.trainer._precision.build import build_policy
from stageloom.trainer._run.folder import hold, write_json
from stageloom.trainer._text import read_text
from stageloom.trainer._train.callbacks.evaluation import evaluate
from stageloom.trainer._train.identity import changed_settings, config_record
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.build import build_blocks, build_pipeline
from stageloom.trainer._train.pipeline.layout_checks import check_layout
from stageloom.trainer._train.pipeline.plan import read_plan
from stageloom.trainer._train.pipeline.planned import PlannedPipeline
from stageloom.trainer._train.step import DivergedError, TrainStep

RESULTS = "results.json"
MUP, STANDARD = "muP", "standard"
_VERSION = 1
_MAX_CHARACTERS = 50_000_000
#: What does not change a run's loss, beyond rounding.
_IRRELEVANT = ("run.", "parallel.", "pipeline.", "checkpoint.", "recovery.", "sample.", "evaluation.", "data.cache_dir")


@dataclass(frozen=True)
class SweepRun:
    kind: str
    size: Size
    lr: float
    job: Job

    def key(self) -> str:
        """A result is reused only by a run with the same settings."""
        config, data = self.job.config, self.job.data
        # Those that are not at their defaults, so that new keys change nothing. Stored keys leave out fp32.
        changed = changed_settings({"precision": {"dtype": "fp32"}}, config_record(config))
        settings = {key: attrgetter(key)(config) for key in changed if not key.startswith(_IRRELEVANT)}
        examples = [split.fingerprint for split in (data.train, data.held_out) if split is not None]
        facts = [settings, config.run.seed, self.size, self.job.model.settings if config.model.name else None, examples]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:20]

    def __str__(self) -> str:
        sizes = f"width {self.size.width}, {self.size.layers} layers"
        return f"{self.kind}, {sizes}, lr {self.lr:.3g}, seed {self.job.config.run.seed}"


def sweep_folder(job: Job) -> Path:
    return job.config.run.folder / "sweep"


def plan_trials(
    job: Job, sizes: Sequence[Size], rates: Sequence[float], seeds: int, compare: bool
) -> Iterator[SweepRun]:
    if job.config.pipeline.plan:
        raise UsageError("pipeline.plan is for one size of model, and a sweep has several; leave it out")
    kinds = {MUP: job.config.mup} if job.config.mup.base_width else {}
    kinds |= {STANDARD: MupConfig()} if compare or not kinds else {}
    for size in sizes:
        sized = resized(job, size)
        config = sized.config
        if (ranks := config.parallel.pipeline) > sized.blocks:
            raise UsageError(f"parallel.pipeline={ranks} is more than the {sized.blocks} blocks of the smallest model")
        try:
            check_layout(config, sized.model)
        except UsageError as error:
            raise UsageError(f"at a width of {size.width}, {error}") from None
        microbatches = config.parallel.most_microbatches(config.train.microbatches)
        plan = read_plan(config.pipeline, ranks=ranks, blocks=sized.blocks, microbatches=microbatches)
        for kind, mup in kinds.items():
            for lr in rates:
                for seed in range(config.run.seed, config.run.seed + seeds):
                    run, optimizer = replace(config.run, seed=seed % 2**32), replace(config.optimizer, lr=lr)
                    own = replace(config, mup=mup, run=run, optimizer=optimizer)
                    yield SweepRun(kind, size, lr, replace(sized, config=own, plan=plan))


def read_results(folder: Path) -> dict[str, dict[str, Any]]:
    if not (path := folder / RESULTS).exists():
        return {}
    try:
        record = json.loads(read_text(path, "the sweep's results", _MAX_CHARACTERS))
    except (json.JSONDecodeError, RecursionError):
        record = None
    match record:
        case {"version": version} if version != _VERSION:
            raise UsageError(f"{path} has version {version!r}, and this stageloom reads {_VERSION}")
        case {"runs": dict(runs)} if all(map(_is_result, runs.values())):
            return runs
    raise UsageError(f"{path} is damaged. Move it away to start the sweep again.")


def sweep_rank(trials: Sequence[SweepRun]) -> list[float]:
    """Each trial's final loss, which is infinite if it diverged."""
    folder, leads = sweep_folder(trials[0].job), dist.get_rank() == 0
    predictions: dict[Size, Plan] = {}
    with hold(folder) if leads else nullcontext():
        shared = [read_results(folder) if leads else {}]
        dist.broadcast_object_list(shared, src=0)
        results = shared[0]
        waiting = [trial for trial in trials if trial.key() not in results]
        _say(f"{len(trials)} runs, of which {len(trials) - len(waiting)} are in {folder / RESULTS} already")
        for number, trial in enumerate(waiting, 1):
            model, blocks = build_blocks(trial.job, build_policy(trial.job.config.precision))
            with build_pipeline(trial.job, model, blocks, predictions.get(trial.size)) as pipe:
                predictions[trial.size] = pipe.prediction
                loss = final_loss(trial.job, model, pipe)
            about = {"kind": trial.kind, **trial.size._asdict(), "lr": trial.lr, "seed": trial.job.config.run.seed}
            results[trial.key()] = {**about, "loss": loss}
            if leads:
                write_json(folder / RESULTS, {"version": _VERSION, "runs": results})
            _say(f"[{number}/{len(waiting)}] {trial}: {'diverged' if loss is None else f'loss {loss:.4f}'}")
    return [math.inf if (loss := results[trial.key()]["loss"]) is None else loss for trial in trials]


def final_loss(job: Job, model: Model, pipe: PlannedPipeline) -> float | None:
    """The held-out loss or, without held-out data, the mean over the last tenth of the steps."""
    config, objective = job.config, build_objective(job)
    batches, steps = TrainingBatches(job.data.train, config, get_backend().device), config.train.steps
    # A cached reference is kept in the run's folder, and each size has another.
    live = replace(job, config=replace(config, objective=replace(config.objective, reference="live")))
    with open_reference(live, pipe, _say) as reference:
        stepper = TrainStep(pipe, build_optimizer(job, model, pipe), config, objective, reference)
        try:
            losses = [stepper.run(step, batches.at(step)).loss for step in range(1, steps + 1)]
        except DivergedError:
            return None
        if job.data.held_out is None:
            return statistics.fmean(losses[-max(1, steps // 10) :])
        loss = evaluate(pipe, job.data.held_out, config, objective, reference)["loss"]
    return loss if math.isfinite(loss) else None


def _is_result(run: object) -> bool:
    return isinstance(run, dict) and isinstance(run.get("loss", ""), float | None)


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
