"""Line, scatter and bar charts, as inline SVG."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from stageloom.trainer._workflows.report.html import text

Point = tuple[float, float]

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 510, 260, 54, 16, 10, 38
_COLOURS = 6
_MOST_POINTS = 1000


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    step: float

    @classmethod
    def over(cls, values: Iterable[float], *, whole: bool = False) -> "_Axis":
        low, *_, high = sorted([*values] * 2)
        if high - low <= 1e-6 * abs(high) + 1e-30:
            low, high = low - (margin := abs(high) / 10 or 1), high + margin
        rough = max((high - low) / 6, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        return cls(math.floor(low / step) * step, math.ceil(high / step) * step, step)

    @property
    def ticks(self) -> list[float]:
        first = round(self.low / self.step)
        return [self.step * at for at in range(first, round(self.high / self.step) + 1)]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


class _Chart:
    def __init__(self, across: _Axis, up: _Axis, names: tuple[str, str], ticks: Iterable[float] | None = None) -> None:
        self._across, self._up = across, up
        self.parts: list[str] = []
        self.keys: list[tuple[str, str]] = []
        for tick in up.ticks:
            self.parts.append(f'<path d="M{_LEFT} {self.y(tick)}H{_WIDTH - _RIGHT}" stroke="var(--grid)"/>')
            self._label(_LEFT - 6, self.y(tick) + 4, f"{tick:,.7g}", "end")
        for tick in across.ticks if ticks is None else ticks:
            self._label(self.x(tick), _HEIGHT - _BOTTOM + 15, f"{tick:,.7g}", "middle")
        self._label((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 5, names[0], "middle")
        self._title = names[1]

    def x(self, value: float) -> float:
        return round(_LEFT + self._across.share(value) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_HEIGHT - _BOTTOM - self._up.share(value) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def colour(self, name: str) -> str:
        self.keys.append((name, f"var(--c{len(self.keys) % _COLOURS})"))
        return self.keys[-1][1]

    def mark(self, name: str, path: str) -> None:
        self.parts.append(f'<path d="{path}" stroke="var(--mark)" stroke-dasharray="5 3" fill="none"/>')
        self.keys.append((name, "var(--mark)"))

    def level(self, level: tuple[str, float] | None) -> None:
        if level:
            self.mark(level[0], f"M{_LEFT} {self.y(level[1])}H{_WIDTH - _RIGHT}")

    def _label(self, x: float, y: float, words: str, anchor: str) -> None:
        self.parts.append(f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{text(words)}</text>')

    def __str__(self) -> str:
        keys = "".join(f'<span><i style="background:{colour}"></i>{text(name)}</span>' for name, colour in self.keys)
        svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{text(self._title)}">'
        return f"<figure><figcaption>{text(self._title)}</figcaption>{svg}{''.join(self.parts)}</svg>{keys}</figure>"


def lines(title: str, series: Mapping[str, Sequence[Point]], level: tuple[str, float] | None = None) -> str:
    """Values against the step, and a dashed `level`."""
    thinned = {name: _thinned(points) for name, points in series.items()}
    points = [point for each in thinned.values() for point in each]
    up = _Axis.over([y for _, y in points] + ([level[1]] if level else []))
    chart = _Chart(_Axis.over((x for x, _ in points), whole=True), up, ("step", title))
    for name, each in thinned.items():
        colour, placed = chart.colour(name), [(chart.x(x), chart.y(y)) for x, y in each]
        path = "L".join(f"{x} {y}" for x, y in placed)
        chart.parts.append(f'<path d="M{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if len(placed) <= 30:
            chart.parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in placed]
    chart.level(level)
    return str(chart)


def bars(title: str, series: Mapping[str, Sequence[float]], level: tuple[str, float] | None = None) -> str:
    """A group of bars for each rank."""
    ranks = max(map(len, series.values()))
    up = _Axis.over([0, *(value for each in series.values() for value in each), *([level[1]] if level else [])])
    chart = _Chart(_Axis(-0.5, ranks - 0.5, 1), up, ("pipeline rank", title), range(0, ranks, -(-ranks // 16)))
    share = min(0.8, ranks / 5) / len(series)
    for at, (name, values) in enumerate(series.items()):
        colour, offset = chart.colour(name), (at - len(series) / 2) * share
        for rank, value in enumerate(values):
            outline = f"M{chart.x(rank + offset)} {chart.y(0)}V{chart.y(value)}H{chart.x(rank + offset + share * 0.95)}"
            hint = f"<title>rank {rank}, {text(name)}: {value:.4g}</title>"
            chart.parts.append(f'<path d="{outline}V{chart.y(0)}z" fill="{colour}">{hint}</path>')
    chart.level(level)
    return str(chart)


def scatter(
    names: tuple[str, str], series: Mapping[str, Sequence[tuple[float, float, str]]], limit: float | None
) -> str:
    """Points that say what they are when hovered over. The first series is drawn largest, and on top."""
    points = [point for each in series.values() for point in each]
    across = _Axis.over([x for x, _, _ in points] + ([limit] if limit else []))
    chart = _Chart(across, _Axis.over(y for _, y, _ in points), names)
    colours = [chart.colour(name) for name in series]
    for at, each in reversed(list(enumerate(series.values()))):
        style = f'r="3.5" fill="{colours[at]}" fill-opacity=".7"' if at else f'r="6" fill="{colours[at]}"'
        chart.parts += [
            f'<circle cx="{chart.x(x)}" cy="{chart.y(y)}" {style}><title>{text(hint)}</title></circle>'
            for x, y, hint in each
        ]
    if limit:
        chart.mark("limit", f"M{chart.x(limit)} {_TOP}V{_HEIGHT - _BOTTOM}")
    return str(chart)


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """The lowest and the highest of each stretch, so that a spike is never lost."""
    if len(points) <= _MOST_POINTS:
        return points
    size = -(-2 * len(points) // _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    picks: tuple[Callable[..., Point], ...] = (min, max)
    return [point for each in stretches for point in sorted({pick(each, key=lambda p: p[1]) for pick in picks})]
