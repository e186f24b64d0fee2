"""The blocks while split rows are compared with whole ones: set up so that a fault cannot hide, and watched.

Noise stands in for small trained weights and for frozen ones that are zero, but not for biases. A new adapter or a zero
output projection would otherwise hide whatever comes before it.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from stageloom.core._context import is_watching
from stageloom.schedules._runtime.parallel_dims import CONTEXT
from stageloom.schedules._runtime.pipeline.context_lockstep import Lockstep
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.stage.blocks import Block, derive_seed
from stageloom.schedules._runtime.stage.recomputation import BlockState
from stageloom.schedules._runtime.utils import internals, pytree
from stageloom.schedules._runtime.utils.restore import keep_attributes, keeping_random_state
from stageloom.schedules._runtime.utils.steady import MIDDLE, Steady

#: A trained weight that is nowhere larger would hide its branch, until it grew.
_SMALL = 0.01
_SAMPLED_TOKENS = 8


class EarlierState:
    """What may decide a block's path besides its input: buffers, generators, and numbers in attributes."""

    def __init__(self, block: nn.Module, earlier: EarlierState | None = None) -> None:
        self._state: BlockState = BlockState(block, earlier._state if earlier else None)
        self._numbers = [
            (attributes, name, value)
            for attributes in map(vars, block.modules())
            for name, value in attributes.items()
            if type(value) in (bool, int, float) and name != "training"
        ]

    def restore(self, stack: ExitStack) -> None:
        """The caller puts the attributes back."""
        stack.enter_context(self._state.restored())
        for attributes, name, value in self._numbers:
            attributes[name] = value


class Setting(NamedTuple):
    """How the blocks' random numbers are kept out of a comparison."""

    seed: int = 0
    #: Whether only batch norm is left in training mode.
    quiet: bool = False
    #: Between 0 and 1, for what a context rank draws for a whole row.
    level: float = MIDDLE


