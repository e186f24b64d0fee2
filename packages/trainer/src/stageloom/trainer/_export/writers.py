"""From a run's saved weights to a folder that transformers or peft loads."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.best import StepChoice
from stageloom.trainer._export.adapters import (
    adapted_weight,
    frozen,
    initial_weights,
    loading_options,
    merged,
    open_base,
    unquantizable,
    write_adapters,
)
from stageloom.trainer._export.folding import SCALING, Folding
from stageloom.trainer._export.rounding import choose_dtype
from stageloom.trainer._export.saved import MANIFEST, SavedWeights, names_of
from stageloom.trainer._export.settings import padding, write_config, write_generation_config
from stageloom.trainer._export.shards import write_shards
from stageloom.trainer._hub import PROCESSOR_FILES
from stageloom.trainer._model.architecture import loaded_dtypes, towers, untied
from stageloom.trainer._model.keys import SCORE, StoredModel, published
from stageloom.trainer._model.model import ADDED
from stageloom.trainer._model.pretrained import checked_model
from stageloom.trainer._model.weights import WeightFiles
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
    step: StepChoice = None


def write_transformer(saved: SavedWeights, folder: Path, out: Path, options: ExportOptions) -> tuple[str, str]:
    """Why it has its dtype, and the code that loads it."""
    scores, folding = saved.manifest["head"] == "score", Folding(saved)
    kind = "SequenceClassification" if scores else "CausalLM"
    settings = untied(saved.manifest["config"]) if folding.unties else saved.manifest["config"]
    model = checked_model(settings, saved.manifest["head"], str(saved.tensors.folder))
    is_multimodal = model.config.get_text_config() is not model.config
    if options.adapters_apart:
        write_adapters(saved, model, folder, options.dtype, options.base)
        why, code = "the master weights, unrounded", f"model = peft.AutoPeftModelFor{kind}.from_pretrained({str(out)!r}"
        if overrides := saved.manifest.get("overrides"):  # An adapter has no config.json to hold them.
            code += f", **{overrides!r}"
        code += loading_options(saved, model)
        if scores and is_multimodal:
            code += f", num_labels=1)\n  model.config.get_text_config().pad_token_id = {padding(saved, model.config)}"
        elif scores:
            code += f", num_labels=1, pad_token_id={padding(saved, model.config)})"
        else:
            code += f")\n  stopping = transformers.GenerationConfig.from_pretrained({str(out)!r})"
            code += "  # Pass it to generate as generation_config."
        if name := unquantizable(saved, model):
            code += f"\n  # transformers does not quantize {name}. Only a merged export has the run's own base."
    else:
        why = _write_model(model, settings, saved, folder, options)
        kind = "ImageTextToText" if is_multimodal and not scores else kind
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


def _write_model(
    model: Any, settings: dict[str, Any], saved: SavedWeights, folder: Path, options: ExportOptions
) -> str:
    folding, has_adapters = Folding(saved), "lora" in saved.manifest
    untrained = set(model.state_dict()) if saved.manifest.get("frozen_language_model") else towers(model)
    apart = {name for name in untrained.intersection(model.state_dict()) if name not in saved.tensors.entries}
    _check_all_used(model, saved)
    files = _source(saved, options, needed=bool(apart))
    base, wanted = StoredModel(model, files) if files else None, model.state_dict()

    def trained(name: str) -> Tensor:
        """Only the model's own tensors are asked for, so not those of multi-token prediction."""
        if (stored := folding.stored_as(name)) in saved.tensors.entries:
            tensor = folding.fold(name, saved.tensors.read(stored))
        elif base and name in base and name != SCORE and (has_adapters or name in apart):
            tensor = merged(name, base.read(name), saved) if has_adapters else base.read(name)
        else:
            raise UsageError(f"the weights in {saved.tensors.folder} lack {name}")
        if tensor.shape != wanted[name].shape:
            raise UsageError(f"{name} in {saved.tensors.folder} does not have the shape that {MANIFEST} calls for")
        return tensor

    def beside_initial() -> Iterator[tuple[Tensor, Tensor]]:
        for name, _ in model.named_parameters():
            if base and name in base and (name not in apart or has_adapters):
                yield trained(name), frozen(name, base.read(name), saved)

    dtype, why = options.dtype, ""
    if dtype is None:
        dtype, why = choose_dtype(saved, beside_initial if base else None, is_folded=bool(folding.folds))
    dtypes = loaded_dtypes(model, dtype)
    tensors = published(model, lambda name: cast(name, trained(name), dtypes[name]), base)
    write_shards(folder, tensors, options.shard_bytes)
    write_config(saved, model, settings, dtype, folder)
    for file in PROCESSOR_FILES if apart else ():  # A run on images has saved its own with its tokenizer.
        if files and (files.folder / file).is_file() and not (folder / file).exists():
            shutil.copyfile(files.folder / file, folder / file)
    return why


def _source(saved: SavedWeights, options: ExportOptions, *, needed: bool) -> WeightFiles | None:
    """The weights that the run began from. Adapters need them, and so do towers, which no rank held."""
    if "lora" in saved.manifest:
        return open_base(saved, options.base)
    if not needed:
        return initial_weights(saved)
    match saved.manifest.get("initial"):
        case {"name": str(), "folder": str(folder), "fingerprint": str()} as initial:
            try:
                return open_base(replace(saved, manifest=saved.manifest | {"base": initial}), options.base)
            except UsageError:
                raise UsageError(
                    f"the model's towers are copied from the weights that the run began from, and those are not in "
                    f"{options.base or folder}. Name a copy of them with --base."
                ) from None
    raise UsageError(f"{MANIFEST} in {saved.tensors.folder} is damaged: it does not say where the model's towers are")


def _check_all_used(model: nn.Module, saved: SavedWeights) -> None:
    """Or a damaged manifest could leave out a layer, a head or the adapters."""
    own = {names[0] for names in names_of(model).values()}
    for name in saved.tensors.entries:
        adapted = "lora" in saved.manifest and adapted_weight(name) in own
        if name.startswith(f"{ADDED}."):
            raise UsageError(
                f"the run's objective added blocks, which a transformers model has no place for, so its export would "
                f"compute something else. All the weights are in {saved.tensors.folder}."
            )
        if name not in own and not adapted and not name.startswith("mtp."):
            raise UsageError(f"the weights in {saved.tensors.folder} have {name}, for which {MANIFEST} has no place")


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
