"""A module that holds some of a layer's experts, and is called as if it held them all."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from stageloom.core import UsageError, current_step
from stageloom.schedules._runtime.parallel.collectives import AxisGroup
from stageloom.schedules._runtime.parallel.expert_dispatch import count_rows, dispatch, finish_calls
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.grouped import SORTED, is_experts, run_experts
from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.restore import keep_attributes

#: transformers' name for `run_experts`. Whoever selects it has compared it with the module's own forward.
GROUPED = "stageloom"
_TOKENS, _LEAST_TOLERANCE, _ROUNDINGS = 8, 0.005, 12
# Made-up experts overlap in memory, this many elements apart, so that all of them take the room of one.
_APART = 64
_GUARDS = "_sharded_experts"
_CONTRACT = (
    "It must take the tokens [..., width], their experts' numbers [..., k] and their weights [..., k], and return "
    "for each token the weighted sum of its experts' results, [..., width]."
)


class _Call(NamedTuple):
    """How a module was called: its keywords, where each argument was, and how many dimensions the tokens had."""

    keywords: tuple[str, ...]
    places: tuple[int, ...]
    dims: int

    def __call__(self, forward: Callable[..., Any], *tensors: Tensor) -> Tensor:
        """With matrices for the tokens, the numbers and the weights."""
        shaped = [each[(slice(None), *[None] * (self.dims - 2))] if self.dims > 2 else each for each in tensors]
        vars(shaped[1]).update(vars(tensors[1]))
        values = [shaped[self.places.index(at)] for at in range(3)]
        given = 3 - len(self.keywords)
        output = forward(*values[:given], **dict(zip(self.keywords, values[given:], strict=True)))
        if not isinstance(output, Tensor) or output.shape != shaped[0].shape:
            raise ValueError("its result is not one tensor in the shape of the tokens")
        return output.reshape(tensors[0].shape).to(tensors[0].dtype)


class ShardedExperts:
    """Takes the place of a module's forward, which from then on sees only the rows of this rank's experts."""

    def __init__(
        self, name: str, module: nn.Module, stacks: Sequence[str], count: int, rank: int, ranks: int, slots: int
    ) -> None:
        """`stacks` are the module's names for the parameters that are shared out. `slots` is for `count_rows`."""
        self.slots = slots
        #: The running block's.
        self.meanwhile: Callable[[], None] | None = None
        self._name, self._module, self._stacks, self._count = name, module, stacks, count
        self._shares = [range(count)[at * -(-count // ranks) :][: -(-count // ranks)] for at in range(ranks)]
        self._own, self._earlier = self._shares[rank], vars(module).get("forward")
        self._sizes = [
            (vars(part), key)
            for part in module.modules()
            for key, value in vars(part).items()
            if "expert" in key and "per_tok" not in key and type(value) is int and value == count
        ]
        self._checked = is_experts(module) and getattr(module.config, "_experts_implementation", None) == GROUPED
        self._axis: AxisGroup | None = None
        self._is_running = False
        vars(module).update(forward=self, own_experts=self._own)
        for path, _, key in (stack.rpartition(".") for stack in stacks):
            if _GUARDS not in vars(owner := module.get_submodule(path)):
                kind: type = type(owner)
                owner.__class__ = _guarded(kind)
            vars(owner).setdefault(_GUARDS, {})[key] = self

    def refuse_outside(self, key: str) -> None:
        """Other code would take this rank's share for all the experts. A backward may repeat a part of the forward."""
        if not self._is_running and current_step() and not internals.is_in_backward():
            raise self._refusal(f"its {key} is read outside its forward, where a rank has only a share of it")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ShardedExperts.__call__)(self, *args, **kwargs)
        if step := current_step():
            axis = cast("AxisGroup | None", step.expert)
            self._axis = axis or self._axis
        elif internals.is_in_backward():  # A block that checkpoints itself, on one of autograd's threads.
            axis = self._axis if internals.is_accumulating() else None
        else:
            raise UsageError(f"this rank has only some of the experts of {self._name}, so run it through its Pipeline")
        call, hidden, indices, weights = self._read(args, kwargs)
        rows, indices, weights = (each.flatten(0, -2) for each in (hidden, indices, weights))
        if not self._checked:
            with internals.without_dispatch_modes():  # A selective checkpoint would replay the check's results.
                self._check(call, rows, indices, weights)
            self._checked = True
        count = self._count
        if axis is None:  # A block that is measured or checked alone has as much work, all for its own experts.
            if not self._own:
                return hidden * weights.sum() * 0
            indices, count = indices % indices.new_full((), len(self._own)), len(self._own)
        trained = [each for each in self._module.parameters() if each.requires_grad]
        kind = self._name, rows.shape[1], rows.dtype, torch.is_grad_enabled()
        run = partial(self._run, call, weights.dtype, len(self._own))
        counts, is_tracked = count_rows(indices, count, self.slots, axis, kind, rows.requires_grad)
        # As when only another rank's tokens come from a trained projector. Their gradients need this rank's backward.
        if is_tracked and not rows.requires_grad:
            rows = rows + rows.new_empty(0, requires_grad=True).sum().to(rows.dtype)
        output = dispatch(rows, indices, weights, counts, count, axis, run, trained, self.meanwhile)
        return output.to(hidden.dtype).view(hidden.shape)

    def stacks(self) -> dict[int, str]:
        return {
            id(each): f"{self._name}.{name}" for name, each in self._module.named_parameters() if name in self._stacks
        }

    def _read(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Call, Tensor, Tensor, Tensor]:
        """The three may come in any order."""
        values = [*args, *kwargs.values()]
        if len(values) == 3 and all(isinstance(each, Tensor) and each.dim() > 1 for each in values):
            for places in ((0, 1, 2), (0, 2, 1), (1, 0, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0)):
                hidden, indices, weights = (values[at] for at in places)
                is_typed = hidden.is_floating_point() and weights.is_floating_point()
                is_typed &= indices.dtype in (torch.int32, torch.int64)
                if is_typed and indices.shape == weights.shape and indices.shape[:-1] == hidden.shape[:-1]:
                    return _Call(tuple(kwargs), places, hidden.dim()), hidden, indices, weights
        raise self._refusal("it is called with other arguments")

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"{self._name} is named in experts, and cannot be shared out: {reason}. {_CONTRACT}")

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        self._is_running = True
        try:
            return (self._earlier or partial(type(self._module).forward, self._module))(*args, **kwargs)
        finally:
            self._is_running = False

    def _run(self, call: _Call, dtype: torch.dtype, held: int, rows: Tensor, numbers: Tensor) -> Tensor:
        """Each row through one expert of the `held`, with a weight of 1."""
        indices = numbers[:, None]
        if SORTED in vars(numbers):
            vars(indices)[SORTED] = vars(numbers)[SORTED]
        try:
            for attributes, key in self._sizes:
                attributes[key] = held
            return call(self._forward, rows, indices, torch.ones_like(indices, dtype=dtype))
        finally:
            for attributes, key in self._sizes:
                attributes[key] = self._count

    @torch.no_grad()
    def _check(self, call: _Call, hidden: Tensor, indices: Tensor, weights: Tensor) -> None:
        """Every rank compares the whole module with all the ranks' shares, on the same made-up values."""
        try:
            try:
                self._compare(call, hidden, indices, weights, dense=False)
            except RuntimeError:  # Its kernels may not take experts that overlap.
                self._compare(call, hidden, indices, weights, dense=True)
        except Exception as error:
            reason = str(error) if type(error) is ValueError else f"it raises {type(error).__name__}: {error}"
            raise self._refusal(reason) from error

    def _compare(self, call: _Call, hidden: Tensor, indices: Tensor, weights: Tensor, *, dense: bool) -> None:
        module, generator, top_k = self._module, torch.Generator().manual_seed(0), indices.shape[1]

        def draw(like: Tensor, *shape: int) -> Tensor:
            drawn: Tensor = torch.randn(shape, generator=generator, device="cpu")
            return drawn.to(like.device, like.dtype)

        def made_up(name: str, like: Tensor) -> Tensor:
            if not like.is_floating_point():  # Not every code is valid, so this rank's own stand for all experts'.
                if name not in self._stacks:
                    return like.clone()
                own = like if len(like) else like.new_zeros(1, *like.shape[1:])
                return own[torch.arange(self._count, device=like.device) % len(own)]
            if name not in self._stacks:
                return draw(like, *like.shape) / math.sqrt(max(like.shape[1:], default=1))
            one = torch.empty(like.shape[1:], device="meta")
            values = draw(like, one.numel() + _APART * self._count) / math.sqrt(max(one.shape, default=1))
            values = values.as_strided((self._count, *one.shape), (_APART, *one.stride()))
            return values.contiguous() if dense else values

        with internals.plain_tensors():
            values = {name: made_up(name, each) for name, each in (*module.named_parameters(), *module.named_buffers())}
        buffers = {name: values[name].clone() for name, _ in module.named_buffers()}
        # Most tokens go to the same experts, which a capacity would not allow. Large ones show a clamp.
        chosen = [torch.randperm(self._count, generator=generator, device="cpu") for _ in range(_TOKENS)]
        chosen = [each.repeat(top_k)[:top_k] for each in (*chosen, *[chosen[0]] * 3 * _TOKENS)]
        indices = torch.stack(chosen).to(indices)
        scales = torch.logspace(-1, 1.3, len(indices)).to(hidden)[:, None]
        hidden, weights = draw(hidden, len(indices), hidden.shape[1]) * scales, draw(weights, *indices.shape).abs()
        with self._holding(values, range(self._count)):
            whole = call(self._forward, hidden.clone(), indices, weights)
        if changed := [name for name, before in buffers.items() if not torch.equal(before, values[name])]:
            raise ValueError(f"its forward changes the buffer {changed[0]}, and would see only this rank's experts")

        def agrees() -> bool:
            rows, numbers = hidden.repeat_interleave(top_k, 0), indices.flatten().long()
            parts = torch.zeros_like(rows)
            for share in self._shares:
                if len(at := ((numbers >= share.start) & (numbers < share.stop)).nonzero().flatten()):
                    with self._holding(values, share):
                        parts[at] = self._run(call, weights.dtype, len(share), rows[at], numbers[at] - share.start)
            kind = hidden.device.type
            dtypes = [hidden.dtype, *(each.dtype for each in values.values() if each.is_floating_point())]
            dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
            tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * max(torch.finfo(each).eps for each in dtypes))
            parts = parts.unflatten(0, weights.shape) * weights[..., None].to(parts.dtype)
            gaps = (parts.sum(1).float() - whole.float()).norm(dim=1)
            return bool((gaps <= tolerance * parts.abs().sum(1).float().norm(dim=1)).all())

        kind: type = type(module)
        if _has_plain_interface(module):
            module.__class__ = _grouped(kind)
            if agrees():
                return
            module.__class__ = kind
        if not agrees():
            raise ValueError(
                "its shares give other results than the whole. It may mix or drop tokens, normalise the weights, or "
                "look an expert's number up in something that is not one of its stacked parameters"
            )

    @contextmanager
    def _holding(self, values: Mapping[str, Tensor], share: range) -> Iterator[None]:
        """For a moment the module has these tensors, with this share of the experts, and no dropout."""
        with ExitStack() as stack:
            keep_attributes(self._module, stack)
            for name, value in values.items():
                path, _, key = name.rpartition(".")
                owner = self._module.get_submodule(path)
                slots: Any = internals.parameter_slots(owner)
                slots = slots if key in slots else internals.buffer_slots(owner)
                slots[key] = value[share.start : share.stop] if name in self._stacks else value
            vars(self._module.eval())["own_experts"] = share
            yield


