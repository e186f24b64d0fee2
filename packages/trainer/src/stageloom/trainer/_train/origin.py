"""`checkpoint.init_from`: finding the checkpoint that a new run starts from. It is only ever read."""

import os
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import exists, user_path
from stageloom.trainer._run.folder import CHECKPOINTS
from stageloom.trainer._run.saved import saved_steps, saved_value
from stageloom.trainer._train.configs.schema import Config


def find_origin(config: Config) -> Path | None:
    return config.checkpoint.origin(config.run.folder)


def check_origin(config: Config) -> None:
    """What can be refused before the data is read."""
    if not (name := config.checkpoint.init_from):
        return
    given, run = (Path(os.path.realpath(each)) for each in (user_path(name), config.run.folder))
    theirs = given.parents[1] if given.parent.name == CHECKPOINTS else given
    if run == theirs or run.is_relative_to(theirs / CHECKPOINTS):
        raise UsageError(
            f"checkpoint.init_from={name} is the run in run.dir. A new run needs a folder of its own: set run.dir=... "
            "To resume that run, leave out checkpoint.init_from."
        )
    if saved_steps(run):
        return
    if not (origin := find_origin(config)):
        raise missing(name, given)
    if not config.checkpoint.reset_step and config.train.epochs is None:
        step = saved_value(origin, "step", part="progress")
        check_length(origin, step if isinstance(step, int) else 0, config.train.steps)


def missing(name: str, path: Path) -> UsageError:
    run = path.parent if path.name == CHECKPOINTS else path.parents[1] if path.parent.name == CHECKPOINTS else None
    if kept := saved_steps(run) if run else []:
        advice = f"That run keeps {', '.join(map(str, kept[:5]))}."
    elif exists(path / "config.json") or exists(path / "adapter_config.json"):
        advice = "A model's folder has no optimizer state, and goes in model.name."
    else:
        advice = f"Name a run's folder, or one of the steps in its {CHECKPOINTS} folder."
    return UsageError(f"checkpoint.init_from={name}: {path} holds no checkpoint. {advice}")


def check_length(origin: Path, step: int, steps: int) -> None:
    if steps <= step:
        raise UsageError(
            f"{origin} is at step {step}, and this run would end at step {steps}, since its steps count on from there. "
            "Raise train.steps or train.epochs, or count from step 1 with checkpoint.reset_step=true."
        )
