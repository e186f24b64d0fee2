"""Before context ranks first run, one microbatch is evaluated with whole rows and with split ones, and compared."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.core._context import blaming_split
from stageloom.schedules._runtime.parallel_dims import CONTEXT
from stageloom.schedules._runtime.pipeline.context_runs import WatchedRun
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.stage.losses import StepResult
from stageloom.schedules._runtime.utils import pytree

# A difference counts if it passes this many roundings, and this share, which leaves room for TF32 outside float64.
_ROUNDINGS, _LEAST_TOLERANCE, _FLOAT64_TOLERANCE = 8, 0.005, 1e-5
_SHARE_TOLERANCE = 0.2
#: On each rank, for a check that need not be repeated.
_FEWEST_TOKENS = 2

_NOT_SPLIT = (
    "the mesh has context ranks, and no block calls split_tokens, so each rank would compute every token. "
    "docs/context.md shows how to write blocks that do."
)
_DIFFERENT = (
    "with rows split among the context ranks, {} is not what whole rows give. Whatever looks along a row needs all of "
    "it: attend through context_attention, take positions and shifted labels from the whole row with split_tokens, and "
    "put a convolution, a recurrence or a batch norm between join_tokens and split_tokens. If the blocks draw random "
    "numbers even in evaluation, compare them yourself and set check_context to false."
)


def compare_with_whole_rows(engine: Engine, index: int, microbatches: Sequence[Any], loss_fn: LossFn | None) -> bool:
    """Every rank calls this, and all raise together. False if the rows were too short to tell."""
    comm, blocks = engine.comm, [block.module for block in engine.model.blocks.values()]
    ranks, largest = comm.dims.size(CONTEXT), sorted(microbatches, key=lambda each: -_elements(each))[:1]

    def run(whole: WatchedRun | None, *, quiet: bool) -> tuple[WatchedRun, StepResult]:
        trial = WatchedRun(engine.model, comm.backend, comm.dims.index(CONTEXT), ranks, whole)
        trial.lengths.update(max(each.shape, default=0) for each in pytree.tensors_in(largest))
        with trial.running(quiet=quiet), blaming_split(comm.backend) if whole else _without_context(engine):
            return trial, engine.evaluate(index, largest, loss_fn, False)

    whole, expected = run(None, quiet=False)
    with comm.guarded("the check of split rows"):
        quiet = any(comm.gather_all("the blocks' random draws", whole.has_drawn))
    if quiet:
        whole, expected = run(None, quiet=True)
    split, found = run(whole, quiet=quiet)
    dtypes = {each.dtype for block in blocks for each in block.parameters() if each.is_floating_point()}
    if torch.is_autocast_enabled(kind := comm.backend.device.type):
        dtypes.add(torch.get_autocast_dtype(kind))
    with comm.guarded("the check of split rows"):
        own = max((torch.finfo(dtype).eps for dtype in dtypes if dtype.itemsize > 1), default=0.0)
        eps = max(comm.gather_all("the blocks' precision", own))
        least = _FLOAT64_TOLERANCE if eps == torch.finfo(torch.float64).eps else _LEAST_TOLERANCE
        tolerance = max(least, _ROUNDINGS * eps)
        name = split.first_differing(max(least, 2 * _ROUNDINGS * eps))
        fault = name and f"the output of {name}"
        # Code that asks whether it has context ranks may join in one run alone, and then only the loss can tell.
        pairs = zip(split.joined, whole.joined, strict=True) if len(split.joined) == len(whole.joined) else ()
        if not fault and any(_differs(*pair, tolerance) for pair in pairs):
            fault = "a result of join_tokens or sum_tokens"
        verdicts = comm.gather_all("the check of split rows", (split.longest, fault))
    if not (longest := max(length for length, _ in verdicts)):
        raise UsageError(_NOT_SPLIT)
    for fault in filter(None, (fault for _, fault in verdicts)):
        raise UsageError(_DIFFERENT.format(fault))
    objectives = expected.objective, found.objective
    if math.isfinite(objectives[0]) and not math.isclose(*objectives, rel_tol=tolerance, abs_tol=eps):
        raise UsageError(_DIFFERENT.format("the loss"))
    for name, value in expected.metrics.items():  # Other differences may be rounding, as in an accuracy.
        if value and math.isclose(found.metrics.get(name, 0) * ranks, value, rel_tol=_SHARE_TOLERANCE):
            raise UsageError(
                f"{name!r} has one context rank's total over the count of whole rows. Take the total through "
                "sum_tokens, or give the count of the rank's own tokens."
            )
    return longest >= _FEWEST_TOKENS * ranks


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
