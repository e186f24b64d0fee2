"""The coordinate check: under muP, nothing that a module computes changes in size with the width."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stageloom.core import UsageError
from stageloom.mup._probe import Key, Probe
from stageloom.mup._verdict import CoordCheck, judge

Build = Callable[[int], tuple[nn.Module, Optimizer | Sequence[Optimizer]]]
LossFn = Callable[[nn.Module], Tensor | None]


def coord_check(
    build: Build, widths: Iterable[int], loss_fn: LossFn, *, steps: int = 3, seeds: int = 1, tolerance: float = 0.25
) -> CoordCheck:
    """Train for a few steps at each width, and fit a slope to each module's output and update.

    A module has up to four curves, and none may rise by more than `tolerance`. An output of only a few numbers is
    allowed two standard errors more.

    - `initial` is its output before any update. It may fall only if the output has a fixed size, as logits do.
    - `trained` is its output after each update. It may fall.
    - `update` is the part of the output that the module's own updates cause. It may fall by twice the tolerance.
    - `scores` is the attention score of an aligned query and key, or the scores themselves if attention is written out.
      It may fall.

    Args:
        build: Makes an unsharded model of a given width, and its optimizer or optimizers. Use a large learning rate.
        widths: They must span at least a factor of 2. A factor of 8 or more gives steadier slopes.
        loss_fn: Runs the model on one fixed batch, and returns the loss, or None if it has backpropagated itself.
        steps: The number of updates.
        seeds: How many to average over. Each is given to `torch.manual_seed` before `build`.
        tolerance: The steepest slope of log size against log width that counts as flat.
    """
    widths = sorted(set(widths))
    if not widths or not 0 < 2 * widths[0] <= widths[-1]:
        raise UsageError(f"widths must span at least a factor of 2, as [64, 128, 256] does, not {widths}")
    if steps < 1 or seeds < 1 or not 0 < tolerance < math.inf:
        raise UsageError("steps and seeds must be at least 1, and tolerance must be positive")
    runs, shapes = {}, {}
    with torch.random.fork_rng([]):
        for width in widths:
            for seed in range(seeds):
                torch.manual_seed(seed)
                runs[width, seed], shapes[width] = _train(build, width, loss_fn, steps)
    sizes: dict[Key, dict[int, list[float]]] = {}
    for step in range(steps + 1):
        for key in runs[widths[0], 0][step]:
            if all(key in run[step] for run in runs.values()):
                means = [statistics.fmean(runs[width, seed][step][key] for seed in range(seeds)) for width in widths]
                sizes.setdefault(key, {})[step] = means
    narrowest, widest = shapes[widths[0]], shapes[widths[-1]]
    if narrowest == widest:
        raise UsageError("no module's output grows with the width; build(width) must use it, and loss_fn the model")
    fixed = {name: seeds * shape[-1] for name, shape in narrowest.items() if widest.get(name) == shape}
    return judge(widths, sizes, {name: _chance(widths, draws) for name, draws in fixed.items()}, tolerance)


def _chance(widths: list[int], draws: int) -> float:
    """Two standard errors of the slope, for an output that is only this many random numbers at each width."""
    return 2 / math.sqrt(2 * draws * len(widths) * statistics.pvariance(map(math.log, widths)))


def _train(
    build: Build, width: int, loss_fn: LossFn, steps: int
) -> tuple[list[dict[Key, float]], dict[str, torch.Size]]:
    built = build(width)
    if not isinstance(built, tuple | list) or len(built) != 2:
        raise UsageError(f"build(width) must return a model and its optimizer, not a {type(built).__name__}")
    model, given = built
    optimizers = given if isinstance(given, Sequence) else [given]
    probe, run = Probe(model), []
    for step in range(steps + 1):
        with probe.measuring(updated=step > 0) as sizes:
            loss = loss_fn(model)
        run.append(sizes)
        if step == steps:
            break
        if loss is not None:
            loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return run, probe.shapes
