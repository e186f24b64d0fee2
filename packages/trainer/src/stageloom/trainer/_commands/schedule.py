"""`stageloom schedule`: plan, price and draw pipeline schedules. Nothing here imports torch."""

from pathlib import Path
from typing import Annotated

import typer

from stageloom.trainer._commands._options import MODES, SCHEDULES, Split, StagesPerRank
from stageloom.trainer._config.checks import choose, whole_numbers


def schedule(
    case_file: Annotated[
        Path | None, typer.Argument(metavar="CASE", help="A JSON file of block costs and a limit.")
    ] = None,
    kind: Annotated[str | None, typer.Option(help=f"{SCHEDULES}. By default auto.")] = None,
    recompute: Annotated[str | None, typer.Option(help=f"{MODES}. By default none, or searched for auto.")] = None,
    ranks: Annotated[int | None, typer.Option(help="Replaces the case's. Without a case, costs are 1.")] = None,
    microbatches: Annotated[int | None, typer.Option(help="Replaces the case's.")] = None,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For each rank, such as 64GiB, or none.")
    ] = None,
    stages_per_rank: StagesPerRank = None,
    split: Split = None,
    source: Annotated[Path | None, typer.Option("--from", help="Price this schedule: JSON, text or CSV.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Tabulate every kind; --out gets the best.")] = False,
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="<path>", help="Write the schedule: JSON, or torch's .csv, or .txt. May be repeated."),
    ] = None,
    svg: Annotated[Path | None, typer.Option(help="Draw the step, with each rank's memory.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write the simulated step as a Perfetto trace.")] = None,
) -> None:
    """Find, price and draw a pipeline schedule.

    All figures are simulated.

    \b
    Examples:
      stageloom schedule examples/case.json --out answer.json --svg answer.svg
      stageloom schedule --ranks 4 --microbatches 8 --kind zb-v
      stageloom schedule examples/case.json --compare
    """
    from stageloom import schedules
    from stageloom.trainer._workflows.schedule import arguments
    from stageloom.trainer._workflows.schedule.plans import ScheduleOptions, make_plan, priced
    from stageloom.trainer._workflows.schedule.report import ScheduleReport, write_outputs

    arguments.check_combination(kind, source, compare, stages_per_rank, split)
    arguments.check_outputs([*(out or ()), svg, trace], [case_file, source])
    name = choose("--kind", kind or "auto", ("auto", *schedules.KINDS))
    mode = None if recompute is None else choose("--recompute", recompute, schedules.RECOMPUTE_MODES)
    options = ScheduleOptions(mode, stages_per_rank, whole_numbers("--split", split))
    case = schedules.read_case(case_file) if case_file else None
    if source:
        given = schedules.read_schedule(source, costs=case.costs if case else None, split=options.split)
        case = case or arguments.unit_case(given.ranks, given.microbatches, sum(given.split))
    elif case is None:
        case = arguments.unit_case(ranks, microbatches, arguments.unit_blocks(name, ranks or 1, options))
    case = arguments.overridden(case, ranks, microbatches, memory_limit)
    report = ScheduleReport(case, units=case_file is not None)
    if source:
        arguments.check_shape(given, case)
        plans = [priced(source.name, options.recomputed(given, case), case)]
    else:
        plans = report.compare(options) if compare else [make_plan(name, case, options)]
    best = min(plans, key=lambda plan: (not report.fits(plan), plan.result.step_time))
    if not compare:
        report.describe(best)
    write_outputs(best, plans, report, out or [], svg, trace)
