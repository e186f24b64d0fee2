"""The shapes and dtypes of results, worked out on the meta device."""

import copy
from collections.abc import Callable, Hashable
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stageloom.core import UsageError
from stageloom.models._nested import leaves, map_leaves
from stageloom.models._own_tensors import strip_hooks

META = torch.device("meta")
FACTORIES = frozenset(("rand", "randn", "randint", "randperm"))
_AUTOCAST = frozenset(("linear", "conv1d", "conv2d", "conv3d", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum"))
_LIKE_THE_INPUT = frozenset(("layer_norm", "rms_norm", "gelu", "silu"))
_PLAIN: tuple[type, ...] = (int, float, str, NoneType, EllipsisType, torch.dtype, torch.device)
_MOST_KNOWN = 10_000
_known: dict[Hashable, Any] = {}


class Lazy(Tensor):
    """A tensor that some block will compute. The recorder answers for it, and it holds nothing itself."""

    slot: int
    like: tuple[torch.Size, torch.dtype]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UsageError(
            "the code around the model's layers has kept an activation in an object or an attribute, where the "
            "blocks cannot follow it. A hook that looks at activations belongs on a layer, or on a module with weights."
        )


def like(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.like if isinstance(tensor, Lazy) else (tensor.shape, tensor.dtype)


def operator_name(func: Any) -> str:
    """Or a property's."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def on_meta(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Only where the shape depends on a mask or on sizes in a tensor is the device asked for their values."""

    def with_indices(leaf: Any) -> Any:
        is_known = type(leaf) is Tensor and not leaf.is_meta and not leaf.is_floating_point()
        return leaf.cpu() if is_known else _hollow(leaf)

    def call(convert: Callable[[Any], Any]) -> Any:
        device = {"device": META} if name in FACTORIES or "device" in kwargs else {}
        return func(*map_leaves(convert, args), **map_leaves(convert, kwargs) | device)

    try:
        # torch works most shapes out in Python, which takes up to a millisecond for each operator.
        if (key := _key((args, kwargs))) is None or (name.endswith("_") and not name.endswith("__")):
            return call(_hollow)
        if (func, key) not in _known:
            if len(_known) > _MOST_KNOWN:
                _known.clear()
            _known[func, key] = call(_hollow)
        return map_leaves(_hollow, _known[func, key])
    except (RuntimeError, TypeError):
        try:
            return call(with_indices)
        except (RuntimeError, TypeError) as error:
            raise UsageError(f"the code around its layers calls {name}, whose result needs values: {error}") from error


def _key(value: Any) -> Hashable | None:
    """All that a result on the meta device depends on, or None if that is not known."""
    if isinstance(value, Tensor):
        return like(value)
    if isinstance(value, slice):
        bounds = value.start, value.stop, value.step
        return (slice, bounds) if all(each is None or type(each) is int for each in bounds) else None
    if isinstance(value, tuple | list | dict):
        items = [*map(_key, value.items() if isinstance(value, dict) else value)]
        return None if None in items else (type(value), *items)
    plain: Any = type(value), value
    return plain if isinstance(value, _PLAIN) else None


def _hollow(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        shape, dtype = like(leaf)
        return torch.empty(shape, dtype=dtype, device=META)
    return META if isinstance(leaf, torch.device) else leaf


class Hollow:
    """A unit without values, hooks or later changes. It is run to learn what the real one returns for given inputs."""

    def __init__(self, unit: nn.Module) -> None:
        memo = {id(each): _hollow(each) for each in unit.buffers()}
        memo |= {id(each): nn.Parameter(_hollow(each), requires_grad=False) for each in unit.parameters()}
        self._unit = strip_hooks(copy.deepcopy(unit, memo)).eval()
        self._dtype: torch.dtype | None = None

    def __call__(
        self, args: Any, kwargs: Any, device: torch.device, dtype: torch.dtype | None, autocast: torch.dtype | None
    ) -> Any:
        """`dtype` is that of the real unit's weights now."""
        if dtype and dtype != self._dtype:
            self._unit, self._dtype = self._unit.to(dtype), dtype

        def given(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or (type(leaf) is Tensor and not leaf.is_floating_point()):
                return leaf
            shape, own = like(leaf)
            # Whoever gives a unit another dtype than its weights' also casts it: the unit, or a precision policy.
            is_cast = dtype and own.is_floating_point and not autocast
            return torch.empty(shape, dtype=dtype if is_cast else own, device=META)

        args, kwargs = map_leaves(given, (args, kwargs))
        with torch.no_grad(), _Mixing(device, autocast):
            return self._unit(*args, **kwargs)


class _Mixing(TorchFunctionMode):
    """Lets meta tensors meet real ones, such as sizes and masks, and casts products, as autocast would."""

    def __init__(self, device: torch.device, autocast: torch.dtype | None) -> None:
        super().__init__()
        self._device, self._autocast = device, autocast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves((args, kwargs))):
            return func(*args, **kwargs)
        if name == "device":
            return self._device
        if name in _LIKE_THE_INPUT and args:  # The slowest to work out.
            return _hollow(args[0])
        if name in _AUTOCAST and self._autocast:
            args = [each.to(self._autocast) if isinstance(each, Tensor) else each for each in args]
        return on_meta(func, name, args, kwargs)
