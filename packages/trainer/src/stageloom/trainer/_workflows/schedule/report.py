"""Printing plans, and writing them to files."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import typer

from stageloom import schedules
from stageloom.core import UsageError
from stageloom.schedules import KINDS, Case
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._workflows.schedule.plans import ScheduledCase, ScheduleOptions, make_plan

#: A longer timeline than this would scroll the figures away.
_MOST_TIMELINE_RANKS = 32


class ScheduleReport:
    """Prints plans. Without `units`, times and sizes are plain numbers."""

    def __init__(self, case: Case, units: bool) -> None:
        self.case, self.units, self.bound = case, units, schedules.lower_bound(case)

    def fits(self, plan: ScheduledCase) -> bool:
        return self.case.memory_limit is None or max(plan.result.peak_memory) <= self.case.memory_limit

    def describe(self, plan: ScheduledCase) -> None:
        result, planned = plan.result, plan.schedule
        self._heading(plan.name)
        if planned.ranks <= _MOST_TIMELINE_RANKS:
            color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
            width = shutil.get_terminal_size((100, 24)).columns
            typer.echo(schedules.format_timeline(result.timeline, width=width, color=color) + "\n")
        dropped = sum(map(sum, planned.recompute))
        lines = {
            "step time": self._time(result.step_time),
            "bubble rate": f"{result.bubble_rate:.2%} ({result.span_bubble_rate:.2%} over the longest rank's span)",
            "lower bound": self._bound(plan),
            "stages": f"{len(planned.stages)}, split {','.join(map(str, planned.split))}",
            "recomputed": f"{dropped} of {sum(planned.split) * planned.microbatches} block forwards",
        }
        for rank, peak in enumerate(result.peak_memory):
            over = self.case.memory_limit is not None and peak > self.case.memory_limit
            lines[f"rank {rank} peak"] = self._size(peak) + "  over the limit" * over
        for label, text in lines.items():
            typer.echo(f"{label:<16}{text}")
        if not self.fits(plan):
            typer.echo(
                f"\n{plan.name} does not fit: it needs {self._size(max(result.peak_memory))} a rank, and the limit is "
                f"{self._size(self.case.memory_limit or 0)}. Try --recompute bubble, or --kind auto."
            )

    def compare(self, options: ScheduleOptions) -> list[ScheduledCase]:
        """ScheduledCase every kind, printing each row as it is known."""
        self._heading("every kind")
        row = "{:<13}{:>7}{:>12}{:>9}{:>13}{:>13}  {}".format
        typer.echo(row("kind", "stages", "step time", "bubble", "over bound", "peak", "").rstrip())
        plans, refusals = [], []
        for kind in (*KINDS, "auto"):
            try:
                plan = make_plan(
                    kind, self.case, options if kind == "interleaved" else replace(options, stages_per_rank=None)
                )
            except UsageError as error:
                refusals.append(error)
                needs = (
                    isinstance(error, schedules.DoesNotFit)
                    and f"does not fit: needs {self._size(error.smallest_limit)}"
                )
                typer.echo(f"{kind:<13}{needs or str(error).partition('. ')[0]}")
                continue
            result, fits = plan.result, self.fits(plan)
            figures = self._time(result.step_time), f"{result.bubble_rate:.1%}", self._excess(plan) if fits else "-"
            peak = self._size(max(result.peak_memory))
            typer.echo(row(kind, len(plan.schedule.stages), *figures, peak, "" if fits else "over the limit").rstrip())
            plans.append(plan)
        if not plans:
            raise refusals[-1]
        return plans

    def _heading(self, name: str) -> None:
        case = self.case
        limit = "no memory limit" if case.memory_limit is None else f"at most {self._size(case.memory_limit)} a rank"
        counts = f"ranks {case.ranks}, microbatches {case.microbatches}, blocks {len(case.costs.blocks)}"
        typer.echo(f"{name}, simulated: {counts}, {limit}")
        if not self.units:
            typer.echo("Unit costs: a rank's F, I and W each take 1, and one microbatch's activations are 1.")
        typer.echo()

    def _bound(self, plan: ScheduledCase) -> str:
        if self.fits(plan):
            return f"{self._time(self.bound)} (the step is {self._excess(plan)} above it)"
        # The limit raises the bound, which a plan that ignores the limit may beat.
        free = ScheduleReport(replace(self.case, memory_limit=None), self.units)
        return f"{free._bound(plan)}, with no memory limit"

    def _excess(self, plan: ScheduledCase) -> str:
        return f"{max(0.0, plan.result.step_time / self.bound - 1) if self.bound else 0:.1%}"

    def _time(self, time: float) -> str:
        return f"{time:.6g}" + " s" * self.units

    def _size(self, size: float) -> str:
        return format_bytes(size) if self.units else f"{size:.4g}"


def write_outputs(
    best: ScheduledCase,
    plans: list[ScheduledCase],
    report: ScheduleReport,
    out: list[Path],
    svg: Path | None,
    trace: Path | None,
) -> None:
    if out or svg or trace:
        typer.echo()
    if svg:
        panels = {plan.name + " (over the limit)" * (not report.fits(plan)): plan.result for plan in plans}
        schedules.write_svg(svg, panels, memory_limit=report.case.memory_limit, units=report.units)
        typer.echo(f"Wrote {svg}")
    if trace:
        schedules.write_trace(trace, None, best.result.timeline)
        typer.echo(f"Wrote {trace}")
    # CSV goes last: it alone can refuse a schedule, and the other files should not be lost with it.
    for path in sorted(out, key=_is_csv):
        schedules.write_schedule(path, best.schedule)
        split = ",".join(map(str, best.schedule.split))
        note = f". The CSV does not carry the split: build its stages from {split} blocks." * _is_csv(path)
        typer.echo(f"Wrote {best.name} to {path}{note}")


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"
