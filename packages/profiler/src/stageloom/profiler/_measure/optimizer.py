"""One block's share of the update, measured on stand-ins for its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stageloom.core import get_backend
from stageloom.core._internal import collector_paused
from stageloom.profiler._measure.sampling import Iteration


class Optimizer(Protocol):
    """What profiling needs of an optimizer."""

    def step(self) -> Any: ...

    def zero_grad(self) -> None: ...


OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def gradient_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(p.numel() * (p.grad_dtype or p.dtype).itemsize for p in parameters if p.requires_grad)


class AdamW:
    """The default. A gradient that is wider than its weight goes to a master copy."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self._pairs = [
            (p, nn.Parameter(p.detach().to(p.grad_dtype)) if p.grad_dtype not in (None, p.dtype) else p)
            for p in parameters
        ]
        self._optimizer = torch.optim.AdamW([master for _, master in self._pairs], **get_backend().adamw_options())

    @torch.no_grad()
    def step(self) -> None:
        copied = [(weight, master) for weight, master in self._pairs if master is not weight]
        for weight, master in copied:
            master.grad = weight.grad
        self._optimizer.step()
        for weight, master in copied:
            weight.copy_(master)

    def zero_grad(self) -> None:
        for weight, master in self._pairs:
            weight.grad = master.grad = None


class Update:
    """Everything that a step does once for each parameter."""

    def __init__(self, like: Sequence[Tensor], factory: OptimizerFactory) -> None:
        self._backend = backend = get_backend()
        self._parameters = [nn.Parameter(torch.full(p.shape, 0.1, dtype=p.dtype, device=backend.device)) for p in like]
        for parameter, original in zip(self._parameters, like, strict=True):
            parameter.grad_dtype = original.grad_dtype or original.dtype
            vars(parameter).update(vars(original))  # An optimizer may go by what is set on a parameter.
        with collector_paused(), backend.track_memory() as meter:
            floor = meter.live
            self._optimizer = factory(self._parameters)
            self.time_once()
            #: The bytes that the optimizer keeps, and those that it needs beyond the gradients while it runs.
            self.state = max(0, meter.live - floor)
            meter.reset_peak()
            self.time_once()
            self.transient = max(0, meter.peak - meter.live - gradient_bytes(self._parameters))

    def time_once(self) -> Iteration:
        start = self._backend.mark()
        gradients = [torch.full_like(p, 0.01, dtype=p.grad_dtype, requires_grad=False) for p in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        torch.stack([torch.linalg.vector_norm(gradient).float() for gradient in gradients]).tolist()
        for gradient in gradients:
            gradient.mul_(0.5)
        del gradients, gradient
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {"optimizer": self._backend.mark().seconds_since(start)}
