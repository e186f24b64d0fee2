"""Everything that a run reads from the user, read and checked before a rank starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from stageloom import profiler
from stageloom.core import UsageError
from stageloom.schedules import read_schedule
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._data.base import Data
from stageloom.trainer._data.batches import TrainingBatches
from stageloom.trainer._data.batching import Batching
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._distributed.torchrun import check_world_size
from stageloom.trainer._model.model import ModelSpec, Size
from stageloom.trainer._model.revisions import Commits
from stageloom.trainer._objectives.distill import Distill, live_teacher
from stageloom.trainer._objectives.objective import Objective, RunContext
from stageloom.trainer._run.saved import saved_value
from stageloom.trainer._train import parts
from stageloom.trainer._train.callback import Callback
from stageloom.trainer._train.configs.parallel import ParallelConfig, names_file
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.layout_checks import beyond_plain_lora, check_layout
from stageloom.trainer._train.origin import find_origin
from stageloom.trainer._train.plan_request import PlanRequest, read_plan
from stageloom.trainer._train.teacher import check_teacher_data, describe_teacher

if TYPE_CHECKING:
    from pathlib import Path

    import torch

    from stageloom.schedules import Pipeline

_SCRATCH_RATE = 1.5e-3
_PROBE = "The 12 quick foxes' naïve\tdef f(x):\n  return 3.14 # Привет 你好"


@dataclass(frozen=True)
class Reasons:
    """For the banner: why the dtype and the layout are as they are, if the config left them open."""

    dtype: str = ""
    layout: str = ""
    #: The devices that are shared or idle.
    devices: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run's parts, with its own copy of the config in which every default is filled in."""

    config: Config
    data: Data
    model: ModelSpec
    objective: Objective
    #: The user's.
    callbacks: Sequence[Callback] = ()
    plan: PlanRequest
    #: How many train.epochs asks for, if it is set.
    examples: float | None = None
    reasons: Reasons = field(default_factory=Reasons)
    commits: Commits = field(default_factory=dict)
    #: Whether a microbatch is one row with no padding, and whether a pair's answers then share their prompt.
    flat: bool = False
    shares: bool = False
    #: The checkpoint that checkpoint.init_from meant when the command began, if the run had none of its own.
    origin: Path | None = None
    #: A fixed text's tokens, by which two tokenizers of one size are told apart.
    probe: Sequence[int] = ()

    @property
    def blocks(self) -> int:
        """With whole layers. The run's schedule may be for more."""
        return _blocks(self.model, self.objective)

    def can_be_cut_into(self, blocks: int) -> bool:
        return blocks == self.blocks or _is_in_halves(blocks, self.model, self.blocks)

    def with_settings(self, section: str, **values: Any) -> Job:
        return replace(self, config=replace(self.config, **{section: replace(getattr(self.config, section), **values)}))

    def with_seed(self, seed: int) -> Job:
        return replace(self.with_settings("run", seed=seed), model=replace(self.model, seed=seed))

    def resized(self, size: Size) -> Job:
        model = self.model.resized(size)
        return replace(self, config=replace(self.config, **model.sections()), model=model)

    def in_layout(self, parallel: ParallelConfig) -> Job:
        """Refuses a layout in which the job's model or schedule cannot run."""
        config = replace(self.config, parallel=parallel)
        return replace(self, config=config, plan=_plan_request(config, self.model, self.objective, self.plan.saved))

    def batches(
        self,
        device: torch.device,
        batching: Batching | None = None,
        *,
        offset: int = 0,
        skipped: Mapping[str, int] | None = None,
    ) -> TrainingBatches:
        """Without `batching`, whole steps in padded rows."""
        train, seed = self.config.train, self.config.run.seed
        batching = batching or Batching(train.rows)
        return TrainingBatches(
            self.data.train,
            device,
            batch=train.global_batch,
            batching=batching,
            seed=seed,
            offset=offset,
            skipped=skipped,
        )

    def context(
        self, pipeline: Pipeline, batches: TrainingBatches, folder: Path | None = None, first_step: int = 1
    ) -> RunContext:
        config, held_out = self.config, self.data.held_out
        return RunContext(
            pipeline=pipeline,
            model=self.model,
            precision=config.precision,
            batches=batches,
            steps=config.train.steps,
            held_out=held_out,
            folder=folder,
            timeout=config.pipeline.timeout,
            first_step=first_step,
        )


