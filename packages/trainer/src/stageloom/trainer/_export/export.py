"""From a run's saved weights to a folder that transformers or peft loads."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._export.adapters import merged, open_base, write_adapters
from stageloom.trainer._export.folding import SCALING, Folding
from stageloom.trainer._export.saved import MANIFEST, TOKENIZER, Saved
from stageloom.trainer._export.shards import write_shards
from stageloom.trainer._model.checkpoint import Checkpoint
from stageloom.trainer._model.families import FAMILIES
from stageloom.trainer._model.keys import SCORE, Part, find_parts, published_parts
from stageloom.trainer._model.pretrained import checked_model

_STORED = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class Options:
    adapters_apart: bool = False
    #: None keeps every value as it was trained.
    dtype: torch.dtype | None = None
    base: str | None = None
    shard_bytes: int = 5 * 10**9


def export(run: Path, out: Path, options: Options) -> str:
    """Write the folder, whole or not at all, and return the code that loads it."""
    saved = Saved.read(run)
    if "lora" not in saved.manifest and (options.adapters_apart or options.base):
        raise UsageError(f"{run} was not trained with LoRA, so --lora apart and --base do not apply")
    scores = saved.manifest["head"] == "score"
    kind = "SequenceClassification" if scores else "CausalLM"
    with _building(out) as folder:
        shutil.copytree(saved.tensors.folder / TOKENIZER, folder, dirs_exist_ok=True)
        if "hiddens" in saved.manifest:
            from stageloom.trainer._hiddens.stored import export_latent_model  # It imports T5.

            export_latent_model(saved, folder, options)
            return f"stageloom.trainer.latents.LatentModel({str(out)!r})"
        if "function" in saved.manifest:
            return _write_own(saved, folder, out, options.dtype)
        model = checked_model(saved.manifest["config"] | Folding(saved).settings, saved.manifest["head"], str(run))
        if options.adapters_apart:
            write_adapters(saved, folder, options.dtype, options.base)
            code = f"peft.AutoPeftModelFor{kind}.from_pretrained({str(out)!r}"
            code += f", num_labels=1, pad_token_id={_padding(saved, model.config)})" if scores else ")"
        else:
            _write_model(model, saved, folder, options)
            code = f"transformers.AutoModelFor{kind}.from_pretrained({str(out)!r})"
        if scores and _padding(saved, model.config) is None:
            code += "\n  # Score one text at a time. Padding with the end token would move where the score is read."
        return code


def _write_own(saved: Saved, folder: Path, out: Path, dtype: torch.dtype | None) -> str:
    folding = Folding(saved)
    write_shards(folder, _state_dict(saved, folding, dtype), 1 << 62)
    code = f"safetensors.torch.load_file({str(out / 'model.safetensors')!r})"
    if folding.unfolded is None:
        return code
    (folder / SCALING).write_text(json.dumps(folding.unfolded, indent=2) + "\n")
    scaling = f"stageloom.mup.Scaling.from_dict(json.load(open({str(out / SCALING)!r})))"
    return f"{code}\n  {scaling}.apply(model, rescale=False)  # Its muP multipliers cannot be folded in."


def _write_model(model: Any, saved: Saved, folder: Path, options: Options) -> None:
    manifest, folding = saved.manifest, Folding(saved)
    base = open_base(saved, options.base) if "lora" in manifest else None
    dtype = options.dtype or _holding_all(saved, is_changed=bool(base or folding.folds))
    write_shards(folder, _published(model, saved, base, folding, dtype), options.shard_bytes)
    config, ends = model.config, manifest["end_token_ids"]
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.eos_token_id = ends[0] if config.eos_token_id is None else config.eos_token_id
    if manifest["head"] == "score":
        config.pad_token_id = _padding(saved, config)
    else:
        (folder / "generation_config.json").write_text(json.dumps(_generation(saved, config), indent=2) + "\n")
    config.save_pretrained(folder)


def _padding(saved: Saved, config: Any) -> int | None:
    """transformers reads a score before the padding, so a token that ended the examples will not do."""
    options = (saved.manifest["pad_token_id"], config.pad_token_id)
    return next((each for each in options if each not in (None, *saved.manifest["end_token_ids"])), None)


def _generation(saved: Saved, config: Any) -> dict[str, Any]:
    """The base model's settings. The run's tokenizer or chat template may end an answer with another token."""
    settings = saved.manifest.get("generation_config")
    if not isinstance(settings, dict):
        settings = {key: getattr(config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    known = settings.get("eos_token_id")
    ends = known if isinstance(known, list) else [known] * (known is not None)
    new = [each for each in saved.manifest["end_token_ids"] if each not in ends]
    return {**settings, "eos_token_id": [*ends, *new]} if new else settings


def _holding_all(saved: Saved, *, is_changed: bool) -> torch.dtype:
    """from_pretrained loads one dtype. In 16 bits, what an adapter or a multiplier has changed would be rounded."""
    dtypes = {_STORED.get(entry.dtype, torch.float32) for entry in saved.tensors.entries.values()}
    return dtypes.pop() if len(dtypes) == 1 and not is_changed else torch.float32


def _published(
    model: Any, saved: Saved, base: Checkpoint | None, folding: Folding, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Only the model's own parameters, so without those of multi-token prediction."""
    family = FAMILIES[model.config.model_type]
    in_base = find_parts(model, family, base) if base else {}
    _check_all_used(model, saved)
    for name, parameter in model.named_parameters():
        if (stored := folding.stored_as(name)) in saved.tensors.entries:
            tensor = folding.fold(name, saved.tensors.read(stored))
        elif base and name != SCORE:
            tensor = merged(name, _assemble(parameter, in_base[parameter], base), saved)
        else:
            raise UsageError(f"the weights in {saved.tensors.folder} lack {name}")
        if tensor.shape != parameter.shape:
            raise UsageError(f"{name} in {saved.tensors.folder} does not have the shape that {MANIFEST} calls for")
        tensor = _cast(name, tensor, dtype)
        for key, index in published_parts(name, tuple(tensor.shape), family):
            yield key, tensor[index].clone() if index else tensor.contiguous()


