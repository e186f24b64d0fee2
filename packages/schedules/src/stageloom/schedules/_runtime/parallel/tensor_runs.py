"""One block on one input, run whole and split on copies of its weights. Nothing of the real block changes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from stageloom.core import Step, UsageError, collect_auxiliary
from stageloom.core._context import unconnected
from stageloom.core._internal import running
from stageloom.schedules._runtime.checks.unowned import graph_nodes
from stageloom.schedules._runtime.parallel.tensor_hooks import TensorHooks
from stageloom.schedules._runtime.parallel.tensor_positions import Reordered
from stageloom.schedules._runtime.parallel.tensor_shares import leaves_on_shares, share_behind, watch_for_mixing
from stageloom.schedules._runtime.parallel.tensor_tokens import TokenShare, all_tokens, first_tensor, replaced
from stageloom.schedules._runtime.parallel.weights import Weight
from stageloom.schedules._runtime.stage import recomputation
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.stage.losses import main_term
from stageloom.schedules._runtime.utils import internals, pytree
from stageloom.schedules._runtime.utils.restore import keep_attributes
from stageloom.schedules._runtime.utils.steady import Steady

_IN_PLACE_OF_ZEROS = 0.05


@dataclass
class RunResult:
    """What one pass gave, under the words that an error has for it. Gradients are this rank's shares."""

    values: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    #: The shapes of what goes to the next block.
    shapes: list[torch.Size] = field(default_factory=list)
    #: Whether the loss had anything to count.
    counted: bool = True
    #: What must be the same on all the ranks, and is made from a share of the tokens.
    from_shares: list[str] = field(default_factory=list)


