"""Forwards that can be compared although they draw random numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

#: A draw that is compared with a rate then keeps, whichever way round the test is.
MIDDLE = 0.501
#: Where the operators that drop have their rate, as a position and a keyword.
_RATES = {"scaled_dot_product_attention": (4, "dropout_p"), "multi_head_attention_forward": (10, "dropout_p")}
_FLOATS = ("rand", "rand_like", "randn", "randn_like", "uniform_", "normal_")
_DRAWS = (*_FLOATS, "bernoulli", "bernoulli_", "randint", "randint_like")


class Steady(TorchFunctionMode):
    """A mode with no dropout and constant noise."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RATES or ("dropout" in name and "backward" not in name):
            at, keyword = _RATES.get(name, (1, "p"))
            if len(args) > at:
                args = (*args[:at], 0.0, *args[at + 1 :])
            else:
                kwargs = {**kwargs, keyword: 0.0}
        if name not in _DRAWS:
            return func(*args, **kwargs)
        result, level = self.draw(lambda: func(*args, **kwargs))
        result.detach()[...] = _constant(name, level, args, kwargs)
        return result

    def draw(self, make: Callable[[], Tensor]) -> tuple[Tensor, float]:
        """The operator's result, and where between 0 and 1 its values are to be."""
        return make(), MIDDLE


def _constant(name: str, level: float, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _FLOATS:
        return level
    if name.startswith("randint"):
        *low, high = (each for each in (kwargs.get("low"), *args, kwargs.get("high")) if isinstance(each, int))
        return sum(low) + int(level * (high - sum(low)))
    own = (0.5,) if name.endswith("_") else (*args[:1], kwargs.get("input"))
    chance = next(each for each in (*args[1:2], kwargs.get("p"), *own) if each is not None)
    return chance > 0 if level >= MIDDLE else chance >= 1
