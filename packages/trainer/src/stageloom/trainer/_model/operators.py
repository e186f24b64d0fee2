"""Gives a model the backend's operators, each only where a probe shows that it computes the same."""

import inspect
from collections.abc import Hashable, Iterator
from functools import cache, partial
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from stageloom.models._rows.attention import BACKEND, OWN, in_one_dtype, is_usual, operators
from stageloom.models._rows.by_document import keep_documents_apart
from stageloom.models._rows.packing import study
from stageloom.models._rows.probing import (
    SCALES,
    Forward,
    agree,
    global_of,
    names_in,
    on_the_side,
    sample,
    set_forward,
    settings_of,
    stand_in,
    with_global,
)
from stageloom.trainer._model.experts import use_grouped_experts

_ROTARY = "apply_rotary_pos_emb"


def use_backend_operators(model: Any) -> None:
    """For any transformers language model, on any device. The modules, their parameters and their names stay."""
    found, config = study(model.config, type(model)), model.config.get_text_config(decoder=True)
    with on_the_side():
        if found.packing.masked:
            config._attn_implementation = BACKEND if all(is_usual(*call) for call in found.calls) else OWN
        use_grouped_experts(model)
    replace_forwards(model, config)
    model.stageloom_packing = found.packing
    model.stageloom_fuses = True  # For the adapters that it may get. A reference keeps peft's own forward.


def replace_forwards(root: nn.Module, config: Any) -> None:
    """Also for a new layer, built from the `config` of a model that has the backend's operators."""
    shown: dict[Hashable, Forward | None] = {}
    with on_the_side():
        for module in root.modules():
            if _ROTARY in names_in(type(module).forward):
                forward = _with_our_rotary(type(module).forward)
            elif _is_simple(module):
                if (key := settings_of(module)) not in shown:
                    shown[key] = _norm(module) or _gelu(module) or _mlp(module)
                forward = shown[key]
            else:
                continue
            if forward:
                set_forward(module, forward)
    keep_apart(root, config)


def use_own_operators(model: Any) -> None:
    """For a reference: transformers' eager attention and experts, with only what keeps packed documents apart."""
    model.stageloom_packing = packing = study(model.config, type(model)).packing
    config = model.config.get_text_config(decoder=True)
    config._attn_implementation, config._experts_implementation = OWN if packing.masked else "eager", "eager"
    keep_apart(model, config)


def keep_apart(root: nn.Module, config: Any) -> None:
    keep_documents_apart(root, mixers=config._attn_implementation in (BACKEND, OWN))


def _is_simple(module: nn.Module) -> bool:
    """One of the model's own classes that takes one tensor. A norm that can take a gate is not."""
    is_torchs = type(module).__module__.startswith("torch.") or hasattr(module, "in_features")
    return not is_torchs and len(inspect.signature(module.forward).parameters) == 1 and not [*module.buffers()]


def _norm(module: nn.Module) -> Forward | None:
    weights = dict(module.named_parameters())
    if [*module.children()] or weights.keys() - {"weight"} or any(each.dim() != 1 for each in weights.values()):
        return None
    width = len(weights["weight"]) if weights else 23

    def trials() -> Iterator[tuple[Any, Tensor]]:
        for x, dtype in [
            *((sample(2, 3, width, scale=scale), torch.float64) for scale in SCALES),
            (sample(2, 2, 3, width), torch.float64),
            (torch.randn(2, 3, width).bfloat16(), torch.float32),
        ]:
            drawn = {name: nn.Parameter(torch.randn(width, dtype=dtype), x.requires_grad) for name in weights}
            yield stand_in(module, drawn), x

    names = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    cases = list(trials()) if names else []
    for name, centred, casts in product(names, (False, True), (False, True)):
        forward = _rms_norm(name, bool(weights), centred, casts)
        if all(agree(own.forward, partial(forward, own), [x], [*own.parameters()]) for own, x in cases):
            return forward
    return None


@cache
def _rms_norm(eps: str, weighted: bool, centred: bool, casts: bool) -> Forward:
    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        weight = self.weight if weighted else x.new_ones(x.shape[-1])
        if centred:  # In 16 bits, adding one would round most of the weight away.
            weight = 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))
        output = operators(x).rms_norm(x, weight, getattr(self, eps))
        return output.to(x.dtype) if casts else output

    return forward


