"""What a rank's stages share during one step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from stageloom.core import AuxiliaryTerm, Backend, Step
from stageloom.core._internal import running
from stageloom.schedules._runtime.checks.expert_uses import refuse_other_uses, same_exchanges
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.stage.blocks import Block, block_seed
from stageloom.schedules._runtime.stage.gradients import StepGradients
from stageloom.schedules._runtime.stage.losses import LossAccumulator, main_term
from stageloom.schedules._runtime.stage.wgrad_interception import Interceptor
from stageloom.schedules._runtime.stage.wgrad_store import Product, WeightGradStore
from stageloom.schedules._runtime.utils import internals, pytree
from stageloom.schedules._runtime.utils.restore import keeping_random_state

LossFn = Callable[[Any, Any], tuple[Tensor | float, Tensor | float]]


@dataclass(kw_only=True)
class StepContext:
    """A step's microbatches, seeds and modes, and where its losses and gradients go."""

    backend: Backend
    wgrad_store: WeightGradStore
    accumulator: LossAccumulator
    gradients: StepGradients
    microbatches: Sequence[Any]
    loss_fn: LossFn | None
    step: Step
    step_seed: int
    training: bool = True
    #: How many of the microbatches, the last ones, only keep this rank in step with others. They count for nothing.
    fillers: int = 0
    #: Collects the last block's outputs, if they are wanted.
    outputs: dict[int, Message] | None = None
    #: Called before a block runs, with its input, the microbatch, `loss_fn` and its precision. What it returns is
    #: called with the block's results.
    check: Callable[[Block, Any, Any, LossFn | None, float], Callable[[Any], None] | None] | None = None

    def __post_init__(self) -> None:
        self.size, self._device = len(self.microbatches), self.backend.device
        self.interceptor = Interceptor(self.wgrad_store)
        self.autocast = torch.is_autocast_enabled(self._device.type)
        self._placed: dict[int, Any] = {}
        self._tensors: dict[int, list[Tensor]] = {}
        self._experts: dict[int, str] = {}

    @contextmanager
    def running(self, blocks: Sequence[Block]) -> Iterator[None]:
        """The step decides whether gradients are on, and leaves the caller's random state as it found it."""
        self._experts = {key: name for block in blocks for key, name in block.experts.items()}
        with (
            keeping_random_state(self.backend),
            torch.inference_mode(False),
            running(self.step),
            torch.set_grad_enabled(self.training),
            self.interceptor.attached(block.module for block in blocks),
        ):
            self.clear_casts()
            yield

    def microbatch(self, index: int) -> Any:
        """The microbatch on this rank's device."""
        if index not in self._placed:
            seen = self._tensors[index] = []
            self._placed[index] = pytree.map_tensors(partial(self._place, seen), self.microbatches[index])
        return self._placed[index]

    def _place(self, seen: list[Tensor], tensor: Tensor) -> Tensor:
        if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
            self.gradients.inputs[id(tensor)] = self.gradients.inputs.get(id(tensor), 0) + 1
        seen.append(
            tensor if tensor.device == self._device or tensor.is_meta else tensor.to(self._device, non_blocking=True)
        )
        return seen[-1]

    def microbatch_tensors(self, index: int) -> list[Tensor]:
        self.microbatch(index)
        return self._tensors[index]

    def is_filler(self, index: int) -> bool:
        return index >= self.size - self.fillers

    def loss_gradient(self, total: Tensor, term: AuxiliaryTerm, index: int) -> Tensor:
        return torch.zeros_like(total) if self.is_filler(index) else self.accumulator.seed(total, term, index)

    def main_term(self, output: Any, microbatch: Any) -> AuxiliaryTerm:
        """A loss with no gradient would leave out the backward, in which other ranks wait for this one."""
        assert self.loss_fn
        term = main_term(self.loss_fn(output, microbatch), training=self.training)
        if self.training and self.step.expert and not (isinstance(term.total, Tensor) and term.total.requires_grad):
            zeros = [each.flatten()[:0].sum() for each in pytree.tensors_in(output) if each.requires_grad]
            return replace(term, total=sum(zeros, term.total))
        return term

    def release(self, index: int) -> None:
        """This rank has finished with the microbatch."""
        self._placed.pop(index, None)
        self._tensors.pop(index, None)

    def seed(self, microbatch: int, block: int) -> None:
        self.backend.seed(block_seed(self.step_seed, self.accumulator.offset + microbatch, block))

    def clear_casts(self) -> None:
        # A cached cast would join two microbatches' graphs, outlive its weight, or defeat a saving.
        if self.autocast:
            torch.clear_autocast_cache()

    def without_autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, enabled=False) if self.autocast else nullcontext()

    def precision(self, block: Block) -> float:
        """The rounding error of the narrowest type that the block computes in."""
        dtypes = {p.dtype for p in block.module.parameters() if p.is_floating_point()}
        if self.autocast:
            dtypes.add(torch.get_autocast_dtype(self._device.type))
        return max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)

    def returns(self) -> int:
        """The number that the next return trip of experts' results will get."""
        return getattr(self.step.expert, "returns", 0)

    def backward(
        self,
        roots: Sequence[Tensor | GradientEdge],
        gradients: Sequence[Tensor],
        receiver: Callable[[Product], None],
        returns: range = range(0),
    ) -> None:
        """Run autograd, with each weight product going to `receiver`. `returns` are the forward's return trips."""
        self.gradients.audit(roots)
        axis: Any = self.step.expert
        reached = refuse_other_uses(roots, self._experts) if self._experts and axis else set()
        self.wgrad_store.receiver = receiver
        try:
            with same_exchanges(axis, returns, reached) if returns else nullcontext(), self.without_autocast():
                if roots:
                    internals.run_backward(roots, gradients)
        finally:
            self.wgrad_store.receiver = None