def watch_experts(block: Block) -> None:
    guards = (each for module in block.own.modules() for each in vars(module).get(_GUARDS, {}).values())
    if held := list(dict.fromkeys(guards)):
        block.around = partial(_calling, held, block)
        block.experts = {key: name for each in held for key, name in each.stacks().items()}


@contextmanager
def _calling(held: Sequence[ShardedExperts], block: Block) -> Iterator[None]:
    """Each rank says when it has finished. One that calls more would else wait, or meet the next microbatch's call."""
    try:
        for each in held:
            each.meanwhile = block.meanwhile
        yield
    finally:
        for each in held:
            each.meanwhile = None
    if (step := current_step()) and step.expert:
        finish_calls(held[0].slots, cast(AxisGroup, step.expert))


def _has_plain_interface(module: Any) -> bool:
    if not is_experts(module) or not hasattr(type(module).forward, "__wrapped__"):
        return False
    names = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    return dict(module.named_parameters()).keys() == names | {f"{name}_bias" for name in names if module.has_bias}


@cache
def _guarded(kind: Any) -> Any:
    def attribute(self: nn.Module, name: str) -> Any:
        if experts := vars(self).get(_GUARDS, {}).get(name):
            experts.refuse_outside(name)
        return kind.__getattr__(self, name)

    return type(kind.__name__, (kind,), {"__getattr__": attribute})


@cache
def _grouped(kind: type) -> Any:
    """It keeps its name, so that a precision pattern still matches."""
    return type(kind.__name__, (kind,), {"forward": run_experts})
