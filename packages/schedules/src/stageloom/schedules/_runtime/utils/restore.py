"""Undoing what the forwards of a measurement or a check do to a block, such as counting their calls."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn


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
