"""`stageloom doctor`."""

from pathlib import Path
from typing import Annotated

import typer


def doctor(
    ranks: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="For every check. By default one on each device, and two for training."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The report.", readable=False)] = Path("doctor.json"),
    timeout: Annotated[int, typer.Option(min=1, max=86400, metavar="SECONDS", help="For each check.")] = 240,
) -> None:
    """Test this machine's devices, links, training and recovery.

    Takes a couple of minutes and downloads nothing. Prints each result with its remedy, writes a JSON report that is
    fit for a bug report, and exits 1 if anything fails.

    \b
    Example:
      stageloom doctor --ranks 4 --out report.json
    """
    from stageloom.trainer._workflows.doctor.checks import examine

    if not examine(ranks, out, timeout):
        raise typer.Exit(1)
