"""A microbatch that takes a block along a new path is compared with whole rows too, before its gradients count.

A path is new if it has an operator at a new place in the user's code, a new kind of graph node, another number of
splits or exchanges, other modules in training mode, or a row that first reaches a power of two up to `_LONG_ROW`.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stageloom.schedules._runtime.parallel_dims import CONTEXT, LOCKSTEP_AXES, PIPELINE
from stageloom.schedules._runtime.pipeline.context_check import compare_with_whole_rows
from stageloom.schedules._runtime.pipeline.context_lockstep import Lockstep
from stageloom.schedules._runtime.pipeline.context_runs import EarlierState
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.stage.recomputation import clone_microbatch

#: For each block, what its forwards have done: operators at their places in the code, and the like.
Paths = dict[int, set[object]]
#: A short row may hide what looks along it. So each power of two up to this length is a path of its own.
_LONG_ROW = 64
#: Their paths follow the schedule and the kernels, and not the model.
_OURS = ("stageloom.core.", "stageloom.schedules.", "stageloom.backends.")


class PathWatch(Lockstep):
    """One call of `step` or `evaluate`. What passes is added to `passed`."""

    def __init__(
        self, engine: Engine, index: int, microbatches: Sequence[Any], loss_fn: LossFn | None, passed: Paths
    ) -> None:
        super().__init__(engine.comm)
        self._engine, self._index, self._loss_fn, self._passed = engine, index, loss_fn, passed
        with torch.no_grad():  # A block may write to its microbatch.
            self._microbatches = list(map(clone_microbatch, microbatches))
        self._paths: Paths = defaultdict(set, {block: set(path) for block, path in passed.items()})
        #: For each block, its state before each microbatch. A stage takes them in order.
        self._states: dict[int, list[EarlierState]] = defaultdict(list)
        self._new: set[int] = set()
        self._known = 0

    def _begin(self, block: Block) -> None:
        states, path = self._states[block.index], self._paths[block.index]
        states.append(EarlierState(block.own, states[-1] if states else None))
        self._known, self.longest, self.splits = len(path), 0, 0
        self._forward.enter_context(_Coverage(path))

    def _end(self, block: Block, nodes: list[Any]) -> None:
        path = self._paths[block.index]
        path.update(node.name() for node in nodes)  # No mode sees scripted or compiled code.
        path.update(range(min(self.longest, _LONG_ROW).bit_length()))
        path.add((self.splits, self._exchanges, *(module.training for module in block.own.modules())))
        if len(path) > self._known:
            self._new.add(len(self._states[block.index]) - 1)

    def finish(self) -> None:
        comm, tag = self._comm, "the new paths of split rows"
        with comm.guarded("the check of split rows"):
            if not any(comm.gather_all(tag, bool(self._new))):
                return
            new = sorted(set().union(*comm.gather_across(tag, self._new, (*LOCKSTEP_AXES, CONTEXT, PIPELINE)).values()))
            rounds = max(comm.gather_all(tag, len(new)))
        for chosen in (new[at : at + 1] for at in range(rounds)):
            states = {block: each[at] for block, each in self._states.items() for at in chosen}
            microbatches = [self._microbatches[at] for at in chosen]
            compare_with_whole_rows(self._engine, self._index, microbatches, self._loss_fn, states)
        self._passed |= self._paths


class _Coverage(TorchFunctionMode):
    """Notes each operator with the place in the user's code that leads to it. Frozen code has no graph to go by."""

    def __init__(self, path: set[object]) -> None:
        super().__init__()
        self._path = path

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            _note(self._path, func)
        return func(*args, **(kwargs or {}))


def _note(path: set[object], func: object) -> None:
    frame: FrameType | None = sys._getframe(2)
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith("torch."):
        frame = frame.f_back
    if frame and not module.startswith(_OURS):
        path.add((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, getattr(func, "__name__", "")))
