"""Context parallelism: rank r of c has tokens r, r + c, ... of each row, and attends to the whole row with some heads.

That is DeepSpeed-Ulysses, with the tokens dealt in turn, so that prompts and padding fall evenly too. Each function's
backward is its exact adjoint, and without context ranks each changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.nn import functional

from stageloom.core._backend import Backend
from stageloom.core._errors import UsageError, blaming
from stageloom.core._step import current_step


@dataclass
class Trial:
    """A forward that is watched, for a comparison of split rows with whole ones."""

    #: Of the rows that `split_tokens` was given.
    longest: int = 0
    #: Of whole rows.
    lengths: set[int] = field(default_factory=set)
    #: How often `split_tokens` was called.
    splits: int = 0

    def note_joined(self, joined: Tensor) -> None:
        """With what `join_tokens` or `sum_tokens` gives."""

    def exchanging(self, own: Tensor) -> int:
        """Before each all-to-all. It gives the `exchange_number`."""
        return 0


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


@contextmanager
def watching(trial: Trial | None) -> Iterator[None]:
    token = _trial.set(trial)
    try:
        yield
    finally:
        _trial.reset(token)


def is_watching() -> bool:
    return _trial.get() is not None


def blaming_split(backend: Backend) -> AbstractContextManager[None]:
    advice = (
        "If it runs without context ranks, pass whatever it takes from the microbatch through split_tokens, as "
        "docs/context.md shows."
    )
    return blaming(backend, "a block or the loss fails on a context rank's tokens", advice)


@dataclass(frozen=True)
class Unconnected:
    """A context rank that takes the others' tokens to be copies of its own. It serves a check that they do not join."""

    rank: int
    size: int


def unconnected() -> Any:
    """For the `context` of a step that runs inside the present one."""
    group = context_group()
    return group and Unconnected(group.rank, group.size)


def context_group() -> Any:
    """The ranks that share the present forward's rows, or None."""
    return step.context if (step := current_step()) else None


def split_tokens(whole: Tensor, *, dim: int = 1, fill: float | None = None) -> Tensor:
    """This rank's tokens of whole rows. All get as many: the shorter shares end with `fill`, or the last token."""
    if trial := _trial.get():
        trial.longest, trial.splits = max(trial.longest, whole.shape[dim]), trial.splits + 1
        trial.lengths.add(whole.shape[dim])
    if (group := context_group()) is None:
        return whole
    own = whole.movedim(dim, 0)[group.rank :: group.size].movedim(0, dim)
    if own.shape[dim] * group.size >= whole.shape[dim]:
        return own.contiguous()
    last = whole.narrow(dim, -1, 1)
    return torch.cat([own, last if fill is None else torch.full_like(last, fill)], dim)


def join_tokens(own: Tensor, length: int, *, dim: int = 1) -> Tensor:
    """The whole rows, of `length` tokens, on every rank. It undoes `split_tokens`."""
    if (group := context_group()) is None:
        return _noted(own)
    _check_share(own.shape[dim], length, group.size)
    dim %= own.dim()
    return _noted(_stack(own, group).movedim(0, dim + 1).flatten(dim, dim + 1).narrow(dim, 0, length))


def sum_tokens(total: Tensor) -> Tensor:
    """From a sum over this rank's tokens to that over the whole rows, on every rank. Leave the padding out of it."""
    group = context_group()
    return _noted(total if group is None else _stack(total, group).sum(0))


