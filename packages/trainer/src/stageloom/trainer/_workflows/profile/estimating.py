"""`stageloom profile --device`: a profile from a model's sizes and a device sheet."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.profiler import Profile, estimate_profile
from stageloom.trainer._hub import locate, read_json
from stageloom.trainer._train import parts
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._workflows.profile.request import ProfileRequest
from stageloom.trainer._workflows.profile.runnable import MODEL_CONFIG


def estimate(
    source: Path,
    overrides: Sequence[str],
    sweep: ProfileRequest,
    *,
    device: str,
    lengths: list[int] | None,
    dtype: str | None,
    attention: str,
) -> Profile:
    """`source` is a run's config, or a transformers config.json or its folder."""
    name = ""
    if source.is_dir() or source.suffix.lower() == ".json":
        if overrides:
            raise UsageError(f"{overrides[0]} is a setting for a run's YAML file, and {source} is a model's config.")
        if lengths is None:
            raise UsageError("A model's config has no sequence length. Give one with --sequence-lengths 4096.")
        settings = read_json(source / "config.json" if source.is_dir() else source, "the model's config")
    else:
        config = load_config(source, [*overrides, "parallel.data=1", "parallel.tensor=1"])
        lengths, dtype = lengths or [config.data.length], dtype or config.precision.dtype
        settings, name = _settings(config, max(lengths)), config.model.name or ""
    profile = estimate_profile(
        settings,
        device,
        lengths,
        micro_batches=sweep.micro_batches,
        dtype="bf16" if dtype in (None, "auto") else dtype,
        attention=attention,
        name=sweep.name or name,
        size=sweep.size,
    )
    return replace(profile, about={**profile.about, MODEL_CONFIG: json.dumps(settings)})


def _settings(config: Config, length: int) -> dict[str, Any]:
    model, objective = config.model, config.objective
    for key, used in (
        ("model.function", model.function),
        ("model.lora_rank", model.lora_rank),
        ("a hiddens section", config.hiddens.enabled),
        ("objective.mtp_depth", objective.mtp_depth),
        (f"objective.kind={objective.kind}", objective.kind not in ("pretrain", "sft")),
    ):
        if used:
            raise UsageError(f"An estimate does not cover {key}. Leave it out, or measure without --device.")
    if model.name:
        return read_json(locate(model.name, ["config.json"], model.revision) / "config.json", "the model's config")
    spec = parts.describe_model(config, parts.build_objective(config), parts.load_tokenizer(config))
    return spec.settings | {"max_position_embeddings": length}
