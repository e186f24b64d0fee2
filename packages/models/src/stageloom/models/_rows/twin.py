"""A model's twin for probes: its own code at its own sizes, on the host, with next to no weights.

A large matrix is one number, expanded. A product with it mixes a few of each token's features instead, which costs
nothing and still shows which token reaches which.
"""

import copy
import inspect
from collections import Counter, deque
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stageloom.core._internal import is_experts
from stageloom.models._rows.by_document import calls_attention, is_convolved
from stageloom.models._rows.probing import set_forward, settings_of

_LARGE = 1 << 16
# A sketch has this many different features, over and over. It is prime, so that no two heads are alike.
_PERIOD = 61
_PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.bmm)


def language_class(config: Any, kind: type | None = None) -> Any:
    """`kind` if it has a language-model head, and otherwise the class that has one for this config."""
    if kind and issubclass(kind, transformers.GenerationMixin):
        return kind
    wrappers: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (wrappers if type(config) in wrappers else transformers.MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]


def build_twin(config: Any, kind: Any) -> Any:
    """With eager attention. Build it `on_the_side`, and run it inside `Sketching`."""
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):
        twin = kind(config)
    _fill(twin, twin, _skip_repeats(twin))
    return twin.eval()


def some_tokens(twin: Any, rows: int, length: int) -> Tensor:
    """Away from both ends of the vocabulary, where the special tokens are."""
    size = len(twin.get_input_embeddings().weight)
    return torch.randint(size // 4, size // 2 + 1, (rows, length))


def _skip_repeats(twin: Any) -> set[nn.Module]:
    """Two layers of each kind show all that more would. The others give what the last one gave."""
    config, skipped = twin.config.get_text_config(decoder=True), set[nn.Module]()
    last: deque[object] = deque(maxlen=1)
    for layers in (each for each in twin.modules() if isinstance(each, nn.ModuleList)):
        tables = [each for each in vars(config).values() if isinstance(each, list | tuple) and len(each) == len(layers)]
        seen: Counter[object] = Counter()
        for index, layer in enumerate(layers):
            if isinstance(layer, transformers.GradientCheckpointingLayer):
                seen[kind := (settings_of(layer), *(repr(table[index]) for table in tables))] += 1
                layer.register_forward_hook(lambda _, __, output: last.append(output))
                if seen[kind] > 2:
                    skipped.add(layer)
                    vars(layer)["forward"] = lambda *_, **__: last.pop()
    return skipped


def _fill(module: Any, owner: Any, skipped: set[nn.Module]) -> None:
    if module in skipped:
        return
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    buffers = dict(module.named_buffers(recurse=False))
    for name, buffer in buffers.items():
        setattr(module, name, torch.zeros(buffer.shape, dtype=buffer.dtype))
    if buffers:
        with torch.no_grad():
            owner._init_weights(module)
    for name, weight in list(module.named_parameters(recurse=False)):
        setattr(module, name, nn.Parameter(_drawn(weight), requires_grad=False))
    for child in module.children():
        _fill(child, owner, skipped)
    if is_experts(module) or _runs_every_expert(module):
        set_forward(module, _experts)
    elif is_convolved(module) and not calls_attention(module) and any(map(_is_blank, module.parameters())):
        set_forward(module, _mixer)  # At its real size, a scan in plain torch can take gigabytes.


def _runs_every_expert(module: nn.Module) -> bool:
    """On every token, which is slow even as a sketch."""
    is_stack = any(weight.dim() == 3 and _is_blank(weight) for weight in module.parameters(recurse=False))
    return is_stack and hasattr(module, "num_experts") and len(inspect.signature(module.forward).parameters) == 1


def _drawn(weight: Tensor) -> Tensor:
    if not weight.is_floating_point():
        return torch.zeros((), dtype=weight.dtype).expand(weight.shape)
    if weight.dim() < 2:
        return 0.5 + 0.2 * torch.randn(weight.shape)
    drawn: Tensor = torch.randn(() if weight.numel() > _LARGE else weight.shape) / weight.shape[-1] ** 0.5
    return drawn.expand(weight.shape)


def _experts(self: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states.sin()


def _mixer(self: nn.Module, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return hidden_states.cumsum(1).tanh()


def _is_blank(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.dim() > 1 and not any(weight.stride()[-2:])


class Sketching(TorchFunctionMode):
    """Takes the place of each product with a twin's large matrices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.addmm and _is_blank(args[2]):
            func, args = torch.matmul, args[1:]
        if func not in (functional.linear, functional.embedding, *_PRODUCTS) or not _is_blank((*args, None, None)[1]):
            return func(*args, **kwargs or {})
        x, weight = args[:2]
        drawing = torch.Generator().manual_seed(hash(weight[(0,) * weight.dim()].item()))
        size = weight.shape[0 if func is functional.linear else -1]
        factors = torch.rand(2, _PERIOD, generator=drawing) * 2 - 1
        if func is functional.embedding:
            features = (x[..., None] * factors[0]).sin()
        else:
            features = (x[..., torch.randint(x.shape[-1], (2, _PERIOD), generator=drawing)] * factors).sum(-2)
        return features.tile(-(-size // _PERIOD))[..., :size].contiguous()
