"""The `stageloom` command. Each command imports what it needs when it runs, so that --help answers at once."""

import io
import sys
from typing import Annotated

import typer

from stageloom.core import StageloomError
from stageloom.trainer._commands import hiddens, mup
from stageloom.trainer._commands._arguments import RunsAlone, TakesSettings
from stageloom.trainer._commands.machine import backends, cache, doctor
from stageloom.trainer._commands.planning import plan, schedule, simulate
from stageloom.trainer._commands.profile import profile
from stageloom.trainer._commands.results import export
from stageloom.trainer._commands.results import report as report_command
from stageloom.trainer._commands.training import check, evaluate, prepare, train
from stageloom.trainer._launch.failures import Failure, report
from stageloom.trainer._launch.gc_tuning import collecting_rarely
from stageloom.trainer._log import show_log


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"stageloom {version('stageloom-trainer')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Train models too large for one device, on the fastest pipeline schedule that fits.

    \b
    Examples, in a clone of the repository:
      stageloom train examples/quickstart.yaml
      stageloom export runs/quickstart my-model
    """


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    for reads_config in (train, evaluate, check, prepare, profile):
        app.command("eval" if reads_config is evaluate else None, cls=TakesSettings)(reads_config)
    for command in (plan, simulate, schedule, export, report_command, cache, backends, doctor):
        app.command(cls=RunsAlone)(command)
    app.add_typer(mup.app, name="mup")
    app.add_typer(hiddens.app, name="hiddens")
    return app


def main() -> None:
    # A path or a sample that the terminal's encoding lacks must not end a run.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    show_log()
    try:
        with collecting_rarely():
            build_app()(prog_name="stageloom")
    except StageloomError as error:
        sys.exit(report(Failure.of(error)))
