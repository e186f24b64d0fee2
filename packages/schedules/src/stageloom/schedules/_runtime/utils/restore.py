"""Undoing what a forward does to a block and to the random generators."""

from __future__ import annotations

import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import Backend


def keep_weights(block: nn.Module, stack: ExitStack) -> None:
    """A forward may write to one through `data`, which leaves no trace. The copies are on the host."""
    for parameter in block.parameters():
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
            stack.callback(_rewrite, parameter, parameter.detach().to(torch.device("cpu"), copy=True))


def keep_attributes(block: nn.Module, stack: ExitStack) -> None:
    """When the stack closes, the attributes and what they hold are put back. In place, as modules may share them."""
    waiting: list[Any] = [vars(module) for module in block.modules()]
    seen = {id(buffer) for buffer in block.buffers()}  # The block runs on copies of those.
    while waiting:
        if id(held := waiting.pop()) in seen:
            continue
        seen.add(id(held))
        if type(held) in (dict, OrderedDict, defaultdict, Counter, set, list, deque):
            stack.callback(_refill, held, held.copy())
            waiting += held.values() if isinstance(held, dict) else held
        elif isinstance(held, tuple):
            waiting += held
        elif type(held) is Tensor and held.layout is torch.strided and not (held.requires_grad or held.is_meta):
            stack.callback(_rewrite, held, held.clone())


def _refill(container: Any, earlier: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(earlier)


def _rewrite(tensor: Tensor, earlier: Tensor) -> None:
    if tensor.shape != earlier.shape:
        tensor.data = earlier
    elif not torch.equal(tensor, earlier := earlier.to(tensor)):
        tensor.data.copy_(earlier)


@contextmanager
def keeping_random_state(backend: Backend) -> Iterator[None]:
    state = backend.random_state()
    try:
        yield
    finally:
        backend.set_random_state(state)


def unseeded_generators(modules: Iterable[nn.Module]) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and set the state of each generator that the pipeline does not seed."""
    found: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state))
    own = (value for module in modules for value in vars(module).values() if type(value) is torch.Generator)
    return found + [(generator.get_state, generator.set_state) for generator in own]
