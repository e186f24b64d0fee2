"""What a model does to the product of its head, for a loss that never holds the logits."""

from stageloom.models._outline import Readout
from stageloom.models._record import Record
from stageloom.models._shapes import Lazy

_PRODUCTS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")
_QUOTIENTS = ("div", "div_", "__truediv__", "__itruediv__")
_SAME_VALUES = ("to", "float", "contiguous")


def readout_of(record: Record, head: str | None) -> Readout | None:
    """None unless the record ends in a call of `head` on one tensor, followed by nothing else than that."""
    nodes = record.nodes[record.starts[-2] :]
    calls = [at for at, node in enumerate(nodes) if node.target == head]
    if len(calls) != 1 or len(nodes[calls[0]].args) != 1 or nodes[calls[0]].kwargs:
        return None
    value, factors = nodes[calls[0]].results[0], [1.0]
    for node in nodes[calls[0] + 1 :]:
        name, rest = getattr(node.target, "__name__", ""), node.args[1:]
        if type(value) is not Lazy or node.uses != [value.slot] or not node.args or node.args[0] is not value:
            return None
        value, by_number = node.results[0], len(rest) == 1 and isinstance(rest[0], int | float) and not node.kwargs
        if node.modes and not node.modes.grad:
            return None
        if name in _PRODUCTS + _QUOTIENTS and by_number:
            factors[-1] *= rest[0] if name in _PRODUCTS else 1 / rest[0]
        elif name == "tanh" and len(factors) == 1:
            factors.append(1.0)
        elif name not in _SAME_VALUES or not value.like[1].is_floating_point:
            return None
    if value is not record.output:
        return None
    return Readout(factors[0], None) if len(factors) == 1 else Readout(factors[0] * factors[1], abs(factors[1]))
