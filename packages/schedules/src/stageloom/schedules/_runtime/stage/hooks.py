"""A parameter's gradient hooks run once a step on the whole gradient, as after one backward of the unsplit model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.schedules._runtime.utils import internals


class HeldHooks:
    """A parameter's hooks, kept from autograd, which would show them only a part of the step's gradient."""

    def __init__(self, *tensors: Tensor) -> None:
        """The tensors are the forms that one parameter has."""
        pairs = [internals.take_hooks(tensor) for tensor in {id(tensor): tensor for tensor in tensors}.values()]
        self._before = [hook for hooks, _ in pairs for hook in (hooks or {}).values()]
        self._after = [hook for _, hooks in pairs for hook in (hooks or {}).values()]
        self._held: list[tuple[dict[int, Callable[..., Any]], dict[int, Callable[..., Any]]]] = [
            (hooks, dict(hooks)) for pair in pairs for hooks in pair if hooks
        ]
        #: A tied weight's name, if the ranks that hold it differ in their hooks. These may then only look.
        self.lopsided: str | None = None
        for hooks, _ in self._held:
            hooks.clear()

    @classmethod
    def of(cls, *tensors: Tensor) -> HeldHooks | None:
        return cls(*tensors) if any(map(internals.has_hooks, tensors)) else None

    @property
    def readers(self) -> int:
        return len(self._before)

    def release(self) -> None:
        while self._held:
            hooks, held = self._held.pop()
            hooks.update(held)

    def transform(self, gradient: Tensor) -> Tensor:
        """What `register_hook` asks for."""
        given = gradient.clone() if self.lopsided and self._before else None
        for hook in self._before:
            if (changed := hook(gradient)) is not None and changed is not gradient:
                gradient = changed.to(gradient, copy=True)  # It may be the hook's own, and will be added to.
        if given is not None and not torch.allclose(given, gradient, 0, 0, equal_nan=True):
            raise UsageError(
                f"a hook changes the gradient of the tied weight {self.lopsided}, but the ranks that hold it have "
                "different hooks, so their copies would drift apart. Register it on every rank, under each name."
            )
        return gradient

    def accumulated(self, parameter: Tensor) -> None:
        """What `register_post_accumulate_grad_hook` asks for."""
        for hook in self._after:
            hook(parameter)
