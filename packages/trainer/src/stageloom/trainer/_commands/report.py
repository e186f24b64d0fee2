"""`stageloom report`. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.core import UsageError
from stageloom.trainer._text import printable


def report(
    source: Annotated[
        Path,
        typer.Argument(metavar="SOURCE", help="A run's folder, or a plan's file.", show_default=False, readable=False),
    ],
    out: Annotated[
        Path | None, typer.Option(help="By default report.html in the folder, or the plan's name with .html.")
    ] = None,
) -> None:
    """Make one HTML page of a run or a plan.

    The page has no scripts and loads nothing, so it can be sent as it is. A run need not have finished.

    \b
    Example:
      stageloom train examples/quickstart.yaml
      stageloom report runs/quickstart --out quickstart.html
    """
    from stageloom.trainer._run.folder import REPORT
    from stageloom.trainer._workflows.report.pages import plan_page, run_page

    page = run_page(source) if source.is_dir() else plan_page(source)
    out = out or (source / REPORT if source.is_dir() else source.with_suffix(".html"))
    if out.suffix.lower() not in (".html", ".htm") or out.resolve() == source.resolve():
        raise UsageError(f"The page will not be written over {out}. Give --out a new name that ends in .html.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise UsageError(f"{out} cannot be written: {error.strerror}. Choose another with --out.") from None
    print(printable(f"Wrote {out}"))
