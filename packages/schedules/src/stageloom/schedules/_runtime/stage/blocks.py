"""A block, and the blocks that one rank holds."""

from __future__ import annotations

import hashlib
import inspect
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.schedules._runtime.checks.foreign_buffers import ForeignBufferCheck
from stageloom.schedules._runtime.checks.shared_buffers import BufferSlot
from stageloom.schedules._runtime.stage.recipes import Norms, find_norms
from stageloom.schedules._runtime.utils import internals


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def block_seed(step_seed: int, microbatch: int, block: int) -> int:
    """Cheaper than a hash, since every forward of every block needs one. The multipliers are odd 64-bit constants."""
    return (step_seed + microbatch * 0x9E3779B97F4A7C15 + block * 0xC2B2AE3D27D4EB4F) % 2**63


class WithLossParameters(nn.Module):
    """The last block, and the model's parameters and buffers that are in no block. `loss_fn` may use those."""

    def __init__(self, block: nn.Module, parameters: Iterable[nn.Parameter], holders: Iterable[nn.Module]) -> None:
        super().__init__()
        self.block, self.outside = block, nn.ParameterList(parameters)
        self.holders = nn.ModuleList(holders)


class Block:
    """A module and its place in the model."""

    def __init__(self, module: nn.Module, index: int, count: int) -> None:
        #: All that the block holds, and the user's module in it.
        self.module, self.own = module, module.block if isinstance(module, WithLossParameters) else module
        self.index = index
        self.is_last = index == count - 1
        self.parameters = list(module.parameters())
        self.buffer_slots = [internals.buffer_slots(part) for part in module.modules()]
        self._takes_batch = _takes_batch(self.own)
        self.reads_microbatch = self._takes_batch or index == 0 or self.is_last
        #: For each kind of recipe that a saving has tried, whether it gave the forward's bits.
        self.exact_recipes: dict[int, bool] = {}
        #: For each sequence of operators that its graph has had: the largest input so far, and for each saving of
        #: that graph where it is made and what to read for it.
        self.outlines: dict[tuple[type, ...], tuple[int, list[tuple[set[Any], set[Any]]]]] = {}
        self.new_graphs = 0
        #: How many products its last checkpointed forward had. None once the last one's result has been read.
        self.products: int | None = 0
        #: Entered for each forward.
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext
        #: By their identities, the names of the parameters that expert ranks share out.
        self.experts: dict[int, str] = {}
        #: Other work, for while its tokens travel between the expert ranks.
        self.meanwhile: Callable[[], None] | None = None

    @cached_property
    def norms(self) -> Norms:
        return find_norms(self.module)

    def __call__(self, value: Any, microbatch: Any) -> Any:
        with self.around():
            return self.own(value, batch=microbatch) if self._takes_batch else self.own(value)

    def describe(self) -> str:
        given = "the whole microbatch" if self.index == 0 else f"the output of block {self.index - 1}"
        return f"in block {self.index} ({type(self.own).__name__}), which is called with {given}"


def _takes_batch(module: nn.Module) -> bool:
    while hasattr(module, "_orig_mod"):  # torch.compile's wrapper
        module = module.get_submodule("_orig_mod")
    try:
        # A first parameter called `batch` is simply the block's input.
        return "batch" in list(inspect.signature(module.forward).parameters)[1:]
    except (TypeError, ValueError):
        return False


@dataclass
class LocalModel:
    """One rank's blocks. Tensors go by the unsplit model's names, and a tied one by its first."""

    blocks: dict[int, Block]
    parameters: dict[str, nn.Parameter]
    buffer_names: dict[str, tuple[nn.Module, str]]
    #: The local parameters that other ranks hold too, with all their holders, the first block's rank first.
    ties: dict[str, list[int]]
    #: The model's parameters that this rank must not train.
    foreign: weakref.WeakValueDictionary[str, Tensor]
    modules: dict[str, nn.Module] = field(default_factory=dict)
    #: The local buffers that another stage holds too.
    shared_buffers: dict[str, BufferSlot] = field(default_factory=dict)
    foreign_buffers: ForeignBufferCheck = field(default_factory=ForeignBufferCheck)

    @classmethod
    def of(cls, block: Block) -> LocalModel:
        """One block on its own."""
        return cls({block.index: block}, dict(block.module.named_parameters()), {}, {}, weakref.WeakValueDictionary())

    def foreign_name(self, tensor: Tensor) -> str | None:
        return next((name for name, other in self.foreign.items() if other is tensor), None)


def remote_error(name: str) -> UsageError:
    return UsageError(
        f"{name} is trained on another rank, and this one has no values of it. To use it in a block or in loss_fn, "
        "make it an attribute of that block, and it will be kept tied. To save or run the model, first load "
        "pipe.full_state_dict() into it. Anything else goes over pipe.parameters(). A part of model= that is in no "
        "block stays on every rank if it is frozen before the Pipeline is built."
    )