def _check_share(tokens: int, length: int, ranks: int) -> None:
    if tokens != (share := -(-length // ranks)):
        raise UsageError(
            f"each of {ranks} context ranks has {share} tokens of a row of {length}, and this "
            f"tensor has {tokens}. Take a rank's share once, with split_tokens, and give the length of the whole row."
        )


def context_attention(
    attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, length: int, *by_head: Tensor
) -> Tensor:
    """`attend(query, key, value, *by_head)` on whole rows of `length` tokens, for this rank's tokens.

    Operands and result are [rows, heads, tokens, size]. `attend` is given some of the heads, and the same heads of each
    tensor in `by_head`, whose first dimension they are. It may be given fewer key-value heads than query heads only
    if the caller has fewer.
    """
    if trial := _trial.get():
        trial.lengths.add(length)
        attend = watching(None)(attend)  # Modules inside it have a share of the heads, not of the tokens.
    if (group := context_group()) is None:
        return attend(query, key, value, *by_head)
    heads, ranks = query.shape[1], group.size
    for operand in (query, key, value):
        _check_share(operand.shape[2], length, ranks)
    if isinstance(group, Unconnected):  # With all heads, so that the result does not depend on their number.
        whole = (join_tokens(each, length, dim=2) for each in (query, key, value))
        return split_tokens(attend(*whole, *by_head), dim=2, fill=0)
    if heads < ranks:
        raise UsageError(f"{ranks} context ranks each need an attention head, and this tensor rank has {heads}")
    # Key-value heads are repeated until each rank has those of its own queries.
    wanted = heads if heads % ranks else math.lcm(key.shape[1], ranks)
    key, value = (_repeated(each, wanted) for each in (key, value))
    counts = _counts(heads, ranks)
    own = (each.split(counts)[group.rank] for each in by_head)
    output = attend(*(_to_heads(each, length, group) for each in (query, key, value)), *own)
    rows, mine, _, size = output.shape
    output = functional.pad(output, (0, 0, 0, -length % ranks)) if length % ranks else output
    outgoing = output.unflatten(2, (-1, ranks)).permute(3, 1, 0, 2, 4).reshape(ranks * mine, rows, -1, size)
    return _exchange(outgoing, counts, [mine] * ranks, group).transpose(0, 1)


def _counts(heads: int, ranks: int) -> list[int]:
    return [len(range(rank, heads, ranks)) for rank in range(ranks)]


def _repeated(operand: Tensor, heads: int) -> Tensor:
    """As `repeat_interleave`, whose backward may sum in any order."""
    return operand.unsqueeze(2).expand(-1, -1, heads // operand.shape[1], -1, -1).flatten(1, 2)


def _to_heads(operand: Tensor, length: int, group: Any) -> Tensor:
    """From all heads of this rank's tokens to all tokens of this rank's heads."""
    counts = _counts(operand.shape[1], group.size)
    found = _exchange(operand.transpose(0, 1), [counts[group.rank]] * group.size, counts, group)
    # [ranks, heads, rows, tokens, size], laid out as a projection leaves it.
    by_rank = torch.unflatten(found, 0, (group.size, -1))
    return by_rank.permute(2, 3, 0, 1, 4).flatten(1, 2)[:, :length].transpose(1, 2)


def _stack(own: Tensor, group: Any) -> Tensor:
    if isinstance(group, Unconnected):
        return own.expand(group.size, *own.shape).clone()
    # One more element says whether this rank will come back for the backward, in which the others would wait for it.
    flagged, ones = torch.cat([own.flatten(), own.new_full((1,), own.requires_grad)]), [1] * group.size
    found = _exchange(flagged.expand(group.size, -1), ones, ones, group)
    if torch.is_grad_enabled() and own.is_floating_point() and not own.requires_grad and found[:, -1].any():
        raise UsageError(
            "join_tokens or sum_tokens is given a tensor that has a gradient on some context ranks only. A rank "
            "with nothing to count must still compute its zero from its tokens, as a sum over none of them does."
        )
    return found[:, :-1].view(group.size, *own.shape)


def _noted(joined: Tensor) -> Tensor:
    if (trial := _trial.get()) and joined.is_floating_point():
        trial.note_joined(joined)
    return joined


def _exchange(own: Tensor, incoming: list[int], outgoing: list[int], group: Any) -> Tensor:
    found: Tensor = _AllToAll.apply(own, incoming, outgoing, group)  # type: ignore[no-untyped-call]
    return found


def exchange_number(node: object) -> int:
    """For a node of a graph that is a watched all-to-all, and otherwise 0."""
    return getattr(node, "stageloom_exchange", 0)


class _AllToAll(Function):
    """Along the first dimension."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, incoming: list[int], outgoing: list[int], group: Any) -> Tensor:
        ctx.stageloom_exchange = trial.exchanging(own) if (trial := _trial.get()) else 0
        ctx.back = outgoing, incoming, group
        into, own = own.new_empty((sum(incoming), *own.shape[1:])), own.contiguous()
        group.wait(group.start_all_to_all(into, own, incoming, outgoing))
        return into

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _exchange(gradient, *ctx.back), None, None, None
