"""A layer's block as two, each of which runs the layer's own forward and does only its share of the work.

The first leaves the forward where it calls the module at the seam, and hands on that module's input. The second goes
through the forward up to there with placeholders, and the one that reaches the seam becomes the tensor that was sent.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.models._blocks import Block
from stageloom.models._nested import leaves, map_leaves
from stageloom.models._outline import Seam
from stageloom.models._own_tensors import child_slots, must_be_whole, set_children
from stageloom.models._record import NEED_VALUES, WITHOUT_SHAPE
from stageloom.models._shapes import operator_name

_LIKE_THE_SENT = WITHOUT_SHAPE | {"device", "element_size", "is_inference"}
_Call = Callable[[nn.Module, type[nn.Module], tuple[Any, ...], dict[str, Any]], Any]


def in_halves(blocks: Sequence[nn.Module], seams: Mapping[int, Seam]) -> list[nn.Module]:
    return [
        part for at, block in enumerate(blocks) for part in (halves_of(block, seams[at]) if at in seams else [block])
    ]


def halves_of(whole: nn.Module, seam: Seam) -> list[nn.Module]:
    """`whole` is the layer's block, or a module around that which is called in the same way. It is left as it is."""
    block = next(each for each in whole.modules() if isinstance(each, Block))
    layer = block.part(seam.layer)
    shared = _Whole(whole, block, layer, dict(child_slots(layer)), seam)
    return [FirstHalf(shared, seam.first), SecondHalf(shared, seam.second)]


@dataclass(frozen=True, eq=False)
class _Whole:
    """What two halves share. A copy of a half has weights of its own, and needs only the code."""

    module: nn.Module
    block: Block
    layer: nn.Module
    children: dict[str, Any]
    seam: Seam

    def __deepcopy__(self, _: object) -> Self:
        return self


class Half(nn.Module):
    """Holds the layer's children that it calls, and the tables."""

    def __init__(self, whole: _Whole, names: tuple[str, ...]) -> None:
        super().__init__()
        self._whole = whole
        self.layer = _holding({name: whole.children[name] for name in names})
        self.tables = _holding({name: part for name, part in whole.block.named_children() if part is not whole.layer})
        # The profiler tells blocks apart by their modules' settings.
        for mine, theirs in ((self, whole.module), (self.layer, whole.layer)):
            vars(mine).update({key: each for key, each in vars(theirs).items() if isinstance(each, int | str)})

    def train(self, mode: bool = True) -> Self:
        self._whole.module.train(mode)
        return super().train(mode)

    def _run(self, state: Any, batch: Any, diverted: Iterable[nn.Module], call: _Call) -> Any:
        """The whole block, with this half's modules in it, and with `call` in place of those that are `diverted`."""
        whole = self._whole
        layer, block = whole.layer, whole.block
        children, parts, own = child_slots(layer), child_slots(block), child_slots(self.layer)
        if children != whole.children:
            raise UsageError(f"a module of {whole.seam.layer} has been replaced since it was cut. Split it again.")
        if must_be_whole(layer):
            raise UsageError(
                f"{whole.seam.layer} has been compiled, or given a backward hook or gradient checkpointing since it "
                "was cut in two. Split the model again, and the layer will stay whole."
            )
        kinds: dict[nn.Module, type] = {module: type(module) for module in diverted}
        token = _call.set(call)
        try:
            # Its own come first, for code that asks the layer's first parameter for its device.
            set_children(layer, own | children | own)
            set_children(block, parts | child_slots(self.tables))
            for module, kind in kinds.items():
                object.__setattr__(module, "__class__", _diverted(kind))
            return whole.module(state, batch=batch)
        finally:
            for module, kind in kinds.items():
                object.__setattr__(module, "__class__", kind)
            set_children(layer, children)
            set_children(block, parts)
            _call.reset(token)


