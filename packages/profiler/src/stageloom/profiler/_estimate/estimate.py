"""A profile for hardware that is not at hand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, product
from typing import Any

from stageloom.core import UsageError
from stageloom.core._internal import PathLike, choose
from stageloom.profiler._estimate import blocks
from stageloom.profiler._estimate.counter import BlockCounter
from stageloom.profiler._estimate.devices import DEVICES, Device, read_device
from stageloom.profiler._estimate.recipe import PAIRS, STACKS, WIDTHS, Recipe
from stageloom.profiler._estimate.roofline import FITTED, Efficiency, Roofline
from stageloom.profiler._estimate.shape import CHECKED_TYPES, Shape, read_shape
from stageloom.profiler._network import cluster_of
from stageloom.profiler._profile import UNFITTED, Assumptions, Division, Measurement, Profile, Run, Setting, Tie
from stageloom.profiler._values import check_count

_MAX_SETTINGS = 4096
#: Unless sizes are given. A row is split only in the smallest microbatch, and into parts that keep a device busy.
_MOST_EXPERT, _CONTEXT_SIZES, FEWEST_TOKENS = 64, (2, 4, 8, 16, 32, 64), 2048
_UNCHECKED = "The estimate does not know this model type, and takes its layers to be like Llama's. Check the weights."
_NO_STACK = "The time is Megatron-LM's, and the range allows for other software. Profile with --stack to narrow it."
#: A real step's time over the estimate's, for nine in ten or more of the runs in estimate_fit.py's fit: with their
#: software named, and without.
_NAMED, _UNNAMED = (0.93, 1.17), (0.9, 1.5)
_FITTED_DEVICES = (DEVICES["a100"].name, DEVICES["h100"].name)
_LINKS = ("within_node_bandwidth", "between_nodes_bandwidth")


def estimate_profile(
    config: Any,
    device: Device | PathLike | Sequence[Device | PathLike],
    sequence_lengths: int | Sequence[int],
    *,
    micro_batches: Iterable[int] = (1, 2, 4, 8),
    expert: Iterable[int] | None = None,
    context: Iterable[int] | None = None,
    dtype: str = "bf16",
    attention: str | None = None,
    stack: str | None = None,
    lora_rank: int = 0,
    lora_targets: Iterable[str] = (),
    lora_dropout: float = 0,
    quantize: str | None = None,
    objective: str = "pretrain",
    live_reference: bool = False,
    shared_prompt: float = 0,
    optimizer: str = "adamw",
    name: str = "",
    size: str = "",
) -> Profile:
    """Work out a decoder's profile from its transformers config, or the dict in its config.json, and a device sheet.

    A list of devices has one for each rank. `stack` names the software: by default `megatron`, or for LoRA or pairs,
    `stageloom`. `shared_prompt` is the share of a pair's length that is computed once. `expert` and `context` replace
    the usual sizes of those axes.
    """
    given = device if isinstance(device, Sequence) and not isinstance(device, str) else [device]
    if not (sheets := [each if isinstance(each, Device) else read_device(each) for each in given]):
        raise UsageError("The list of devices is empty.")
    lengths = [sequence_lengths] if isinstance(sequence_lengths, int) else sequence_lengths
    is_named = bool(stack or lora_rank or objective in PAIRS)
    stack = choose("stack", stack or ("stageloom" if is_named else "megatron"), list(STACKS))
    recipe = Recipe(
        stack=stack,
        dtype=dtype,
        attention=attention or STACKS[stack].attention,
        lora_rank=lora_rank,
        lora_targets=(lora_targets,) if isinstance(lora_targets, str) else tuple(lora_targets),
        lora_dropout=lora_dropout,
        quantize=quantize,
        objective=objective,
        live_reference=live_reference,
        shared_prompt=shared_prompt,
        optimizer=optimizer,
    )
    shape, sizes = read_shape(config), list(product(lengths, micro_batches))
    # The slowest link and the smallest node hold for all.
    least = {field: min(getattr(each, field) for each in sheets) for field in (*_LINKS, "devices_per_node")}
    axes = {"expert": None if expert is None else list(expert), "context": None if context is None else list(context)}
    profiles = {
        each: estimate(shape, replace(each, **least), sizes, recipe, FITTED, **axes) for each in dict.fromkeys(sheets)
    }
    profile = _mixed([profiles[each] for each in sheets])
    is_fitted = profile.about["hardware"] in _FITTED_DEVICES and stack != "stageloom" and not recipe.tuning
    is_fitted &= shape.name in CHECKED_TYPES and not any(layer.experts for layer in shape.layers)
    lows, highs = zip(_NAMED if is_fitted else UNFITTED, _NAMED if is_named else _UNNAMED, strict=True)
    assumed = Assumptions(
        low=min(lows), high=max(highs), contention=FITTED.contention, regathers=recipe.software.regathers
    )
    note = f"A step's range is for the {stack} stack, well tuned." if is_named else _NO_STACK
    return replace(profile, name=name or shape.name, size=size, assumptions=assumed, notes=(*profile.notes, note))


def _mixed(profiles: Sequence[Profile]) -> Profile:
    """The first device's times. Each has one speed, from the whole model's time at every size."""
    if all(each is profiles[0] for each in profiles):
        return profiles[0]

    def seconds(profile: Profile) -> float:
        whole = (each for each in profile.measurements if each.setting.division == Division())
        return sum(each.kinds[run.kind].work * run.length for each in whole for run in profile.blocks)

    first, memories = profiles[0], tuple(each.device_memory for each in profiles)
    runs = [(name, len(list(run))) for name, run in groupby(each.about["hardware"] for each in profiles)]
    return replace(
        first,
        about={**first.about, "hardware": " + ".join(f"{n} x {name}" if n > 1 else name for name, n in runs)},
        device_memory=min(memories),
        memories=memories,
        speeds=tuple(seconds(first) / seconds(each) for each in profiles),
    )


def tensor_sizes(config: Any) -> tuple[int, ...]:
    """The tensor-parallel sizes that a transformers config allows, for `profile_blocks`."""
    return read_shape(config).tensor_sizes


def estimate(
    shape: Shape,
    device: Device,
    sizes: Iterable[tuple[int, int]],
    recipe: Recipe,
    efficiency: Efficiency,
    expert: Sequence[int] | None = (1,),
    context: Sequence[int] | None = (1,),
) -> Profile:
    if recipe.dtype not in device.dtypes:
        raise UsageError(f"The sheet of {device.name} has no {recipe.dtype}. Use {' or '.join(device.dtypes)}.")
    roofline = Roofline(device, efficiency, WIDTHS[recipe.dtype])
    pairs, experts = list(dict.fromkeys(sizes)), shape.experts * any(layer.experts for layer in shape.layers)
    if most := next((n for n in expert or () if check_count("An expert size", n) > max(1, experts)), None):
        raise UsageError(f"The model has {experts} experts in a layer, too few for {most} expert ranks.")
    expert = [n for n in range(1, min(experts, _MOST_EXPERT) + 1) if not experts % n] if expert is None else expert
    fewest = min((rows for _, rows in pairs), default=1)
    settings = [
        Setting(sequence_length=length, micro_batch=rows, tensor=ways, sequence_parallel=parallel, expert=e, context=c)
        for length, rows in pairs
        for c in sorted({1, *(_context_sizes(length, recipe) * (rows == fewest) if context is None else context)})
        for e in sorted({1, *expert})
        for ways in shape.tensor_sizes
        for parallel in (False, True)
        if not device.devices_per_node % ways
        and (not parallel or (ways > 1 and (recipe.is_ours or not length % (ways * c))))
        and (not recipe.is_ours or c <= shape.heads // ways)
    ]
    if not 0 < len(settings) <= _MAX_SETTINGS:
        raise UsageError(
            f"An estimate needs from 1 to {_MAX_SETTINGS:,} settings, and these sizes give {len(settings)}."
        )
    table, kinds = shape.vocabulary * shape.hidden, ["embedding", *(layer.kind for layer in shape.layers), "head"]
    tie = Tie(kinds=("embedding", "head"), weights=table * roofline.width, gradients=table * 4 * (not recipe.lora_rank))
    about = {"hardware": device.name, "dtype": recipe.dtype, "attention": recipe.attention, "stack": recipe.stack}
    about |= {"experts": str(experts)} if experts else {}
    about |= {"key heads with sinks": str(shape.key_heads), "expert biases": "yes"} if shape.name == "gpt_oss" else {}
    about |= {} if recipe.optimizer == "adamw" else {"optimizer": recipe.optimizer}
    return Profile(
        source="estimated",
        about=about | ({"tuning": recipe.tuning} if recipe.tuning else {}),
        notes=() if shape.name in CHECKED_TYPES else (_UNCHECKED,),
        device_memory=device.memory,
        blocks=tuple(Run(kind, len(list(run))) for kind, run in groupby(kinds)),
        ties=(tie,) * (shape.tied and recipe.objective != "orm"),
        tensor_sizes=shape.tensor_sizes,
        network=roofline.network,
        measurements=tuple(_measurement(shape, setting, roofline, recipe) for setting in settings),
    )


def _context_sizes(length: int, recipe: Recipe) -> list[int]:
    """Megatron splits a row only under Transformer Engine's fused attention."""
    sizes = [] if recipe.attention in ("explicit", "selective") else _CONTEXT_SIZES
    return [size for size in sizes if not length % (2 * size) and length >= FEWEST_TOKENS * size]


def _measurement(shape: Shape, setting: Setting, roofline: Roofline, recipe: Recipe) -> Measurement:
    link = cluster_of(roofline.network, 1)[0].within

    def counter() -> BlockCounter:
        return BlockCounter(shape, setting, roofline, link, recipe)

    layers = {layer.kind: blocks.layer(counter(), layer) for layer in dict.fromkeys(shape.layers)}
    return Measurement(
        setting=setting,
        tokens=round(counter().tokens * setting.context),
        kinds={"embedding": blocks.embedding(counter()), **layers, "head": blocks.head(counter())},
    )
