"""The sums at the edges of split modules. In between, each rank computes on plain tensors, so products are deferred."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import Function

from stageloom.core import UsageError
from stageloom.schedules._runtime.parallel.collectives import AxisGroup
from stageloom.schedules._runtime.parallel.tensor_plan import TensorPlan
from stageloom.schedules._runtime.parallel.tensor_tokens import Tokens, TokenShare, all_tokens, first_tensor, replaced
from stageloom.schedules._runtime.stage.blocks import derive_seed
from stageloom.schedules._runtime.utils import internals, pytree

# The low bits of a seed tell the ranks apart. The rest stays the same on all, so they can fall back into step.
_RANK_BITS, _SEED_BITS = 8, 32


class TensorHooks:
    """The module hooks that carry out a tensor plan on one rank."""

    def __init__(self, plan: TensorPlan, axis: AxisGroup) -> None:
        self.plan, self.axis, self.backend = plan, axis, axis.backend
        # The input that was last shared, its version, and what the modules got in its place.
        self._shared: tuple[Tensor, int, Tensor] | None = None
        self._outside: list[Tensor] = []
        self._originals: WeakKeyDictionary[nn.Module, dict[str, object]] = WeakKeyDictionary()
        self._off, self._tag = False, 1 + axis.rank
        #: Makes `tokens`. None where a block runs as without sequence parallelism.
        self._new_tokens: Callable[..., Tokens] | None = Tokens
        #: Set while a block runs on a share of the tokens.
        self.tokens: Tokens | None = None
        #: In the latest such call, how the modules that gathered several tensors did so. That goes by shapes alone.
        self.guesses: list[object] = []

    def shrink(self, name: str, parameter: Tensor) -> None:
        parameter.data = self.plan.roles[name].share(parameter.data, self.axis.rank, self.axis.size)

    def install(self, modules: Iterable[tuple[str, nn.Module]], blocks: Iterable[nn.Module]) -> None:
        """`modules` go by the model's names."""
        entered, named = set(), dict(modules)
        for name, module in named.items():
            for attribute, by in self.plan.divided.get(name, {}).items():
                self._change(module, attribute, getattr(module, attribute) // by)
            if name in self.plan.gathers:
                module.register_forward_pre_hook(partial(self._gather_tokens, name), with_kwargs=True)
                module.register_forward_hook(partial(self._scatter_tokens, name, self.plan.gathers[name]), prepend=True)
            if (split := self.plan.splits.get(name)) is None:
                continue
            if name in self.plan.on_shares and split.input in ("whole", "slice"):
                module.register_forward_pre_hook(partial(self._gather_tokens, name), with_kwargs=True)
            if name in self.plan.on_shares and (split.output == "gather" or split.input == "ids"):
                module.register_forward_hook(partial(self._scatter_tokens, name, False), prepend=True)
            if split.input == "whole":
                module.register_forward_pre_hook(self._enter, with_kwargs=True)
                entered.add(module)
            elif split.input == "slice":
                module.register_forward_pre_hook(self._slice, with_kwargs=True)
                entered.add(module)
            if split.input == "ids" and isinstance(module, nn.Embedding):
                self._split_ids(module)
            elif split.output == "sum":
                module.register_forward_hook(partial(self._leave, name), prepend=True)
            elif split.output == "gather":
                module.register_forward_hook(partial(self._gather, self.plan.widths[name]), prepend=True)
            elif split.heads and (copies := split.copies(self.axis.size)) > 1:
                module.register_forward_hook(partial(self._own_heads, split.heads, copies), prepend=True)
        on_shares = {named[name]: name for name in self.plan.sequence if name in named}
        unsplit = {named[name] for name in self.plan.on_shares if name in named and name not in self.plan.splits}
        for block in dict.fromkeys(blocks):
            if block in on_shares:
                begin = partial(self._begin_share, on_shares[block], unsplit.intersection(block.modules()))
                block.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
                block.register_forward_hook(partial(self._end_share, on_shares[block]))
            elif self.plan.sequence:
                block.register_forward_pre_hook(self._begin_whole, prepend=True)
            block.register_forward_hook(self._forget, always_call=True)
            if not entered.isdisjoint(block.modules()):
                block.register_forward_hook(self._rejoin)

    @contextmanager
    def unsplit(self, block: nn.Module, *, again: bool, tokens: Callable[..., Tokens] | None = None) -> Iterator[None]:
        """Inside, a block that is given whole weights runs alone. It draws as when split, but for between the sums."""
        originals = [(module, *item) for module in block.modules() for item in self._originals.get(module, {}).items()]
        present = [(module, attribute, getattr(module, attribute)) for module, attribute, _ in originals]
        self._off, self._tag, self._new_tokens = True, -1 - again, tokens
        try:
            for change in originals:
                setattr(*change)
            yield
        finally:
            self._off, self._tag, self._new_tokens = False, 1 + self.axis.rank, Tokens
            for change in present:
                setattr(*change)

    def _change(self, module: nn.Module, attribute: str, value: object) -> None:
        self._originals.setdefault(module, {})[attribute] = getattr(module, attribute)
        setattr(module, attribute, value)

    def _split_ids(self, module: nn.Embedding) -> None:
        total, share = module.num_embeddings, -(-module.num_embeddings // self.axis.size)
        rows = range(total)[self.axis.rank * share :][:share]
        padding = module.padding_idx
        self._change(module, "padding_idx", padding - rows.start if padding is not None and padding in rows else None)
        module.register_forward_pre_hook(partial(self._look_up, rows, total), with_kwargs=True)
        module.register_forward_hook(self._sum_rows, prepend=True)

    def _begin_whole(self, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(all_tokens(each, self.axis) for each in args)

    def _begin_share(self, name: str, unsplit: Iterable[nn.Module], _: nn.Module, args: Any, kwargs: Any) -> Any:
        """`unsplit` are the block's modules that see a share."""
        self._reseed(self._tag)
        if not self._new_tokens:
            return None
        value, length = args[0] if type(args[0]) is TokenShare else (args[0], None)
        if (first := first_tensor(value)) is None or first.dim() < 3:
            raise UsageError(f"with sequence parallelism, the first tensor given to {name} must be [rows, tokens, ...]")
        others = (each for each in pytree.tensors_in((args, kwargs)) if length is None or each is not first)
        self.tokens = self._new_tokens(self.axis, len(first), first.shape[1] if length is None else length, others)
        self.guesses = []
        share = self.tokens.scatter(first, f"the input of {name}", sums=False) if length is None else first
        weights = (weight for module in unsplit for weight in module.parameters(recurse=False))
        if torch.is_grad_enabled() and not share.requires_grad and any(each.requires_grad for each in weights):
            # A rank whose tokens use none of the weights must still join the others' collectives in the backward.
            share = share + share.new_empty(0).requires_grad_().sum()
        return (value if share is first else replaced(value, first, share), *args[1:]), kwargs

    def _end_share(self, name: str, _: nn.Module, __: object, output: object) -> object:
        if not self._new_tokens:
            return output
        tokens = self._tokens_for(name)
        tokens.check_share(first_tensor(output), f"the output of {name}")
        tokens.free_gathered(output)
        return TokenShare(output, tokens.length)

    def _gather_tokens(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        """The first tensor, and any other of its shape, such as a residual."""
        self._reseed(0)
        if not self._new_tokens:
            return None
        tokens = self._tokens_for(name)
        first = tokens.check_share(first_tensor((args, kwargs)), f"the input of {name}")
        shares = [tokens.is_like(each, first) for each in pytree.tensors_in((args, kwargs))]
        if sum(shares) > 1:
            self.guesses.append((name, tokens.length % self.axis.size > 0, *shares))
        return pytree.map_tensors(lambda t: tokens.gather(t) if tokens.is_like(t, first) else t, (args, kwargs))

    def _scatter_tokens(self, name: str, sums: bool, _: nn.Module, __: object, output: object) -> object:
        self._reseed(self._tag)
        if not self._new_tokens:
            return output
        first = first_tensor(output)
        return replaced(output, first, self._tokens_for(name).scatter(first, f"the output of {name}", sums=sums))

    def _tokens_for(self, name: str) -> Tokens:
        if self.tokens is None:
            raise UsageError(
                f"{name} has sequence parallelism, and is called outside its block's forward, as by another block or "
                "by torch's checkpoint. In place of a checkpoint, use the Pipeline's recomputation."
            )
        return self.tokens

    def _look_up(self, rows: range, total: int, _: nn.Module, args: Any, kwargs: Any) -> Any:
        def own(ids: Tensor) -> Tensor:
            # An id outside the whole vocabulary stays out of range, so that the lookup refuses it.
            outside = ((ids < rows.start) | (ids >= rows.stop)) & (ids >= 0) & (ids < total)
            self._outside = [outside]
            return (ids - rows.start).masked_fill_(outside, 0)

        return None if self._off else pytree.map_tensors(own, (args, kwargs))

    def _sum_rows(self, _: nn.Module, __: object, output: Tensor) -> Tensor:
        if self._off:
            return output
        summed: Tensor = _apply_sum(output.masked_fill(self._outside.pop()[..., None], 0), self.axis)
        return summed

    def _enter(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._reseed(self._tag)
        return pytree.map_tensors(self._share, (args, kwargs)) if torch.is_grad_enabled() and not self._off else None

    def _share(self, tensor: Tensor) -> Tensor:
        """Modules that read one input, as the query, key and value do, sum its gradient over the ranks once."""
        if not tensor.requires_grad:
            return tensor
        if self.tokens and (gathered := self.tokens.for_column(tensor)) is not None:
            return gathered
        if self._shared is None or self._shared[0] is not tensor or self._shared[1] != internals.version(tensor):
            self._shared = tensor, internals.version(tensor), _apply_share(tensor, self.axis)
        return self._shared[2]

    def _leave(self, name: str, module: nn.Module, args: object, output: object) -> object:
        self._shared = None
        self._reseed(0)
        scattered = first_tensor(output) if name in self.plan.on_shares else None
        if not self._off and name not in self.plan.terms:
            output = pytree.map_tensors(
                lambda t: _apply_sum(t, self.axis) if t.is_floating_point() and t is not scattered else t, output
            )
        return output if scattered is None else self._scatter_tokens(name, True, module, args, output)

    def _slice(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self._reseed(self._tag)
        return None if self._off else pytree.map_tensors(lambda t: _apply_slice(t, self.axis), (args, kwargs))

    def _gather(self, width: int, _: nn.Module, __: object, output: Tensor) -> Tensor:
        self._reseed(0)
        joined: Tensor = output if self._off else _apply_gather(output, self.axis, width)
        return joined

    def _own_heads(self, heads: int, copies: int, _: nn.Module, __: object, output: Tensor) -> Tensor:
        """This rank's share, if each head stood `copies` times in a row."""
        if self._off:
            return output
        count, every = heads * copies // self.axis.size, output.chunk(heads, -1)
        return torch.cat([every[(self.axis.rank * count + at) // copies] for at in range(count)], -1)

    def _forget(self, *_: object) -> None:
        self._shared = self.tokens = None

    def _rejoin(self, *_: object) -> None:
        """A head has no row, and what `loss_fn` draws after it must agree."""
        self._reseed(0)

    def _reseed(self, tag: int) -> None:
        """Dropout must differ between the ranks' own heads, and agree on what they all hold.

        All the state is in the generator's seed, which a block that checkpoints itself saves and restores.
        """
        common = derive_seed(torch.initial_seed() % 2**_SEED_BITS >> _RANK_BITS) % 2 ** (_SEED_BITS - _RANK_BITS)
        self.backend.seed(common << _RANK_BITS | tag % 2**_RANK_BITS)


class _Share(Function):
    """Megatron's copy to the tensor-parallel region: the identity, with an all-reduce in the backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: AxisGroup) -> Tensor:
        ctx.axis = axis
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _apply_sum(gradient, ctx.axis), None


class _Sum(Function):
    """Megatron's reduction from the tensor-parallel region: an all-reduce, with the identity in the backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: AxisGroup) -> Tensor:
        ctx.axis = axis
        return axis.sum_(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _apply_share(gradient, ctx.axis) if torch.is_grad_enabled() else gradient, None


class _Gather(Function):
    """Megatron's gather from the tensor-parallel region, along the last dimension. The last share may be smaller."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: AxisGroup, width: int) -> Tensor:
        ctx.axis = axis
        shares = axis.stack(nn.functional.pad(tensor, (0, -(-width // axis.size) - tensor.shape[-1])))
        return torch.cat(shares.unbind(), -1)[..., :width].contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _apply_slice(gradient, ctx.axis), None, None


class _Slice(Function):
    """Megatron's scatter to the tensor-parallel region: this rank's share of the last dimension."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: AxisGroup) -> Tensor:
        ctx.axis, ctx.width = axis, tensor.shape[-1]
        return tensor.chunk(axis.size, -1)[axis.rank].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _apply_gather(gradient, ctx.axis, ctx.width), None


_apply_gather = internals.direct_apply(_Gather)
_apply_slice = internals.direct_apply(_Slice)
_apply_share = internals.direct_apply(_Share)
_apply_sum = internals.direct_apply(_Sum)
