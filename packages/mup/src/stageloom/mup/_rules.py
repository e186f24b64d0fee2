"""How one parameter scales: Table 8 of Tensor Programs V, with CompleteP's factors for depth."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stageloom.core import UsageError

ROLES = ("fixed", "vector", "input", "hidden", "readout", "router")
READOUTS = ("readout", "router")
OPTIMIZERS = ("adam", "adamw", "sgd", "muon")

Shape = tuple[int, ...]
#: None marks an axis that is not a width.
BaseShape = tuple[int | None, ...]


@dataclass(frozen=True)
class ParameterScale:
    """One parameter's line in a `Scaling`."""

    #: fixed, vector, input, hidden, readout or router.
    role: str
    #: Of the whole tensor, however it is sharded.
    shape: Shape
    #: None marks an axis that is not a width.
    base_shape: BaseShape
    #: How many times wider than the base model's its input and its output are.
    fan_in: float = 1.0
    fan_out: float = 1.0
    #: What the model's own initial values are multiplied by.
    init_scale: float = 1.0
    #: The depth ratio inside a residual layer, and 1 elsewhere.
    depth: float = 1.0
    #: Whether the first axis counts experts.
    stacked: bool = False


class Factors(NamedTuple):
    """What multiplies a group's settings."""

    lr: float
    weight_decay: float
    eps: float


def optimizer_name(name: object) -> str:
    if not isinstance(name, str) or name.lower() not in OPTIMIZERS:
        raise UsageError(f"optimizer must be one of {', '.join(map(repr, OPTIMIZERS))}, not {name!r}")
    return name.lower()


def at_base(scale: ParameterScale) -> Shape:
    return tuple(base or size for base, size in zip(scale.base_shape, scale.shape, strict=True))


def relative_std(scale: ParameterScale) -> float:
    """The initial standard deviation that muP wants, over the base model's."""
    return 1 / math.sqrt(scale.fan_in) if scale.role == "hidden" else 1.0


def suits_muon(scale: ParameterScale) -> bool:
    return scale.role == "hidden" and len(scale.shape) == 2


def factors(scale: ParameterScale, optimizer: str, alpha: float, adjust_lr_fn: str | None = None) -> Factors:
    is_hidden = scale.role == "hidden"
    if optimizer == "sgd":
        rate = scale.fan_out / scale.fan_in if is_hidden else scale.fan_out * scale.fan_in
        rate *= scale.depth ** (2 * alpha - 1)
        return Factors(rate, 1 / rate, 1.0)
    by_depth = scale.depth ** (alpha - 1)
    if optimizer == "muon":
        # The update's spectral norm has to go as sqrt(fan_out / fan_in), and Muon brings a factor of its own.
        own = _muon_factor(scale.shape, adjust_lr_fn) / _muon_factor(at_base(scale), adjust_lr_fn)
        rate = math.sqrt(scale.fan_out / scale.fan_in) / own
        return Factors(rate * by_depth, 1 / rate, 1.0)
    # Epsilon follows the size of the gradient.
    eps = scale.depth**-alpha / (scale.fan_in if scale.role in READOUTS else scale.fan_out)
    width = scale.fan_in if is_hidden else 1.0
    return Factors(by_depth / width, width, eps)


def _muon_factor(shape: Shape, adjust_lr_fn: str | None) -> float:
    rows, columns = (max(size, 1) for size in shape[-2:])
    if adjust_lr_fn in (None, "original"):
        return math.sqrt(max(1, rows / columns))
    if adjust_lr_fn == "match_rms_adamw":
        return math.sqrt(max(rows, columns))
    raise UsageError(f"adjust_lr_fn must be 'original' or 'match_rms_adamw', not {adjust_lr_fn!r}")
