"""A whole GPTModel or HybridModel with few layers, cut into blocks that the profiler can run one at a time."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import get_backend, weight_products
from stageloom.megatron._modules import view_of
from stageloom.megatron._step.linear import Linears, Product
from stageloom.megatron._step.patching import patched


class Embedding(nn.Module):
    """The model's first block."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embedding = model.embedding

    def forward(self, batch: dict[str, Any]) -> Any:
        return self.embedding(input_ids=batch["tokens"], position_ids=batch["positions"])


class Layer(nn.Module):
    """One layer as a block."""

    def __init__(self, index: int, layer: nn.Module) -> None:
        super().__init__()
        self.index, self.layer = index, layer

    def forward(self, hidden: Tensor, batch: dict[str, Any]) -> Any:
        output = self.layer(hidden, **batch["layers"][self.index])
        return output[0] if isinstance(output, tuple) else output


class _Skipped(nn.Module):
    """Stands in a layer's place, since a hybrid stack counts its layers."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer_number = layer.layer_number

    def forward(self, hidden_states: Tensor, **_: Any) -> Any:
        return hidden_states, None


class Head(nn.Module):
    """The model's own forward without its layers: the last norm, any multi-token layers, the logits and the loss."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        embeds = model.share_embeddings_and_output_weights or getattr(model, "mtp_process", False)
        decoder = view_of(model.decoder, layers=nn.ModuleList(map(_Skipped, model.decoder.layers)))
        self.model = view_of(model, decoder=decoder, embedding=model.embedding if embeds else None)

    def forward(self, hidden: Tensor, batch: dict[str, Any]) -> Any:
        return _call(self.model, batch, decoder_input=hidden)


def loss(losses: Tensor, batch: dict[str, Any]) -> tuple[Tensor, int]:
    return losses.float().sum(), losses.numel()


class _Captured(Exception):
    """Ends a forward once a layer's arguments have been seen."""


def sample(model: Any, rows: int, length: int) -> dict[str, Any]:
    """Random tokens, with the mask, the rotary tables and whatever else the model hands to each layer for them."""
    device = get_backend().device
    length //= model.config.context_parallel_size
    tokens = torch.randint(model.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(length, device=device).repeat(rows, 1)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)
    batch: dict[str, Any] = {"tokens": tokens, "positions": positions, "mask": future, "layers": []}

    def capture(hidden_states: Tensor, **arguments: Any) -> Any:
        batch["layers"].append(arguments)
        if len(batch["layers"]) == len(model.decoder.layers):
            raise _Captured
        return hidden_states, None

    with patched([(layer, "forward", capture) for layer in model.decoder.layers]), torch.no_grad():
        try:
            _call(model, batch)
        except _Captured:
            return batch
    raise RuntimeError("the model did not call each of its layers")


def _call(model: Any, batch: dict[str, Any], **more: Any) -> Any:
    return model(batch["tokens"], batch["positions"], batch["mask"], labels=batch["tokens"], **more)


class ProfiledLinears(Linears):
    """Hands the products of Megatron's layers to the profiler's stage, which defers and times them."""

    def __init__(self) -> None:
        backend = get_backend()
        super().__init__(backend.kernels({}), backend.device)
        self.receiver = self._offer

    def _ours(self, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if products := weight_products(weight):
            self.kernels = products.kernels
        return super()._ours(input, weight, *args, **kwargs)

    def _offer(self, product: Product) -> None:
        products = weight_products(product.weight)
        if products is None or not products.defer(product.weight, partial(self.add, product)):
            self.add(product)
