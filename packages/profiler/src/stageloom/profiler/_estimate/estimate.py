"""A profile for hardware that is not at hand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby, product
from typing import Any

from stageloom.core import UsageError
from stageloom.core._internal import PathLike, choose
from stageloom.profiler._estimate import blocks
from stageloom.profiler._estimate.devices import Device, read_device
from stageloom.profiler._estimate.roofline import FITTED, Efficiency, Roofline
from stageloom.profiler._estimate.shape import CHECKED_TYPES, Shape, read_shape
from stageloom.profiler._network import cluster_of
from stageloom.profiler._profile import Measurement, Profile, Run, Setting, Tie

_WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}
_ATTENTION = ("flash", "explicit", "selective")
_MAX_SETTINGS = 4096
_UNCHECKED = "The estimate does not know this model type, and takes its layers to be like Llama's. Check the weights."


def estimate_profile(
    config: Any,
    device: Device | PathLike,
    sequence_lengths: int | Sequence[int],
    *,
    micro_batches: Iterable[int] = (1, 2, 4, 8),
    dtype: str = "bf16",
    attention: str = "flash",
    name: str = "",
    size: str = "",
) -> Profile:
    """Work out a decoder's profile from its transformers config, or the dict in its config.json, and a device sheet.

    `attention` is `flash`, `explicit` for stored scores, or `selective` for scores that the backward computes again.
    """
    sheet = device if isinstance(device, Device) else read_device(device)
    lengths = [sequence_lengths] if isinstance(sequence_lengths, int) else sequence_lengths
    dtype = choose("dtype", dtype, list(_WIDTHS))
    attention = choose("attention", attention, _ATTENTION)
    return estimate(read_shape(config), sheet, product(lengths, micro_batches), dtype, attention, FITTED, name, size)


def tensor_sizes(config: Any) -> tuple[int, ...]:
    """The tensor-parallel sizes that a transformers config allows, for `profile_blocks`."""
    return read_shape(config).tensor_sizes


def estimate(
    shape: Shape,
    device: Device,
    sizes: Iterable[tuple[int, int]],
    dtype: str,
    attention: str,
    efficiency: Efficiency,
    name: str = "",
    size: str = "",
) -> Profile:
    roofline = Roofline(device, efficiency, _WIDTHS[dtype])
    settings = [
        Setting(sequence_length=length, micro_batch=rows, tensor=ways, sequence_parallel=parallel)
        for length, rows in dict.fromkeys(sizes)
        for ways in shape.tensor_sizes
        for parallel in (False, True)
        if not device.devices_per_node % ways and (not parallel or (ways > 1 and not length % ways))
    ]
    if not 0 < len(settings) <= _MAX_SETTINGS:
        raise UsageError(
            f"An estimate needs from 1 to {_MAX_SETTINGS:,} settings, and these sizes give {len(settings)}."
        )
    table = shape.vocabulary * shape.hidden
    kinds = ["embedding", *(layer.kind for layer in shape.layers), "head"]
    return Profile(
        source="estimated",
        name=name or shape.name,
        size=size,
        about={"hardware": device.name, "dtype": dtype, "attention": attention},
        notes=() if shape.name in CHECKED_TYPES else (_UNCHECKED,),
        device_memory=device.memory,
        blocks=tuple(Run(kind, len(list(run))) for kind, run in groupby(kinds)),
        ties=(Tie(kinds=("embedding", "head"), weights=table * roofline.width, gradients=table * 4),) * shape.tied,
        tensor_sizes=shape.tensor_sizes,
        network=roofline.network,
        measurements=tuple(_measurement(shape, setting, roofline, dtype, attention) for setting in settings),
    )


def _measurement(shape: Shape, setting: Setting, roofline: Roofline, dtype: str, attention: str) -> Measurement:
    link = cluster_of(roofline.network, 1)[0].within

    def counter() -> blocks.BlockCounter:
        return blocks.BlockCounter(shape, setting, roofline, link, dtype)

    layers = {layer.kind: blocks.layer(counter(), layer, attention) for layer in dict.fromkeys(shape.layers)}
    return Measurement(
        setting=setting,
        tokens=setting.micro_batch * setting.sequence_length,
        kinds={"embedding": blocks.embedding(counter()), **layers, "head": blocks.head(counter())},
    )
