"""Sequence parallelism: how a tensor of [rows, tokens, ...] is divided among the tensor ranks, and joined again.

Rank r has tokens r, r + ranks, and so on. So code that wrongly looks at a token's neighbours is wrong at every token,
and the check of the plan sees it. With runs of tokens, a short convolution would be wrong at only a few.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function

from stageloom.core import UsageError
from stageloom.core._internal import refuse_create_graph
from stageloom.schedules._runtime.parallel.collectives import AxisGroup
from stageloom.schedules._runtime.utils import internals, pytree


class TokenShare(NamedTuple):
    """A block's output, whose first tensor has only this rank's tokens."""

    value: Any
    #: The tokens in a whole row.
    length: int


class Tokens:
    """The tokens of one call of a block."""

    def __init__(self, axis: AxisGroup, rows: int, length: int, whole: Iterable[Tensor]) -> None:
        """`whole` are those of the block's inputs that are not shares."""
        self._axis, self._rows, self.length = axis, rows, length
        self._whole = [internals.base(each) for each in whole]
        self._own = -(-length // axis.size)
        self._since = internals.next_node_number()
        self._gathered: list[_Gathered] = []

    def check_share(self, tensor: Tensor | None, what: str) -> Tensor:
        return _checked(tensor, (self._rows, self._own), what)

    def is_like(self, tensor: Tensor, share: Tensor) -> bool:
        """Whether it is a share too. An input of the block, such as an encoder's output, has that shape by chance."""
        if tensor.shape != share.shape or not tensor.is_floating_point():  # Asking a lazy mask more would build it.
            return tensor is share
        return tensor is share or not any(internals.base(tensor) is each for each in self._whole)

    def gather(self, share: Tensor) -> Tensor:
        """Modules that read one input, as the query, key and value do, gather it once."""
        tracked = share.requires_grad and torch.is_grad_enabled()
        for each in () if share.is_inference() else self._gathered:  # It would have no version to show a write.
            if each.share is share and each.is_unchanged and each.whole.requires_grad == tracked:
                return each.whole
        self._gathered.append(_Gathered(share, self._axis, self.length))
        return self._gathered[-1].whole

    def for_column(self, tensor: Tensor) -> Tensor | None:
        """For a gathered tensor or a view of one, the same values, whose gradient the gather's backward will sum."""
        node: Any = tensor.grad_fn
        source = node.next_functions[0] if node and node.name() == "ViewBackward0" else (node, tensor.output_nr)
        for each in self._gathered:
            is_watched = internals.has_hooks(tensor) or internals.has_hooks(each.whole)
            if node and source == (each.terms.grad_fn, 0) and each.is_unchanged and not is_watched:
                return each.terms if tensor is each.whole else each.terms.view(tensor.shape)
        return None

    def scatter(self, whole: Tensor | None, what: str, *, sums: bool) -> Tensor:
        """This rank's share of a tensor that all have, or of the sum of theirs. It may have a row for each token."""
        if whole is not None and whole.dim() == 2 and len(whole) == self._rows * self.length:
            return self.scatter(whole.reshape(self._rows, self.length, -1), what, sums=sums).flatten(0, 1)
        return self._share_of(_checked(whole, (self._rows, self.length), what), sums=sums)

    def _share_of(self, whole: Tensor, *, sums: bool) -> Tensor:
        share: Tensor = _apply_scatter(whole, self._axis, sums)
        return share

    def joined(self, share: Tensor) -> Tensor:
        """What `scatter` was given, with no graph."""
        if share.dim() == 2:
            return self.joined(share.reshape(self._rows, self._own, -1)).flatten(0, 1)
        return _joined(share, self._axis, self.length)

    def free_gathered(self, outputs: object) -> None:
        """The graph keeps this rank's share of what was gathered, and the backward gathers it again."""
        roots = [tensor.grad_fn for tensor in pytree.tensors_in(outputs)]
        with internals.plain_tensors():
            again = {id(each.whole.untyped_storage()): each.again() for each in self._gathered if each.is_unchanged}
            for node in internals.nodes_since(roots, self._since) if again else ():
                for place, tensor in internals.saved_places(node) or ():
                    found = type(tensor) is Tensor and tensor.layout is torch.strided
                    if found and (source := again.get(id(tensor.untyped_storage()))) and tensor.dtype is source.dtype:
                        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                        place.register_hooks(_nothing, partial(source.unpack, layout))


class _Gathered:
    """A share, and all the ranks' joined: as `whole`, and as `terms` for a reader that gives a term of the gradient."""

    whole: Tensor
    terms: Tensor

    def __init__(self, share: Tensor, axis: AxisGroup, length: int) -> None:
        self.share, self._axis = share, axis
        self.whole, self.terms = _apply_gather(share, axis, length)
        self._versions = internals.version(share), internals.version(self.whole)

    @property
    def is_unchanged(self) -> bool:
        return self._versions == (internals.version(self.share), internals.version(self.whole))

    def again(self) -> _Regathered:
        return _Regathered(self.share.detach(), self._axis, self.whole.shape[1])


class _Regathered:
    """Stands for a gathered tensor in a graph. It dies with the last backward that reads it."""

    def __init__(self, share: Tensor, axis: AxisGroup, length: int) -> None:
        self.dtype, self._share, self._version = share.dtype, share, internals.version(share)
        self._axis, self._length = axis, length
        self._whole: Tensor | None = None

    def unpack(self, layout: tuple[Any, ...], _: None) -> Tensor:
        if self._whole is None:
            if internals.version(self._share) != self._version:  # Hooks turn off torch's own check.
                raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
            self._whole = _joined(self._share, self._axis, self._length)
        return self._whole.as_strided(*layout)


def first_tensor(value: object) -> Tensor | None:
    """By convention the hidden state."""
    return next((tensor for tensor in pytree.tensors_in(value) if tensor.is_floating_point()), None)


def replaced(value: Any, old: Tensor | None, new: Tensor) -> Any:
    return pytree.map_tensors(lambda tensor: new if tensor is old else tensor, value)


def all_tokens(value: Any, axis: AxisGroup) -> Any:
    """A block's output as it is without sequence parallelism."""
    if type(value) is not TokenShare:
        return value
    share = first_tensor(value.value)
    return replaced(value.value, share, _apply_gather(share, axis, value.length)[0])


def is_gather(node: object) -> bool:
    return internals.function_of(node) is _Gather


def is_scatter(node: object) -> bool:
    return internals.function_of(node) is _Scatter


def _checked(tensor: Tensor | None, sizes: tuple[int, int], what: str) -> Tensor:
    if tensor is None or tensor.dim() < 3 or tensor.shape[:2] != sizes:
        found = "no floating-point tensor" if tensor is None else f"a tensor of shape {tuple(tensor.shape)}"
        raise UsageError(
            f"with sequence parallelism, {what} must be [rows, tokens, ...], here [{sizes[0]}, {sizes[1]}, ...], and "
            f"it is {found}. Give the style 'gather' to a module around that, or leave out sequence parallelism."
        )
    return tensor


def _nothing(_: Tensor) -> None:
    return None


def _by_rank(whole: Tensor, ranks: int, *, repeats: bool) -> Tensor:
    """[ranks, rows, share, ...]. Gradients are padded with zeros, which as values might give a NaN."""
    if missing := -whole.shape[1] % ranks:
        last = whole[:, -1:] if repeats else torch.zeros_like(whole[:, -1:])
        whole = torch.cat([whole, *[last] * missing], 1)
    return whole.reshape(len(whole), whole.shape[1] // ranks, ranks, *whole.shape[2:]).movedim(2, 0)


def _own(whole: Tensor, axis: AxisGroup, *, sums: bool, repeats: bool) -> Tensor:
    shares = _by_rank(whole, axis.size, repeats=repeats)
    if not sums:
        return shares[axis.rank].clone(memory_format=torch.contiguous_format)
    own = whole.new_empty(shares.shape[1:])
    if own.numel():
        axis.wait(axis.start_scatter(own.view(-1), shares.clone(memory_format=torch.contiguous_format).view(-1)))
    return own


def _joined(share: Tensor, axis: AxisGroup, length: int) -> Tensor:
    return axis.stack(share).movedim(0, 2).flatten(1, 2)[:, :length].contiguous()


class _Gather(Function):
    """Megatron's gather from the sequence-parallel region. The second output's gradient is reduce-scattered."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, axis: AxisGroup, length: int) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.axis, whole = axis, _joined(share, axis, length)
        return whole.detach(), whole.detach()  # Autograd forbids in-place operations on a view that a Function returns.

    @staticmethod
    def backward(ctx: Any, whole: Tensor | None, term: Tensor | None) -> tuple[Tensor | None, None, None]:
        refuse_create_graph("Sequence parallelism", "Leave it out of this block.")
        given = [(whole, False), (term, True)]
        shares = [_own(each, ctx.axis, sums=sums, repeats=False) for each, sums in given if each is not None]
        return sum(shares[1:], shares[0]) if shares else None, None, None


class _Scatter(Function):
    """Megatron's scatter or reduce-scatter to the sequence-parallel region, with an all-gather in the backward."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, axis: AxisGroup, sums: bool) -> Tensor:
        ctx.axis, ctx.length = axis, whole.shape[1]
        return _own(whole, axis, sums=sums, repeats=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        refuse_create_graph("Sequence parallelism", "Leave it out of this block.")
        return _joined(gradient, ctx.axis, ctx.length), None, None


_apply_gather = internals.direct_apply(_Gather)
_apply_scatter = internals.direct_apply(_Scatter)