class FirstHalf(Half):
    """A layer up to its seam."""

    profile_label = "first half"

    def forward(self, state: Any, batch: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(FirstHalf.forward)(self, state, batch)
        seam, sent = self._whole.seam, list[Any]()
        children = self._whole.children | child_slots(self.layer)
        # The second half takes these results' Nones on trust.
        trusted = {children[name]: leaves(result) for name, result in seam.results.items() if not all(leaves(result))}

        def leave(module: nn.Module, kind: type[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if module not in trusted:
                sent.append(_first_tensor([*args, *kwargs.values()]))
                raise _AtSeam
            found = leaves(result := kind.__call__(module, *args, **kwargs))
            if any(leaf is not None and not is_some for leaf, is_some in zip(found, trusted[module], strict=False)):
                raise _another_way(seam)
            return result

        try:
            self._run(state, batch, [children[seam.at], *trusted], leave)
        except _AtSeam as stop:
            stop.__traceback__ = None  # Its frames hold the layer's activations.
        given = _first_tensor(state)  # None in the first layer, if the microbatch has inputs_embeds.
        if not sent or sent[0] is None or (given is not None and given.shape != sent[0].shape):
            raise _another_way(seam)
        return _with_activation(state, sent.pop())


class SecondHalf(Half):
    """A layer from its seam on."""

    profile_label = "second half"

    def forward(self, state: Any, batch: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(SecondHalf.forward)(self, state, batch)
        children = self._whole.children | child_slots(self.layer)
        names = {module: name for name, module in children.items() if module is not None}
        run = _SecondRun(self._whole.seam, _first_tensor(state), names)
        output = self._run(_with_activation(state, run.placeholder()), batch, names, run.call)
        output, alive = map_leaves(run.real, output), weakref.ref(run)
        del run
        if alive() is not None:
            gc.collect()
        # A placeholder has been stored, as a loss or an attribute, or is in the graph by way of an autograd.Function.
        if alive() is not None:
            raise _another_way(self._whole.seam)
        return output


class _AtSeam(BaseException):
    """Leaves the layer's forward, past any handler of its own."""


class _Skipped(Tensor):
    """A tensor of the first half, as the second sees it. It holds nothing."""

    run: _SecondRun
    #: Only the one that has reached the seam. The others are poison from then on, so nothing can go wrong unseen.
    is_sent = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        run = next(leaf.run for leaf in leaves([*args, *kwargs.values()]) if type(leaf) is _Skipped)
        if name in _LIKE_THE_SENT:
            return func(run.sent)
        if run.has_begun:
            return func(*map_leaves(run.real, args), **(kwargs and map_leaves(run.real, kwargs)))
        if name in NEED_VALUES or name in ("size", "dim", "numel", "__len__") or func.__name__ == "__get__":
            raise _another_way(run.seam)
        return run.placeholder()


class _SecondRun:
    """One call of a second half."""

    def __init__(self, seam: Seam, sent: Any, names: Mapping[nn.Module, str]) -> None:
        self.seam, self.sent, self._names, self.has_begun = seam, sent, names, False

    def placeholder(self) -> _Skipped:
        skipped = _blank().as_subclass(_Skipped)
        if torch.is_grad_enabled():  # So that a graph that uses it keeps it alive.
            Tensor.__torch_function__(Tensor.requires_grad_, (), (skipped,))  # type: ignore[no-untyped-call]
        skipped.run = self
        return skipped

    def real(self, leaf: Any) -> Any:
        if type(leaf) is not _Skipped:
            return leaf
        if not leaf.is_sent:
            raise _another_way(self.seam)
        return self.sent

    def call(self, module: nn.Module, kind: type[nn.Module], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, seam = self._names[module], self.seam
        if name == seam.at and not self.has_begun:
            if type(first := _first_tensor([*args, *kwargs.values()])) is not _Skipped:
                raise _another_way(seam)
            first.is_sent = self.has_begun = True
        if name not in (seam.second if self.has_begun else seam.results):
            raise _another_way(seam)
        if not self.has_begun:
            return map_leaves(lambda is_some: self.placeholder() if is_some else None, seam.results[name])
        return kind.__call__(module, *map_leaves(self.real, args), **(kwargs and map_leaves(self.real, kwargs)))


def _another_way(seam: Seam) -> UsageError:
    return UsageError(
        f"{seam.layer} was cut in two before its {seam.at}, and more than that module's input would have to cross "
        "there now, because of this microbatch or of a hook on the layer. Split the model without halves."
    )


def _holding(modules: Mapping[str, nn.Module]) -> nn.Module:
    holder = nn.Module()
    set_children(holder, dict(modules))
    return holder


def _first_tensor(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    return next((leaf for leaf in leaves(value) if isinstance(leaf, Tensor)), None)


def _with_activation(state: Any, new: Tensor) -> Any:
    """The activation is the first tensor. Any others, such as the experts' load, pass by."""
    if isinstance(state, Tensor) or _first_tensor(state) is None:
        return new
    waiting = [new]
    return map_leaves(lambda leaf: waiting.pop() if waiting and isinstance(leaf, Tensor) else leaf, state)


@cache
def _blank() -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device="meta")


_call: ContextVar[_Call] = ContextVar("call")


@cache
def _diverted(kind: type[nn.Module]) -> type:
    """Overriding `__call__` skips the hooks too, which run in the half that holds the module."""
    return type(kind.__name__, (kind,), {"__call__": lambda self, /, *a, **k: _call.get()(self, kind, a, k)})
