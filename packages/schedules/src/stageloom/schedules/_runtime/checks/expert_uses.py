"""Finds a backward that would pass the experts' exchanges by, or go through other ones than another rank's."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stageloom.core import UsageError


@contextmanager
def same_exchanges(axis: Any, made: range, reached: set[int]) -> Iterator[None]:
    """Around a backward whose forward `made` these return trips. Only a rank that omits one waits for the device."""
    tag = zlib.crc32(repr([number in reached for number in made]).encode())
    own = torch.full((1,), tag, device=axis.backend.device)
    pending = axis.start_gather(everyones := own.new_empty(axis.size), own)
    if reached.issuperset(made):
        yield
        axis.wait(pending)
        return
    axis.wait(pending)
    if (everyones != tag).any():
        raise UsageError(
            "the expert ranks' losses use different calls' results, so their backwards would make different "
            "exchanges. This rank drops what a module of experts returned. Let that reach the loss on every rank, "
            "even if it has no tokens or a weight of 0."
        )
    yield


def refuse_other_uses(roots: Iterable[Tensor | GradientEdge], experts: Mapping[int, str]) -> set[int]:
    """Of these weights, by their identities. A gradient may reach them only through an exchange.

    Gives the numbers of the return trips that it goes through.
    """
    nodes: list[Any] = [(get_gradient_edge(each) if isinstance(each, Tensor) else each).node for each in roots]
    seen = {None, *nodes}
    for node in nodes:
        if name := experts.get(id(getattr(node, "variable", None))):
            raise UsageError(
                f"{name} gets a gradient that does not come through its module's result, as from a penalty over "
                "parameters(), and this rank has only a share of it. Use the optimizer's weight decay."
            )
        # A return trip's second input is the rows that arrived, so this passes over the experts' own graph.
        for child, _ in node.next_functions[1:2] if getattr(node, "is_return", False) else node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return {node.trip.number for node in nodes if getattr(node, "is_return", False)}
