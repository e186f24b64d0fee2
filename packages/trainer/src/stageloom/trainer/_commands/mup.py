"""`stageloom mup`."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stageloom.core import UsageError
from stageloom.trainer._commands._arguments import (
    ConfigFile,
    Overrides,
    TakesSettings,
    option,
    read_config,
)
from stageloom.trainer._config.checks import check_range, choose
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._run.folder import check_writable
from stageloom.trainer._workflows.mup import grid

if TYPE_CHECKING:
    from stageloom.trainer._train.job import Job

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="""Tune a small model, and train a large one at its rate.

    \b
    Example:
      stageloom mup check examples/mup.yaml
    """,
)

Grow = Annotated[str | None, option("heads or head-size. By default, as the model has grown from its muP base.")]
PlotFile = Annotated[Path | None, option("A .png, .svg or .pdf file. By default, in run.dir.")]
Seeds = Annotated[int, option("How many seeds to average over.", "N", min=1, max=1024)]

_WIDEST = 1 << 17
_PLOTS = (".png", ".svg", ".pdf")


@app.command(cls=TakesSettings)
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    widths: Annotated[str | None, option("By default 1, 2, 4 and 8 times the base width, or 64.", "N,...")] = None,
    layers: Annotated[int, option("The most layers to build.", "N", min=1, max=1024)] = 2,
    lr: Annotated[str, option("Large, so that a few updates outweigh the initial values.")] = "0.01",
    steps: Annotated[int, option("Updates, all on one microbatch.", "N", min=1, max=1024)] = 3,
    seeds: Seeds = 1,
    tolerance: Annotated[float, option("The steepest slope against width that counts as flat.")] = 0.25,
    grow: Grow = None,
    plot: PlotFile = None,
) -> None:
    """Check that no module's output or update changes with width.

    Trains the config's model for a few steps at each width, on one rank. Prints each module's slope, and the
    offenders with their likely cause. Exits 1 if there are any.

    \b
    Examples:
      stageloom mup check examples/mup.yaml
      stageloom mup check examples/mup.yaml --widths 64,128,256,512,1024 --grow head-size
    """
    chosen = grid.sizes("--widths", widths, _WIDEST)
    if chosen and chosen[-1] < 2 * chosen[0]:
        raise UsageError("--widths must span at least a factor of 2 to show a slope, as 64,128,256 does")
    rate, grow = grid.rate("--lr", lr), _growth(grow)
    check_range("--tolerance", tolerance, 0.01, 1)

    if torchrun.is_rank():
        raise UsageError("`stageloom mup check` runs on one rank; start it without torchrun")
    job = _prepare(config, overrides, plot)

    from stageloom.trainer._launch.ranks import launch
    from stageloom.trainer._workflows.mup.check import check_rank, on_one_rank

    jobs = {}
    for width in chosen or [(job.config.mup.base_width or 64) * times for times in (1, 2, 4, 8)]:
        size = grid.at_width(job, width, grow)
        jobs[width] = on_one_rank(job.resized(size._replace(layers=min(size.layers, layers))), rate)
    result = launch(partial(check_rank, steps=steps, seeds=seeds, tolerance=tolerance), jobs, ranks=1)
    typer.echo(str(result))
    if job.config.mup.base_width is None:
        typer.echo("The config has no mup.base_width, so this is the standard parametrization.")
    _write_plot(result.plot, plot or job.config.run.folder / "mup-check.png")
    if not result.passed:
        raise typer.Exit(1)


@app.command(cls=TakesSettings)
def sweep(
    config: ConfigFile,
    overrides: Overrides = None,
    widths: Annotated[str | None, option("By default 1, 2 and 4 times the base width.", "N,...")] = None,
    layers: Annotated[str | None, option("Depths to try. By default the base's, or the model's.", "N,...")] = None,
    lrs: Annotated[str, option("Rates with commas between, or LOW:HIGH by factors of 2.")] = "2^-10:2^-4",
    seeds: Seeds = 1,
    compare: Annotated[bool, option("Also run the standard parametrization.", names="--compare")] = False,
    target_width: Annotated[int | None, option("For the printed config. By default the model's.")] = None,
    grow: Grow = None,
    plot: PlotFile = None,
) -> None:
    """Find the best learning rate on small models.

    Trains for train.steps at each size and rate, in the config's layout, and prints the config for the large model.
    Results go to run.dir/sweep, and the same command carries on from them.

    \b
    Examples:
      stageloom mup sweep examples/mup.yaml --widths 32,64,128 --target-width 1024
      stageloom mup sweep examples/mup.yaml --widths 64 --layers 2,4,8 --lrs 1e-3:3.2e-2 --compare
    """
    chosen = grid.sizes("--widths", widths, _WIDEST)
    depths = grid.sizes("--layers", layers, 1024)
    rates, grow = grid.rates("--lrs", lrs), _growth(grow)
    if target_width is not None:
        check_range("--target-width", target_width, 2, _WIDEST)
    job = _prepare(config, overrides, plot)
    mup = job.config.mup
    if mup.base_width is None and (compare or target_width or not chosen):
        raise UsageError("this sweep needs muP: set mup.base_width and mup.base_heads to the smallest model's sizes")

    from stageloom.trainer._launch.ranks import launch
    from stageloom.trainer._train.auto.resolve import resolve
    from stageloom.trainer._workflows.mup import curves
    from stageloom.trainer._workflows.mup.sweep import FOLDER, MUP, plan_trials, sweep_rank

    target = job.model.size() if target_width is None else grid.at_width(job, target_width, grow)
    if job.config.model.name and target != job.model.size():
        raise UsageError("model.name fixes the model's width, so leave --target-width out and name the large model")
    job.resized(target)  # Refuses now what could not be printed at the end.
    sizes = [
        grid.at_width(job, width, grow)._replace(layers=depth)
        for width in chosen or [(mup.base_width or 0) * times for times in (1, 2, 4)]
        for depth in depths or [mup.base_layers or target.layers]
    ]
    if mup.base_width and mup.base_layers is None and len(depths or ()) > 1:
        raise UsageError("a sweep over depths needs mup.base_layers, such as the smallest of them")
    # The layout is planned for the largest of the models that are trained.
    *smaller, largest = (job.resized(size) for size in sorted(sizes))
    chosen_for = resolve(largest, smaller).config
    job = replace(job, config=replace(job.config, parallel=chosen_for.parallel, precision=chosen_for.precision))
    trials = list(plan_trials(job, sizes, rates, seeds, compare))
    found = curves.collect(trials, launch(sweep_rank, trials, ranks=job.config.parallel.ranks))
    if torchrun.is_rank() and os.environ["RANK"] != "0":
        return
    for kind, own in found.items():
        typer.echo(f"\n{curves.describe(kind, own)}")
    typer.echo()
    _write_plot(partial(curves.plot, found), plot or job.config.run.folder / FOLDER / "sweep.png")
    if MUP in found:
        typer.echo(f"\n{curves.target_config(job, found[MUP], target)}")


@app.command(cls=TakesSettings)
def show(config: ConfigFile, overrides: Overrides = None) -> None:
    """Print each parameter's role and factors.

    The factors are on its initial values, its learning rate and its decay.

    \b
    Example:
      stageloom mup show examples/mup.yaml model.hidden_size=1024 model.num_attention_heads=64
    """
    from stageloom.trainer._train.job import read_job

    job = read_job(read_config(config, overrides), weights=False)
    if job.config.mup.base_width is None:
        raise UsageError("the config does not use muP; set mup.base_width and mup.base_heads")

    from stageloom.precision import Policy
    from stageloom.trainer._mup.scaling import describe_scaling
    from stageloom.trainer._train.pipeline.blocks import build_blocks

    typer.echo(describe_scaling(build_blocks(job, Policy())[0]))


def _growth(grow: str | None) -> str | None:
    return None if grow is None else choose("--grow", grow, ("heads", "head-size"))


def _prepare(config: str, overrides: list[str] | None, plot: Path | None) -> "Job":
    if plot and plot.suffix.lower() not in _PLOTS:
        raise UsageError(f"--plot {plot} must end in {', '.join(_PLOTS)}")

    from stageloom.trainer._train.job import read_job

    job = read_job(read_config(config, overrides), weights=False)
    if job.config.model.name and not job.config.model.from_scratch:
        raise UsageError("pretrained weights have only one width; set model.from_scratch=true to use the architecture")
    if job.config.checkpoint.init_from:
        raise UsageError("a checkpoint has only one width; leave out checkpoint.init_from")
    check_writable(job.config.run.folder)
    return job


def _write_plot(draw: Callable[[Path], object], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(path)
    except OSError as error:
        raise UsageError(f"the plot cannot be written to {path}: {error.strerror}. Name another --plot.") from None
    typer.echo(f"Wrote {path}.")
