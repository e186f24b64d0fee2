"""A split block is compared with itself unsplit: before it first trains, and whenever it computes something new."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stageloom.core import Backend, UsageError
from stageloom.core._errors import blaming
from stageloom.schedules._runtime.checks.unowned import graph_nodes
from stageloom.schedules._runtime.parallel.tensor_hooks import TensorHooks
from stageloom.schedules._runtime.parallel.tensor_runs import PairedRuns, RunResult
from stageloom.schedules._runtime.parallel.tensor_shares import share_behind
from stageloom.schedules._runtime.parallel.tensor_tokens import (
    TokenShare,
    all_tokens,
    first_tensor,
    is_gather,
    is_scatter,
)
from stageloom.schedules._runtime.parallel.weights import Weight
from stageloom.schedules._runtime.stage import recomputation
from stageloom.schedules._runtime.stage.blocks import Block, LocalModel
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.stage.gradients import vector_norm
from stageloom.schedules._runtime.utils import pytree

# A difference counts if it passes this share of a tensor's norm, which leaves room for TF32, or this many roundings,
_LEAST_TOLERANCE, _ROUNDINGS = 0.005, 8
# and this many times what two unsplit runs differ by, as a gradient that cancels to zero is all rounding,
_NOISES = 8
# in each of this many attempts.
_ATTEMPTS = 3
#: A block whose graph follows its data has ever new ones. After this many, only a new kind of operator counts.
_MOST_GRAPHS = 8
#: A short row may hide what mixes tokens. So a block is compared again at each power of two, up to this length.
_LONG_ROW = 64

_ACROSS = (
    "Between a 'column' and its 'row' a rank has only its own features, so nothing there may mix them, as a softmax "
    "or a norm across them does. Cut fused matrices with a TensorSplit, keep each head on one rank, and 'divide' any "
    "count of heads."
)
_SHARED = "A rank has only its share of a 'column' head's logits, so work out the loss with split_cross_entropy."
_REPORTED = "Report it from a tensor that every rank has whole, not from one between a 'column' and its 'row'."
_SUMMED = "Its gradient is summed over the ranks, so 'between' is only for what runs between a 'column' and its 'row'."
_WHOLE = "If its module runs between a 'column' and a 'row', give it the style 'between'."
_BYPASSED = "Call each split module and do not use its weight directly, and let nothing else enter between the two."
_TOKENS = (
    "With sequence parallelism a rank has only some of the tokens, so whatever mixes them, or reads their number or "
    "their positions, must be in a module with the style 'gather'. The output of a 'gather_reduce' module must be "
    "linear in those of its rows. If the plan is not yours, leave out sequence parallelism."
)


class _UncheckedError(Exception):
    """Why a block cannot be compared. Every tensor rank raises it at once."""


class TensorEquivalenceCheck:
    """Compares split blocks with unsplit ones. Only tensor ranks take part, so the rest may be anywhere in a step."""

    def __init__(self, hooks: TensorHooks, weights: Mapping[str, Weight], model: LocalModel) -> None:
        self._hooks, self._weights, self._modules, self._backend = hooks, weights, model.modules, hooks.backend
        #: For each block, the graphs that have passed, each as its operators and which of its weights were trained.
        #: On a share of the tokens, each has the bits in the length of the longest row that it has passed with.
        self._passed: dict[int, dict[tuple[object, ...], int]] = defaultdict(dict)
        self._whole: set[int] = set()
        self._on_shares = {self._modules[name] for name in hooks.plan.sequence if name in self._modules}
        self._by_tokens = {id(weight.local): name for name, weight in weights.items() if weight.role.by_tokens}

    def before(
        self, block: Block, value: Any, microbatch: Any, loss_fn: LossFn | None, precision: float
    ) -> Callable[[Any], None] | None:
        """What it returns is to be called with the block's results."""
        on_shares, is_whole = block.own in self._on_shares, block.index in self._whole
        if is_whole and not self._on_shares:
            return None
        passed = self._passed[block.index]
        compare = partial(self._compare, block, value, microbatch, loss_fn, precision)
        try:
            first = None if passed or is_whole else compare()
        except _UncheckedError as reason:
            return partial(_refuse, block, reason)  # A block's own fault is for its forward to raise.
        share = first_tensor(value) if type(value) is TokenShare and not on_shares else None
        inputs = [tensor.grad_fn for tensor in pytree.tensors_in(value)]
        other_inputs = [tensor.grad_fn for tensor in pytree.tensors_in(value) if tensor is not share]

        def after(results: Any) -> None:
            roots = [tensor for tensor in pytree.tensors_in(results) if tensor.requires_grad]
            if self._on_shares and not on_shares:
                self._refuse_shares(block, share_behind(roots, self._by_tokens, other_inputs))
            if is_whole:
                return
            nodes, guesses = graph_nodes(roots, inputs), self._hooks.guesses if on_shares else ()
            # A frozen tower has no graph, with images or without, and with none it gives nothing to compare.
            is_idle = not pytree.tensors_in(results)
            graph = ((is_idle, *(p.requires_grad for p in block.parameters)), *map(type, nodes), *guesses)
            length = min(results[0].length, _LONG_ROW).bit_length() if on_shares else 0
            is_new = passed.get(graph, -1) < length
            if is_new and len(passed) >= _MOST_GRAPHS:
                is_new = max(passed.values()) < length or not set().union(*passed).issuperset(graph)
            if not (self._is_new_to_any(block, is_new, nodes) if on_shares else is_new):
                return
            try:
                if compare() if first is None else first:
                    passed[graph] = max(length, passed.get(graph, 0))
            except _UncheckedError as reason:
                _refuse(block, reason)

        return after

    def _is_new_to_any(self, block: Block, is_new: bool, nodes: list[Any]) -> bool:
        """The ranks have different tokens, and so may have different graphs."""
        own = is_new, sum(map(is_gather, nodes)), sum(map(is_scatter, nodes))
        everyones = self._from_each("the graph", block, own)
        if any(each[1:] != own[1:] for each in everyones):
            raise UsageError(
                f"with sequence parallelism, it depends on a rank's tokens which modules of {_name(block)} get a "
                "gradient, and the ranks would wait for each other. Decide that in a module with the style 'gather'."
            )
        return any(each[0] for each in everyones)

    def _refuse_shares(self, block: Block, node: Any) -> None:
        if node is not None:
            weight = None if is_scatter(node) else self._by_tokens[id(node.variable)]
            raise UsageError(
                f"with sequence parallelism, {_name(block)}{' or loss_fn' * block.is_last} uses "
                f"{f'{weight}, whose gradient is summed over the shares' if weight else 'a share'} of the tokens. "
                "Give its module the style 'gather' in tensor_plan, or leave out sequence parallelism."
            )

    def _compare(self, block: Block, value: Any, microbatch: Any, loss_fn: LossFn | None, precision: float) -> bool:
        """False if this microbatch has no loss to tell by."""
        plan, parts = self._hooks.plan, set(block.module.modules())
        own = {name: module for name, module in self._modules.items() if module in parts}
        rows = {name for name, split in plan.splits.items() if split.output == "sum"} - plan.terms
        sums = {name: module for name, module in own.items() if name in rows or plan.gathers.get(name)}
        value = all_tokens(value, self._hooks.axis)
        weights = [weight for weight in self._weights.values() if block.index in weight.blocks]
        loss_fn = loss_fn if block.is_last else None
        on_shares = block.own in self._on_shares
        shared = {name: module for name, module in own.items() if on_shares and name in plan.on_shares}
        runs = PairedRuns(block, value, microbatch, loss_fn, weights, sums, shared, self._hooks)
        if block.index and self._differs_by_rank(value):
            runs.gather()
            with blaming_plan(block, self._backend):
                runs.split(0, None)
            raise _UncheckedError("the tensor ranks give it different inputs, as after a 'column' with no 'row'")
        if not on_shares and not any(name in plan.splits or name in plan.divided for name in own):
            self._whole.add(block.index)
            return True
        counted = self._check(runs, precision, on_shares)
        found = self._from_each("the shares", block, runs.misuse_of_shares()) if on_shares else ()
        for misuse in filter(None, found):
            raise UsageError(f"with sequence parallelism, {_name(block)} {misuse}")
        return counted

    def _check(self, runs: PairedRuns, precision: float, on_shares: bool) -> bool:
        runs.gather()
        faults: dict[str, float] = {}
        for seed in range(_ATTEMPTS):
            whole = self._unsplit(partial(runs.whole, seed))
            if self._anyone(not whole.counted):
                return False
            again = self._unsplit(partial(runs.whole, seed, whole))
            with blaming_plan(runs.block, self._backend, on_shares):
                split = runs.split(seed, whole)
            for what in split.from_shares:
                raise UsageError(
                    f"with sequence parallelism, {_name(runs.block)} makes {what} from a share of the tokens, or from "
                    "a weight that sees only those. Make it inside a module with the style 'gather'."
                )
            if self._anyone(split.shapes != whole.shapes):
                raise _UncheckedError("its output is still split, as a 'column' has no 'row' in the same block")
            found = self._faults(whole, again, split, precision)
            faults = {what: gap for what, gap in found.items() if not seed or what in faults}
            if not faults:
                return True
            del whole, again, split
        what, gap = next(iter(faults.items()))
        raise UsageError(
            f"tensor_plan changes what {_name(runs.block)} computes: {what} is {gap:.0%} away from the unsplit "
            f"block's. {self._advice(what)}{f' {_TOKENS}' * on_shares}"
        )

    def _unsplit(self, run: Callable[[], RunResult]) -> RunResult:
        found, reason = None, "it does not run unsplit on another rank"
        try:
            found = run()
        except Exception as error:
            reason = f"it does not run unsplit ({type(error).__name__}: {error})"
        if self._anyone(found is None) or found is None:
            raise _UncheckedError(reason)
        return found

    def _faults(self, whole: RunResult, again: RunResult, split: RunResult, precision: float) -> dict[str, float]:
        """What differs and by how much, the same on all ranks. Values come first, then gradients from the last."""
        wanted, repeated, found = (run.values | dict(reversed(run.gradients.items())) for run in (whole, again, split))
        if not wanted:
            return {}
        squares = [
            [_gap(tensor, other) ** 2 for other in (None, repeated.get(what), found.get(what))]
            for what, tensor in wanted.items()
        ]
        totals = self._hooks.axis.sum_(torch.tensor(squares, dtype=torch.float32, device=self._backend.device))
        norms = dict(zip(wanted, totals.sqrt().tolist(), strict=True))
        precision = max(precision, *(torch.finfo(tensor.dtype).eps for tensor in wanted.values()))
        tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * precision)
        largest = max((norms[what][0] for what in whole.gradients if math.isfinite(norms[what][0])), default=0)
        faults = {}
        for what, (size, noise, gap) in norms.items():
            floor = largest * precision / _ROUNDINGS if what in whole.gradients else 0
            if what in whole.values and noise > tolerance * size:
                raise _UncheckedError(f"{what} differs between two unsplit runs, even without dropout")
            if gap > tolerance * size + _NOISES * noise + floor:
                faults[what] = gap / (size or gap)
        return faults

    def _advice(self, what: str) -> str:
        if what == "the loss":
            return _SHARED
        if what.startswith(("the auxiliary loss ", "the change of ")):
            return _REPORTED
        if not what.startswith("the gradient of "):
            return _ACROSS
        weight = self._weights.get(what.removeprefix("the gradient of "))
        if weight is None or weight.role.dim is not None:
            return _BYPASSED
        return _SUMMED if weight.role.partial else f"{_WHOLE} {_BYPASSED}"

    def _differs_by_rank(self, value: Any) -> bool:
        tensors = [t.detach().flatten() for t in pytree.tensors_in(value) if t.is_floating_point()]
        fingerprint = recomputation.fingerprint(
            [t for t in tensors if t.layout is torch.strided and t.element_size() > 1]
        )
        if fingerprint is None:
            return False
        first, *others = self._hooks.axis.stack(fingerprint.to(self._backend.device))
        return any(recomputation.fingerprints_differ(first, other, 0) for other in others)

    def _from_each(self, what: str, block: Block, own: Any) -> list[Any]:
        return self._hooks.axis.gather_objects(f"the check of {what} of block {block.index}", own)

    def _anyone(self, flag: bool) -> bool:
        return bool(self._hooks.axis.sum_(torch.tensor([float(flag)], device=self._backend.device)))


def _refuse(block: Block, reason: Exception, _: object = None) -> None:
    raise UsageError(
        f"tensor_plan cannot be checked on {_name(block)}: {reason}. Change that, or compare its gradients "
        "with the unsplit model's yourself, and then set check_tensor_plan to false."
    ) from None


def blaming_plan(block: Block, backend: Backend, on_shares: bool = False) -> AbstractContextManager[None]:
    advice = (
        "If it runs without tensor ranks, see that each 'column' leads to a 'row' and each 'row' follows a 'column', "
        f"and 'divide' any size that a reshape between them uses.{f' {_TOKENS}' * on_shares}"
    )
    return blaming(backend, f"{_name(block)} fails when tensor_plan splits the model", advice)


def _name(block: Block) -> str:
    return f"block {block.index} ({type(block.module).__name__})"


def _gap(wanted: Tensor, found: Tensor | None) -> float:
    """What is missing, or has another shape, is wholly wrong."""
    gap = wanted if found is None or found.shape != wanted.shape else wanted - found.nan_to_num(0, 0, 0)
    # Without the places where a mask has its huge values, or where an overflow is.
    return float(vector_norm(torch.where(wanted.abs() < torch.finfo(wanted.dtype).max / 2, gap, 0)))
