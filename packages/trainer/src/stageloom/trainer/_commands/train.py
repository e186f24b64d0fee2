"""`stageloom train`."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.trainer._commands._arguments import ConfigFile, Overrides, file_and_settings


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    plan: Annotated[Path | None, typer.Option(help="Run a plan that `stageloom plan` wrote.", readable=False)] = None,
) -> None:
    """Train a model across a pipeline.

    Starts the ranks on this machine or, under torchrun, joins its ranks. With no layout given, the planner picks one
    for the accelerators. Results go to run.dir, and running the same command again resumes.

    \b
    Examples:
      stageloom train examples/quickstart.yaml
      stageloom train examples/sft.yaml train.epochs=2 optimizer.lr=3e-3
      stageloom train data.path=README.md train.steps=100 parallel.pipeline=2
      torchrun --standalone --nproc-per-node 2 -m stageloom.trainer train examples/dpo.yaml
    """
    from stageloom.trainer._config.trees import escaped
    from stageloom.trainer._train.configs.load import load_config
    from stageloom.trainer._train.trainer import CommandTrainer

    file, settings = file_and_settings(config, overrides)
    CommandTrainer(load_config(file, [*settings, f"pipeline.plan={escaped(str(plan))}"] if plan else settings)).fit()