def read_job(config: Config, callbacks: Sequence[Callback] = (), *, weights: bool = True) -> Job:
    """With `auto` still open. Without `weights`, a pretrained model's are neither downloaded nor read.

    Tokenising can take long, so it comes after everything else that can be refused.
    """
    config = replace(config, **{each.name: replace(getattr(config, each.name)) for each in fields(config)[1:]})
    config.check()
    saved = profiler.read_plan(user_path(config.pipeline.plan)) if config.pipeline.plan else None
    if not config.parallel.is_open:
        check_world_size(config.parallel.ranks)
    origin = find_origin(config)
    earlier = origin or config.run.folder
    commits, objective = parts.pin_commits(config), parts.build_objective(config)
    _keep_bias_rate(config, earlier)
    tokenizer = parts.load_tokenizer(config) if parts.reads_tokens(config, objective) else None
    described = config if weights else replace(config, model=replace(config.model, from_scratch=True))
    model = replace(parts.describe_model(described, objective, tokenizer), config=config.model)
    data: Data | None = None
    # Its tower is among the blocks only if the data has images.
    if tokenizer and parts.may_see(config, objective):
        data = parts.prepare_tokens(config, objective, tokenizer)
        model = parts.with_images(config, model, data)
    model.check(adds_layers=bool(config.objective.mtp_depth))
    if config.mup.base_width and (setting := beyond_plain_lora(model)):
        raise UsageError(f"muP has no rule for {setting}. Leave out that, or the mup section.")
    objective, callbacks = objective.for_model(model), [*parts.build_callbacks(config), *callbacks]
    if isinstance(objective, Distill) and tokenizer:
        objective.teacher = describe_teacher(config, model, tokenizer, weights=weights)
    packing = parts.settle_packing(config, objective, model, data)
    plan = _plan_request(config, model, objective, saved)

    data = data or (parts.prepare_tokens(config, objective, tokenizer) if tokenizer else parts.open_examples(config))
    data = replace(data, lines=(*data.lines, *packing.notes))
    model = model.fitted_to(data, earlier)
    if isinstance(data, TokenData):
        config.data.sequence_length = data.length
        _check_tokens(config, model, data)
        if isinstance(objective, Distill):
            check_teacher_data(objective.teacher, data)
    config.model = model.config
    if config.optimizer.lr is None and config.optimizer.is_built_in:
        config.optimizer.lr = _default_rate(model, objective, earlier)
    examples = config.train.epochs and config.train.epochs * len(data.train)
    config.train.count_steps(len(data.train))
    return Job(
        config=config,
        data=data,
        model=model,
        objective=objective,
        callbacks=callbacks,
        plan=plan,
        examples=examples,
        commits=commits,
        flat=packing.flat,
        shares=config.data.length <= packing.shares_up_to,
        origin=origin,
        probe=list(tokenizer.encode_batch([_PROBE])[0]) if tokenizer else (),
    )


def _blocks(model: ModelSpec, objective: Objective) -> int:
    return model.blocks + objective.extra_blocks + objective.teacher_blocks


def _plan_request(config: Config, model: ModelSpec, objective: Objective, saved: profiler.Plan | None) -> PlanRequest:
    parallel, blocks = config.parallel, _blocks(model, objective)
    check_layout(parallel, config.train, model, blocks, live_teacher(objective))
    ranks, train = None if parallel.is_open else parallel.pipeline, config.train

    def microbatches(wanted: int) -> int:
        return parallel.most_microbatches(-(-train.global_batch // train.rows_for(wanted * parallel.data)))

    if _is_in_halves(pinned := _pinned_blocks(config, saved), model, blocks):
        blocks = pinned
    return read_plan(config.pipeline, ranks=ranks, blocks=blocks, microbatches=microbatches, saved=saved)


def _pinned_blocks(config: Config, saved: profiler.Plan | None) -> int:
    """0 if no file says, as torch's CSV does not. `read_plan` reports a bad one."""
    if saved:
        return saved.schedule.stages[-1].stop
    if names_file(name := config.pipeline.schedule) and not name.lower().endswith(".csv"):
        with suppress(UsageError):
            return read_schedule(user_path(name)).stages[-1].stop
    return 0


def _is_in_halves(count: int, model: ModelSpec, whole: int) -> bool:
    return whole < count <= whole + model.blocks - 2 and count == whole + model.count_halves()


def _keep_bias_rate(config: Config, run: Path) -> None:
    """A resumed run keeps its own. One that was saved before there was such a key did not move the biases."""
    model = config.model
    if model.name and model.bias_rate is None and (saved := saved_value(run, "config", "model")):
        model.bias_rate = saved.get("bias_rate", 0.0 if model.from_scratch else None)


def _default_rate(model: ModelSpec, objective: Objective, run: Path) -> float:
    """Telling whether a user's weights are pretrained takes building them twice, so a resumed run keeps its rate."""
    if model.is_custom and isinstance(saved := saved_value(run, "config", "optimizer", "lr"), float):
        return saved
    return model.default_rate(_SCRATCH_RATE, objective.tuning_rates[bool(model.config.lora_rank)])


def _check_tokens(config: Config, model: ModelSpec, data: TokenData) -> None:
    """A tokenizer may have added tokens for which its own model has no row. They must then not be used."""
    tokenizer, name = data.tokenizer, config.model.name
    if name and config.data.tokenizer not in (None, name) and saved_value(config.run.folder, "identity") is None:
        from stageloom.trainer._data.tokens.pretrained import check_loads_beside

        check_loads_beside(tokenizer, model.settings["model_type"])
    if tokenizer.vocabulary > model.vocabulary:
        if beyond := [token for token in data.used_tokens() if token >= model.vocabulary]:
            raise UsageError(
                f"the data has the token {tokenizer.decode(beyond[:1])}, and model.name={name} has no "
                "embedding for it. Take it out, or resize the embeddings with transformers' resize_token_embeddings."
            )
        tokenizer.vocabulary = model.vocabulary
