"""The pages of a run, of several runs, and of a plan."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

from jinja2 import Environment, PackageLoader

from stageloom.core import UsageError
from stageloom.profiler import Plan, Ranking, megatron_flags
from stageloom.profiler._internal import read_ranking
from stageloom.schedules import write_svg
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._text import counted, printable
from stageloom.trainer._workflows.profile import tables
from stageloom.trainer._workflows.report import charts, curves
from stageloom.trainer._workflows.report.runs import Run, read_run

_MOST_REJECTIONS = 500


def run_page(folder: Path) -> str:
    run = read_run(folder)
    state = f"{counted(run.steps, 'step')}{'' if run.step_seconds else ' so far'}."
    notes = [f"{state} {_describe(run.plan)}" if run.plan else state]
    parts = {"figures": _run_figures(run), "charts": _run_charts(run), "config": run.config}
    return _page(run.plan, title=f"Run {folder.resolve().name}", notes=notes, **parts)


def comparison_page(folders: Sequence[Path]) -> str:
    places = list(dict.fromkeys(folder.resolve() for folder in folders))
    if not 2 <= len(places) <= len(charts.COLOURS):
        raise UsageError(f"a page compares 2 to {len(charts.COLOURS)} different runs, and {len(places)} were named")
    shared = os.path.commonpath([place.parent for place in places])
    runs = {str(place.relative_to(shared)): read_run(place) for place in places}
    header = ["run", "steps", "loss", "held-out loss", "lowest held-out loss", "step time", "tokens/s", "peak memory"]
    settings = [run.settings() for run in runs.values()]
    keys = dict.fromkeys(key for each in settings for key in each if key != "run.dir")
    # A run of an older release lacks the newer keys, which is no difference.
    differing = (key for key in keys if len({each[key] for each in settings if key in each}) > 1)
    differences = [[key, *(each.get(key, "") for each in settings)] for key in differing]
    notes = ["Held-out losses can be compared only between runs with the same held-out data, tokenizer and objective."]
    return _page(
        None,
        title=f"{len(runs)} runs",
        notes=notes,
        figures={},
        runs=[header, *([name, *_comparison_row(run)] for name, run in runs.items())],
        charts=curves.side_by_side(runs),
        differences=differences and [["setting", *runs], *differences],
    )


def _comparison_row(run: Run) -> list[str]:
    losses, held_out = run.series.get("loss"), run.series.get("held_out_loss")
    speeds = [value for _, value in run.series.get("tokens_per_second", ())]
    return [
        f"{run.steps:,}{'' if run.step_seconds else ' so far'}",
        f"{losses[-1][1]:.4f}" if losses else "",
        f"{held_out[-1][1]:.4f}" if held_out else "",
        "{1:.4f} at step {0:,}".format(*min(held_out, key=lambda point: point[1])) if held_out else "",
        tables.seconds(run.step_seconds) if run.step_seconds else "",
        f"{median(speeds):,.0f}" if speeds else "",
        format_bytes(max(run.peak_bytes)) if run.peak_bytes else "",
    ]


def plan_page(path: Path) -> str:
    ranking = read_ranking(path)
    [plan] = ranking.plans
    limit = "no limit" if plan.memory_limit is None else f"of {format_bytes(plan.limits[plan.fullest])}"
    figures = {
        "Step": (tables.step(plan), f"a batch of {plan.global_batch:,} x {plan.sequence_length:,}"),
        "Tokens a second": (f"{plan.tokens_per_second:,.0f}", f"on {counted(plan.layout.devices, 'device')}"),
        "Bubble": (f"{plan.bubble_rate:.1%}", f"{plan.recomputed:.0%} recomputed, {plan.freed:.0%} freed by savings"),
        "Peak memory": (
            format_bytes(plan.peak_bytes[plan.fullest]),
            limit if plan.fits else f"{limit}, which it exceeds",
        ),
    }
    notes = [f"{_describe(plan)} All figures are simulated.", *plan.notes]
    parts: dict[str, object] = {"figures": figures, "charts": [*_trade_off(ranking), _memory(plan, [])]}
    with suppress(UsageError):  # Megatron-LM cannot run every layout.
        parts["megatron"] = shlex.join(megatron_flags(plan))
    if ranking.rejected:
        parts["rejected"] = counted(len(ranking.rejected), "rejected layout")
        parts["rejections"] = tables.rejections(ranking, _MOST_REJECTIONS)
    return _page(plan, title=f"Plan for {plan.profile.label}", notes=notes, **parts)


def _page(plan: Plan | None, **parts: object) -> str:
    if plan:
        with tempfile.TemporaryDirectory() as folder:
            picture = Path(folder) / "timeline.svg"
            write_svg(picture, {tables.schedule_name(plan.layout): plan.simulation}, memory_limit=_near_limit(plan))
            parts["timeline"] = picture.read_text("utf-8")
        parts |= {"parts": tables.parts(plan), "stages": tables.stages(plan)}
    environment = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
    )
    return environment.get_template("page.html").render(parts)


def _describe(plan: Plan) -> str:
    layout = f"{str(plan.layout).capitalize()}, schedule {tables.schedule_name(plan.layout)}"
    return f"{layout}. The blocks of {plan.profile.label} were {tables.source(plan.profile)}."


def _run_figures(run: Run) -> dict[str, tuple[str, str]]:
    figures, plan = {}, run.plan
    for key, label in (("loss", "Loss"), ("held_out_loss", "Held-out loss")):
        if points := run.series.get(key):
            figures[label] = f"{points[-1][1]:.4f}", f"from {points[0][1]:.4f} at step {points[0][0]:g}"
    if (time := run.step_seconds) and (predicted := run.predicted_seconds):
        figures["Step"] = tables.seconds(time), _against(tables.seconds(predicted), predicted / time)
    if peak := max(run.peak_bytes, default=0):
        remark = _against(format_bytes(max(plan.peak_bytes)), max(plan.peak_bytes) / peak) if plan else ""
        figures["Peak memory"] = format_bytes(peak), remark
    return figures


def _against(predicted: str, ratio: float) -> str:
    return f"predicted {predicted} ({ratio - 1:+.1%})"


def _run_charts(run: Run) -> Iterator[charts.Chart]:
    yield from curves.of_one(run)
    if times := run.series.get("step_seconds"):
        predicted = run.predicted_seconds or (run.plan.step_seconds if run.plan else None)
        level = ("predicted", predicted) if predicted else None
        # The first step warms up, and the second has its memory counted.
        yield charts.lines("Seconds a step", {"measured": times[2:] or times}, level)
    if run.plan:
        yield _memory(run.plan, run.peak_bytes)


def _unit(size: float) -> tuple[str, int]:
    return next(((name, 2**bits) for name, bits in (("GiB", 30), ("MiB", 20)) if size >= 2**bits), ("KiB", 2**10))


def _near_limit(plan: Plan) -> float | None:
    """A limit far above the peaks would flatten a chart. One line cannot stand for limits that differ."""
    limit = None if isinstance(plan.memory_limit, tuple) else plan.memory_limit
    return limit if limit and limit <= 3 * max(plan.peak_bytes) else None


def _memory(plan: Plan, measured: Sequence[float]) -> charts.Chart:
    (name, unit), limit = _unit(max(plan.peak_bytes)), _near_limit(plan)
    # A plan has a peak for each pipeline rank, and a run measures each of that rank's replicas and tensor ranks.
    share = plan.layout.replicas * plan.layout.tensor
    fullest = [max(measured[start : start + share]) for start in range(0, len(measured), share)]
    given = {"predicted": plan.peak_bytes, "measured": fullest}
    series = {label: [size / unit for size in sizes] for label, sizes in given.items() if sizes}
    return charts.bars(f"Peak memory, {name}", series, ("limit", limit / unit) if limit else None)


def _trade_off(ranking: Ranking) -> Iterator[charts.Chart]:
    [plan] = ranking.plans
    if not ranking.trials:
        return
    (name, unit), limit = _unit(max(plan.peak_bytes)), _near_limit(plan)
    series = {"this plan": [(max(plan.peak_bytes) / unit, plan.step_seconds, str(plan.layout))]}
    for trial in sorted(ranking.trials, key=lambda trial: trial.peak_bytes):
        fits = trial.fits(plan.memory_limit)
        hint = f"{trial.layout}, {tables.schedule_name(trial.layout)}: {tables.seconds(trial.step_seconds)}"
        point = trial.peak_bytes / unit, trial.step_seconds, f"{hint}, {format_bytes(trial.peak_bytes)}"
        series.setdefault("others tried" if fits else "over the limit", []).append(point)
    yield charts.scatter("Seconds a step against memory", f"peak memory, {name}", series, limit and limit / unit)
