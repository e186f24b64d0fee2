"""Everything that a run reads from the user, read and checked before a rank starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from stageloom import profiler
from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._data.prepare import Data, load_tokenizer, prepare_data
from stageloom.trainer._distributed.torchrun import check_world_size
from stageloom.trainer._model.defaults import check_tokens, fill_defaults
from stageloom.trainer._model.model import ModelSpec, describe_model
from stageloom.trainer._model.revisions import Commits, pin_revisions
from stageloom.trainer._train.load import load_config
from stageloom.trainer._train.pipeline.config import ParallelConfig
from stageloom.trainer._train.pipeline.layout_checks import check_layout
from stageloom.trainer._train.pipeline.plan import PlanRequest, read_plan
from stageloom.trainer._train.schema import Config


@dataclass(frozen=True)
class Reasons:
    """For the banner: why the dtype and the layout are as they are, if the config left them open."""

    dtype: str = ""
    layout: str = ""
    #: The devices that are shared or idle.
    devices: Sequence[str] = ()


@dataclass(frozen=True)
class Job:
    """A config, with the data, model and plan that it names."""

    config: Config
    data: Data
    model: ModelSpec
    #: The model's, and one for each depth of multi-token prediction.
    blocks: int
    plan: PlanRequest
    #: How many train.epochs asks for, if it is set.
    examples: float | None = None
    reasons: Reasons = field(default_factory=Reasons)
    commits: Commits = field(default_factory=dict)


def prepare_job(path: Path, overrides: Sequence[str], *, weights: bool = True) -> Job:
    """With a real dtype and a whole layout. Under torchrun every rank calls this.

    Without `weights`, a pretrained model's are neither downloaded nor read.
    """
    job = read_job(path, overrides, weights=weights)

    from stageloom.trainer._train.auto.resolve import (
        resolve,
    )  # It needs torch, and a mistake above should not wait for that.

    return resolve(job)


def read_job(path: Path, overrides: Sequence[str], *, weights: bool = True) -> Job:
    """With `auto` still open. Tokenising can take long, so it comes after everything else that can be refused."""
    config = load_config(path, overrides)
    saved = profiler.read_plan(user_path(config.pipeline.plan)) if config.pipeline.plan else None
    parallel = config.parallel
    is_open = bool(parallel.auto) or parallel.cpu_pipeline > 1
    if not is_open:
        check_world_size(parallel.ranks)
    commits = pin_revisions(config)
    tokenizer = load_tokenizer(config)
    described = config if weights else replace(config, model=replace(config.model, from_scratch=True))
    vocabulary, length = tokenizer.needed_rows if config.model.name else tokenizer.vocabulary, config.data.length
    model = describe_model(described, vocabulary)
    blocks = model.blocks + config.objective.mtp_depth
    _check_blocks(parallel, blocks)
    check_layout(config, model)
    ranks, microbatches = None if is_open else parallel.pipeline, parallel.most_microbatches(config.train.microbatches)
    plan = read_plan(config.pipeline, ranks=ranks, blocks=blocks, microbatches=microbatches, saved=saved)
    data = prepare_data(config, tokenizer)
    if config.data.length != length and not config.model.name:
        model = describe_model(described, vocabulary)
    check_tokens(config, model, data)
    fill_defaults(config, model, data)
    examples = config.train.epochs and config.train.epochs * len(data.train)
    config.train.count_steps(len(data.train))
    return Job(config, data, model, blocks, plan, examples, commits=commits)


def in_layout(job: Job, parallel: ParallelConfig) -> Job:
    """Refuses a layout in which the job's schedule cannot run."""
    _check_blocks(parallel, job.blocks)
    config, microbatches = job.config, parallel.most_microbatches(job.config.train.microbatches)
    plan = read_plan(
        config.pipeline, ranks=parallel.pipeline, blocks=job.blocks, microbatches=microbatches, saved=job.plan.saved
    )
    return replace(job, config=replace(config, parallel=parallel), plan=plan)


def _check_blocks(parallel: ParallelConfig, blocks: int) -> None:
    if parallel.pipeline > blocks:
        raise UsageError(
            f"parallel.pipeline={parallel.pipeline} is more than the model's {blocks} blocks "
            "(its layers, embedding and head). Lower it, or use a model with more layers."
        )
