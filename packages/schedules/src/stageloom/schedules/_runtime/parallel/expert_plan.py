"""Which modules hold experts that the expert ranks share out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn

from stageloom.core import UsageError
from stageloom.schedules._runtime.parallel.expert_module import ShardedExperts
from stageloom.schedules._runtime.parallel.tensor_plan import matching_modules


class ExpertPlan:
    """A module's own parameters are cut along their first dimension. So are its children's, if they are stacks."""

    def __init__(
        self,
        patterns: Sequence[str],
        meta_modules: Sequence[nn.Module],
        names: Sequence[Mapping[str, str]],
        ranks: int,
    ) -> None:
        if isinstance(patterns, str):
            raise UsageError(f"experts must be a list of patterns of module names, as in [{patterns!r}]")
        places = {
            own_names[own]: (module, f"{own}." if own else "", own_names)
            for meta_module, own_names in zip(meta_modules, names, strict=True)
            for own, module in meta_module.named_modules()
        }
        self.ranks = ranks
        #: For each module, its number of experts and its names for the parameters that are cut.
        self._modules: dict[str, tuple[int, list[str]]] = {}
        #: The model's names for those parameters.
        self.parameters: frozenset[str] = frozenset()
        optional = optional_modules(meta_modules) if ranks > 1 else set()
        for name in (name for pattern in patterns for name in matching_modules("experts", pattern, places)):
            module, prefix, own_names = places[name]
            if module in optional:
                raise UsageError(
                    f"{name} is named in experts, and only a microbatch with images reaches it, so a rank that has "
                    "none would miss the exchange. Name only the language model's experts."
                )
            stacks = _stacks(module)
            counts = {parameter.shape[:1] for parameter in stacks.values()}
            if len(counts) != 1 or () in counts or type(module).forward is nn.Module.forward:
                raise UsageError(
                    f"{name} is named in experts, so it needs a forward, and parameters that all have the experts as "
                    "their first dimension. Stack a list of experts' weights into one parameter."
                )
            self._modules[name] = counts.pop()[0], list(stacks)
            self.parameters |= {own_names[prefix + own] for own in stacks}
        named = {places[name][0]: name for name in self._modules}
        inside = {part for module in named for part in module.modules()}
        for module, name in named.items():
            if sum(part in named for part in module.modules()) > 1:
                raise UsageError(f"experts names both {name} and a module inside it. Name only the one that is called.")
        for name, (module, prefix, own_names) in places.items():
            for own, _ in module.named_parameters(recurse=False, remove_duplicate=False):
                if module not in inside and own_names[prefix + own] in self.parameters:
                    raise UsageError(f"{name} holds {own_names[prefix + own]} too, so it must be named in experts")

    def install(self, modules: Mapping[str, nn.Module], rank: int) -> None:
        """`modules` go by the model's names, and their parameters have been cut."""
        slots = max((count for count, _ in self._modules.values()), default=0) + self.ranks
        for name in self._modules.keys() & modules.keys():
            count, stacks = self._modules[name]
            ShardedExperts(name, modules[name], stacks, count, rank, self.ranks, slots)


def optional_modules(blocks: Sequence[nn.Module]) -> set[nn.Module]:
    """Those that some microbatches pass by. A module lists such children in an attribute `optional_children`."""
    owners = nn.ModuleList(blocks).modules()
    children = (each.get_submodule(name) for each in owners for name in vars(each).get("optional_children", ()))
    return {module for child in children for module in child.modules()}


def _stacks(module: nn.Module) -> dict[str, nn.Parameter]:
    """Beside a module's own, its children may hold what all experts use, such as a norm, or their joined adapters."""
    every, own = dict(module.named_parameters()), dict(module.named_parameters(recurse=False))
    counts = {each.shape[:1] for each in own.values()}
    stacked = {name: p for name, p in every.items() if p.dim() > 1 and p.shape[:1] in counts and "lora_" not in name}
    return own | stacked if own else every
