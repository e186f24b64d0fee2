"""A linear layer and its LoRA adapter as one operator, in place of peft's forward.

The base's product and the low-rank one accumulate into one output, and into one gradient of the input, and the
scale is applied at the rank's width. So no other tensor of full width is made.
"""

from functools import cache, partial
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import Linear
from torch import Tensor, nn

from stageloom.core import weight_products
from stageloom.core._internal import Recipe
from stageloom.core.devices import Kernels, TorchKernels
from stageloom.models._rows.probing import SCALES, agree, on_the_side, sample, set_forward
from stageloom.trainer._model.peft_private import without_bitsandbytes
from stageloom.trainer._model.quantization import forms_of
from stageloom.trainer._torch_private import has_module_hooks, is_transforming, plain_tensors

_ADAPTER = "default"


def fuse_adapters(model: nn.Module) -> None:
    """The modules, their parameters and their names stay."""
    for module in model.modules():
        if type(module) is Linear and not module.lora_variant and _agrees_with_peft():
            set_forward(module, _forward)


@cache
def _agrees_with_peft() -> bool:
    with on_the_side(), torch.enable_grad(), without_bitsandbytes():
        holder = nn.Sequential(nn.Linear(5, 7))
        inject_adapter_in_model(LoraConfig(r=2, lora_alpha=3, target_modules=["0"], init_lora_weights=False), holder)
        layer = holder[0].double()
        weights, ours = [*layer.parameters()], partial(_forward, layer)
        return all(agree(layer.forward, ours, [sample(2, 3, 5, scale=scale)], weights) for scale in SCALES)


def _forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    output = None if args or kwargs or torch.compiler.is_compiling() else _fused(self, x)
    return Linear.forward(self, x, *args, **kwargs) if output is None else output


def _fused(layer: Any, x: Tensor) -> Tensor | None:
    """None where peft's forward would do more than three products in one dtype."""
    if type(x) is not Tensor or x.dim() < 2 or not x.numel() or is_transforming():
        return None
    if x.is_meta or torch.is_autocast_enabled(x.device.type):
        return None
    if layer.disable_adapters or layer.merged or layer.active_adapters != [_ADAPTER]:
        return None
    base, first, second = layer.base_layer, layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
    if not all(_is_bare(each, x.dtype) for each in (base, first, second)):
        return None
    weight, bias, down, up = base.weight, base.bias, first.weight, second.weight
    # Any other subclass has to see its own operators. A pipeline's only catches products, which we hand it anyway.
    parameters = (down, up) if type(weight) is Tensor else (down, up, weight)
    if not all(type(each) is nn.Parameter or weight_products(each) for each in parameters):
        return None
    dropout = layer.lora_dropout[_ADAPTER]
    with plain_tensors():
        if weight.requires_grad or first.bias is not None or second.bias is not None:
            return None
        if not x.dtype is weight.dtype is down.dtype is up.dtype:
            return None
        if bias is not None and (bias.requires_grad or bias.dtype is not x.dtype):
            return None
    dropped = dropout(x)
    with plain_tensors():
        operands = x, None if dropped is x else dropped, down, up, weight, bias
        run = partial(_LoraLinear.apply, *operands, layer.scaling[_ADAPTER], base if forms_of(base) else None)
        products = weight_products(down)
        output: Tensor = products.product(x, run) if products else run(False)
    return output


def _is_bare(module: nn.Module, dtype: torch.dtype) -> bool:
    """Whether calling it on an input of `dtype` is only torch's product, with a weight that may be quantized."""
    kind, state = type(module), vars(module)
    if (kind.__base__ if forms_of(module) else kind) is not nn.Linear or has_module_hooks(module):
        return False
    if "forward" not in state:
        return True
    # A 16-bit policy wraps each layer's forward, to cast an input that is in another dtype.
    rule, wraps_another = state.get("_precision_rule"), getattr(state["forward"], "earlier", True)
    return bool(rule and rule.only_casts_inputs and rule.dtype is dtype and not wraps_another)


class _LoraLinear(torch.autograd.Function):
    """`linear(x, weight, bias) + scale * dropped @ down.T @ up.T`. `dropped` is None where it is `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        quantized: nn.Module | None,
        unread: bool,
    ) -> Tensor:
        kernels = products.kernels if (products := weight_products(down)) else TorchKernels()
        adapted = x if dropped is None else dropped
        low = kernels.linear(adapted.flatten(0, -2), down, None).mul_(scale)
        # A quantized weight is unpacked again, so that no microbatch keeps it.
        ctx.save_for_backward(adapted, low, down, up, None if quantized else weight)
        ctx.call = kernels, (down, up), scale, quantized
        ctx.is_dropped, ctx.bias = dropped is not None, bias
        return x.new_zeros(*x.shape[:-1], len(up)) if unread else _output(kernels, None, x, weight, bias, low, up)

    @staticmethod
    def output_recipe(ctx: Any) -> Recipe:
        (adapted, low, down, up, weight), (kernels, _, _, quantized) = ctx.saved_tensors, ctx.call
        operands = 0 if ctx.is_dropped else adapted, weight, ctx.bias, low, up
        return Recipe(partial(_output, kernels, quantized), operands, (down.shape[1], len(up)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with plain_tensors():
            adapted, low, down, up, weight = ctx.saved_tensors
            kernels, parameters, scale, quantized = ctx.call
            wanted, rows, inputs = ctx.needs_input_grad, gradient.flatten(0, -2), adapted.flatten(0, -2)
            if torch.is_grad_enabled():  # With create_graph, everything has to depend on the operands.
                kernels, low = TorchKernels(), inputs @ down.t() * scale
            for_low = kernels.input_gradient(rows, up).mul_(scale)
            for_up = _weight_gradient(kernels, parameters[1], rows, low) if wanted[3] else None
            for_down = _weight_gradient(kernels, parameters[0], for_low, inputs) if wanted[2] else None
            for_x = for_dropped = None
            if wanted[0]:
                weight = quantized.weight if quantized else weight
                if ctx.is_dropped:
                    for_x = kernels.input_gradient(rows, weight).view(adapted.shape)
                else:
                    for_x = kernels.lora_input_gradient(rows, weight, for_low, down).view(adapted.shape)
            if wanted[1]:
                for_dropped = kernels.input_gradient(for_low, down).view(adapted.shape)
        return for_x, for_dropped, for_down, for_up, None, None, None, None, None


def _output(
    kernels: Kernels, quantized: Any, x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, up: Tensor
) -> Tensor:
    output = kernels.lora_linear(x.flatten(0, -2), quantized.weight if quantized else weight, bias, low, up)
    # Detached, because autograd forbids in-place operations on a view that a Function returns.
    return output if x.dim() == 2 else output.view(*x.shape[:-1], -1).detach()


def _weight_gradient(kernels: Kernels, weight: Tensor, gradient: Tensor, inputs: Tensor) -> Tensor | None:
    """None if the pipeline takes it. It is far smaller than its factors, so only its sum ever waits for the W."""
    factors = [gradient, inputs]
    waiting: list[Tensor] = []

    def add(into: Tensor) -> None:
        if factors:
            kernels.add_weight_gradient(into, *factors)
            factors.clear()
        else:
            into.add_(waiting.pop())

    products = None if torch.is_grad_enabled() else weight_products(weight)
    is_taken = products is not None and products.defer(weight, add)
    if factors:
        add(product := kernels.new_gradient(weight))
        waiting.append(product)
    return None if is_taken else waiting.pop()
