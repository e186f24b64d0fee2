"""Refuses torch's `clip_grad_norm_` where it would take one rank's norm for the whole.

Afterwards that looks like any other scaling. So from a step until the optimizer's, gradients have a class that sees
who calls.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.schedules._runtime.stage.blocks import LocalModel
from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.use_tracking import operands

_armed: weakref.WeakSet[ClipGuard] = weakref.WeakSet()


class _Guarded:
    """The base of a guarded gradient's class, which sees who calls."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with internals.plain_tensors():
                return func(*args, **(kwargs or {}))
        caller, gradients = sys._getframe(1), operands(_Guarded, args, kwargs or {})
        if (clip := internals.clip_call(caller)) and clip.max_norm != math.inf:
            for guard in _armed:
                guard.check(clip.parameters, of_a_module=clip.of_a_module)
        for gradient in gradients:
            _unguard(gradient)
        if caller.f_globals.get("__name__", "").startswith("torch.optim."):
            for guard in [guard for guard in _armed if guard.holds(gradients)]:
                guard.disarm()
            gradients = []
        try:
            return func(*args, **(kwargs or {}))
        finally:
            for gradient in gradients:
                _guard(gradient)


@cache
def _guarded(kind: type) -> type:
    return type(kind)(
        kind.__name__, (kind, _Guarded), {"__slots__": (), "__torch_function__": vars(_Guarded)["__torch_function__"]}
    )


def _guard(gradient: Tensor) -> None:
    if not isinstance(gradient, _Guarded):
        gradient.__class__ = _guarded(type(gradient))


def _unguard(gradient: Tensor) -> None:
    if isinstance(gradient, _Guarded):
        gradient.__class__ = type(gradient).__bases__[0]


class ClipGuard:
    """Guards one pipeline's gradients from the end of a step until the optimizer's."""

    def __init__(self, model: LocalModel, parameters: Mapping[str, Tensor]) -> None:
        """`parameters` are the model's, as the caller sees them."""
        names = {id(parameter): name for name, parameter in model.parameters.items()}
        self._parameters, self._foreign = parameters, model.foreign
        self._blocks = {
            id(parameters[names[id(each)]]): index for index, block in model.blocks.items() for each in block.parameters
        }

    def _gradients(self) -> list[Tensor]:
        return [gradient for parameter in self._parameters.values() if (gradient := parameter.grad) is not None]

    def holds(self, gradients: Sequence[Tensor]) -> bool:
        return not set(map(id, gradients)).isdisjoint(map(id, self._gradients()))

    def arm(self) -> None:
        _armed.add(self)
        for gradient in self._gradients():
            _guard(gradient)

    def disarm(self) -> None:
        _armed.discard(self)
        for gradient in self._gradients():
            _unguard(gradient)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Around the pipeline's own work on the gradients."""
        if self not in _armed:
            yield
            return
        self.disarm()
        try:
            yield
        finally:
            self.arm()

    def check(self, clipped: Sequence[Tensor], *, of_a_module: bool) -> None:
        """A tensor, or a module that is wholly on this rank, has the same norm here as in the unsplit model."""
        own = {id(each) for each in clipped if id(each) in self._blocks and each.grad is not None}
        if not own or (len(clipped) == 1 and (of_a_module or len(self._parameters) > 1)):
            return
        others = {id(each) for each in clipped if each.requires_grad} - self._blocks.keys()
        is_split = bool(others) and not others.isdisjoint(map(id, self._foreign.values()))
        if not is_split and not of_a_module:
            # What is drawn from pipe.parameters(), such as an optimizer's group, reaches into every block.
            trained = {id(each) for each in self._parameters.values() if each.grad is not None}
            blocks = {self._blocks[key] for key in trained}
            is_split = own == trained or (len(blocks) > 1 and blocks == {self._blocks[key] for key in own})
        if is_split:
            raise UsageError(
                "torch's clip_grad_norm_ sees only this rank's gradients, so each rank would clip by another norm. "
                "Call pipe.clip_grad_norm_(max_norm). To clip a module that is wholly on one rank, pass its "
                "parameters() directly."
            )
