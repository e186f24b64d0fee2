"""A timeline in text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from statistics import median

from stageloom.schedules._plan import limits
from stageloom.schedules._plan.operations import TRAITS, OpKind
from stageloom.schedules._plan.simulator import Span, Timeline


def format_timeline(timeline: Timeline, *, width: int = 100, color: bool = False) -> str:
    """One line for each rank, and a legend. An operation shows its kind, and its microbatch where that fits."""
    margin = len(f"rank {len(timeline) - 1} ")
    columns = max(10, limits.count("width", width, 100_000) - margin)
    end = max((row[-1].end for row in timeline if row), default=0.0)
    columns = _even_columns(timeline, end, columns)
    # Numbers on only a few of the operations would be harder to read than none.
    typical = median([span.end - span.start for row in timeline for span in row] or [0.0])
    numbered = typical * columns >= end * 1.999
    rows = (_line(sample(row, end, columns), numbered, color) for row in timeline)
    lines = [f"rank {rank}".ljust(margin) + row for rank, row in enumerate(rows)]
    used = {span.op.kind for row in timeline for span in row}
    legend = [f"{_paint(kind, kind, color)} {traits.label}" for kind, traits in TRAITS.items() if kind in used]
    return "\n".join([*lines, " " * margin + "  ".join([*legend, ". idle"])])


def sample(row: Sequence[Span], end: float, columns: int) -> list[Span | None]:
    """What runs at the middle of each of `columns` equal slices of the time up to `end`."""
    cells: list[Span | None] = []
    at = 0
    for column in range(columns):
        time = (column + 0.5) * end / columns
        while at < len(row) and row[at].end <= time:
            at += 1
        cells.append(row[at] if at < len(row) and row[at].start <= time else None)
    return cells


def _even_columns(timeline: Timeline, end: float, most: int) -> int:
    """Where the step is a whole number of the shortest operation, give equal operations equal widths."""
    shortest = min((span.end - span.start for row in timeline for span in row if span.end > span.start), default=0.0)
    slots = end / shortest if shortest else 0.0
    if 1 <= slots <= most and abs(slots - round(slots)) < 1e-6:
        return round(slots) * min(most // round(slots), 6)
    return most


def _line(cells: Sequence[Span | None], numbered: bool, color: bool) -> str:
    pieces = []
    for span, run in groupby(cells):
        size = len(list(run))
        if span is None:
            pieces.append("." * size)
        else:
            label = f"{span.op.kind}{span.op.microbatch}"
            text = (label if numbered and len(label) <= size else span.op.kind).ljust(size, " " if color else "-")
            pieces.append(_paint(text, span.op.kind, color))
    return "".join(pieces)


def _paint(text: str, kind: OpKind, color: bool) -> str:
    foreground, background = TRAITS[kind].ansi
    return f"\x1b[38;5;{foreground};48;5;{background}m{text}\x1b[0m" if color else text
