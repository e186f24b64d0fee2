"""What a policy comes to for each module and each tensor of one model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.precision._dtypes import NAMES, holds
from stageloom.precision._patterns import Paths
from stageloom.precision._policy import Pattern, Policy, pattern_text

# Spectral norm's vectors are estimates that it updates in place from the weight, so they must share its dtype.
_FOLLOW_THE_WEIGHT = ("_u", "_v", "weight_u", "weight_v")


class Setting(NamedTuple):
    """The dtypes that a policy gives one module."""

    dtype: torch.dtype
    param_dtype: torch.dtype
    reduce_dtype: torch.dtype | None
    #: The id of the module at which a pattern chose this setting, or None for the policy's own.
    island: int | None = None
    kept: bool = False


class Settings:
    """`modules` has a setting for the model's modules and the blocks'. Nothing is changed yet."""

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], policy: Policy, group: dist.ProcessGroup | None
    ) -> None:
        found = _match(Paths(model), policy, group)
        self._policy = policy
        self._kept = {id(item) for pattern in policy.keep_fp32 for item in found[pattern]}
        self._cast = {id(item) for pattern in policy.cast_buffers for item in found[pattern]}
        self._overrides = {id(item): override for pattern, override in policy.overrides for item in found[pattern]}
        self._by_path: dict[nn.Module, dict[Setting, None]] = {}
        usual = Setting(policy.dtype, policy.param_dtype, policy.reduce_dtype)
        self._visit(model, usual)
        named = set(self._by_path)
        for block in blocks:
            self._visit(block, usual, named)
        self.modules = {module: _choose(module, list(found)) for module, found in self._by_path.items()}
        for module in list(self._by_path):
            if id(module) in self._cast:
                self._cast.update(id(buffer) for buffer in module.buffers())

    def tensors(self) -> list[tuple[Tensor, torch.dtype, torch.dtype | None]]:
        """Each floating tensor, its dtype and its gradient's. One with several holders suits them all."""
        wanted: dict[int, tuple[Tensor, torch.dtype, torch.dtype | None]] = {}
        for tensor, dtype, summed in self._wishes():
            if id(tensor) in wanted:
                _, other, other_summed = wanted[id(tensor)]
                dtype, summed = torch.promote_types(dtype, other), summed or other_summed
            wanted[id(tensor)] = tensor, dtype, summed and torch.promote_types(summed, dtype)
        return list(wanted.values())

    def _wishes(self) -> Iterator[tuple[Tensor, torch.dtype, torch.dtype | None]]:
        for module, inherited in self.modules.items():
            for parameter in module.parameters(recurse=False):
                if parameter.dtype in NAMES:
                    setting = self._own(parameter, inherited)
                    yield parameter, setting.param_dtype, setting.reduce_dtype
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.dtype in NAMES:
                    dtype = self._own(buffer, inherited).param_dtype
                    follows = id(buffer) in self._cast or name in _FOLLOW_THE_WEIGHT or buffer.dtype is dtype
                    yield buffer, dtype if follows else torch.promote_types(buffer.dtype, dtype), None

    def _visit(self, module: nn.Module, inherited: Setting, skipped: set[nn.Module] | None = None) -> None:
        setting = self._own(module, inherited)
        if (skipped and module in skipped) or setting in self._by_path.setdefault(module, {}):
            return
        self._by_path[module][setting] = None
        for child in module.children():
            self._visit(child, setting, skipped)

    def _own(self, item: nn.Module | Tensor, inherited: Setting) -> Setting:
        """`keep_fp32` holds for all that is below it. Otherwise the deepest override decides."""
        if inherited.kept:
            return inherited
        if id(item) in self._kept:
            return Setting(torch.float32, torch.float32, None, id(item), kept=True)
        if override := self._overrides.get(id(item)):
            summed = override.reduce_dtype or self._policy.reduce_dtype
            same = inherited.island is not None and inherited[:2] == (override.dtype, override.param_dtype)
            return Setting(override.dtype, override.param_dtype, summed, inherited.island if same else id(item))
        return inherited


def _choose(module: nn.Module, found: list[Setting]) -> Setting:
    """An island stays one by whichever path it is reached. A shared activation function belongs to no island."""
    if len(found) > 1 and not any(True for _ in module.parameters()):
        return min(found, key=lambda setting: setting.island is not None)
    return max(
        found, key=lambda setting: (setting.kept, setting.island is not None, holds(setting.dtype, torch.float32))
    )


def _match(
    paths: Paths, policy: Policy, group: dist.ProcessGroup | None
) -> dict[Pattern, list[nn.Module | Tensor | None]]:
    keys = {
        **dict.fromkeys(policy.cast_buffers, "cast_buffers"),
        **{pattern: "overrides" for pattern, _ in policy.overrides},
        **dict.fromkeys(policy.keep_fp32, "keep_fp32"),
    }
    found = {pattern: paths.find(pattern) for pattern in keys}
    matched = [{pattern_text(pattern) for pattern, items in found.items() if items}]
    if group is not None:
        own, matched = matched[0], [set() for _ in range(group.size())]
        dist.all_gather_object(matched, own, group)
    for pattern, key in keys.items():
        if not any(pattern_text(pattern) in texts for texts in matched):
            raise UsageError(
                f"{key} has {pattern_text(pattern)!r}, which matches nothing in the model. {paths.hint(pattern)}"
            )
    return found
