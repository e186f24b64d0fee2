"""One microbatch is evaluated with whole rows and with split ones, and compared."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.core._context import blaming_split
from stageloom.schedules._runtime.parallel_dims import CONTEXT
from stageloom.schedules._runtime.pipeline.context_lockstep import DRAW_IN_THE_MICROBATCH
from stageloom.schedules._runtime.pipeline.context_runs import EarlierState, Setting, WatchedRun
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.stage.losses import StepResult
from stageloom.schedules._runtime.stage.recomputation import clone_microbatch
from stageloom.schedules._runtime.utils import pytree

# A difference counts if it passes this many roundings, and this share, which leaves room for TF32 outside float64.
_ROUNDINGS, _LEAST_TOLERANCE, _FLOAT64_TOLERANCE = 8, 0.005, 1e-5
_SHARE_TOLERANCE = 0.2
#: On each rank, for a check that need not be repeated.
_FEWEST_TOKENS = 2
_EXTREMES = (1e-6, 1 - 1e-6)

T = TypeVar("T")
_Run = tuple[WatchedRun, StepResult]

_NOT_SPLIT = (
    "the mesh has context ranks, and no block calls split_tokens, so each rank would compute every token. "
    "docs/context.md shows how to write blocks that do."
)
_DRAWN = "{} draws a random number for whole rows, and the context ranks would differ on it. " + DRAW_IN_THE_MICROBATCH
_DIFFERENT = (
    "with rows split among the context ranks, {} is not what whole rows give. Whatever looks along a row needs all of "
    "it: attend through context_attention, take positions and shifted labels from the whole row with split_tokens, and "
    "put a convolution, a recurrence or a batch norm between join_tokens and split_tokens. If the blocks draw random "
    "numbers even in evaluation, compare them yourself and set check_context to false."
)


def compare_with_whole_rows(
    engine: Engine, index: int, microbatches: Sequence[Any], loss_fn: LossFn | None, states: Mapping[int, EarlierState]
) -> bool:
    """Every rank calls this, and all raise together. False if the rows were too short to tell."""
    comm, largest = engine.comm, sorted(microbatches, key=lambda each: -_elements(each))[:1]
    ranks = comm.dims.size(CONTEXT)

    def run(setting: Setting, whole: WatchedRun | None = None) -> _Run:
        trial = WatchedRun(engine, states, setting, whole)
        trial.lengths.update(max(each.shape, default=0) for each in pytree.tensors_in(largest))
        with trial.running(), blaming_split(comm.backend) if whole else _without_context(engine):
            return trial, engine.evaluate(index, clone_microbatch(largest), loss_fn, False, trial)

    def from_each(own: T) -> list[T]:
        with comm.guarded("the check of split rows"):
            return comm.gather_all("the check of split rows", own)

    whole, expected = run(setting := Setting())
    if any(from_each(whole.has_drawn)):
        other, again = run(Setting(seed=1))
        if not all(from_each(whole.repeats(other) and repr(again.objective) == repr(expected.objective))):
            whole, expected = run(setting := Setting(quiet=True))
    eps = max(from_each(_precision(engine)))
    split, found = run(setting, whole)
    if not (longest := max(from_each(split.longest))):
        raise UsageError(_NOT_SPLIT)
    faults = filter(None, from_each(_fault((split, found), (whole, expected), eps)))
    for fault in sorted(faults, key="the loss".__eq__):  # A module's name says more.
        raise UsageError(_DIFFERENT.format(fault))
    # LayerDrop draws even when its rate is zero, so a draw counts only if its value does.
    if block := next(filter(None, from_each(split.draws_for_rows)), None):
        for level in _EXTREMES:
            if any(from_each(_fault(run(setting._replace(level=level), whole), (whole, expected), eps))):
                raise UsageError(_DRAWN.format(block))
    for name, value in expected.metrics.items():  # Other differences may be rounding, as in an accuracy.
        if value and math.isclose(found.metrics.get(name, 0) * ranks, value, rel_tol=_SHARE_TOLERANCE):
            raise UsageError(
                f"{name!r} has one context rank's total over the count of whole rows. Take the total through "
                "sum_tokens, or give the count of the rank's own tokens."
            )
    return longest >= _FEWEST_TOKENS * ranks


def _precision(engine: Engine) -> float:
    dtypes = {each.dtype for block in engine.model.blocks.values() for each in block.module.parameters()}
    if torch.is_autocast_enabled(kind := engine.comm.backend.device.type):
        dtypes.add(torch.get_autocast_dtype(kind))
    return max((torch.finfo(each).eps for each in dtypes if each.is_floating_point and each.itemsize > 1), default=0.0)


def _fault(found: _Run, expected: _Run, eps: float) -> str | None:
    (split, _), (whole, _), objectives = found, expected, (expected[1].objective, found[1].objective)
    least = _FLOAT64_TOLERANCE if eps == torch.finfo(torch.float64).eps else _LEAST_TOLERANCE
    tolerance = max(least, _ROUNDINGS * eps)
    if name := split.first_differing(max(least, 2 * _ROUNDINGS * eps)):
        return f"the output of {name}"
    # Code that asks whether it has context ranks may join in one run alone, and then only the loss can tell.
    pairs = zip(split.joined, whole.joined, strict=True) if len(split.joined) == len(whole.joined) else ()
    if any(_differs(*pair, tolerance) for pair in pairs):
        return "a result of join_tokens or sum_tokens"
    is_same = not math.isfinite(objectives[0]) or math.isclose(*objectives, rel_tol=tolerance, abs_tol=eps)
    return None if is_same else "the loss"


def _elements(microbatch: Any) -> int:
    return sum(each.numel() for each in pytree.tensors_in(microbatch))


def _differs(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """By the values' spread: a new model's losses are all near the logarithm of its vocabulary, whatever it sees."""
    if found.shape != expected.shape:
        return True
    eps, (found, expected) = torch.finfo(found.dtype).eps, (each.cpu().double() for each in (found, expected))
    found, expected = found[expected.isfinite()], expected[expected.isfinite()]
    counted = expected[expected != 0]  # Ignored labels have a loss of zero.
    spread = (counted - counted.mean()).norm() if len(counted) > _ROUNDINGS else counted.norm()
    return not (found - expected).norm() <= tolerance * spread + _ROUNDINGS * eps * expected.norm()


@contextmanager
def _without_context(engine: Engine) -> Iterator[None]:
    assert engine.parallel
    groups = engine.parallel.groups
    context = groups.pop(CONTEXT)
    try:
        yield
    finally:
        groups[CONTEXT] = context
