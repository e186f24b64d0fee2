"""LoRA adapters, from peft."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.families import Family
from stageloom.trainer._model.model import ModelSpec


def lora_targets(model: nn.Module, family: Family, wanted: Sequence[str]) -> list[str]:
    """The paths of the linear layers that end in one of `wanted`, or of all of them."""
    layers = f"{family.body}.{family.layers}"
    modules = model.get_submodule(layers).named_modules(prefix=layers)
    paths = [path for path, module in modules if isinstance(module, nn.Linear | Conv1D)]
    if family.experts:  # peft takes the names in a dense layer's MLP to mean the experts of the other layers.
        paths = [path for path in paths if ".self_attn." in path]
    return choose_targets(paths, wanted)


def choose_targets(paths: list[str], wanted: Sequence[str]) -> list[str]:
    chosen = {name: [path for path in paths if f".{path}".endswith(f".{name}")] for name in wanted}
    for name in (name for name, found in chosen.items() if not found):
        known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in paths))
        raise UsageError(
            f"model.lora_targets has {name!r}, which is not a linear layer that can be adapted. Choose from {known}."
        )
    return [path for path in paths if not wanted or any(path in found for found in chosen.values())]


def adapt(model: Any, paths: list[str], config: ModelConfig) -> LoraConfig:
    """Freeze the model, but for a score head, and wrap these linear layers in place."""
    settings = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or 2 * config.lora_rank,  # type: ignore[arg-type, unused-ignore]
        lora_dropout=config.lora_dropout,
        target_modules=_shortest(paths, model),
        fan_in_fan_out=isinstance(model.get_submodule(paths[0]), Conv1D),
    )
    with torch.device("meta"):
        inject_adapter_in_model(settings, model)
    if (wrapped := [path for path, module in model.named_modules() if isinstance(module, LoraLayer)]) != paths:
        raise RuntimeError(f"peft adapted {sorted(set(wrapped) ^ set(paths))[0]} differently from what was asked")
    if hasattr(model, "score"):
        model.score.requires_grad_(True)
    return settings


def lora_record(spec: ModelSpec, lora: LoraConfig) -> dict[str, Any]:
    """What exporting needs: the adapters' settings, and how to find and recognise their base model."""
    config = spec.config
    folder, name = str(spec.checkpoint.folder) if spec.checkpoint else "", config.name or ""
    base = {"name": folder if user_path(name).is_dir() else name, "folder": folder, "fingerprint": spec.fingerprint()}
    base |= {"revision": config.revision} if config.revision else {}
    settings = {key: getattr(lora, key) for key in ("r", "lora_alpha", "lora_dropout", "fan_in_fan_out")}
    settings["target_modules"] = sorted(lora.target_modules or ())
    return {"base": base, "lora": settings, "lora_tokens": config.lora_tokens or []}


def _shortest(paths: list[str], model: nn.Module) -> list[str]:
    """Bare names such as q_proj where they mean the same, since servers read only those from an exported config."""
    names = {path.rpartition(".")[2] for path in paths}
    matched = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in names]
    return sorted(names) if matched == paths else paths
