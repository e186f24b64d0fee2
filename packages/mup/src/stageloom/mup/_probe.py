"""Measures every module's output during a forward pass, and how much of it its own updates have caused."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stageloom.mup._survey import Survey

INPUT, OUTPUT, UPDATE, SCORES = "input", "output", "update", "scores"
ROOT = "(the model)"
# A score below this has been masked.
_MASKED = -1e4

#: A module's name, and what is measured.
Key = tuple[str, str]


class Probe:
    """Measures each module's output for the coordinate check."""

    def __init__(self, model: nn.Module) -> None:
        paths = {module: path or ROOT for path, module in reversed(Survey(model).modules.items())}
        self._paths = paths
        self._initial = {p: p.detach().clone() for p in model.parameters() if p.requires_grad}
        self._stack: list[nn.Module] = []
        self._sums: dict[Key, list[float]] = {}
        self._repeating = self._updated = False
        self.shapes: dict[str, torch.Size] = {}

    @contextmanager
    def measuring(self, *, updated: bool) -> Iterator[dict[Key, float]]:
        """Gives root mean squares, which are filled in when the context ends."""
        self._sums, self._updated = defaultdict(lambda: [0.0, 0.0]), updated
        sizes: dict[Key, float] = {}
        with ExitStack() as hooks:
            for module in self._paths:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            hooks.enter_context(_Watching(self._saw))
            yield sizes
        sizes |= {key: math.sqrt(total / count) for key, (total, count) in self._sums.items() if count}

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._repeating:
            self._stack.append(module)
            self._add(module, INPUT, _first_float((args, kwargs)))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._repeating:
            return
        self._stack.pop()
        if (tensor := _first_float(output)) is None:
            return
        self.shapes[self._paths[module]] = tensor.shape
        self._add(module, OUTPUT, tensor)
        own = [each for each in module.parameters(recurse=False) if each in self._initial]
        # A bias's updates would hide those of a matrix that has stopped learning.
        own = [each for each in own if each.ndim > 1] or own
        if own and self._updated:
            self._add(module, UPDATE, self._change(own, partial(module.forward, *args, **kwargs), tensor.device))

    @torch.no_grad()
    def _change(self, own: list[nn.Parameter], forward: Callable[[], Any], device: torch.device) -> Tensor | None:
        """The output now, less what the initial parameters would make of the same input."""
        present, outputs = [each.data for each in own], []
        self._repeating = True
        try:
            for values in ([self._initial[each] for each in own], present):
                for parameter, value in zip(own, values, strict=True):
                    parameter.data = value
                with torch.random.fork_rng([] if device.index is None else [device], device_type=device.type):
                    outputs.append(_first_float(forward()))
        finally:
            self._repeating = False
        then, now = outputs
        return None if then is None or now is None else now - then

    def _saw(self, function: object, args: Any, kwargs: Any) -> None:
        if self._repeating or not self._stack:
            return
        module = self._stack[-1]
        if function is functional.scaled_dot_product_attention:
            self._add(module, SCORES, _aligned_score(*args, **kwargs))
        elif function in (functional.softmax, torch.softmax, Tensor.softmax) and args and args[0].ndim > 2:
            attends = [each for each in self._stack[-2:] if "att" in f"{self._paths[each]} {type(each)}".lower()]
            if attends:
                self._add(attends[0], SCORES, args[0].detach()[args[0] > _MASKED])

    def _add(self, module: nn.Module, what: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            sums = self._sums[self._paths[module], what]
            size = float(torch.linalg.vector_norm(tensor.detach().float()))
            sums[0] += size * size
            sums[1] += tensor.numel()


class _Watching(TorchFunctionMode):
    """Attention's scores are no module's output."""

    def __init__(self, saw: Callable[[object, Any, Any], None]) -> None:
        super().__init__()
        self._saw = saw

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._saw(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def _aligned_score(query: Tensor, key: Tensor, *_: Any, scale: float | None = None, **__: Any) -> Tensor:
    """The score of a typical query and key once training has aligned them, which takes more than a few steps."""
    lengths = [each.float().square().sum(-1).mean().sqrt() for each in (query, key)]
    return lengths[0] * lengths[1] * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)


def _first_float(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.is_floating_point() and value.ndim and value.numel() else None
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((found for part in parts if (found := _first_float(part)) is not None), None)
