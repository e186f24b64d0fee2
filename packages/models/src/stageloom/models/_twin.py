"""A copy of a model that runs its code in a moment at any size, with made-up weights that take no memory."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

#: A weight with more elements than this is not stored, and a product with it sums only a few terms.
_LARGE, _TERMS = 1 << 16, 8
#: With that many terms, it keeps activations at about their size.
_SPREAD = 0.3
#: Where the left operand is among the arguments. The right one follows it.
_PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
#: On more tokens than this, as a large image has, these operators work out one token's result for them all.
_MOST_TOKENS, _BY_TOKEN = 1000, frozenset(("linear", "layer_norm", "gelu", "silu"))


def twin_of(model: nn.Module, device: torch.device) -> nn.Module:
    """Every weight of it wants a gradient, so that autograd's graph shows each way through it."""
    generator = torch.Generator().manual_seed(0)
    memo: dict[int, Any] = {id(each): _made_up(each, device, generator) for each in model.buffers()}
    for each in model.parameters():
        memo[id(each)] = nn.Parameter(_made_up(each, device, generator), each.is_floating_point())
    dtype = next(each.dtype for each in model.parameters() if each.is_floating_point())
    for module in model.modules():
        # An earlier forward may have left activations, which deepcopy refuses.
        memo |= {id(each): each.detach() for each in vars(module).values() if getattr(each, "grad_fn", None)}
        if isinstance(module, nn.Linear) and (type(module.weight) is not nn.Parameter or module.weight.itemsize == 1):
            plain = nn.Linear(module.in_features, module.out_features, bias=False, device="meta", dtype=dtype)
            plain.weight = nn.Parameter(_made_up(plain.weight, device, generator))
            memo[id(module)] = plain  # For a quantised one.
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        _lighten(module)
    return twin


def few_terms(twin: nn.Module) -> AbstractContextManager[object]:
    return _FewTerms() if any(parameter.numel() > _LARGE for parameter in twin.parameters()) else nullcontext()


def _made_up(like: Tensor, device: torch.device, generator: torch.Generator) -> Tensor:
    is_large = like.numel() > _LARGE and like.ndim > 1
    # Whole numbers index a table, which may have one row, or else they are a modulus.
    values = torch.full((sum(like.shape),) if is_large else like.shape, float(like.ndim < 2), device=generator.device)
    if like.is_floating_point() and like.ndim > 1:
        values.normal_(0, _SPREAD, generator=generator)
    elif like.is_floating_point():  # It may be a scale or a variance.
        values.uniform_(0.5, 1, generator=generator)
    values = (values + (like.dtype is torch.bool)).to(device, like.dtype)
    return values.as_strided(like.shape, [1] * like.ndim) if is_large else values


def _lighten(module: Any) -> None:
    """Choices of kernel, which the cut does not depend on."""
    if isinstance(module, PreTrainedModel):
        if any(kind in (module.config._attn_implementation or "") for kind in ("flash", "flex")):
            module.config._attn_implementation = "sdpa"
        module.config._experts_implementation = "eager"
    if getattr(module, "gradient_checkpointing", False) is True:
        module.gradient_checkpointing = False
    # A state-space layer pads to whole chunks, and its memory goes with their square.
    if type(vars(module).get("chunk_size")) is int:
        module.chunk_size = min(module.chunk_size, _TERMS)


class _FewTerms(TorchFunctionMode):
    """Shortens the sums of large products. A layer's residual still tells the tokens of a long row apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _BY_TOKEN and args and _is_long(func, args, kwargs or {}):
            one = self.__torch_function__(func, types, (args[0][:, :1], *args[1:]), kwargs)
            return one.expand(-1, args[0].shape[1], -1).contiguous()
        if func is functional.scaled_dot_product_attention and len(args) == 3 and args[1].shape[-2] ** 2 > _LARGE:
            args = (args[0], *(each[..., :_TERMS, :] for each in args[1:]))
            if (mask := (kwargs or {}).get("attn_mask")) is not None:
                kwargs = kwargs | {"attn_mask": mask[..., :_TERMS]}
        at = _PRODUCTS.get(getattr(func, "__name__", ""))
        if at is not None and len(args) > at + 1:
            left, right = args[at : at + 2]
            if max(left.numel(), right.numel()) > _LARGE and right.ndim > 1:
                right = right[..., :_TERMS] if func is functional.linear else right[..., :_TERMS, :]
                args = (*args[:at], left[..., :_TERMS], right, *args[at + 2 :])
        return func(*args, **(kwargs or {}))


def _is_long(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if type(args[0]) is not Tensor or args[0].is_meta or args[0].ndim != 3 or args[0].shape[1] <= _MOST_TOKENS:
        return False
    return not kwargs.get("inplace") and (func is not functional.layer_norm or len(args[1]) == 1)
