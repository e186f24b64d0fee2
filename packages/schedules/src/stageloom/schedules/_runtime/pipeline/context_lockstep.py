"""Context ranks that skip or add an exchange would hang, or pair the wrong ones. So they agree first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from stageloom.core import UsageError
from stageloom.core._context import Trial, exchange_number, watching
from stageloom.schedules._runtime.checks.unowned import graph_nodes
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel_dims import CONTEXT
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.utils import pytree

BlockCheck = Callable[[Block, Any, Any, LossFn | None, float], Callable[[Any], None] | None]
DRAW_IN_THE_MICROBATCH = (
    "Each rank draws its own random numbers, so draw what belongs to a whole row, such as a layer to skip or a "
    "diffusion time, in the microbatch."
)


class Lockstep(Trial):
    """Watches one step or evaluation."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__()
        self._comm = comm
        #: The block whose forward is running, what ends with that, and its exchanges so far.
        self._block: Block | None = None
        self._forward, self._exchanges = ExitStack(), 0

    @contextmanager
    def running(self) -> Iterator[None]:
        with watching(self), self._forward:
            yield

    def around(self, other: BlockCheck | None) -> BlockCheck:
        """The `other` check's own forwards stay outside."""

        def before(block: Block, value: Any, *rest: Any) -> Callable[[Any], None]:
            others = other(block, value, *rest) if other else None
            inputs = [tensor.grad_fn for tensor in pytree.tensors_in(value)]
            self._block, self._exchanges = block, 0
            self._begin(block)

            def after(results: Any) -> None:
                self._forward.close()
                nodes = graph_nodes([each for each in pytree.tensors_in(results) if each.requires_grad], inputs)
                self._agree(sorted(filter(None, map(exchange_number, nodes))))
                self._end(block, nodes)
                self._block = None
                if others:
                    others(results)

            return after

        return before

    def finish(self) -> None:
        """Every rank has run its part, and no gradient has been handed over."""

    def exchanging(self, own: Tensor) -> int:
        if self._block is None:
            return 0
        self._agree((own.shape[1:], own.dtype))
        self._exchanges += 1
        return self._exchanges

    def _begin(self, block: Block) -> None: ...

    def _end(self, block: Block, nodes: list[Any]) -> None: ...

    def _agree(self, own: object) -> None:
        """On the next exchange, or at the end on those that the backward will repeat."""
        assert self._block
        if any(each != own for each in self._comm.gather(f"an exchange in block {self._block.index}", own, CONTEXT)):
            raise UsageError(
                f"the context ranks take different paths through block {self._block.index} "
                f"({type(self._block.own).__name__}){' or loss_fn' * self._block.is_last}. All must make the same "
                "calls of context_attention, join_tokens and sum_tokens, and use the same results, whatever their own "
                f"tokens are. {DRAW_IN_THE_MICROBATCH}"
            )
