"""Frozen weights in bitsandbytes' 4-bit or 8-bit form. Products are taken in the run's dtype."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._hub import import_bitsandbytes
from stageloom.trainer._model.computed import compute_weight

#: How many weights share a scale in 4 bits, as in transformers. In 8 bits a row does.
BLOCK = 64
#: One number, or one for each expert, which a precision policy casts as it would have cast the weights.
LIKE = "quantized_like"
_FORMS = "_quantized_forms"
# bitsandbytes' kernels count in 32 bits, and some make copies in fp32.
_AT_ONCE = 1 << 26


def check_installed(what: str) -> None:
    if find_spec("bitsandbytes") is None:
        raise UsageError(f"{what} needs bitsandbytes, which is not installed. Run `pip install bitsandbytes`.")


@dataclass(frozen=True)
class Form:
    """How one weight is packed into bytes: all its codes, and then a scale in fp32 for each group.

    Each expert of a stack has a row of its own, so that ranks can share them out.
    """

    kind: str
    shape: tuple[int, ...]
    #: Whether the module holds it as inputs by outputs, as GPT-2's do. transformers packs those transposed.
    transposed: bool = False

    @property
    def _width(self) -> int:
        return self.shape[0 if self.transposed else -1] if self.kind == "int8" else BLOCK

    @property
    def _size(self) -> int:
        return math.prod(self.shape[-2:])

    @property
    def _groups(self) -> int:
        return -(-self._size // self._width)

    @property
    def _code_bytes(self) -> int:
        return self._groups * self._width // (1 if self.kind == "int8" else 2)

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return *self.shape[:-2], -(-self._code_bytes // 4) * 4 + 4 * self._groups

    def pack(self, weight: Tensor) -> Tensor:
        functional = import_bitsandbytes().functional
        matrices = (weight.T if self.transposed else weight).reshape(-1, self._size)
        if short := -self._size % self._width:
            matrices = nn.functional.pad(matrices, (0, short))
        groups = matrices.reshape(-1, self._width)
        packed = groups.new_zeros((len(matrices), self.packed_shape[-1]), dtype=torch.uint8)
        codes, scales = map(torch.empty_like, self._parts(packed))
        for rows in self._pieces(len(groups)):
            if self.kind == "int8":  # Its kernels take only fp16.
                found, largest, _ = functional.int8_vectorwise_quant(groups[rows].half())
            else:
                found, state = functional.quantize_4bit(groups[rows].float(), blocksize=BLOCK, quant_type=self.kind)
                largest = state.absmax
            codes[rows], scales[rows] = found.view(torch.uint8).view_as(codes[rows]), largest
        packed[:, : self._code_bytes] = codes.view(len(packed), -1)
        packed[:, -4 * self._groups :] = scales.view(torch.uint8).view(len(packed), -1)
        return packed.view(self.packed_shape)

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """`packed` may hold only some of the experts."""
        shape = *packed.shape[:-1], *self.shape[-2:]
        if packed.is_meta or not packed.numel():
            return packed.new_empty(shape, dtype=dtype)
        codes, scales = self._parts(packed)
        if len(pieces := self._pieces(len(codes))) == 1:
            groups = self._values(codes, scales, dtype)
        else:
            groups = packed.new_empty((len(codes), self._width), dtype=dtype)
            for rows in pieces:
                groups[rows] = self._values(codes[rows], scales[rows], dtype)
        flat = groups.view(-1, self._groups * self._width)[:, : self._size].contiguous()
        return flat.view(shape[::-1]).T if self.transposed else flat.view(shape)

    def _values(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        functional = import_bitsandbytes().functional
        if self.kind == "int8":
            values = functional.int8_vectorwise_dequant(codes.view(torch.int8), scales)
        else:
            shape, narrow = torch.Size((len(codes), BLOCK)), torch.float32 if dtype is torch.float64 else dtype
            state = functional.QuantState(scales, shape, blocksize=BLOCK, quant_type=self.kind, dtype=narrow)
            values = functional.dequantize_4bit(codes.view(-1, 1), state)
        return cast("Tensor", values.to(dtype))

    def _parts(self, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's codes and its scale: views of one matrix's, and copies of several."""
        codes, scales = packed[..., : self._code_bytes].contiguous(), packed[..., -4 * self._groups :].contiguous()
        return codes.view(-1, self._code_bytes // self._groups), scales.view(-1).view(torch.float32)

    def _pieces(self, groups: int) -> list[slice]:
        count = max(1, _AT_ONCE // self._width)
        return [slice(start, start + count) for start in range(0, groups, count)]


@dataclass(frozen=True)
class _Unpack:
    """The step that computes a quantized weight."""

    name: str

    def __call__(self, module: nn.Module, _: None) -> Tensor:
        packed, dtype = getattr(module, packed_name(self.name)), getattr(module, LIKE).dtype
        return forms_of(module)[self.name].unpack(packed.detach(), dtype)


def packed_name(name: str) -> str:
    return f"{name}_packed"


def forms_of(module: nn.Module) -> dict[str, Form]:
    forms: dict[str, Form] = vars(module).get(_FORMS, {})
    return forms


def quantize(module: Any, name: str, kind: str, *, transposed: bool = False) -> None:
    """For a module on the meta device. The bytes are a frozen parameter, so that they are counted and sharded."""
    weight = module.get_parameter(name)
    form = vars(module).setdefault(_FORMS, {})[name] = Form(kind, tuple(weight.shape), transposed)
    delattr(module, name)
    packed = weight.new_empty(form.packed_shape, dtype=torch.uint8)
    module.register_parameter(packed_name(name), nn.Parameter(packed, False))
    module.register_parameter(LIKE, nn.Parameter(weight.new_empty(weight.shape[:-2] or 1), False))
    compute_weight(module, name, _Unpack(name))


def count_weights(block: nn.Module) -> int:
    """As many as it computes with, however they are packed."""
    forms = [form for module in block.modules() for form in forms_of(module).values()]
    saved = sum(math.prod(form.shape) - math.prod(form.packed_shape) for form in forms)
    return sum(each.numel() for each in block.parameters()) + saved
