"""What happens at one module's edges, and the hook and wrapper that carry it out.

A call depends on its rule and its arguments alone, never on who made it. So recomputation repeats it exactly.
"""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stageloom.precision import _torch_private
from stageloom.precision._nests import Copy, floats_in, is_written, map_floats, watched_cast, write_back
from stageloom.precision._operands import MatchOperands, Suspended

#: "first" is the first floating tensor, by convention the activation. What follows it may be a table, such as angles.
#: "only" is the first if there is no other. Of several, any may be one that later blocks only pass along.
Reach = Literal["none", "only", "first", "all"]
Context = AbstractContextManager[object]

_RULE, _HOOKED, _ORIGINAL = "_precision_rule", "_precision_hooked", "_precision_original"
#: On a cast input until the forward starts: the caller's arguments that it stands in, in their order.
_GIVEN = "_precision_given"
# An autoencoder is usually entered through these, and not through its forward.
_ENTRY_METHODS = ("encode", "decode")


@dataclass
class Rule:
    """How one module's inputs are cast."""

    dtype: torch.dtype
    is_island: bool = False
    inputs: Reach = "none"
    #: Casts are expected here, and come before the user's own hooks. Elsewhere they are only a safety net.
    is_edge: bool = False
    #: On, off, or as the caller has it.
    autocast: bool | None = None
    #: Whether the module's own code runs under `MatchOperands`. "inputs" means only if one is in another dtype.
    match_operands: Literal["always", "inputs"] | None = None
    outputs: Reach = "none"
    output_dtype: torch.dtype = torch.float32
    #: An output that has the first input's shape is an activation, and gets that input's dtype back.
    restores_activation: bool = False
    #: An input that is only handed on comes out unrounded, for an island or a loss further on.
    hands_on: bool = False
    #: Whether the module might write to its inputs, which the caller must then see in its own.
    may_write: bool = True

    @property
    def only_casts_inputs(self) -> bool:
        return self.autocast is None and self.match_operands is None and self.outputs == "none" and not self.hands_on


def rule_of(module: nn.Module) -> Rule | None:
    rule: Rule | None = vars(module).get(_RULE)
    return rule


def install(module: nn.Module, rule: Rule) -> None:
    """The hook and the wrappers look the rule up at each call, so a later policy has only to replace it."""
    state = vars(module)
    state[_RULE] = rule
    if rule.is_edge and rule.inputs != "none" and not state.get(_HOOKED):
        # Through the base class, since a scripted module refuses hooks.
        nn.Module.register_forward_pre_hook(module, _before_forward, prepend=True, with_kwargs=True)
        state[_HOOKED] = True
    if not rule.only_casts_inputs or (rule.inputs != "none" and (rule.may_write or not rule.is_edge)):
        _wrap(module, "forward", _Guard if rule.only_casts_inputs and not rule.is_edge else _Method)
    for name in _ENTRY_METHODS:
        if rule.is_island and _has_method(module, name):
            _wrap(module, name, _Method)


def _wrap(module: nn.Module, name: str, kind: type[_Wrapper]) -> None:
    present = getattr(module, name, None) if isinstance(module, torch.jit.ScriptModule) else vars(module).get(name)
    vars(module)[name] = kind(module, name, present.earlier if isinstance(present, _Wrapper) else present)


def _has_method(module: nn.Module, name: str) -> bool:
    return inspect.isfunction(inspect.getattr_static(type(module), name, None))


def _before_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rule = module._precision_rule
    is_cast = args and type(args[0]) is Tensor and args[0].dtype is rule.dtype
    if is_cast and ("batch" not in kwargs if rule.inputs == "first" else len(args) == 1 and not kwargs):
        return None
    cast = _cast_inputs(rule, args, kwargs)
    # On the tensors, since torch.compile lets a checkpointed function change nothing that it did not make.
    for old, new in _changed((args, kwargs), cast) if rule.may_write else ():
        for tensor, earlier in zip(floats_in(new), floats_in(old), strict=True):
            if tensor is not earlier:
                setattr(tensor, _GIVEN, (*getattr(tensor, _GIVEN, ()), old))
    return cast


def _hooks_copies(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Copy]:
    """Of the arguments that `_before_forward` cast, those that no later hook has replaced."""
    copies = []
    for new in (*args, *kwargs.values()):
        sources = []
        for tensor in floats_in(new):
            if given := getattr(tensor, _GIVEN, ()):
                sources.append(given[0])
                setattr(tensor, _GIVEN, given[1:])
        if sources and (isinstance(sources[0], Tensor) if isinstance(new, Tensor) else type(sources[0]) is type(new)):
            copies.append(Copy(sources[0], new))
    return copies


def _changed(given: Any, cast: Any) -> list[tuple[Any, Any]]:
    """Each argument that a cast has replaced, with its replacement."""
    pairs = zip((*given[0], *given[1].values()), (*cast[0], *cast[1].values()), strict=True)
    return [(old, new) for old, new in pairs if not _torch_private.is_same(new, old)]


def _copies(given: Any, cast: Any) -> list[Copy]:
    return [Copy(old, new) for old, new in _changed(given, cast)]


