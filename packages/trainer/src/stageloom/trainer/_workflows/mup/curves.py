"""A sweep's losses as a table, a plot and the config that they recommend."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml
from matplotlib import colormaps
from matplotlib.figure import Figure

from stageloom.trainer._model.model import Size
from stageloom.trainer._mup.config import MupConfig
from stageloom.trainer._text import aligned, counted
from stageloom.trainer._train.job import Job
from stageloom.trainer._workflows.mup.sweep import SweepRun

#: The mean loss at each learning rate, for each size.
Curves = dict[Size, dict[float, float]]
_SIZES = ("hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
_DEPTHS = ("num_hidden_layers", "num_decoder_layers")


def collect(trials: Sequence[SweepRun], losses: Sequence[float]) -> dict[str, Curves]:
    seen: dict[tuple[str, Size, float], list[float]] = {}
    for trial, loss in zip(trials, losses, strict=True):
        seen.setdefault((trial.kind, trial.size, trial.lr), []).append(loss)
    curves: dict[str, Curves] = {}
    for (kind, size, lr), same in seen.items():
        curves.setdefault(kind, {}).setdefault(size, {})[lr] = statistics.fmean(same)
    return curves


def best_rate(curve: dict[float, float]) -> float | None:
    best = min(curve, key=curve.__getitem__)
    return best if math.isfinite(curve[best]) else None


def describe(kind: str, curves: Curves) -> str:
    rates, bests = list(next(iter(curves.values()))), [best_rate(curve) for curve in curves.values()]
    rows = [[f"{kind}: lr", *(_label(size, curves) for size in curves)]]
    for lr in rates:
        cells = zip(curves.values(), bests, strict=True)
        rows.append([f"{lr:.3g}", *(_cell(curve[lr]) + (" *" if lr == best else "") for curve, best in cells)])
    lines = [aligned(rows, left=len(rows[0]))]
    places = [rates.index(best) for best in bests if best is not None]
    if len(places) > 1:
        lines.append(f"The best rate (*) moves by {counted(max(places) - min(places), 'step')} of the grid.")
    if {0, len(rates) - 1} & set(places):
        lines.append("A best rate is at the edge of the grid, so the true one may lie beyond it. Extend --lrs.")
    return "\n".join(lines)


def target_config(job: Job, curves: Curves, target: Size) -> str:
    """The best rate of the largest model that was tried."""
    if (rate := best_rate(curves[max(curves)])) is None:
        return "Every run of the largest model diverged. Try lower --lrs."
    mup, sized = job.config.mup, job.resized(target).config
    model, hiddens = sized.model, sized.hiddens
    if mup.base_layers is None and not model.function and len(depths := {size.layers for size in curves}) == 1:
        # Depth scaling from the one depth that was tuned changes nothing at that depth.
        mup = mup if target.layers in depths else replace(mup, base_layers=depths.pop())
    sections: dict[str, Any] = {
        "model": {key: value for key in _SIZES + _DEPTHS if not model.name and (value := getattr(model, key))},
        "mup": {key: value for key, value in asdict(mup).items() if value != getattr(MupConfig(), key)},
        "hiddens": {key: value for key in ("transform", "loss") if (value := getattr(hiddens, key))},
        "optimizer": {"lr": float(f"{rate:.4g}")},
    }
    text = yaml.safe_dump({name: keys for name, keys in sections.items() if keys}, sort_keys=False)
    return f"# For a width of {target.width} and {counted(target.layers, 'layer')}:\n{text}".rstrip()


def plot(found: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(4.4 * len(found), 3.4), layout="constrained")
    panels = figure.subplots(1, len(found), sharey=True, squeeze=False)[0]
    for axes, (kind, curves) in zip(panels, found.items(), strict=True):
        for index, (size, curve) in enumerate(curves.items()):
            colour = colormaps["viridis"](0.85 * index / max(1, len(curves) - 1))
            axes.plot(list(curve), list(curve.values()), ".-", color=colour, label=_label(size, curves))
            if (best := best_rate(curve)) is not None:
                axes.plot([best], [curve[best]], "o", color=colour, markersize=10, markerfacecolor="none")
        axes.set_xscale("log", base=2)
        axes.set(title=kind, xlabel="peak learning rate")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("loss")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=100)


def _label(size: Size, curves: Curves) -> str:
    width, layers = f"width {size.width}", counted(size.layers, "layer")
    if len({each.layers for each in curves}) == 1:
        return width
    return layers if len({each.width for each in curves}) == 1 else f"{width}, {layers}"


def _cell(loss: float) -> str:
    return f"{loss:.4f}" if math.isfinite(loss) else "diverged"
