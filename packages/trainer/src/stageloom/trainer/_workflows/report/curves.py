"""Which of a run's figures are drawn against the step, and which of them share an axis."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median

from stageloom.trainer._workflows.report import charts
from stageloom.trainer._workflows.report.runs import Run

Points = Sequence[tuple[float, float]]

_LOSS, _ACCURACY = re.compile(r"loss($|/)"), re.compile(r"accurac(y|ies)($|/)")
_OTHERS = {"grad_norm": "Gradient norm", "learning_rate": "Learning rate", "mfu": "MFU"}
#: Curves whose usual sizes are further apart than this would flatten each other.
_APART = 3
_MOST_CHARTS = 24


def of_one(run: Run) -> Iterator[charts.Chart]:
    """A figure shares its chart with its held-out twin, and with others of about its size."""
    series, most = run.series, len(charts.COLOURS)
    twins: dict[str, list[str]] = {}
    for key in _matching(series, _LOSS):
        twins.setdefault(key.removeprefix("held_out_"), []).append(key)
    groups: list[list[str]] = []
    for keys in twins.values():
        alike = (group for group in groups if not _are_apart(series[key] for key in (*group, keys[0])))
        if group := next((each for each in alike if len(each) + len(keys) <= most), None):
            group += keys
        else:
            groups.append(keys)
    titled = [
        ("Loss" if "loss" in group else _title(group[0]) if group in twins.values() else "Other losses", group)
        for group in groups
    ]
    accuracies = _matching(series, _ACCURACY)
    titled += [("Accuracy", accuracies[at : at + most]) for at in range(0, len(accuracies), most)]
    for title, keys in titled[:_MOST_CHARTS] + [(title, [key]) for key, title in _OTHERS.items() if key in series]:
        yield charts.lines(title, {key.replace("_", " "): series[key] for key in keys})


def side_by_side(runs: Mapping[str, Run]) -> Iterator[charts.Chart]:
    """A chart for each figure, in which a run always has the same colour."""
    keys = {key for run in runs.values() for key in run.series}
    titles = {key: _title(key) for key in (_matching(keys, _LOSS) + _matching(keys, _ACCURACY))[:_MOST_CHARTS]}
    others = _OTHERS | {"tokens_per_second": "Tokens a second"}
    for key, title in (titles | {key: title for key, title in others.items() if key in keys}).items():
        series = {name: run.series.get(key, ()) for name, run in runs.items()}
        # A rate may end at 0, and any other 0 must be seen.
        values = (value for points in series.values() for _, value in points[: -1 if key == "learning_rate" else None])
        logarithmic = min(values, default=0) > 0 and _are_apart(filter(None, series.values()), 10)
        yield charts.lines(title, series, logarithmic=logarithmic)


def _matching(keys: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    """The main loss comes first, and each figure before its held-out twin."""
    plain = {key: key.removeprefix("held_out_") for key in keys if pattern.search(key)}
    return sorted(plain, key=lambda key: (plain[key] != "loss", plain[key], key != plain[key]))


def _title(key: str) -> str:
    words = key.replace("held_out_", "held-out ").replace("_", " ")
    return words[:1].upper() + words[1:]


def _are_apart(curves: Iterable[Points], factor: float = _APART) -> bool:
    sizes = [median(abs(value) for _, value in points) for points in curves]
    return max(sizes) > factor * min(sizes)
