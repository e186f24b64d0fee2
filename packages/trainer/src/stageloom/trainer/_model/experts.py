"""Gives a model's experts grouped products, whose weight gradients can wait for the W."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from stageloom.models._rows.probing import SCALES, agree, sample, settings_of, stand_in
from stageloom.schedules._internal import GROUPED, is_experts, run_experts


def use_grouped_experts(model: nn.Module) -> None:
    """If every kind of experts in the model is shown to compute the same."""
    ExpertsInterface.register(GROUPED, run_experts)
    experts: list[Any] = list(filter(is_experts, model.modules()))
    if all(map(_is_usual, {settings_of(each): each for each in experts}.values())):
        for each in experts:
            each.config._experts_implementation = GROUPED


def _is_usual(module: Any) -> bool:
    """Beside the class's own loop, on narrow experts."""
    count, first = len(module.down_proj), "gate_up_proj" if module.has_gate else "up_proj"
    parts = {}
    for name, (size_out, size_in) in {first: (14 if module.has_gate else 7, 5), "down_proj": (5, 7)}.items():
        parts[name] = sample(count, size_in, size_out) if module.is_transposed else sample(count, size_out, size_in)
        if module.has_bias:
            parts[f"{name}_bias"] = sample(count, size_out)
    if parts.keys() != dict(module.named_parameters()).keys():
        return False
    small = stand_in(module, {name: nn.Parameter(part) for name, part in parts.items()})
    chosen = torch.stack([torch.randperm(count)[:2] for _ in range(6)])

    def run(forward: Any, hidden: Tensor, weights: Tensor) -> Any:
        return forward(small, hidden, chosen, weights)

    own, ours = partial(run, inspect.unwrap(type(module).forward)), partial(run, run_experts)
    cases = ([sample(6, 5, scale=scale), sample(*chosen.shape)] for scale in SCALES)
    return all(agree(own, ours, inputs, [*small.parameters()]) for inputs in cases)