@dataclass
class PairedRuns:
    """Runs one block on one input, both unsplit and split."""

    block: Block
    value: Any
    microbatch: Any
    #: Only for the last block.
    loss_fn: LossFn | None
    weights: Sequence[Weight]
    #: The block's modules whose outputs the ranks sum, by name.
    sums: Mapping[str, nn.Module]
    #: Those that see a share of the tokens.
    on_shares: Mapping[str, nn.Module]
    hooks: TensorHooks
    _whole: dict[Weight, Tensor] = field(default_factory=dict)
    #: What ends with the present pass.
    _stack: ExitStack = field(default_factory=ExitStack)

    @torch.no_grad()
    def gather(self) -> None:
        """Every tensor rank calls this first. The copies are changed so that a fault cannot hide."""
        axis = self.hooks.axis
        for at, weight in enumerate(self.weights):
            with internals.plain_tensors():
                own = weight.local.detach()
            if (dim := weight.role.dim) is None:
                whole = own.clone()
            else:
                places = torch.arange(weight.shape[dim], device=own.device)
                places = weight.role._replace(dim=0).share(places, axis.rank, axis.size)
                # Wide shares have nearly the same statistics, and a norm across them would pass for rounding.
                own = own * (0.5 + axis.rank / (axis.size - 1)) if own.is_floating_point() else own
                shape = *own.shape[:dim], weight.shape[dim], *own.shape[dim + 1 :]  # An expert rank has only its own.
                whole = axis.sum_(own.new_zeros(shape).index_copy_(dim, places, own))
            if whole.is_floating_point() and not whole.any():  # No gradient would pass through it.
                whole = _noise(whole, at).mul_(_IN_PLACE_OF_ZEROS)
            self._whole[weight] = whole

    def whole(self, seed: int, like: RunResult | None = None) -> RunResult:
        """With `like`, the same again, but rounded otherwise and with other draws inside the split modules."""
        step = Step(context=unconnected(), replaying=True)
        unsplit = self.hooks.unsplit(self.block.module, again=like is not None)
        with self._holding(self._whole) as leaves, unsplit, running(step), _Alone():
            run, roots, inputs = self._forward(seed, like)
            found = self._backward(run, roots, inputs, leaves, seed, 0.7 if like else 1.0)
        for weight in list(found):
            run.gradients[f"the gradient of {weight.name}"] = self._share(weight, found.pop(weight))
        return run

    def split(self, seed: int, like: RunResult | None) -> RunResult:
        """As in a step. There is a backward only if the outputs have the shapes of `like`."""
        axis = self.hooks.axis
        with self._as_in_a_step() as leaves:
            run, roots, inputs = self._forward(seed, like)
            if like is None or run.shapes != like.shapes:
                return run
            found = self._backward(run, roots, inputs, leaves, seed, 1.0)
        for weight, gradient in found.items():
            if weight.role.partial:
                gradient = gradient.clone(memory_format=torch.contiguous_format).mul_(not self._is_absent(weight))
                axis.sum_(gradient)
            run.gradients[f"the gradient of {weight.name}"] = gradient
        return run

    def misuse_of_shares(self) -> str | None:
        """What the block does wrong on this rank's tokens, however little that changes."""
        with self._as_in_a_step() as leaves:
            run, roots, inputs = self._forward(0, None)
            nodes, compared = graph_nodes(roots), set(map(id, (*inputs, *leaves.values())))
            foreign = [each for each in leaves_on_shares(nodes) if id(each) not in compared]
            mixed = watch_for_mixing(nodes, self.hooks.axis.rank)
            self._backward(run, roots, inputs, leaves, 0, 1.0)
        for each in foreign:
            return (
                f"uses a tensor of shape {tuple(each.shape)}, which wants a gradient and which it does not hold, on a "
                "share of the tokens. Make it a parameter of the block."
            )
        if not any(mixed) and not self._reads_order():
            return None
        fault = (
            "mixes the tokens of a share"
            if any(mixed)
            else "reads the positions, number or neighbours of a share's tokens"
        )
        return f"{fault}. Do that inside a module with the style 'gather'."

    def _reads_order(self) -> bool:
        """By the widest type that the block runs in. If it takes none, the comparison of values has to do."""
        for dtype in (torch.float64, torch.float32):
            with suppress(Exception):
                usual = self._reordered(Reordered(), 0)
                ordered, again = (self._reordered(Reordered(usual, dtype), seed) for seed in (0, 1 << 16))
                shuffled = self._reordered(Reordered(usual, dtype, shuffles=True), 0)
                # No mode sees inside a kernel, which may work in fp32 for a narrower model.
                is_double = all(each.dtype is torch.float64 for each in usual.scattered)
                return shuffled.differs_from(ordered, again, 0 if is_double else torch.finfo(torch.float32).eps)
        return False

    @torch.no_grad()
    def _reordered(self, run: Reordered, seed: int) -> Reordered:
        step = Step(context=unconnected(), replaying=True)
        unsplit = self.hooks.unsplit(self.block.module, again=False, tokens=run.tokens)
        with self._holding(self._whole), unsplit, running(step), collect_auxiliary():
            for module in (each for name, each in self.on_shares.items() if name not in self.hooks.plan.splits):
                for slots in (internals.parameter_slots(module), internals.buffer_slots(module)) if run.dtype else ():
                    _widen(slots, run.dtype, self._stack)
            value, microbatch = recomputation.clone_microbatch((self.value, self.microbatch))
            self.hooks.backend.seed(seed)
            with _Alone(), run:
                run.gathered += pytree.tensors_in(first_tensor(self.block(value, microbatch).value))
        return run

    @contextmanager
    def _as_in_a_step(self) -> Iterator[dict[Weight, nn.Parameter]]:
        shares = {w: torch.zeros_like(t) if self._is_absent(w) else self._share(w, t) for w, t in self._whole.items()}
        step = Step(tensor=self.hooks.axis, context=unconnected(), replaying=True)
        with self._holding(shares) as leaves, running(step), Steady():
            yield leaves

    def _is_absent(self, weight: Weight) -> bool:
        return weight.role.once and self.hooks.axis.rank > 0

    def _share(self, weight: Weight, whole: Tensor) -> Tensor:
        return weight.role.share(whole, self.hooks.axis.rank, self.hooks.axis.size)

    @contextmanager
    def _holding(self, values: Mapping[Weight, Tensor]) -> Iterator[dict[Weight, nn.Parameter]]:
        """The block has these weights, and afterwards its own weights, buffers and attributes."""
        with self._stack as stack:
            keep_attributes(self.block.module, stack)
            for module in self.block.module.modules():
                if isinstance(module, torch.jit.ScriptModule):  # No mode sees its dropout.
                    stack.callback(setattr, module, "training", module.training)
                    module.training = False
            stack.enter_context(recomputation.BlockState(self.block.module).restored())
            if "torch._dynamo" in sys.modules:  # Nothing traced here may serve the step.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            leaves = {}
            for weight, tensor in values.items():
                for slots, name in weight.slots:
                    stack.callback(slots.__setitem__, name, slots[name])
                leaves[weight] = nn.Parameter(tensor, weight.distributed.requires_grad)
                leaves[weight].__dict__.update(weight.local.__dict__)
                weight.hold(leaves[weight])
            yield leaves

    def _forward(self, seed: int, like: RunResult | None) -> tuple[RunResult, list[Tensor], list[Tensor]]:
        run, inputs = RunResult(), []
        for name, module in self.sums.items():
            self._stack.enter_context(module.register_forward_hook(partial(self._tap, name, count(), run, like)))
        value = microbatch = recomputation.clone_microbatch(self.microbatch)
        if self.block.index:
            tree, tensors = pytree.flatten(self.value)
            trains = self.on_shares and any(weight.distributed.requires_grad for weight in self.weights)
            hidden = first_tensor(self.value) if trains else None  # All ranks' backwards then go equally far.
            inputs = [tensor.detach().requires_grad_(tensor.requires_grad or tensor is hidden) for tensor in tensors]
            value = pytree.unflatten(tree, [tensor.clone() for tensor in inputs])
        self.hooks.backend.seed(seed)
        buffers = {name: buffer.detach().clone() for name, buffer in self._buffers_on_shares()}
        with collect_auxiliary() as terms:
            value = self.block(value, microbatch)
            if type(value) is TokenShare:
                first = first_tensor(value.value)
                others: list[tuple[str, object]]
                others = [("a further output", t) for t in pytree.tensors_in(value.value) if t is not first]
                others += [(f"the auxiliary loss {term.name!r}", term.total) for term in terms]
                run.from_shares = [what for what, tensor in others if self._is_from_shares(tensor)]
                value = all_tokens(value, self.hooks.axis)
            if self.loss_fn:
                term = main_term(self.loss_fn(value, microbatch), training=True)
                value, run.counted = term.total, bool(term.count)
        outputs = pytree.flatten(value)[1]
        run.shapes = [output.shape for output in outputs]
        for at, output in enumerate(outputs):
            if output.is_floating_point():
                run.values["the loss" if self.loss_fn else _nth("its output", at)] = output.detach()
        for at, term in enumerate(terms):  # Beside the outputs' gradients, a wrong one of theirs is too small to show.
            if isinstance(term.total, Tensor) and (self.on_shares or (term.weight and term.total.requires_grad)):
                run.values[_nth(f"the auxiliary loss {term.name!r}", at)] = _floating(term.total)
        for name, buffer in self._buffers_on_shares():
            if name in buffers and buffer.shape == buffers[name].shape and not torch.equal(buffer, buffers[name]):
                run.values[f"the change of {name}"] = _floating(buffer) - _floating(buffers[name])
        roots = [*outputs, *(term.total for term in terms)]
        return run, [root for root in roots if isinstance(root, Tensor) and root.requires_grad], inputs

    def _buffers_on_shares(self) -> Iterator[tuple[str, Tensor]]:
        for name, module in self.on_shares.items():
            yield from (each for each in module.named_buffers(name, recurse=False) if not each[1].is_sparse)

    def _is_from_shares(self, tensor: object) -> bool:
        """Told by the graph, since a mean over a share is near the whole one, and yet each rank adds its gradient."""
        if not isinstance(tensor, Tensor) or not tensor.requires_grad:
            return False
        weights = {id(slots[name]) for each in self.weights if each.role.by_tokens for slots, name in each.slots}
        return share_behind([tensor], weights) is not None

    def _tap(self, name: str, calls: Iterator[int], run: RunResult, like: RunResult | None, *given: object) -> object:
        """Note a sum, and go on from that of `like`. So rounding never adds up, nor sends a token to another expert."""
        plan, output = self.hooks.plan, given[-1]
        is_scattered = name in plan.gathers or name in plan.on_shares
        tokens = self.hooks.tokens if is_scattered else None

        def swap(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor
            key = _nth(f"the output of {name}", next(calls))
            run.values[key] = tokens.joined(tensor.detach()) if tokens else tensor.detach().clone()
            wanted = like.values.get(key) if like else None
            if wanted is None or wanted.shape != run.values[key].shape:
                return tensor
            return (tokens.scatter(wanted, key, sums=False) if tokens else wanted) + (tensor - tensor.detach())

        if is_scattered and (first := first_tensor(output)) is not None:
            return replaced(output, first, swap(first))
        return pytree.map_tensors(swap, output)

    def _backward(
        self,
        run: RunResult,
        roots: list[Tensor],
        inputs: list[Tensor],
        leaves: Mapping[Weight, Tensor],
        seed: int,
        scale: float,
    ) -> dict[Weight, Tensor]:
        """The inputs' gradients go to `run`. Nothing accumulates, even on a weight that the block does not hold."""
        sources: dict[Weight | str, Tensor] = {_nth("the gradient of its input", at): t for at, t in enumerate(inputs)}
        sources = {key: tensor for key, tensor in (*sources.items(), *leaves.items()) if tensor.requires_grad}
        if not roots or not sources:
            return {}
        seeds = [(_noise(r, seed + at) if r.dim() else torch.ones_like(r)) * scale for at, r in enumerate(roots)]
        # Given tensors, autograd.grad would pass through `Steady`, which is then off for the whole backward.
        starts, ends = ([get_gradient_edge(tensor) for tensor in each] for each in (roots, sources.values()))
        # A block that checkpoints itself reports its losses again, and the step's own collector is open.
        with collect_auxiliary(), torch.autocast(self.hooks.backend.device.type, enabled=False):
            gradients: list[Tensor | None] = list(torch.autograd.grad(starts, ends, seeds, allow_unused=True))
        found = {}
        for key, source in sources.items():
            gradient = gradients.pop(0)
            gradient = torch.zeros_like(source) if gradient is None else gradient.detach().to_dense()
            gradient = gradient if scale == 1 else gradient / scale
            if isinstance(key, str):
                run.gradients[key] = gradient
            else:
                found[key] = gradient
        return found


class _Alone(Steady):
    """A block with collectives of its own has no unsplit form, and ranks that are not checking would not join them."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith(("torch.distributed", "torch._ops._c10d")):
            raise UsageError(f"it calls torch.distributed's {getattr(func, '__name__', '')} itself")
        return super().__torch_function__(func, types, args, kwargs)


def _widen(slots: Any, dtype: Any, stack: ExitStack) -> None:
    for name, tensor in list(slots.items()):
        if tensor is not None and tensor.is_floating_point():
            stack.callback(slots.__setitem__, name, tensor)
            slots[name] = tensor.to(dtype)


def _floating(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.is_floating_point() else tensor.float()


def _noise(like: Tensor, seed: int) -> Tensor:
    """The same on every rank."""
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(like)


def _nth(words: str, at: int) -> str:
    return f"{words} (number {at + 1})" if at else words
