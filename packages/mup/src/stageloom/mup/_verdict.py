"""From a coordinate check's measurements to slopes, offenders and likely causes."""

import math
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stageloom.core import UsageError
from stageloom.mup._plot import plot
from stageloom.mup._probe import INPUT, OUTPUT, ROOT, SCORES, UPDATE, Key
from stageloom.mup._table import columns

INITIAL, TRAINED = "initial", "trained"
_SHOWN = 8
_STEADY_SPAN = 8
# Adam's first updates are partly noise, whose effect does fall with width. A factor that is applied twice gives -1.
_FALLING_UPDATE = 2

#: For each step, the size at each width.
Sizes = Mapping[Key, Mapping[int, Sequence[float]]]


class Offender(NamedTuple):
    """A module whose output changes with the width."""

    module: str
    #: "initial", "trained", "update" or "scores".
    curve: str
    slope: float
    cause: str


@dataclass(frozen=True)
class CoordCheck:
    """What `coord_check` found. It prints as a report."""

    widths: list[int]
    #: Of log size against log width, by module and then by curve: "initial", "trained", "update" and "scores".
    slopes: dict[str, dict[str, float]]
    #: The likeliest culprit first. Modules that only pass on another's fault are not among them.
    offenders: list[Offender]
    tolerance: float
    #: Root mean squares, by module and quantity, then by step, with one for each width.
    _sizes: Sizes = field(repr=False)

    @property
    def passed(self) -> bool:
        return not self.offenders

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw every curve, with the offenders in red. It needs matplotlib."""
        plot(self.widths, self._sizes, list(dict.fromkeys(each.module for each in self.offenders)), path)

    def __str__(self) -> str:
        curves, marked = (INITIAL, TRAINED, UPDATE, SCORES), {each[:2] for each in self.offenders}
        rows = [
            (name, *(f"{own[key]:+.2f}{' !' * ((name, key) in marked)}" if key in own else "" for key in curves))
            for name, own in self.slopes.items()
        ]
        lines = [f"Slopes against width, over {', '.join(map(str, self.widths))}:", columns(("module", *curves), rows)]
        if self.passed:
            return "\n".join([*lines, f"\nPASSED: nothing grows with a slope above {self.tolerance:g}, or fades."])
        modules = len({each.module for each in self.offenders})
        lines.append(f"\nFAILED: {modules} of {len(self.slopes)} modules. The likeliest culprit comes first.")
        lines += [f"  {each.module}: {each.cause} (slope {each.slope:+.2f})" for each in self.offenders[:_SHOWN]]
        lines += [f"  and {len(self.offenders) - _SHOWN} more"] * (len(self.offenders) > _SHOWN)
        if self.widths[-1] < _STEADY_SPAN * self.widths[0]:
            lines.append(f"Widths this close can fail by chance. Span a factor of {_STEADY_SPAN}, or use more seeds.")
        return "\n".join(lines)


def judge(widths: list[int], sizes: Sizes, readouts: Mapping[str, float], tolerance: float) -> CoordCheck:
    """`readouts` has each module whose output is of a fixed size, and how much of its slope may be chance."""
    by_step = {
        key: {step: slope for step, values in steps.items() if (slope := _slope(widths, values)) is not None}
        for key, steps in sizes.items()
    }
    names = [name for name, what in sizes if what == OUTPUT]
    slopes = {name: dict(_summary(by_step, name)) for name in names}
    if not any(UPDATE in own for own in slopes.values()):
        raise UsageError("no parameter changed, so there is nothing to check; is the optimizer's rate zero?")
    found = [each for name in names for each in _faults(name, slopes[name], by_step, readouts.get(name), tolerance)]
    own = [each for each in found if each.cause and not (each.curve in (INITIAL, TRAINED) and _holds(each, found))]
    # A module's initial values and its own update are evidence against it alone. What it computes later may not be.
    direct = [each for each in own if each.curve == INITIAL or (each.curve != TRAINED and each.slope < math.inf)]
    rank = {INITIAL: 0, UPDATE: 1, SCORES: 2}
    offenders = sorted(direct, key=lambda each: rank[each.curve]) or [each for each in own if each.curve == TRAINED]
    if not offenders:
        cause = "its output grows, and so does its input: look at the operations before it"
        offenders = [each._replace(cause=cause) for each in found if each.slope > 0 or each.cause][:1]
    return CoordCheck(widths, slopes, offenders, tolerance, sizes)


def _slope(widths: Sequence[int], values: Sequence[float]) -> float | None:
    """None for what is zero, as a zero readout's output is and, for a step, the updates before it."""
    if not all(map(math.isfinite, values)):
        return math.inf
    if not all(values):
        return None
    return statistics.linear_regression([math.log(width) for width in widths], list(map(math.log, values))).slope


