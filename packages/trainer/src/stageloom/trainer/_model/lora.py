"""LoRA adapters: peft's around modules, and ours, in peft's layout, on parameters such as the experts'."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._model.computed import compute_weight
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.fused_lora import fuse_adapters
from stageloom.trainer._model.lora_targets import ending_in
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.peft_adapter import PeftAdapter, rank_and_scale
from stageloom.trainer._model.peft_private import without_bitsandbytes


def choose_targets(paths: list[str], wanted: Sequence[str]) -> list[str]:
    for name in (name for name in wanted if not ending_in(paths, name)):
        known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in paths))
        raise UsageError(
            f"model.lora_targets has {name!r}, which is not a linear layer that can be adapted. Choose from {known}."
        )
    return [path for path in paths if not wanted or any(ending_in([path], name) for name in wanted)]


def adapt(model: Any, paths: list[str], config: ModelConfig, adapter: PeftAdapter | None = None) -> dict[str, Any]:
    """Freeze the model, but for a score head, and wrap these modules in place. Gives peft's settings for that."""
    settings: dict[str, Any] = {
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha or 2 * config.lora_rank,
        "lora_dropout": config.lora_dropout,
        "fan_in_fan_out": any(isinstance(model.get_submodule(path), Conv1D) for path in paths),
        "target_modules": _shortest(paths, model),
    }
    others: dict[str, Any] = {"use_rslora": config.lora_rslora, "use_dora": config.lora_dora}
    others |= {key: adapter.settings.get(key) for key in ("rank_pattern", "alpha_pattern")} if adapter else {}
    settings |= {key: value for key, value in others.items() if value}
    model.requires_grad_(False)
    if paths:
        with torch.device("meta"), warnings.catch_warnings(), without_bitsandbytes():
            # It corrects fan_in_fan_out for each module, and tied weights are parted before this.
            warnings.filterwarnings("ignore", "fan_in_fan_out|.*tie_word_embeddings")
            inject_adapter_in_model(LoraConfig(**settings), model)
    if wrong := {path for path, module in model.named_modules() if isinstance(module, LoraLayer)} ^ set(paths):
        raise RuntimeError(f"peft adapted {min(wrong)} differently from what was asked")
    if getattr(model, "stageloom_fuses", False):
        fuse_adapters(model)
    if hasattr(model, "score"):
        model.score.requires_grad_(True)
    return settings


def adapt_parameter(model: nn.Module, name: str, like: Tensor, settings: Mapping[str, Any]) -> None:
    """peft's own wrapper renames the module, and keeps the adapted weight for the backward."""
    path, _, own = name.rpartition(".")
    module: Any = model.get_submodule(path)
    transposed, (rank, scale) = is_transposed(module, like), rank_and_scale(settings, name)
    outputs, inputs = like.shape[-2:][:: -1 if transposed else 1]
    ranks = rank * like.shape[:-2].numel()
    for half, shape in (("lora_A", (ranks, inputs)), ("lora_B", (outputs, ranks))):
        if not hasattr(module, half):
            module.add_module(half, nn.ParameterDict())
        getattr(module, half)[own] = nn.Parameter(like.new_empty(shape))
    compute_weight(module, own, _AddAdapter(own, rank, scale, transposed))


def is_transposed(module: nn.Module, weight: Tensor) -> bool:
    """Whether peft takes its matrices to be inputs by outputs."""
    return isinstance(module, Conv1D | nn.Embedding) or (weight.dim() == 3 and getattr(module, "is_transposed", False))


def with_adapter(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    """Of one matrix, or of one for each expert. In `down` each expert's ranks are together, and in `up` each rank's."""
    matrices = weight if weight.dim() == 3 else weight[None]
    down, up = down.unflatten(0, (len(matrices), -1)), up.unflatten(1, (-1, len(matrices))).permute(2, 0, 1)
    first, second = (down.mT, up.mT) if transposed else (up, down)
    return torch.baddbmm(matrices, first.to(weight.dtype), second.to(weight.dtype), alpha=scale).view(weight.shape)


@dataclass(frozen=True)
class _AddAdapter:
    """The step that computes an adapted parameter."""

    name: str
    rank: int
    scale: float
    transposed: bool

    def __call__(self, module: Any, weight: Tensor) -> Tensor:
        down, up = module.lora_A[self.name], module.lora_B[self.name]
        if (own := getattr(module, "own_experts", None)) is not None:  # Every expert rank has all the adapters.
            down = down[own.start * self.rank : own.stop * self.rank]
            up = up.unflatten(1, (self.rank, -1))[..., own.start : own.stop].flatten(1)
        return with_adapter(weight, down, up, self.scale, self.transposed)


def lora_record(spec: ModelSpec, settings: dict[str, Any]) -> dict[str, Any]:
    """What exporting needs: the adapters' settings, and how to find and recognise their base model."""
    config = spec.config
    folder, name = str(spec.checkpoint.folder) if spec.checkpoint else "", config.name or ""
    base = {"name": folder if user_path(name).is_dir() else name, "folder": folder, "fingerprint": spec.fingerprint()}
    base |= {"revision": config.revision} if config.revision else {}
    return {"base": base, "lora": settings, "lora_tokens": config.lora_tokens or []}


def _shortest(paths: list[str], model: nn.Module) -> list[str]:
    """Bare names such as q_proj where they mean the same, since servers read only those from an exported config."""
    names = {path.rpartition(".")[2] for path in paths}
    matched = {path for path, _ in model.named_modules() if path.rpartition(".")[2] in names}
    # In a mixture, peft takes the bare names of a dense MLP's layers to mean the experts too.
    mixtures = {path.split(".")[-2] for path, _ in model.named_modules() if path.endswith(".experts")}
    is_clear = matched == set(paths) and not any(mixtures.intersection(path.split(".")) for path in paths)
    return sorted(names if is_clear else paths)
