"""`stageloom check`."""

import typer

from stageloom.trainer._commands._arguments import ConfigFile, Overrides, file_and_settings


def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Compare pipelined gradients with the unsplit model's.

    Runs the config's first batch through the pipeline and through the unsplit model, in float64 where the
    backend has it. Prints the worst differences, and exits 1 if any is more than rounding. Leaves run.dir alone.

    \b
    Example:
      stageloom check examples/quickstart.yaml parallel.pipeline=4 pipeline.schedule=1f1b
    """
    from stageloom.trainer._train.configs.load import load_config
    from stageloom.trainer._train.trainer import CommandTrainer

    if not CommandTrainer(load_config(*file_and_settings(config, overrides))).check():
        raise typer.Exit(1)
