"""From a run's saved weights to a folder that transformers or peft loads."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._export.adapters import initial_weights, merged, open_base, write_adapters
from stageloom.trainer._export.folding import SCALING, Folding
from stageloom.trainer._export.rounding import choose_dtype
from stageloom.trainer._export.saved import MANIFEST, SavedWeights
from stageloom.trainer._export.settings import padding, write_config, write_generation_config
from stageloom.trainer._export.shards import write_shards
from stageloom.trainer._model.families import FAMILIES
from stageloom.trainer._model.keys import SCORE, Part, find_parts, published_parts
from stageloom.trainer._model.model import ADDED
from stageloom.trainer._model.pretrained import checked_model
from stageloom.trainer._model.weights import DTYPES, WeightFiles
from stageloom.trainer._run.folder import write_json


@dataclass(frozen=True)
class ExportOptions:
    """The options of `stageloom export`."""

    adapters_apart: bool = False
    #: None is the narrowest that keeps the update.
    dtype: torch.dtype | None = None
    base: str | None = None
    shard_bytes: int = 5 * 10**9
    #: None is the newest that is whole.
    step: int | None = None


def write_transformer(saved: SavedWeights, folder: Path, out: Path, options: ExportOptions) -> tuple[str, str]:
    """Why it has its dtype, and the code that loads it."""
    scores, folding = saved.manifest["head"] == "score", Folding(saved)
    kind = "SequenceClassification" if scores else "CausalLM"
    settings = saved.manifest["config"] | folding.settings
    model = checked_model(settings, saved.manifest["head"], str(saved.tensors.folder))
    if options.adapters_apart:
        write_adapters(saved, folder, options.dtype, options.base)
        why, code = "the master weights, unrounded", f"model = peft.AutoPeftModelFor{kind}.from_pretrained({str(out)!r}"
        if scores:
            code += f", num_labels=1, pad_token_id={padding(saved, model.config)})"
        else:
            code += f")\n  stopping = transformers.GenerationConfig.from_pretrained({str(out)!r})"
            code += "  # Pass it to generate as generation_config."
    else:
        why = _write_model(model, saved, folding, folder, options)
        code = f"transformers.AutoModelFor{kind}.from_pretrained({str(out)!r})"
    if not scores:
        write_generation_config(saved, model.config, folder)
    elif padding(saved, model.config) is None:
        code += "\n  # Score one text at a time. Padding with the end token would move where the score is read."
    return why, code


def write_own(saved: SavedWeights, folder: Path, out: Path, options: ExportOptions) -> tuple[str, str]:
    folding, why = Folding(saved), "the master weights, unrounded"
    write_shards(folder, _state_dict(saved, folding, options.dtype), 1 << 62)
    code = f"safetensors.torch.load_file({str(out / 'model.safetensors')!r})"
    if folding.unfolded is None:
        return why, code
    write_json(folder / SCALING, folding.unfolded)
    scaling = f"stageloom.mup.Scaling.from_dict(json.load(open({str(out / SCALING)!r})))"
    return why, f"{code}\n  {scaling}.apply(model, rescale=False)  # Its muP multipliers cannot be folded in."


def _write_model(model: Any, saved: SavedWeights, folding: Folding, folder: Path, options: ExportOptions) -> str:
    family, has_adapters = FAMILIES[model.config.model_type], "lora" in saved.manifest
    _check_all_used(model, saved)
    base = open_base(saved, options.base) if has_adapters else None if options.dtype else initial_weights(saved)
    in_base = find_parts(model, family, base) if base else {}

    def initial(parameter: Tensor) -> Tensor | None:
        return _assemble(parameter, in_base[parameter], base) if base and parameter in in_base else None

    def trained(name: str, parameter: Tensor) -> Tensor:
        """Only the model's own parameters are asked for, so not those of multi-token prediction."""
        if (stored := folding.stored_as(name)) in saved.tensors.entries:
            tensor = folding.fold(name, saved.tensors.read(stored))
        elif has_adapters and name != SCORE and (frozen := initial(parameter)) is not None:
            tensor = merged(name, frozen, saved)
        else:
            raise UsageError(f"the weights in {saved.tensors.folder} lack {name}")
        if tensor.shape != parameter.shape:
            raise UsageError(f"{name} in {saved.tensors.folder} does not have the shape that {MANIFEST} calls for")
        return tensor

    def beside_initial() -> Iterator[tuple[Tensor, Tensor]]:
        for name, parameter in model.named_parameters():
            if (values := initial(parameter)) is not None:
                yield trained(name, parameter), values

    def published(dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in model.named_parameters():
            tensor = cast(name, trained(name, parameter), dtype)
            for key, index in published_parts(name, tuple(tensor.shape), family):
                yield key, tensor[index].clone() if index else tensor.contiguous()

    dtype, why = options.dtype, ""
    if dtype is None:
        dtype, why = choose_dtype(saved, beside_initial if base else None, is_folded=bool(folding.folds))
    write_shards(folder, published(dtype), options.shard_bytes)
    write_config(saved, model, folding.settings, dtype, folder)
    return why


def _check_all_used(model: nn.Module, saved: SavedWeights) -> None:
    """Or a damaged manifest could leave out a layer, a head or the adapters."""
    own = dict(model.named_parameters())
    for name in saved.tensors.entries:
        adapted = "lora" in saved.manifest and f"{name.partition('.lora_')[0]}.weight" in own
        if name.startswith(f"{ADDED}."):
            raise UsageError(
                f"the run's objective added blocks, which a transformers model has no place for, so its export would "
                f"compute something else. All the weights are in {saved.tensors.folder}."
            )
        if name not in own and not adapted and not name.startswith("mtp."):
            raise UsageError(f"the weights in {saved.tensors.folder} have {name}, for which {MANIFEST} has no place")


def _assemble(parameter: Tensor, parts: list[Part], base: WeightFiles) -> Tensor:
    tensor = torch.empty(parameter.shape, dtype=DTYPES[base.entries[parts[0].key].dtype])
    for key, index in parts:
        tensor[index] = base.read(key)
    return tensor


def _state_dict(saved: SavedWeights, folding: Folding, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """For `load_state_dict`, which wants a tied weight under each of its names."""
    for alias, name in ({name: name for name in saved.tensors.entries} | saved.manifest["ties"]).items():
        if name not in saved.tensors.entries:
            raise UsageError(f"the weights in {saved.tensors.folder} lack {name}")
        tensor = folding.fold(name, saved.tensors.read(name))
        yield alias, cast(name, tensor, dtype) if dtype and tensor.is_floating_point() else tensor


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = tensor.to(dtype)
    if narrow is not tensor and dtype is torch.float16 and (narrow.isinf() != tensor.isinf()).any():
        raise UsageError(f"{name} has values beyond fp16's range; use --dtype bf16 or fp32")
    return narrow