class WatchedRun(Lockstep):
    """One evaluation. Afterwards the blocks have their own weights, buffers, attributes and modes."""

    def __init__(
        self, engine: Engine, states: Mapping[int, EarlierState], setting: Setting, whole: WatchedRun | None
    ) -> None:
        """With `whole`, this is the run with split rows."""
        super().__init__(comm := engine.comm)
        self._model, self._backend, self._states, self._setting = engine.model, comm.backend, states, setting
        self._rank, self._ranks, self._whole = comm.dims.index(CONTEXT), comm.dims.size(CONTEXT), whole
        #: What `join_tokens` and `sum_tokens` gave.
        self.joined: list[Tensor] = []
        self._calls: Counter[str] = Counter()
        #: By a module's call and output: its shape, and some of this rank's tokens along each likely dimension.
        self._samples: dict[tuple[str, int, int], tuple[torch.Size, dict[int, Tensor]]] = {}
        self._gaps: list[tuple[str, float]] = []
        #: Whether a block drew random numbers that could not be made constant.
        self.has_drawn = False
        #: The shapes of the others, each with the generator's states before them.
        self._draws: dict[torch.Size, set[int]] = defaultdict(set)
        #: The first block that drew for whole rows.
        self.draws_for_rows: str | None = None

    def note_joined(self, joined: Tensor) -> None:
        self.joined.append(joined.detach().clone())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Dropout is off, and other noise is constant."""
        quiet = self._setting.quiet
        blocks = list(self._model.blocks.values())
        names = {module: name for name, module in self._model.modules.items()}
        entered: list[ExitStack] = []  # One block may call another.
        with ExitStack() as stack, super().running():
            if "torch._dynamo" in sys.modules:  # Nothing traced here may serve the step.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for block in blocks:
                keep_attributes(block.module, stack)
            for module in nn.ModuleList(block.module for block in blocks).modules():
                stack.callback(setattr, module, "training", module.training)
                module.training &= isinstance(module, _BatchNorm) or not (quiet or isinstance(module, _DropoutNd))
                # Through the base class, since a scripted module refuses hooks.
                see = partial(self._see, f"{names.get(module, 'a block')} ({type(module).__name__})")
                stack.enter_context(nn.Module.register_forward_hook(module, see))
            for block in {block.own: block for block in blocks}.values():
                enter = partial(self._enter, block, entered)
                stack.enter_context(nn.Module.register_forward_pre_hook(block.own, enter, prepend=True))
                stack.enter_context(nn.Module.register_forward_hook(block.own, lambda *_: entered.pop().close()))
            try:
                yield
            finally:
                while entered:
                    entered.pop().close()

    def first_differing(self, tolerance: float) -> str | None:
        """The first module whose output is not this rank's share of its output for whole rows."""
        assert self._whole
        calls = self._whole._calls
        return next((name for name, gap in self._gaps if gap > tolerance and self._calls[name] == calls[name]), None)

    def repeats(self, other: WatchedRun) -> bool:
        """Whether two runs with whole rows have given the same."""
        own, others = ([*run.joined, *pytree.tensors_in(list(run._samples.values()))] for run in (self, other))
        pairs = zip(own, others, strict=False)
        return len(own) == len(others) and all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)

    def _enter(self, block: Block, entered: list[ExitStack], *_: object) -> None:
        """Only now are sharded weights whole."""
        entered.append(stack := ExitStack())
        (self._states.get(block.index) or EarlierState(block.own)).restore(stack)
        if self._whole is None:  # Context ranks would otherwise draw apart, and be refused for their losses.
            self._backend.seed(derive_seed(self._setting.seed, block.index))
        stack.callback(self._note_draws, self._random_state())
        stand_ins: dict[int, nn.Parameter] = {}
        for slots in map(internals.parameter_slots, block.own.modules()):
            for name, weight in list(slots.items()):
                if weight is None or name == "bias" or not _is_small(weight):
                    continue
                stack.callback(slots.__setitem__, name, weight)
                slots[name] = stand_ins.setdefault(id(weight), _noise(weight, len(stand_ins)))
        stack.enter_context(_Draws(partial(self._draw, f"block {block.index} ({type(block.own).__name__})")))

    def _random_state(self) -> int:
        return hash(tuple(each.numpy().tobytes() for each in self._backend.random_state()))

    def _note_draws(self, before: int) -> None:
        self.has_drawn |= before != self._random_state()

    def _draw(self, name: str, make: Callable[[], Tensor]) -> tuple[Tensor, float]:
        """A draw is for whole rows if it has one shape in both runs, with no tokens in it."""
        before = self._random_state()
        with keeping_random_state(self._backend):
            drawn, has_moved = make(), before != self._random_state()
        self._draws[drawn.shape].add(before)
        states = self._whole._draws.get(drawn.shape) if self._whole else None
        # From a generator or a seed of the block's own, the ranks may well draw alike.
        if not self._whole or not states or not has_moved or before in states:
            return drawn, MIDDLE
        if any(not size % length for size in drawn.shape for length in self._whole.lengths if length > 1):
            return drawn, MIDDLE
        self.draws_for_rows = self.draws_for_rows or name
        return drawn, self._setting.level

    def _see(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        if not is_watching():
            return
        self._calls[name] += 1
        for at, tensor in enumerate(pytree.tensors_in(output)):
            # A matrix may have its tokens in any order, as an expert's does.
            if tensor.dim() < 3 or not tensor.is_floating_point() or tensor.is_nested or tensor.layout != torch.strided:
                continue
            key = name, self._calls[name], at
            if self._whole is None:
                dims = (dim for dim, size in enumerate(tensor.shape) if size in self.lengths and size > self._rank)
                samples = {dim: _take(tensor, dim, self._places(tensor.shape[dim])) for dim in dims}
                self._samples[key] = tensor.shape, samples
            elif key in self._whole._samples:
                shape, samples = self._whole._samples[key]
                for dim, expected in samples.items():
                    if shape != tensor.shape == (*shape[:dim], -(-shape[dim] // self._ranks), *shape[dim + 1 :]):
                        found = _take(tensor, dim, self._places(shape[dim]) // self._ranks)
                        self._gaps.append((name, _typical_gap(found, expected)))

    def _places(self, length: int) -> Tensor:
        own = torch.arange(self._rank, length, self._ranks, device="cpu")
        return own.flip(0)[:: -(-len(own) // _SAMPLED_TOKENS)]


class _Draws(Steady):
    def __init__(self, draw: Callable[[Callable[[], Tensor]], tuple[Tensor, float]]) -> None:
        super().__init__()
        self._draw = draw

    def draw(self, make: Callable[[], Tensor]) -> tuple[Tensor, float]:
        return self._draw(make)


def _take(tensor: Tensor, dim: int, places: Tensor) -> Tensor:
    return tensor.index_select(dim, places.to(tensor.device)).cpu().movedim(dim, 0).flatten(1)


def _typical_gap(found: Tensor, expected: Tensor) -> float:
    """The median token's, since rounding can send a few to other experts."""
    found, expected = (each.double().nan_to_num(0, 0, 0) for each in (found, expected))
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).nanmedian())


def _is_small(weight: Tensor) -> bool:
    """A frozen weight that is small stays so, and may be a quantised matrix's scales."""
    if not weight.is_floating_point() or weight.element_size() == 1 or not weight.numel():
        return False
    with internals.plain_tensors():
        least, most = weight.detach().aminmax()
    return max(-float(least), float(most)) <= _SMALL * weight.requires_grad


def _noise(weight: Tensor, seed: int) -> nn.Parameter:
    """The same on every rank. A matrix keeps the size of what passes through it."""
    scale = max([size for size in weight.shape if size > 1][1:], default=4) ** -0.5
    values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed), device="cpu") * scale
    noise = nn.Parameter(values.to(weight.device, weight.dtype), weight.requires_grad)
    noise.__dict__.update(weight.__dict__)
    return noise
