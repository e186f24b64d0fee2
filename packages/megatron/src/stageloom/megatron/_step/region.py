"""A checkpoint whose recomputation can run before its gradient has arrived."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stageloom.core import Backend, Step, UsageError
from stageloom.core._internal import running
from stageloom.megatron._step.random import RandomState
from stageloom.schedules.stages import (
    direct_apply,
    fingerprint,
    fingerprints_differ,
    is_accumulating,
    map_tensors,
    run_backward,
    tensor_version,
    tensors_in,
)

NOT_REPEATED = (
    "the model gave another result when it was recomputed, so its gradient would be wrong. Take the batch only from "
    "data_iterator and draw only from torch's generator or Megatron's tracker, or pass recompute='none'."
)


class Region:
    """One call of `function` that keeps only its arguments.

    As in Megatron's checkpoint, the first run has gradients off. Its routers rely on that to count each token once.
    """

    def __init__(self, function: Callable[..., Any], backend: Backend, report: Callable[[Tensor], None]) -> None:
        """`report` is given a boolean tensor that says whether the second run went another way."""
        self._function, self._report = function, report
        self._device = backend.device
        self._random = RandomState(backend)
        self._autocast = torch.is_autocast_enabled(self._device.type), torch.get_autocast_dtype(self._device.type)
        self._arguments: Any = None
        self._leaves: list[Tensor] = []
        self._edges: list[GradientEdge | None] | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        tracked: list[Tensor] = []

        def detach(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            tracked.append(tensor)
            self._leaves.append(tensor.detach().requires_grad_())
            return self._leaves[-1]

        self._arguments = args, kwargs = map_tensors(detach, (args, kwargs))
        self._versions = self._present_versions()
        with torch.no_grad():
            output = self._function(*args, **kwargs)
            tensors = tensors_in(output)
            self._shapes, self._mark = [tensor.shape for tensor in tensors], _fingerprint(tensors)
        if self._autocast[0]:  # the weights' cached casts have no graph
            torch.clear_autocast_cache()
        # The weights inside want a gradient even if no argument does.
        anchor = torch.empty(0, device=self._device, requires_grad=True)
        joined = iter(_join(self, tensors, anchor, *tracked))
        return map_tensors(lambda _: next(joined), output)

    def _present_versions(self) -> list[int]:
        return [tensor_version(tensor) for tensor in tensors_in(self._arguments)]

    def rebuild(self) -> None:
        if self._edges is not None:
            return
        if self._arguments is None:
            raise UsageError("a recomputed layer can be differentiated only once: pass recompute='none'")
        if self._present_versions() != self._versions:
            raise UsageError(
                "a layer's input was modified in place before the layer was recomputed. Give each microbatch tensors "
                "of its own, masks included, or pass recompute='none'."
            )
        args, kwargs = self._arguments
        enabled, dtype = self._autocast
        autocast = torch.autocast(self._device.type, dtype, enabled, cache_enabled=False)
        # Outside a backward, nothing else tells a codebook that it has counted these vectors already.
        with self._random.restored(), torch.enable_grad(), autocast, _unobserved(), running(Step(replaying=True)):
            tensors = tensors_in(self._function(*args, **kwargs))
            self._edges = [get_gradient_edge(tensor) if tensor.requires_grad else None for tensor in tensors]
        if [tensor.shape for tensor in tensors] != self._shapes:
            raise UsageError(NOT_REPEATED)
        if self._mark is not None and (mark := _fingerprint(tensors)) is not None:
            dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()] + [dtype] * enabled
            self._report(fingerprints_differ(self._mark, mark, max(torch.finfo(each).eps for each in dtypes)))

    def backward(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        if not is_accumulating():
            raise UsageError("autograd.grad cannot pass through a recomputed layer: pass recompute='none'")
        self.rebuild()
        pairs = [(e, g) for e, g in zip(self._edges or (), gradients, strict=True) if e is not None and g is not None]
        leaves, self._leaves, self._edges, self._arguments = self._leaves, [], None, None
        if pairs:
            run_backward([edge for edge, _ in pairs], [gradient for _, gradient in pairs])
        return [leaf.grad for leaf in leaves]


def _unobserved() -> Any:
    """The tensor metrics of Megatron's later releases have seen the first run already."""
    module = sys.modules.get("megatron.core.tensor_observation")
    return module.suspend_tensor_observations() if module else nullcontext()


def _fingerprint(tensors: list[Tensor]) -> Tensor | None:
    return fingerprint([t.detach() for t in tensors if t.is_floating_point() and t.element_size() > 1])


class _Join(Function):
    """Ties a checkpoint's outputs to its inputs in the graph."""

    @staticmethod
    def forward(ctx: Any, region: Region, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.region = region
        return tuple(tensor.detach() for tensor in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.region.backward(gradients)


_join = direct_apply(_Join)
