"""What passes between blocks, cut loose from the graph that made it and joined to a new one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stageloom.core import UsageError
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.utils import aliases, internals, pytree
from stageloom.schedules._runtime.utils.use_tracking import TrackedTensor


class _Form(NamedTuple):
    """The form of a block's output. It travels as a plain tuple, which is quicker to pickle."""

    tree: bytes
    slots: tuple[aliases.Alias, ...] | None
    #: Which of the message's tensors want a gradient.
    tracked: tuple[int, ...]


def cut(value: object) -> tuple[Message, list[GradientEdge]]:
    """Pack a block's output without a copy. The edges are where its gradients enter, and hold none of its memory."""
    tree, tensors = pytree.flatten(value)
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise UsageError("a sparse, nested or quantized tensor cannot pass between blocks: return its dense parts")
        if type(tensor) is not Tensor and not isinstance(tensor, nn.Parameter | TrackedTensor):
            raise UsageError(f"a {type(tensor).__name__} cannot pass between blocks: return a plain tensor")
    carriers, slots = aliases.merge(tensors)
    tracked = tuple(index for index, t in enumerate(carriers) if t.requires_grad) if torch.is_grad_enabled() else ()
    message = Message((tree, slots, tracked), [tensor.detach() for tensor in carriers])
    return message, [get_gradient_edge(carriers[index]) for index in tracked]


def signature(message: Message) -> object:
    """What a recomputation has to reproduce for its gradients to fit."""
    return _Form(*message.form).tracked, [(tensor.shape, tensor.dtype) for tensor in message.tensors]


def tracked(message: Message) -> list[Tensor]:
    """The tensors of a block's output that want a gradient."""
    return [message.tensors[index] for index in _Form(*message.form).tracked]


class StageInput:
    """The start of a graph. After the backward, `gradients` has one entry for each edge that `cut` returned."""

    def __init__(self) -> None:
        self.gradients: list[Tensor | None] = []
        self._read_only: list[tuple[Tensor, int]] = []

    def join(self, message: Message) -> Any:
        """The message's value. Its tensors are not leaves, so a block may modify them in place."""
        tree, slots, tracked = message.form
        tensors = list(message.tensors)
        if tracked:
            self.gradients = [None] * len(tracked)
            sources = [tensors[index] for index in tracked]
            anchor = _anchor(sources[0].device)
            for index, tensor in zip(tracked, _apply_join(anchor, sources, self.gradients), strict=True):
                tensors[index] = tensor
        if slots is not None:
            tensors = aliases.restore(tensors, slots)
            self._read_only = [(t, internals.version(t)) for t, s in zip(tensors, slots, strict=True) if s.read_only]
        return pytree.unflatten(tree, tensors)

    def is_only_handed_on(self, edges: Sequence[GradientEdge]) -> bool:
        """Whether these outputs, if there are any, are its own tensors with nothing done to them."""
        return all(getattr(edge.node, "gradients", None) is self.gradients for edge in edges)

    def check_writes(self) -> None:
        """Call after the blocks have run."""
        watched, self._read_only = self._read_only, []
        if any(internals.version(tensor) != before for tensor, before in watched):
            raise UsageError(
                "a block modified its input in place, and that tensor shares memory with another input through a "
                "custom autograd.Function, a hook or a change of dtype. Clone one of them before returning it."
            )


@cache
def _anchor(device: torch.device) -> Tensor:
    """A Function's outputs only get a gradient if one of its inputs wants one. This one never receives it."""
    return torch.empty(0, device=device, requires_grad=True)


class _Join(Function):
    """Starts a graph at tensors that have none, and collects their gradients."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor], gradients: list[Tensor | None]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        # A block that calls backward() itself arrives here more than once.
        for index, new in enumerate(gradients):
            if new is not None:
                old = ctx.gradients[index]
                new = new.to_dense() if new.is_sparse else new
                ctx.gradients[index] = new if old is None else old + new
        return None, None, None


_apply_join = internals.direct_apply(_Join)


def pack_gradients(gradients: Sequence[Tensor | None], count: float | None) -> Message:
    """`count` is the microbatch's main count, for stages that had no `count_fn` to learn it from."""
    return Message((tuple(g is not None for g in gradients), count), [g for g in gradients if g is not None])


def unpack_gradients(message: Message) -> tuple[list[Tensor | None], float | None]:
    present, count = message.form
    tensors = iter(message.tensors)
    return [next(tensors) if flag else None for flag in present], count
