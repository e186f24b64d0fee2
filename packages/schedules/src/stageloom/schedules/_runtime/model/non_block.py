"""The modules of `model=` that are in no block, such as a head that `loss_fn` calls."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from itertools import chain

from torch import nn

from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.use_tracking import tracking_use


class NonBlockModules:
    """The modules around and beside the blocks. A frozen one, such as a teacher, is left alone on every rank."""

    def __init__(self, whole: nn.Module, blocks: Iterable[nn.Module]) -> None:
        together = nn.ModuleList(blocks)
        inside, self._held = set(map(id, together.modules())), set(map(id, together.buffers()))
        held = self._held | set(map(id, together.parameters()))
        tensors = chain(whole.named_parameters(), whole.named_buffers())
        self._unfilled = [(name, tensor) for name, tensor in tensors if tensor.is_meta and id(tensor) not in held]
        # Weakly, since those around the blocks hold the other ranks' too.
        self._around: list[weakref.ref[nn.Module]] = []
        self._beside: list[weakref.ref[nn.Module]] = []
        waiting = [whole]
        for module in waiting:
            if id(module) in inside:
                continue
            if not inside.isdisjoint(map(id, module.modules())):
                self._around.append(weakref.ref(module))
                waiting += module.children()
            elif {parameter.requires_grad for parameter in module.parameters()} != {False}:
                self._beside.append(weakref.ref(module))

    def buffer_holders(self) -> list[nn.Module]:
        """Modules with the very slots of those that have saved buffers, and with nothing else."""
        modules = [*_living(self._around), *(part for each in _living(self._beside) for part in each.modules())]
        holders = []
        for module in dict.fromkeys(modules):
            buffers = dict(module.named_buffers(recurse=False))
            is_free = not any(buffer.is_meta or id(buffer) in self._held for buffer in buffers.values())
            if is_free and any(internals.is_saved_buffer(module, name) for name in buffers):
                holders.append(internals.with_buffers_of(module))
        return holders

    def refusing_unfilled(self) -> AbstractContextManager[None]:
        """Nothing gives values to a meta tensor outside the blocks. That is no fault until it is used."""
        return tracking_use(((name, tensor) for name, tensor in self._unfilled if tensor.is_meta), set())

    def train(self, mode: bool) -> None:
        for module in _living(self._around):
            module.training = mode
        for module in _living(self._beside):
            module.train(mode)


def _living(references: Iterable[weakref.ref[nn.Module]]) -> list[nn.Module]:
    return [module for reference in references if (module := reference()) is not None]
