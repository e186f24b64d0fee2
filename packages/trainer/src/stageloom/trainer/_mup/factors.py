"""muP without multipliers. Adam treats a weight behind a multiplier like their product at a multiple of the rate."""

import math
from collections import defaultdict
from collections.abc import Iterable
from operator import mul
from typing import Any, NamedTuple

from torch import Tensor, nn


class Factors(NamedTuple):
    """On what a parameter would have without them."""

    initial: float = 1.0
    lr: float = 1.0
    weight_decay: float = 1.0
    eps: float = 1.0

    @classmethod
    def absorbing(cls, multiplier: float) -> "Factors":
        return cls(multiplier, multiplier, 1 / multiplier, 1 / multiplier)


def combine(model: nn.Module, found: Iterable[tuple[str, Factors]]) -> dict[str, Factors]:
    """Each parameter's product, under each of its names."""
    names = dict(model.named_parameters(remove_duplicate=False))
    products: dict[Tensor, Factors] = defaultdict(Factors)
    for name, factors in found:
        products[names[name]] = Factors(*map(mul, products[names[name]], factors))
    return {name: products[parameter] for name, parameter in names.items()}


def outputs_of(model: nn.Module, path: str) -> list[str]:
    """The parameters that a module's output is proportional to. An adapter's first half is not among them."""
    return [name for name, _ in model.get_submodule(path).named_parameters(path) if ".lora_A." not in name]


def spread(tensor: Tensor) -> float:
    """Summed in NumPy, whose result does not depend on the number of threads, so that all ranks agree."""
    return math.sqrt((tensor.detach().cpu().double().numpy() ** 2).mean())


def split_groups(groups: list[dict[str, Any]], factors: dict[Tensor, Factors]) -> list[dict[str, Any]]:
    split = []
    for group in groups:
        members = defaultdict(list)
        for parameter in group["params"]:
            members[factors[parameter][1:]].append(parameter)
        for (lr, decay, eps), parameters in members.items():
            own = {"lr": group["lr"] * lr, "weight_decay": group["weight_decay"] * decay}
            if group.get("method") == "sgd":  # Its steps grow with the gradient, so a multiplier counts twice.
                own = {"lr": own["lr"] / decay, "weight_decay": own["weight_decay"] * decay}
            else:
                own["eps"] = group["eps"] * eps
            split.append({**group, **own, "params": parameters})
    return split