def _cast_inputs(rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    chosen = _within(rule.inputs, (args, kwargs))
    if rule.inputs == "first" and "batch" in kwargs:  # A pipeline hands the model's inputs to any block that asks.
        chosen += floats_in(kwargs["batch"])
    return _cast((args, kwargs), chosen, rule.dtype, remember=rule.hands_on)


def _within(reach: Reach, value: object) -> list[Tensor]:
    found = [] if reach == "none" else floats_in(value)
    return [] if reach == "only" and len(found) > 1 else found[: 1 if reach == "first" else None]


def _cast(value: Any, chosen: list[Tensor], dtype: torch.dtype, *, remember: bool = False) -> Any:
    """A tensor that appears twice is cast once, since attention asks whether its query is its key."""
    casts: dict[Tensor, Tensor] = {}
    for tensor in chosen:
        if tensor.dtype is not dtype and tensor not in casts:
            casts[tensor] = watched_cast(tensor, dtype)
            if remember:
                setattr(casts[tensor], _ORIGINAL, tensor)
    return map_floats(lambda tensor: casts.get(tensor, tensor), value) if casts else value


def _original(tensor: Tensor) -> Tensor:
    """What an input was before its cast, unless the module has written to it."""
    original: Tensor = getattr(tensor, _ORIGINAL, tensor)
    if original is tensor:
        return tensor
    if torch.compiler.is_compiling():  # The write may have been in another graph.
        return torch.where(original.to(tensor.dtype) == tensor, original, tensor)
    return tensor if is_written(original, tensor) else original


def _cast_outputs(rule: Rule, output: Any, inputs: object) -> Any:
    if rule.restores_activation and (first := _within("first", inputs)):
        alike = [tensor for tensor in floats_in(output) if tensor.shape == first[0].shape]
        output = _cast(output, alike, first[0].dtype)
    chosen = _within(rule.outputs, output)
    if rule.hands_on:
        given, output = set(floats_in(inputs)), map_floats(_original, output)
        # What was given is widened like the rest, and never narrowed.
        size = rule.output_dtype.itemsize
        chosen = [_original(t) for t in chosen if t not in given or _original(t).element_size() < size]
    return _cast(output, chosen, rule.output_dtype)


class _Wrapper:
    """Stands in for a module's method. Unlike a closure, it follows the module through deepcopy and pickle."""

    def __init__(self, module: nn.Module, name: str, earlier: Any) -> None:
        self.module: Any = module
        self.earlier = earlier
        self.__name__ = name

    @property
    def __wrapped__(self) -> Any:
        """`inspect.signature` follows this, and both the Pipeline and transformers read a forward's parameters."""
        return self.earlier or getattr(type(self.module), self.__name__).__get__(self.module)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Not through a bound method, which torch.compile would look up by name again and so find this wrapper.
        if self.earlier:
            return self.earlier(*args, **kwargs)
        return getattr(type(self.module), self.__name__)(self.module, *args, **kwargs)


class _Guard(_Wrapper):
    """For the many layers whose input is nearly always right already. A hook would cost several times as much."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        rule = module._precision_rule
        if len(args) == 1 and not (kwargs or self.earlier) and getattr(args[0], "dtype", None) is rule.dtype:
            return type(module).forward(module, args[0])
        cast = _cast_inputs(rule, args, kwargs)
        copies = _copies((args, kwargs), cast) if rule.may_write else []
        output = self.run(*cast)
        if copies:
            write_back(copies)
        return output


class _Method(_Wrapper):
    """A module's method, called under its rule."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rule: Rule = self.module._precision_rule
        is_forward = self.__name__ == "forward"
        copies: list[Copy] = []
        if not rule.is_edge if is_forward else rule.is_island:
            given, (args, kwargs) = (args, kwargs), _cast_inputs(rule, args, kwargs)
            copies = _copies(given, (args, kwargs)) if rule.may_write else []
        elif is_forward and rule.may_write:
            copies = _hooks_copies(args, kwargs)
        contexts = [] if rule.autocast is None else _autocasts(rule, self.module)
        if rule.match_operands is not None:
            contexts += _matching(rule, (args, kwargs))
        output = _call_within(contexts, self, args, kwargs)
        if copies:
            write_back(copies)
        if is_forward and (rule.outputs != "none" or rule.restores_activation or rule.hands_on):
            return _cast_outputs(rule, output, (args, kwargs))
        return output


def _call_within(contexts: list[Context], method: _Wrapper, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not contexts:
        return method.run(args, kwargs)
    with contexts[0]:
        return _call_within(contexts[1:], method, args, kwargs)


def _autocasts(rule: Rule, module: nn.Module) -> list[Context]:
    if rule.autocast:
        kind = next(module.parameters()).device.type
        is_set = kind == "meta" or (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is rule.dtype)
        return [] if is_set else [torch.autocast(kind, rule.dtype)]
    accelerator = torch.accelerator.current_accelerator()
    kinds = ("cpu", accelerator.type) if accelerator else ("cpu",)
    return [torch.autocast(kind, enabled=False) for kind in kinds if torch.is_autocast_enabled(kind)]


def _matching(rule: Rule, inputs: object) -> list[Context]:
    """The mode costs a little on every operator, so a module that has no use for its caller's steps out of it."""
    callers = None if torch.compiler.is_compiling() else _torch_private.innermost_mode()
    contexts: list[Context] = [Suspended(callers)] if isinstance(callers, MatchOperands) else []
    if rule.match_operands == "always" or any(tensor.dtype is not rule.dtype for tensor in floats_in(inputs)):
        contexts.append(MatchOperands(rule.dtype))
    return contexts
