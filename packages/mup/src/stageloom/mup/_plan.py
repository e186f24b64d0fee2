"""The value behind a `Scaling`, and its stored form."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from stageloom.core import UsageError
from stageloom.mup._rules import ROLES, ParameterScale

VERSION = 1
INITS = ("fan_in", "constant")
# Products of three such factors stay far inside a float.
_LARGEST_FACTOR = 1e30
Value = TypeVar("Value")


@dataclass(frozen=True)
class Plan:
    """Each parameter's scale and each module's multipliers."""

    parameters: dict[str, ParameterScale]
    #: From the other names of a tied parameter to its first.
    aliases: dict[str, str]
    #: By module: what multiplies its input, its output, and its attention scores.
    inputs: dict[str, float]
    outputs: dict[str, float]
    attention: dict[str, float]
    #: How the model draws its own initial values.
    init: str
    alpha: float
    #: Whether the model that it was made from held shards. That says nothing about the scaling itself.
    from_shards: bool = field(default=False, compare=False)


def to_dict(plan: Plan) -> dict[str, Any]:
    data = {"version": VERSION, **asdict(plan)}
    del data["from_shards"]
    for entry in data["parameters"].values():
        entry["shape"], entry["base_shape"] = list(entry["shape"]), list(entry["base_shape"])
    return data


def from_dict(data: Mapping[str, Any]) -> Plan:
    version = data.get("version") if isinstance(data, Mapping) else None
    if type(version) is not int or version != VERSION:
        raise UsageError(f"the saved scaling has version {reprlib.repr(version)}, and this stageloom reads {VERSION}")
    try:
        parameters = _named(data["parameters"], _parameter)
        inputs, outputs, attention = (_named(data[key], _factor) for key in ("inputs", "outputs", "attention"))
        aliases = _named(data["aliases"], str)
        if data["init"] not in INITS or not set(aliases.values()) <= set(parameters):
            raise ValueError("its init or its ties are unknown")
        if not 0.5 <= (alpha := _factor(data["alpha"])) <= 1:
            raise ValueError(f"its alpha is {alpha}")
        return Plan(parameters, aliases, inputs, outputs, attention, data["init"], alpha)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"the saved scaling is damaged: {reason}. Pass what Scaling.to_dict() returned.") from None


def _named(entries: object, read: Callable[[Any], Value]) -> dict[str, Value]:
    if not isinstance(entries, Mapping) or not all(isinstance(name, str) for name in entries):
        raise ValueError(f"{reprlib.repr(entries)} is not a mapping from names")
    return {name: read(entry) for name, entry in entries.items()}


def _parameter(entry: Mapping[str, Any]) -> ParameterScale:
    shape, base = tuple(entry["shape"]), tuple(entry["base_shape"])
    sizes = (*shape, *(size for size in base if size is not None))
    if len(shape) != len(base) or not all(type(size) is int and 0 <= size < 1 << 63 for size in sizes):
        raise ValueError(f"the shape {reprlib.repr(shape)} or its base {reprlib.repr(base)} is wrong")
    if entry["role"] not in ROLES or not isinstance(entry["stacked"], bool):
        raise ValueError("a parameter's role or `stacked` is wrong")
    fan_in, fan_out, init_scale, depth = (_factor(entry[key]) for key in ("fan_in", "fan_out", "init_scale", "depth"))
    return ParameterScale(entry["role"], shape, base, fan_in, fan_out, init_scale, depth, entry["stacked"])


def _factor(value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 1 / _LARGEST_FACTOR <= value <= _LARGEST_FACTOR
    ):
        raise ValueError(f"{reprlib.repr(value)} is not a factor from {1 / _LARGEST_FACTOR:g} to {_LARGEST_FACTOR:g}")
    return float(value)