def _gelu(module: nn.Module) -> Forward | None:
    if [*module.children(), *module.parameters()]:
        return None
    own, ours = stand_in(module, {}).forward, partial(_tanh_gelu, module)
    return _tanh_gelu if all(agree(own, ours, [sample(2, 3, 23, scale=scale)]) for scale in SCALES) else None


def _tanh_gelu(self: nn.Module, input: Tensor) -> Tensor:
    """One operator in place of eight."""
    return functional.gelu(input, approximate="tanh")


def _mlp(module: nn.Module) -> Forward | None:
    """The projections are only called, so small ones can stand in for them, and adapters can wrap them later."""
    names = [name for name, child in module.named_children() if hasattr(child, "in_features")]
    if len(names) not in (2, 3) or any(name.partition(".")[0] not in names for name, _ in module.named_parameters()):
        return None
    for *firsts, down in permutations(names):
        sizes = dict.fromkeys(firsts, (5, 14 // len(firsts))) | {down: (7, 5)}
        own = stand_in(module, {name: nn.Linear(*size).double() for name, size in sizes.items()})
        forward = _swiglu(down, *firsts)
        inputs = (sample(2, 3, 5, scale=scale) for scale in SCALES)
        if all(agree(own.forward, partial(forward, own), [x], [*own.parameters()]) for x in inputs):
            return forward
    return None


@cache
def _swiglu(down: str, *firsts: str) -> Forward:
    def forward(self: nn.Module, *args: Tensor, **kwargs: Tensor) -> Any:
        (x,) = (*args, *kwargs.values())
        halves = [getattr(self, name)(x) for name in firsts]
        gate, up = in_one_dtype(*halves) if len(halves) == 2 else halves[0].chunk(2, -1)
        return getattr(self, down)(operators(x).swiglu(gate, up))

    return forward


@cache
def _with_our_rotary(forward: Forward) -> Forward | None:
    """An attention layer's forward, with the backend's rotary embedding in place of its file's."""
    own = global_of(forward, _ROTARY)

    def shown(ours: Forward, width: int) -> bool:
        cases = [
            ([sample(2, heads, 5, width, scale=scale) for heads in (4, 2)], torch.randn(2, rows, 5, 8).double())
            for scale, rows in zip(SCALES, (1, 2, 2), strict=True)
        ]
        cases.append(([torch.randn(2, 2, 5, width).bfloat16()] * 2, torch.randn(2, 1, 5, 8)))
        joined = [lambda *inputs, each=each: torch.cat(each(*inputs), 1) for each in (own, ours)]
        return all(agree(joined[0], joined[1], [*operands, *tables]) for operands, tables in cases)

    for casts in (False, True):
        if shown(partial(_rotate, casts), 8):
            return with_global(forward, _ROTARY, partial(_rotary, own, casts, shown(partial(_rotate, casts), 20)))
    return None


def _rotary(own: Forward, casts: bool, in_part: bool, *args: Any, **kwargs: Any) -> Any:
    """A call that is unlike the probe's goes to the file's own function."""
    if kwargs or [getattr(each, "ndim", 0) for each in args] != [4, 4, 3, 3]:
        return own(*args, **kwargs)
    query, key, cos, sin = args
    fits = cos.shape == sin.shape and cos.shape[1] == query.shape[2] == key.shape[2] and len(cos) in (1, len(query))
    if not fits or cos.requires_grad or not (in_part or cos.shape[2] == query.shape[3] == key.shape[3]):
        return own(*args)
    return _rotate(casts, *args)


def _rotate(casts: bool, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return _rotated(casts, query, cos, sin), _rotated(casts, key, cos, sin)


def _rotated(casts: bool, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if rest := x.shape[3] - cos.shape[2]:
        first, kept = x.split([cos.shape[2], rest], -1)
        return torch.cat([_rotated(casts, first, cos, sin), kept], -1)
    output = operators(x).rotary(x, cos, sin)
    return output.to(x.dtype) if casts else output
