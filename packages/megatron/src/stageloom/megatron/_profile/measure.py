"""The profile of a deep model, measured on one layer of each kind."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby, starmap
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stageloom.core import UsageError, get_backend
from stageloom.megatron._modules import is_a, wrappers_of
from stageloom.megatron._profile import blocks
from stageloom.megatron._profile.layers import Layers, layers_of
from stageloom.megatron._step.patching import patched
from stageloom.megatron._step.random import RandomState
from stageloom.profiler import Profile, Repeats, profile_blocks, write_profile
from stageloom.profiler._internal import Setting

_USUAL_SIZES = (1, 2, 4, 8)


def profile_model(build: Callable[..., nn.Module], config: Any, args: Namespace) -> Profile:
    """Measure the model that `config` describes, and write the profile to --prof-path. Every rank calls it.

    `build(config)` returns a whole GPTModel. It is given a copy of `config` with one layer of each kind and no
    pipeline. `args` has `seq_length` and the --prof-* flags. If it also has a `hybrid_layer_pattern`, then
    `build(config, pattern)` returns a HybridModel. Neither `config` nor `args` is changed.
    """
    length, context = getattr(args, "seq_length", None), config.context_parallel_size
    if not isinstance(length, int) or length < 1 or length % context:
        raise UsageError(f"args.seq_length must be a multiple of the context-parallel size {context}, not {length!r}")
    sizes, repeats, layers = _micro_batches(args), _repeats(args), layers_of(config, args)
    folder = Path(getattr(args, "prof_path", None) or "runs/profile")
    with RandomState(get_backend()).restored():
        model = _built(build, layers)
        parts = [blocks.Embedding(model), *starmap(blocks.Layer, enumerate(model.decoder.layers)), blocks.Head(model)]
        with patched(blocks.ProfiledLinears().changes([model])):
            measured = profile_blocks(
                parts,
                partial(blocks.sample, model),
                blocks.loss,
                micro_batches=sizes,
                sequence_lengths=length,
                repeats=repeats,
                path=folder / "measured_blocks.json",
                labels=["embedding", *layers.distinct, "head"],
                name=getattr(args, "prof_model_name", None) or "",
                size=getattr(args, "prof_model_size", None) or "",
                about=_facts(config) | ({"hybrid_layer_pattern": layers.whole_pattern} if layers.whole_pattern else {}),
            )
    profile = _deepened(measured, layers.kinds, config)
    if dist.get_rank() == 0:
        write_profile(folder / "profile.json", profile)
    return profile


def _micro_batches(args: Namespace) -> list[int]:
    """The limit is exclusive, as Tinker's is. With no list, it also extends the sweep past 8."""
    given = getattr(args, "prof_mbs_list", None) or ()
    listed = [size for item in given for size in (item if isinstance(item, list) else [item])]
    if (limit := getattr(args, "prof_mbs_limit", None)) is None:
        return listed or list(_USUAL_SIZES)
    if not (sizes := [size for size in listed or (2**power for power in range(21)) if size < limit]):
        raise UsageError(f"--prof-mbs-limit {limit} leaves no microbatch size, since only those below it are tried.")
    return sizes


def _repeats(args: Namespace) -> Repeats:
    counts = getattr(args, "prof_repeat_times", None)
    count = counts[0] if isinstance(counts, list) else counts
    return Repeats(warmup=getattr(args, "prof_warmup_times", None) or 0, count=count)


def _built(build: Callable[..., nn.Module], layers: Layers) -> Any:
    config = layers.config
    model: Any = wrappers_of(build(config, layers.pattern) if layers.pattern else build(config))[-1]
    classes = ("HybridModel", "MambaModel") if layers.pattern else ("GPTModel",)
    if not is_a(model, *classes) or not (model.pre_process and model.post_process):
        raise UsageError(
            "build must return a GPTModel, or a HybridModel if args has a hybrid_layer_pattern, with pre_process=True "
            "and post_process=True, on every rank"
        )
    if len(model.decoder.layers) != config.num_layers:
        raise UsageError(
            f"build was given a config of {config.num_layers} layers, and made {len(model.decoder.layers)}. "
            "Build the model, and its layer specs, from the config that is passed in, and from the pattern if one is."
        )
    if config.mtp_num_layers and not getattr(model, "mtp_process", False):
        raise UsageError("the config has mtp_num_layers, so build must give GPTModel its mtp_block_spec")
    model.to(get_backend().device).train()
    if config.bf16 or config.fp16:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float16 if config.fp16 else torch.bfloat16)
            parameter.grad_dtype = torch.float32  # as main_grad is
    return model


def _facts(config: Any) -> dict[str, str]:
    """A resumed profile must share these."""
    names = "tensor_model_parallel_size", "context_parallel_size", "expert_model_parallel_size", "sequence_parallel"
    return {
        "dtype": "fp16" if config.fp16 else "bf16" if config.bf16 else "fp32",
        "attention": "selective" if config.recompute_granularity == "selective" else "kept",
        "mtp_num_layers": str(config.mtp_num_layers or 0),
        **{name: str(getattr(config, name)) for name in names},
    }


def _deepened(measured: Profile, kinds: list[str], config: Any) -> Profile:
    """With the true number of layers, and the sharding that the blocks ran under."""

    def sharded(setting: Setting) -> Setting:
        return replace(
            setting,
            tensor=config.tensor_model_parallel_size,
            sequence_parallel=bool(config.sequence_parallel),
            expert=config.expert_model_parallel_size,
        )

    runs: Any = tuple((kind, len(list(run))) for kind, run in groupby(["embedding", *kinds, "head"]))
    return replace(
        measured,
        blocks=runs,
        tensor_sizes=(config.tensor_model_parallel_size,),
        measurements=tuple(replace(each, setting=sharded(each.setting)) for each in measured.measurements),
        out_of_memory=tuple(map(sharded, measured.out_of_memory)),
    )
