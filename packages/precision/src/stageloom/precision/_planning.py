"""Decides where casts go.

An input is cast by the module that consumes it, as late as the islands require. A module with an island in it casts
nothing, so an fp32 input reaches the island unrounded, and its other children cast what they are given.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from stageloom.precision._dtypes import holds, is_half
from stageloom.precision._rule import Reach, Rule
from stageloom.precision._survey import Facts, called_children, is_called

_REACHES: tuple[Reach, ...] = ("none", "first", "all")


class Plan:
    """A rule for every module. The model's own ends, and its blocks' boundaries, are marked afterwards."""

    def __init__(self, facts: Mapping[nn.Module, Facts]) -> None:
        self._facts = facts
        self.rules = {module: _own_rule(module, each) for module, each in facts.items()}
        for module, each in facts.items():
            if is_called(module) and (each.is_mixed or each.tables):
                reach: Reach = "none" if not each.is_mixed else "first" if each.has_angles else "all"
                for child in called_children(module):
                    self._consume(child, reach)
            if isinstance(module, nn.Sequential | nn.ModuleList) and is_half(each.setting.dtype):
                for child in module.children():  # Any of them may begin a pipeline.
                    self._consume(child, "first")

    def mark_ends(self, module: nn.Module, *, first: bool, output_dtype: torch.dtype | None) -> None:
        if is_called(module):
            if first:
                self._consume(module, "all", even_without_parameters=True)
            if output_dtype:
                self._produce(module, "all", output_dtype)
            self.rules[module].hands_on |= first and is_half(self.rules[module].dtype)
        elif first and isinstance(module, nn.ModuleDict):  # Each of its members is called with inputs of its own.
            for child in called_children(module):
                self._consume(child, "all")

    def mark_blocks(self, blocks: Sequence[nn.Module], *, first: bool, output_dtype: torch.dtype | None) -> None:
        """Blocks run in order, so here it is known who consumes an output, and it can be cast before it is sent."""
        following: Facts | None = None  # The next block that has parameters.
        island_follows = False
        for index, block in reversed(list(enumerate(blocks))):
            facts = self._facts[block]
            if facts.holders or not (following and _has_wider(following, facts.setting.dtype)):
                if facts.holders or following:
                    self._consume(block, "all" if first and not index else "first", even_without_parameters=True)
                if following and (dtype := _boundary_dtype(facts, following)):
                    self._produce(block, "only", dtype)
            self.rules[block].hands_on = is_half(facts.setting.dtype)
            if island_follows and is_half(facts.setting.dtype):
                self.rules[block].match_operands = self.rules[block].match_operands or "inputs"
            following = facts if facts.holders else following
            island_follows |= any(not is_half(dtype) for dtype in facts.dtypes)
        if blocks and output_dtype:
            self._produce(blocks[-1], "all", output_dtype)

    def _consume(self, module: nn.Module, reach: Reach, *, even_without_parameters: bool = False) -> None:
        facts, rule = self._facts[module], self.rules[module]
        if not is_called(module) or facts.is_open or not (facts.holders or even_without_parameters):
            return
        rule.inputs = max(rule.inputs, reach, key=_REACHES.index)
        rule.is_edge = rule.is_edge or reach != "none"
        if not _is_torch_layer(module) and (facts.is_mixed or is_half(rule.dtype) or rule.is_island):
            rule.match_operands = rule.match_operands or "inputs"

    def _produce(self, module: nn.Module, reach: Reach, dtype: torch.dtype) -> None:
        rule = self.rules[module]
        rule.outputs, rule.output_dtype = reach, dtype


def _own_rule(module: nn.Module, facts: Facts) -> Rule:
    setting = facts.setting
    rule = Rule(setting.dtype, is_island=setting.island is not None)
    rule.may_write = not _is_torch_layer(module) or bool(getattr(module, "inplace", False))
    if not is_called(module):
        return rule
    if rule.is_island:
        # Every module of an island is an edge, since a method or a pipeline can call any of them directly.
        rule.autocast, rule.is_edge = False, True
        rule.inputs = "none" if facts.is_open else "first" if is_half(rule.dtype) else "all"
    if facts.holders and not facts.is_open and (is_half(rule.dtype) or rule.is_island or facts.tables):
        if _is_torch_layer(module):
            rule.inputs = "none" if isinstance(module, nn.Embedding) else "all"
        elif rule.inputs == "none" and any(True for _ in module.parameters(recurse=False)):
            rule.inputs = "first"
    if facts.holders and is_half(setting.dtype) and setting.param_dtype is torch.float32:
        rule.autocast = True
    elif facts.is_mixed or facts.tables:
        rule.match_operands = "always"
    if facts.tables and not facts.holders:
        rule.autocast, rule.restores_activation = False, True
        if facts.has_angles:  # Such code works in fp32 on purpose, and is many small operators for the mode to slow.
            rule.match_operands = "inputs"
    elif facts.tables and not facts.is_mixed:
        rule.outputs, rule.output_dtype = "first", rule.dtype
    return rule


def _is_torch_layer(module: nn.Module) -> bool:
    """One of torch's own, which need every input in their parameters' dtype."""
    origin = getattr(getattr(type(module), "forward", None), "__module__", None) or ""  # A script's class has none.
    return origin.startswith("torch.nn.modules.") and not isinstance(module, nn.Sequential)


def _has_wider(facts: Facts, dtype: torch.dtype) -> bool:
    return not all(holds(dtype, other) for other in facts.dtypes)


def _boundary_dtype(block: Facts, following: Facts) -> torch.dtype | None:
    """What to cast a block's output to. None if it has the right dtype already, or stays within an island."""
    narrow = [holder.dtype for holder in (following.setting, block.setting) if is_half(holder.dtype)]
    if not narrow:
        return None
    if all(map(is_half, block.dtypes)) and not block.tables:
        # It is wide only if the block has mixed in a tensor that was handed on to it.
        stays = block.holders and is_half(block.setting.dtype) and not _has_wider(following, block.setting.dtype)
        return block.setting.dtype if stays else None
    leaving = {holder.island for holder in block.holders if not is_half(holder.dtype)}
    ends_wide = not is_half((block.holders or (block.setting,))[-1].dtype)
    if (ends_wide and not is_half(following.holders[0].dtype)) or any(h.island in leaving for h in following.holders):
        return None
    return narrow[0]
