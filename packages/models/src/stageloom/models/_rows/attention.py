"""Causal attention through the backend, within each document and each sliding window, and after shared prompts."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from stageloom.core import Backend, UsageError, current_step, get_backend
from stageloom.core._context import context_attention
from stageloom.core.devices import TorchOperators
from stageloom.models._rows.masks import LayerMask, layer_mask
from stageloom.models._rows.probing import agree, global_of, names_in

#: Two implementations, both with our masks: the backend's attention, and the modeling file's own.
BACKEND, OWN = "stageloom", "stageloom_own"

_HANDLED = frozenset(("dropout", "scaling", "softcap", "s_aux"))
# The mask says what these would, or they are the whole forward's arguments, which every layer hands down.
_IDLE = frozenset(("sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "return_dict"))
_IDLE |= {"output_router_logits", "output_hidden_states", "logits_to_keep", "num_items_in_batch", "labels"}
_COUNTING = frozenset(("arange", "cumsum", "tril", "triu", "roll", "unfold"))


def register_attention() -> None:
    for name, function in ((BACKEND, attention), (OWN, own_attention)):
        AttentionInterface.register(name, function)
        AttentionMaskInterface.register(name, layer_mask)


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention interface: from [rows, heads, T, size] to [rows, T, heads, size]."""
    query, key, value = in_one_dtype(query, key, value)
    size, missing = value.shape[3], key.shape[3] - value.shape[3]
    if beyond_kernels(query, key, value, attention_mask, options):
        return own_attention(module, query, key, value, attention_mask, **options)
    cap, sinks = options.get("softcap"), options.get("s_aux")
    if missing:  # Fused kernels take one size.
        value = functional.pad(value, (0, missing))
    (lengths, window), shared, padding = attention_mask.causal, attention_mask.shared, attention_mask.padding
    scale, dropout = options.get("scaling"), options.get("dropout", 0)

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        is_unfused = cap or sinks is not None or (padding and padding.is_eager)
        kernel = _Unfused(cap, sinks) if is_unfused else operators(query)
        if padding:
            visible = padding.visible(window)
            seen = visible.any(-1, keepdim=True) | padding.is_eager  # A fused kernel may give the others a NaN.
            output: Tensor = (
                kernel.attention(query, key, value, mask=visible | ~seen, scale=scale, dropout=dropout) * seen
            )
        else:
            run = kernel.prefix_attention if shared else kernel.varlen_attention
            output = run(query, key, value, shared or lengths, window=window, scale=scale, dropout=dropout)
        return output[..., :size] if missing else output

    width, by_head = attention_mask.whole or query.shape[2], () if sinks is None else (sinks,)
    return context_attention(attend, query, key, value, width, *by_head).transpose(1, 2), None


def beyond_kernels(query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> str | None:
    """Why this call needs the model's own eager attention, if it does."""
    if not isinstance(mask, LayerMask) or mask.was_read or mask.causal is None:
        return "has a mask that is not plainly causal"
    if key.shape[3] < value.shape[3] or key.shape[2] != query.shape[2]:
        return "has keys that do not match its queries and values"
    return next((f"is given {name}" for name in _unknown(options)), None)


def own_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The modeling file's eager attention, with every argument and the dense mask."""
    if (step := current_step()) and step.context:
        raise UsageError(f"parallel.context cannot split rows for {type(module).__name__}, whose formula is its own")
    mask = attention_mask.dense if isinstance(attention_mask, LayerMask) else attention_mask
    output: tuple[Tensor, Tensor | None] = _eager(module)(module, *in_one_dtype(query, key, value), mask, **options)
    return output


def unread(module: nn.Module, options: dict[str, Any]) -> list[str]:
    """Tensors that the layer means for some other kernel, and that its eager attention would drop too."""
    code = inspect.unwrap(_eager(module)).__code__
    mentioned = (*code.co_varnames, *code.co_consts)
    return [name for name in _unknown(options) if isinstance(options[name], Tensor) and name not in mentioned]


def goes_by_mask(module: nn.Module, options: dict[str, Any]) -> bool:
    """Whether only its mask tells this call where a key is: it is given no bias, and does not count for itself."""
    has_bias = any(isinstance(options[name], Tensor) for name in _unknown(options))
    return not has_bias and _COUNTING.isdisjoint(names_in(_eager(module)))


def is_usual(module: nn.Module, shapes: Sequence[torch.Size], options: dict[str, Any]) -> bool:
    """Whether `attention` gives what the module's eager attention does, for a call like this one."""
    rows, _, width, size = shapes[0]
    sizes = {"batch_size": rows, "q_length": width, "kv_length": width}
    mask = layer_mask(None, **sizes, mask_function=causal_mask_function, dtype=torch.float32, device="cpu")

    def run(function: Any, dropout: float, *operands: Tensor) -> Any:
        return function(module.train(), *operands, mask, **options | {"dropout": dropout})[0]

    query, key, value = (torch.randn(shape) for shape in shapes)
    query /= (options.get("scaling") or size**-0.5) * size**0.5
    large = [query * 100, key * 100, value * 1e4]
    usual = [each.requires_grad_() for each in (query, key, value)]
    own, ours = partial(run, own_attention, 0.0), partial(run, attention, 0.0)
    return agree(own, ours, usual) and agree(own, ours, large) and not run(own_attention, 1.0, *large).any()


def operators(operand: Tensor) -> Backend | TorchOperators:
    """`stageloom check` runs the unsplit model on the host, where an accelerator's operators do not."""
    backend = get_backend()
    return backend if operand.device.type == backend.device.type else TorchOperators()


def in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """They differ when a precision policy keeps only some of the projections in fp32."""
    dtypes = [tensor.dtype for tensor in tensors]
    if len(set(dtypes)) == 1:
        return list(tensors)
    dtype = min(dtypes, key=lambda each: each.itemsize)
    return [tensor.to(dtype) for tensor in tensors]


def _unknown(options: dict[str, Any]) -> list[str]:
    given = (name for name, value in options.items() if value is not None and value is not False)
    return [name for name in given if name not in _HANDLED and name not in _IDLE]


def _eager(module: nn.Module) -> Any:
    return global_of(type(module).forward, "eager_attention_forward")


class _Unfused(TorchOperators):
    """Attention that squashes its scores, or gives each head a sink, as no backend's fused kernel can."""

    def __init__(self, cap: float | None, sinks: Tensor | None) -> None:
        self._cap, self._sinks = cap, sinks

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        scores, scale = (query @ key.mT).to(wide), scale or query.shape[-1] ** -0.5
        scores = torch.tanh(scores * (scale / self._cap)) * self._cap if self._cap else scores * scale
        if causal:
            past = torch.ones(scores.shape[2:], dtype=torch.bool, device=query.device).tril_()
            mask = past if mask is None else mask & past
        if mask is not None:
            scores = scores + scores.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(wide).min)
        if self._sinks is not None:
            scores = torch.cat([scores, self._sinks.to(wide).view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return functional.dropout(scores.softmax(-1)[..., : key.shape[2]].to(dtype), dropout) @ value