def _later(slopes: Mapping[int, float]) -> float | None:
    return statistics.fmean(later) if (later := [slope for step, slope in slopes.items() if step]) else None


def _summary(by_step: Mapping[Key, Mapping[int, float]], name: str) -> Iterator[tuple[str, float]]:
    output, update, scores = (by_step.get((name, what), {}) for what in (OUTPUT, UPDATE, SCORES))
    found = {INITIAL: output.get(0), TRAINED: _later(output), UPDATE: _later(update), SCORES: _later(scores)}
    if 0 in scores:
        found[SCORES] = max(scores[0], found[SCORES] or -math.inf)
    return ((curve, slope) for curve, slope in found.items() if slope is not None)


def _faults(
    name: str,
    own: Mapping[str, float],
    by_step: Mapping[Key, Mapping[int, float]],
    chance: float | None,
    tolerance: float,
) -> Iterator[Offender]:
    """A fault has no cause of its own if the module's input accounts for it."""
    inputs, is_readout = by_step.get((name, INPUT), {}), chance is not None
    for curve, slope in own.items():
        # Before the updates take over, logits and attention scores fall as 1 / sqrt(width), or start at zero.
        floors = {INITIAL: -math.inf if is_readout else -tolerance, UPDATE: -_FALLING_UPDATE * tolerance}
        if floors.get(curve, -math.inf) <= slope <= tolerance + (chance or 0) * (curve in (INITIAL, TRAINED)):
            continue
        given = (inputs.get(0) if curve == INITIAL else _later(inputs)) or 0.0
        added = slope - given if curve != SCORES else slope
        is_own = given != math.inf if slope == math.inf else (added > tolerance if slope > 0 else added < -tolerance)
        yield Offender(name, curve, slope, _cause(curve, slope, is_readout) if is_own else "")


def _cause(curve: str, slope: float, is_readout: bool) -> str:
    if slope == math.inf:
        return "its values are not finite at some width; if all else is flat, lower the learning rate"
    if curve == SCORES:
        return "its attention scores grow; their scale must go as 1 / head size"
    if slope < 0 and curve == INITIAL:
        return "its initial output fades; its initial values shrink with width, or were rescaled twice"
    if slope < 0:
        return "its updates fade; its learning rate or multiplier is scaled twice, or Adam's epsilon is too large"
    if is_readout:
        return "its output grows; a readout needs the 1 / width multiplier on its input"
    if curve == INITIAL:
        return "its initial output grows; a hidden matrix must start at a size of 1 / sqrt(width)"
    if curve == UPDATE:
        return "its updates grow; its learning rate is not scaled, so use the scaling's parameter groups"
    return "its output grows in training; look for a sum over the width that is not divided by it"


def _holds(fault: Offender, found: Sequence[Offender]) -> bool:
    """Whether something inside the module already has this fault."""
    prefix = "" if fault.module == ROOT else f"{fault.module}."
    inside = (each for each in found if each.module != fault.module and each.module.startswith(prefix))
    return any(each.curve == fault.curve and each.cause for each in inside)
