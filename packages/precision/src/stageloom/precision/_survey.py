"""The facts about each module that decide where casts go. Taken after the tensors have their dtypes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stageloom.precision._dtypes import NAMES, holds
from stageloom.precision._settings import Setting

# What is derived from these is an angle or a count, which 16 bits cannot hold even roughly.
_ANGLES = re.compile("freq|rope|rotary|theta|timestep", re.IGNORECASE)
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True)
class Facts:
    """What is known of one module."""

    setting: Setting
    #: The settings of the modules in it that hold parameters, itself included, in order.
    holders: tuple[Setting, ...]
    #: Every dtype that it or a module in it computes in.
    dtypes: frozenset[torch.dtype]
    #: The names of the tensors in another dtype that its own code can meet.
    tables: tuple[str, ...]

    @property
    def is_mixed(self) -> bool:
        return len(self.dtypes) > 1

    @property
    def is_open(self) -> bool:
        """Casting its inputs would round them for an island within."""
        return not all(holds(self.setting.dtype, dtype) for dtype in self.dtypes)

    @property
    def has_angles(self) -> bool:
        return any(map(_ANGLES.search, self.tables))


def survey(settings: Mapping[nn.Module, Setting]) -> dict[nn.Module, Facts]:
    facts: dict[nn.Module, Facts] = {}

    def visit(module: nn.Module) -> Facts:
        if module not in facts:
            setting = settings[module]
            children = {child: visit(child) for child in module.children()}
            own = [setting for parameter in module.parameters(recurse=False) if parameter.dtype in NAMES][:1]
            # A child with parameters contains its tables' effects. One without returns them to its caller.
            handed_up = [each.tables for child, each in children.items() if not each.holders or not is_called(child)]
            facts[module] = Facts(
                setting,
                holders=(*own, *(holder for each in children.values() for holder in each.holders)),
                dtypes=frozenset({setting.dtype}).union(*(each.dtypes for each in children.values())),
                tables=(*_tables(module, setting.dtype), *(name for names in handed_up for name in names)),
            )
        return facts[module]

    for module in settings:
        visit(module)
    return facts


def is_called(module: nn.Module) -> bool:
    return not isinstance(module, _NEVER_CALLED) or type(module).forward is not nn.Module.forward


def called_children(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that this one's forward may call, looking through lists and dicts of them."""
    for child in module.children():
        if is_called(child):
            yield child
        else:
            yield from called_children(child)


def _tables(module: nn.Module, dtype: torch.dtype) -> list[str]:
    attributes = [(name, value) for name, value in vars(module).items() if isinstance(value, Tensor)]
    tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *attributes)
    return [f"{type(module).__name__}.{name}" for name, t in tensors if t.dtype in NAMES and t.dtype is not dtype]
