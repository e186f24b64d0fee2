"""The trainer's public face."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.best import step_choice
from stageloom.trainer._log import show_log
from stageloom.trainer._model.config import OFFERED_KEYS, ModelConfig
from stageloom.trainer._objectives.config import ObjectiveConfig
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._optimizer.config import BUILT_IN_KEYS, OptimizerConfig
from stageloom.trainer._run.folder import WEIGHTS, check_writable
from stageloom.trainer._train.callback import Callback
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.job import Job, read_job
from stageloom.trainer._train.origin import check_origin
from stageloom.trainer._train.scoring import scoring_job
from stageloom.trainer._user_code import holds_any, name_of

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer
    from torch.utils.data import Dataset

_DATA_SOURCES = ("held_out_function", "held_out_path", "held_out_split", "format", "subset", "split")


class Trainer:
    """Trains a model across ranks, with checkpoints and recovery. docs/python.md describes each argument.

    A part that is given takes the place of its section of `config`. Each rank gets a copy of it.
    """

    _from_script = True

    def __init__(
        self,
        config: Config,
        *,
        model: Sequence[nn.Module] | nn.Module | Callable[..., Any] | None = None,
        data: Dataset[Any] | None = None,
        held_out: Dataset[Any] | None = None,
        objective: Objective | None = None,
        optimizer: Callable[..., Optimizer] | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        self._callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        _require("config", config, Config, "load_config gives one")
        for callback in self._callbacks:
            _require("each callback", callback, Callback, "pass an instance of a subclass")
        if held_out is not None and data is None:
            raise UsageError("held_out= goes with data=. For files, set data.held_out_path.")
        self.config = config = replace(config)
        if model is not None:
            if config.model.name and not config.data.tokenizer:  # The tokens stay those that the config means.
                config.data = replace(
                    config.data, tokenizer=config.model.name, tokenizer_revision=config.model.revision
                )
            sizes = {key: getattr(config.model, key) for key in OFFERED_KEYS}
            config.model = ModelConfig(function=name_of(model), given=model, **sizes)
        if data is not None:
            given = (data,) if held_out is None else (data, held_out)
            sources: dict[str, Any] = dict.fromkeys(_DATA_SOURCES)
            sources |= zip(("function", "held_out_function"), map(name_of, given), strict=False)
            config.data = replace(config.data, path="", sources={}, given=given, **sources)
        if objective is not None:
            _require("objective", objective, Objective, "pass an instance of a subclass")
            config.objective = ObjectiveConfig(kind=name_of(objective), given=objective)
        if optimizer is not None:
            if not callable(optimizer):
                raise UsageError(
                    "optimizer= takes a class or a function that makes one from a rank's parameters, such as "
                    "functools.partial(torch.optim.SGD, lr=0.1)"
                )
            usual = {key: getattr(OptimizerConfig(), key) for key in BUILT_IN_KEYS}
            is_class = isinstance(getattr(optimizer, "func", optimizer), type)
            lr = config.optimizer.lr if is_class and "lr" not in getattr(optimizer, "keywords", ()) else None
            config.optimizer = replace(
                config.optimizer, name=name_of(optimizer), args={}, lr=lr, given=optimizer, **usual
            )

    def fit(self) -> dict[str, Any]:
        """Start the ranks or join torchrun's, resume if run.dir holds a run, and train. Returns summary.json's content.

        Modules, an objective and callbacks that were given then have the state that the run ended with.
        """
        check_origin(self.config)
        self.config.tracking.check_installed()
        job = self._job()
        check_writable(job.config.run.folder)
        # Importing these takes seconds, so every mistake that can be caught without them is caught above.
        import torch

        from stageloom.trainer._checkpoint.extra import decode
        from stageloom.trainer._export.saved import load_weights
        from stageloom.trainer._train.callbacks.best import check_best
        from stageloom.trainer._train.callbacks.checkpointing import stateful_parts
        from stageloom.trainer._train.callbacks.samples import check_samples
        from stageloom.trainer._train.loop import train_rank
        from stageloom.trainer._train.recovery.supervisor import run_supervised

        check_best(job)
        check_samples(job)
        summary, states = run_supervised(train_rank, job, from_script=self._from_script)
        loaders = {name: part.load_state_dict for name, part in stateful_parts(job.objective, job.callbacks).items()}
        if job.config.model.is_built:
            load_weights(model := job.config.model.given_module(), job.config.run.folder / WEIGHTS)
            loaders |= {name: module.set_extra_state for name, module in model.named_modules()}
        for name in filter(states.__contains__, loaders):
            loaders[name](decode(states[name], torch.device("cpu")))
        return summary

    def check(self) -> bool:
        """Whether the first step's loss and gradients are the unsplit model's. It leaves run.dir alone."""
        job = self._job()
        from stageloom.trainer._launch.ranks import launch
        from stageloom.trainer._train.check import check_rank

        return launch(check_rank, job, ranks=job.config.parallel.ranks, from_script=self._from_script)

    def evaluate(self, step: int | str | None = None) -> dict[str, Any]:
        """The held-out figures of a kept checkpoint, by default the newest. It leaves run.dir alone.

        `step` may be "best". With 0, or if there is no checkpoint, the model is scored as the config gives it.
        """
        show_log()
        choice, job = step_choice(step), scoring_job(self.config, partial(prepare_job, callbacks=self._callbacks))
        from stageloom.trainer._launch.ranks import launch
        from stageloom.trainer._train.evaluate import evaluate_rank

        ranks = job.config.parallel.ranks
        return launch(partial(evaluate_rank, step=choice), job, ranks=ranks, from_script=self._from_script)

    def _job(self) -> Job:
        show_log()
        return prepare_job(self.config, self._callbacks)


class CommandTrainer(Trainer):
    """For the command, whose process has run nothing else."""

    _from_script = False


def prepare_job(config: Config, callbacks: Sequence[Callback] = (), *, weights: bool = True) -> Job:
    """With a real dtype and a whole layout. Under torchrun every rank calls this."""
    job = read_job(config, callbacks, weights=weights)
    if config.model.is_built:
        _refuse_references(job)
    from stageloom.trainer._train.auto.resolve import (
        resolve,
    )  # It needs torch, and a mistake above should not wait for that.

    job = resolve(job)
    job.model.import_code()
    return job


def _refuse_references(job: Job) -> None:
    """A rank trains a copy of the given blocks, so whatever refers to them would see their first weights for ever."""
    from stageloom.trainer._torch_private import has_gradient_hooks

    model = job.config.model.given_module()
    trained = [each for each in model.parameters() if each.requires_grad]
    parts = {type(each).__name__: each for each in (job.objective, *job.callbacks)}
    parts |= {"the optimizer's function": job.config.optimizer.given, "a block's function or hook": deepcopy(model)}
    if name := next((name for name, part in parts.items() if holds_any(part, trained)), None):
        raise UsageError(
            f"{name} refers to the weights of model=, and the ranks train copies of those. A callback finds the live "
            "ones in state.pipeline, and an optimizer's function can go by an attribute that you set on a parameter. "
            "For the initial weights, use a copy.deepcopy."
        )
    if name := next((name for name, each in model.named_parameters() if has_gradient_hooks(each)), None):
        raise UsageError(f"{name} has a hook, which a copy of it would lose. Change its grad in on_before_update.")


def _require(what: str, value: object, kind: type, advice: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{what} must be a {kind.__name__}, not {value!r:.60}; {advice}")
