"""The floating-point types that a policy deals in, and how users spell them."""

import reprlib

import torch

from stageloom.core import UsageError
from stageloom.core._internal import spelling

NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def parse_dtype(value: object, key: str) -> torch.dtype:
    """One of `NAMES`, or any of torch's own names for it."""
    name = spelling(str(value)).removeprefix("torch.") if isinstance(value, str | torch.dtype) else ""
    for dtype, short in NAMES.items():
        if name == short or vars(torch).get(name) is dtype:
            return dtype
    raise UsageError(f"{key} must be fp32, bf16, fp16 or fp64, not {reprlib.repr(value)}")


def dtype_name(dtype: torch.dtype) -> str:
    return NAMES.get(dtype, str(dtype).removeprefix("torch."))


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


def holds(dtype: torch.dtype, other: torch.dtype) -> bool:
    """Whether every value of `other` is also one of `dtype`. Neither 16-bit type holds the other."""
    return torch.promote_types(dtype, other) is dtype
