"""Weights whose gradients are summed over the replicas in one collective."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stageloom.schedules._runtime.parallel.collectives import AxisGroup, Pending
from stageloom.schedules._runtime.parallel.weights import Weight, gradient_dtype, own_rows


class Bucket:
    """A DDP bucket: every replica has all of each weight, and gets all of its gradient.

    What is sent depends only on which weights are trained, never on which have a gradient or on when it came.
    """

    def __init__(self, weights: list[Weight], axis: AxisGroup) -> None:
        self.weights, self._axis = weights, axis
        self.blocks = {index for weight in weights for index in weight.blocks}
        self._pending: Pending | None = None
        self._sums: dict[str, Tensor] = {}

    def resting(self, weight: Weight) -> Tensor:
        """The memory that an optimizer updates."""
        return weight.local.detach()

    def start_gather(self) -> None:
        """Start to bring the local parameters up to date."""

    def finish_gather(self) -> None: ...

    def release(self) -> None:
        """The step is over, or has failed."""
        self._pending, self._sums = None, {}

    def start_reduce(self) -> None:
        """Takes the gradients away from the local parameters."""
        if trained := [weight for weight in self.weights if weight.local.requires_grad]:
            self._reduce(trained)

    def finish_reduce(self) -> dict[str, Tensor]:
        self._wait()
        sums, self._sums = self._sums, {}
        return sums

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._axis.wait(pending)

    def _reduce(self, trained: list[Weight]) -> None:
        first = trained[0].local
        lone = first.grad if len(trained) == 1 and first.is_contiguous() else None
        if lone is not None and not lone.is_sparse and lone.is_contiguous():
            first.grad, self._sums, flat = None, {trained[0].name: lone}, lone
        else:
            sizes = [weight.local.numel() for weight in trained]
            flat = torch.empty(sum(sizes), dtype=gradient_dtype(trained), device=first.device)
            for weight, part in zip(trained, flat.split(sizes), strict=True):
                # A fused optimizer needs a gradient to be laid out as its weight is.
                like = torch.empty_like(weight.local, device="meta")
                self._sums[weight.name] = view = part.as_strided(like.shape, like.stride())
                gradient = take_gradient(weight)
                view.zero_() if gradient is None else view.copy_(gradient)
        self._pending = self._axis.start_sum(flat)


class RowBucket(Bucket):
    """A ZeRO-1 bucket: every replica has all of each weight, but gets the gradient of its own rows to update."""

    def resting(self, weight: Weight) -> Tensor:
        return own_rows(weight.local.detach(), self._axis.rank, self._axis.size)

    def start_gather(self) -> None:
        axis, sizes = self._axis, self._sizes(self.weights)
        own = self.weights[0].local.detach().new_zeros(sum(sizes))
        for weight, part in zip(self.weights, own.split(sizes), strict=True):
            rows = self.resting(weight).view(-1)
            part[: len(rows)] = rows
        everyones = own.new_empty((axis.size, len(own)))

        def copy_out() -> None:
            for weight, shares in zip(self.weights, everyones.split(sizes, 1), strict=True):
                # Through `data`, so that nobody takes the optimizer's own rows to have been changed. They are left
                # alone, since a snapshot may be reading them.
                flat, own_start = weight.local.data.view(-1), axis.rank * shares.shape[1]
                before = _aligned(flat[:own_start], shares)
                for whole, padded in (*before, *_aligned(flat[own_start + shares.shape[1] :], shares[axis.rank + 1 :])):
                    whole.copy_(padded)

        self._pending = axis.start_gather(everyones.view(-1), own)._replace(then=copy_out)

    def finish_gather(self) -> None:
        self._wait()

    def _reduce(self, trained: list[Weight]) -> None:
        sizes, device = self._sizes(trained), trained[0].local.device
        own = torch.empty(sum(sizes), dtype=gradient_dtype(trained), device=device)
        everyones = own.new_empty((self._axis.size, len(own)))
        for weight, shares, part in zip(trained, everyones.split(sizes, 1), own.split(sizes), strict=True):
            gradient = take_gradient(weight)
            if gradient is None or gradient.numel() < shares.numel():
                shares.zero_()
            for whole, padded in () if gradient is None else _aligned(gradient.reshape(-1), shares):
                padded.copy_(whole)
            rows = self.resting(weight)
            self._sums[weight.name] = part[: rows.numel()].view(rows.shape)
        self._pending = self._axis.start_scatter(own, everyones.view(-1))

    def _sizes(self, weights: Sequence[Weight]) -> list[int]:
        """The elements in the first replica's share, to which the others' are padded."""
        return [own_rows(weight.local.detach(), 0, self._axis.size).numel() for weight in weights]


def _aligned(flat: Tensor, shares: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching views of a tensor, and of its padded shares with one row a replica."""
    full, rest = divmod(len(flat), shares.shape[1])
    if full:
        yield flat[: len(flat) - rest].view(full, -1), shares[:full]
    if rest:
        yield flat[-rest:], shares[full, :rest]


def take_gradient(weight: Weight) -> Tensor | None:
    gradient, weight.local.grad = weight.local.grad, None
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient


def fill_buckets(weights: Sequence[Weight], limit: int) -> list[list[Weight]]:
    """One stage's weights, in the order in which a backward finishes them. A large one goes alone, and uncopied."""
    filled: list[list[Weight]] = []
    filling: dict[object, tuple[list[Weight], int]] = {}
    for weight in sorted(weights, key=lambda weight: -min(weight.blocks)):
        kind, size = (weight.local.dtype, weight.sharded), weight.local.nbytes
        if size >= limit:
            filled.append([weight])
            continue
        bucket, used = filling.get(kind, ([], limit))
        if used + size > limit:
            filled.append(bucket := [])
            used = 0
        bucket.append(weight)
        filling[kind] = bucket, used + size
    return sorted(filled, key=lambda bucket: -min(index for weight in bucket for index in weight.blocks))
