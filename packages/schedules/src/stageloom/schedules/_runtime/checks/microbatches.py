"""The microbatches that a caller passes: whether the ranks have the same, and whether a block has written to one."""

from __future__ import annotations

import operator
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.schedules._runtime.checks.private_inputs import PrivateInputs
from stageloom.schedules._runtime.comm import payload
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel_dims import PIPELINE, Axis
from stageloom.schedules._runtime.utils import internals, pytree

#: Of a larger tensor, this many are compared, evenly spaced.
_SAMPLED_ELEMENTS = 1 << 13
#: Ranks that each compute their data may round it differently.
_ROUNDING = 1e-3
PLAIN = frozenset((type(None), bool, int, float, str, bytes))


def listed(microbatches: Iterable[Any]) -> list[Any]:
    if isinstance(microbatches, torch.Tensor | Mapping | str) or not isinstance(microbatches, Iterable):
        raise UsageError(
            f"microbatches must be a list of them, not one {type(microbatches).__name__}: "
            "cut the batch up, or pass [batch]"
        )
    return list(microbatches)


def contents(microbatch: Any) -> list[Any]:
    """Its keys and values, flat, in an order that does not depend on how it was built."""
    found: list[Any] = []
    is_object = not isinstance(microbatch, Tensor | Mapping | list | tuple) and hasattr(microbatch, "__dict__")
    _collect(vars(microbatch) if is_object else microbatch, found)
    return found


def _collect(value: Any, found: list[Any]) -> None:
    if type(value) in PLAIN or isinstance(value, Tensor):
        found.append(value)
    elif isinstance(value, dict | Mapping):
        for key in sorted(value, key=str):
            found.append(key)
            _collect(value[key], found)
    elif isinstance(value, list | tuple):
        if PLAIN.issuperset(map(type, value)):
            found += value
        else:
            for item in value:
                _collect(item, found)
    elif isinstance(value, SimpleNamespace):
        _collect(vars(value), found)
    elif pytree.is_record(value):
        _collect(list(pytree.fields_of(value).values()), found)
    else:
        found.append(value)
        if hasattr(value, "__dict__") and not callable(value):  # No deeper, since it may be as large as a tokenizer.
            found += (item for _, item in sorted(vars(value).items()))


class OutputWithMicrobatch(NamedTuple):
    """A block's output, and a microbatch that some block has written to. The two travel together from there on."""

    output: Any
    microbatch: Any


class WriteWatch:
    """Tells whether a microbatch has changed since."""

    def __init__(self, microbatch: Any) -> None:
        self._microbatch, self._contents = microbatch, contents(microbatch)
        self._tensors = [item for item in self._contents if isinstance(item, Tensor)]
        self._versions = list(map(internals.version, self._tensors))
        numpy = sys.modules.get("numpy")  # Its arrays have no versions.
        others = self._contents if numpy and numpy.ndarray in map(type, self._contents) else ()
        self._arrays = [(item, item.tobytes()) for item in others if numpy and type(item) is numpy.ndarray]

    def tensors_changed(self) -> bool:
        return self._versions != list(map(internals.version, self._tensors))

    def changed(self) -> bool:
        now, before = contents(self._microbatch), self._contents
        if len(now) != len(before) or any(map(operator.is_not, now, before)) or self.tensors_changed():
            return True
        return bool(self._arrays) and any(array.tobytes() != earlier for array, earlier in self._arrays)


class ValueSample(NamedTuple):
    """A copy of some of a tensor's values. On a device, making it waits for nothing."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Tensor | bytes

    @classmethod
    def of(cls, tensor: Tensor) -> ValueSample:
        if tensor.is_meta:
            return cls(tensor.shape, torch.uint8, repr(tuple(tensor.shape)).encode())
        part = tensor
        if (size := tensor.numel()) > _SAMPLED_ELEMENTS:
            part = tensor.detach().reshape(-1)[:: size // _SAMPLED_ELEMENTS | 1]  # odd, so that columns take turns
        if not part.is_cpu:
            return cls(tensor.shape, tensor.dtype, part.detach().clone(memory_format=torch.contiguous_format))
        return cls(tensor.shape, tensor.dtype, payload.host_bytes(part.contiguous()))

    def data(self) -> bytes:
        return self.values if isinstance(self.values, bytes) else payload.host_bytes(self.values.cpu())

    def on_host(self) -> ValueSample:
        return ValueSample(tuple(self.shape), self.dtype, self.data())

    def is_near(self, other: ValueSample) -> bool:
        """Both are on the host."""
        if self == other or self[:2] != other[:2] or not self.dtype.is_floating_point:
            return self == other
        first, second = (
            torch.frombuffer(bytearray(each.data()), dtype=self.dtype).double().nan_to_num(0, 0, 0)
            for each in (self, other)
        )
        return bool((first - second).norm() <= _ROUNDING * first.norm())


class DataCheck:
    """Samples a call's microbatches before any block can write to them, and compares the ranks' after the call."""

    def __init__(
        self, microbatches: Sequence[Any], private: PrivateInputs | None = None, *, has_copies: bool = False
    ) -> None:
        """The values of `private` tensors are compared only if other ranks run copies of this one's blocks."""
        self._shared = [_samples(private.hidden(each) if private else each) for each in microbatches]
        self._all = list(map(_samples, microbatches)) if has_copies and private and private.keys else self._shared
        self._checksums: dict[int, int] = {}

    def _along(self, axis: Axis) -> list[list[ValueSample]]:
        return self._shared if axis is PIPELINE else self._all

    def checksum(self, axis: Axis = PIPELINE) -> int:
        along = self._along(axis)
        if id(along) not in self._checksums:
            self._checksums[id(along)] = zlib.crc32(b"".join(each.data() for samples in along for each in samples))
        return self._checksums[id(along)]

    def compare(self, checksums: Iterable[int], comm: Communicator, axis: Axis) -> None:
        """`checksums` are those of the ranks along the axis."""
        if len(set(checksums)) == 1:
            return
        own = [[sample.on_host() for sample in samples] for samples in self._along(axis)]
        ranks = comm.dims.group_ranks[axis]
        first, *others = comm.gather("comparing the microbatches", own, axis)
        for rank, theirs in zip(ranks[1:], others, strict=True):
            for index, (wanted, found) in enumerate(zip(first, theirs, strict=True)):
                if len(wanted) != len(found) or not all(map(ValueSample.is_near, wanted, found)):
                    raise UsageError(
                        f"ranks {ranks[0]} and {rank} passed different microbatches, first at index "
                        f"{index}, so one's inputs would meet another's targets. Give every rank of a pipeline the "
                        "same data in the same order: shuffle and augment with a generator of its own that is seeded "
                        "alike, use no DistributedSampler across them, and pass no microbatch again that a block or "
                        "loss_fn has written to."
                    )


def _samples(microbatch: Any) -> list[ValueSample]:
    """Beside tensors, plain values are left out, since a path or a time may well differ."""
    items = contents(microbatch)
    arrays = (item if isinstance(item, Tensor) else _as_tensor(item) for item in items if type(item) not in PLAIN)
    found = [ValueSample.of(each) for each in arrays if each is not None and (is_dense(each) or each.is_meta)]
    return found or [ValueSample((), torch.uint8, repr([item for item in items if type(item) in PLAIN]).encode())]


def _as_tensor(item: Any) -> Tensor | None:
    """A NumPy array's bytes."""
    if not hasattr(item, "__array_interface__") or not getattr(item, "nbytes", 0) or item.dtype.hasobject:
        return None
    return torch.frombuffer(bytearray(item.tobytes()), dtype=torch.uint8)


def is_dense(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
