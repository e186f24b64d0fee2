"""Line, scatter and bar charts, as inline SVG."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from stageloom.trainer._text import printable

Level = tuple[str, float] | None

_LONGEST_LABEL = 60
_INK, _MARK = "#7d8894", "#e5484d"  # These suit a light page and a dark one.
COLOURS = ["#3f7fe8", "#e08a12", "#0e8f8a", "#9a5bd1", "#55861f", "#8793a1", "#d6549b", "#a8703c"]
_STYLE: dict[str, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), _INK),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"), False),
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "font.size": 8,
    "svg.fonttype": "none",
    "svg.hashsalt": "stageloom",
    # A long run is drawn with few points, and keeps its spikes.
    "path.simplify_threshold": 1,
}


@dataclass
class Chart:
    """A title, and markup in which all text is escaped."""

    title: str
    svg: str = ""


def lines(
    title: str, series: Mapping[str, Sequence[tuple[float, float]]], level: Level = None, *, logarithmic: bool = False
) -> Chart:
    """Values against the step, and a dashed `level`. An empty series keeps its colour, and is not drawn."""
    with _drawing(chart := Chart(title), "step", level) as axes:
        for at, (name, points) in enumerate(series.items()):
            style, label = ".-" if len(points) <= 30 else "-", _shortened(printable(name))
            if points:
                axes.plot(*zip(*points, strict=True), style, color=f"C{at}", linewidth=1.2, label=label)
        axes.set_yscale("log" if logarithmic else "linear")
        if logarithmic:  # The usual labels are formulas, which are turned off.
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
        axes.locator_params("x", integer=True, min_n_ticks=1)
    return chart


def bars(title: str, series: Mapping[str, Sequence[float]], level: Level = None) -> Chart:
    """A group of bars for each rank."""
    width = 0.8 / len(series)
    with _drawing(chart := Chart(title), "pipeline rank", level) as axes:
        for at, (name, values) in enumerate(series.items()):
            places = [rank - 0.4 + (at + 0.5) * width for rank in range(len(values))]
            for rank, bar in enumerate(axes.bar(places, values, width, label=name)):
                bar.set_gid(_hint(f"rank {rank}, {name}: {values[rank]:.4g}"))
        axes.set_xlim(-0.9, max(map(len, series.values())) - 0.1)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    return chart


def scatter(
    title: str, across: str, series: Mapping[str, Sequence[tuple[float, float, str]]], limit: float | None
) -> Chart:
    """Points that say what they are when hovered over. The first series is drawn largest, and on top."""
    with _drawing(chart := Chart(title), across, None) as axes:
        for at, (name, points) in enumerate(series.items()):
            style: dict[str, Any] = {"markersize": 4, "alpha": 0.7} if at else {"markersize": 8, "zorder": 3}
            for index, (x, y, hint) in enumerate(points):
                axes.plot(x, y, f"oC{at}", gid=_hint(hint), label=None if index else name, **style)
        if limit:
            axes.axvline(limit, color=_MARK, linestyle="--", linewidth=1, label="limit")
    return chart


def _shortened(label: str) -> str:
    """matplotlib leaves a label that starts with an underscore out of the legend."""
    label = label if len(label) <= _LONGEST_LABEL else f"{label[:20]}…{label[21 - _LONGEST_LABEL :]}"
    return f" {label}" if label.startswith("_") else label


def _hint(words: str) -> str:
    """matplotlib writes no tooltips, so one travels in its shape's id."""
    return f"hint-{printable(words).encode().hex()}"


@contextmanager
def _drawing(chart: Chart, across: str, level: Level) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure = Figure(figsize=(5.3, 2.9), layout="constrained")
        axes = figure.add_subplot(xlabel=across, axisbelow=True)
        axes.grid(axis="y", color=_INK, alpha=0.2)
        yield axes
        if level:
            axes.axhline(level[1], color=_MARK, linestyle="--", linewidth=1, label=level[0])
        widest = max(map(len, axes.get_legend_handles_labels()[1]), default=0)
        figure.legend(loc="outside lower left", ncols=min(3, 90 // (widest + 8)))
        figure.savefig(svg := io.StringIO(), format="svg", transparent=True)
    # A page has no use for the prolog, or for metadata with its links.
    body = re.sub(r"(?s)^.*?(?=<svg)|<metadata>.*?</metadata>", "", svg.getvalue(), count=2)
    chart.svg = re.sub(
        r'<g id="hint-(\w+)">', lambda m: f"<g><title>{escape(bytes.fromhex(m[1]).decode())}</title>", body
    )