def _check_all_used(model: nn.Module, saved: Saved) -> None:
    """Or a damaged manifest could leave out a layer, a head or the adapters."""
    own = dict(model.named_parameters())
    for name in saved.tensors.entries:
        adapted = "lora" in saved.manifest and f"{name.partition('.lora_')[0]}.weight" in own
        if name not in own and not adapted and not name.startswith("mtp."):
            raise UsageError(f"the weights in {saved.tensors.folder} have {name}, for which {MANIFEST} has no place")


def _assemble(parameter: Tensor, parts: list[Part], base: Checkpoint) -> Tensor:
    tensor = torch.empty(parameter.shape, dtype=_STORED[base.entries[parts[0].key].dtype])
    for key, index in parts:
        tensor[index] = base.read(key)
    return tensor


def _state_dict(saved: Saved, folding: Folding, dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
    """For `load_state_dict`, which wants a tied weight under each of its names."""
    for alias, name in ({name: name for name in saved.tensors.entries} | saved.manifest["ties"]).items():
        if name not in saved.tensors.entries:
            raise UsageError(f"the weights in {saved.tensors.folder} lack {name}")
        tensor = folding.fold(name, saved.tensors.read(name))
        yield alias, _cast(name, tensor, dtype) if dtype and tensor.is_floating_point() else tensor


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype)
    if cast is not tensor and dtype is torch.float16 and (cast.isinf() != tensor.isinf()).any():
        raise UsageError(f"{name} has values beyond fp16's range; use --dtype bf16 or fp32")
    return cast


@contextmanager
def _building(out: Path) -> Iterator[Path]:
    target = out.resolve()
    partial = target.parent / f".{target.name}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if os.path.lexists(target) and (not target.is_dir() or any(target.iterdir())):
            raise UsageError(f"{out} already exists and is not an empty folder; remove it, or name another")
        # A folder that exists may be a mount point or the working folder, so it is filled and not replaced.
        partial = target / partial.name if target.exists() else partial
        partial.mkdir(parents=True)
        yield partial
        if partial.parent == target:
            for file in partial.iterdir():
                file.rename(target / file.name)
        else:
            partial.rename(target)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"the export to {out} failed: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
