"""A run's LoRA adapters, added to their base model's weights or written apart for peft."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._export.saved import MANIFEST, SavedWeights
from stageloom.trainer._export.shards import write_tensors
from stageloom.trainer._hub import PROCESSOR_FILES, locate
from stageloom.trainer._model.lora_plan import peft_key
from stageloom.trainer._model.lora_targets import is_within
from stageloom.trainer._model.model import ADDED
from stageloom.trainer._model.peft_adapter import PREFIX, WEIGHTS, rank_and_scale
from stageloom.trainer._model.pretrained import open_checkpoint
from stageloom.trainer._model.quantization import Form, check_installed
from stageloom.trainer._model.token_rows import ROWS
from stageloom.trainer._model.vocabulary import edited_again
from stageloom.trainer._model.weights import INDEX, WeightFiles, weight_files


def open_base(saved: SavedWeights, name: str | None) -> WeightFiles:
    """The weights that the adapters were trained on: where they were then, unless `name` says that they have moved."""
    base = saved.manifest["base"]
    name = name or (base["folder"] if os.path.isdir(base["folder"]) else base["name"])  # noqa: PTH112
    try:
        checkpoint = open_checkpoint(name, locate(name, ["config.json", INDEX, *PROCESSOR_FILES], base.get("revision")))
    except UsageError as error:
        cause = str(error).replace("model.name=", "")
        raise UsageError(f"merging needs the base model, which --base can name: {cause}") from None
    if checkpoint.fingerprint() != base["fingerprint"]:
        raise UsageError(
            f"the weights in {checkpoint.folder} are not those that the adapters were trained on. "
            "Name a copy of the original with --base, or export with --lora apart."
        )
    return edited_again(checkpoint, saved.manifest.get("edits"))


def frozen(name: str, weight: Tensor, saved: SavedWeights) -> Tensor:
    """A weight of the base as the run computed with it. Adapters correct for its rounding, so they belong on that."""
    record = saved.manifest.get("quantized")
    if not record or name not in record["weights"]:
        return weight
    check_installed("merging into a quantized base")
    form = Form(record["kind"], tuple(weight.shape), weight.dim() == 2 and _is_transposed(name, saved))
    return form.unpack(form.pack(weight), torch.float32)


def merged(name: str, weight: Tensor, saved: SavedWeights) -> Tensor:
    """From the base's `weight`. In at least fp32, if an adapter applies."""
    lora, (path, _, own), tensors = saved.manifest["lora"], name.rpartition("."), saved.tensors
    weight, wide = frozen(name, weight, saved), torch.promote_types(weight.dtype, torch.float32)
    if own == "weight" and (rows := _token_rows(path, saved)) is not None:
        weight = weight.to(wide, copy=True)
        weight[saved.manifest["lora_tokens"]] = rows.to(wide)
    forms = [f"{path}.lora_{{}}.{own}"]
    forms += [f"{path}.lora_{{}}.default.weight", f"{path}.lora_embedding_{{}}.default"] * (own == "weight")
    if (form := next((form for form in forms if form.format("A") in tensors.entries), None)) is None:
        return weight
    from stageloom.trainer._model.lora import with_adapter  # peft takes seconds to import.

    transposed, (rank, scale) = _is_transposed(name, saved), rank_and_scale(lora, name if form == forms[0] else path)
    outputs, inputs = weight.shape[-2:][:: -1 if transposed else 1]
    ranks, magnitude = rank * weight.shape[:-2].numel(), f"{path}.lora_magnitude_vector.default.weight"
    wanted: dict[str, tuple[int, ...]] = {form.format("A"): (ranks, inputs), form.format("B"): (outputs, ranks)}
    wanted |= {magnitude: (outputs,)} if lora.get("use_dora") else {}
    if {key: entry.shape for key in (*wanted, magnitude) if (entry := tensors.entries.get(key))} != wanted:
        raise UsageError(f"the adapters of {path} in {tensors.folder} are not as {MANIFEST} describes them")
    down, up, *lengths = (tensors.read(key).to(wide) for key in wanted)
    weight = with_adapter(weight.to(wide), down, up, scale, transposed)
    if lengths:
        dim = 0 if transposed else 1
        weight *= lengths[0].unsqueeze(dim) / weight.norm(dim=dim, keepdim=True)
    return weight


def adapted_weight(name: str) -> str:
    """The parameter that one of an adapter's weights belongs to."""
    path, _, own = name.partition(".lora_")
    parameter = own.partition(".")[2]
    return f"{path}.{'weight' if parameter in ('', 'default', 'default.weight') else parameter}"


def _is_transposed(name: str, saved: SavedWeights) -> bool:
    """Release 0.1.0 had one flag for all."""
    manifest = saved.manifest
    return bool(name in manifest["transposed"] if "transposed" in manifest else manifest["lora"]["fan_in_fan_out"])


def _token_rows(path: str, saved: SavedWeights) -> Tensor | None:
    name = saved.manifest["ties"].get(f"{path}.{ROWS}", f"{path}.{ROWS}")
    return saved.tensors.read(name) if name in saved.tensors.entries else None


def write_adapters(
    saved: SavedWeights, model: Any, folder: Path, dtype: torch.dtype | None, base: str | None = None
) -> None:
    """`model` is the empty one. `base` replaces the name of the model that peft will load them onto."""
    from peft import LoraConfig

    if base and user_path(base).is_dir():
        base = str(open_base(saved, base).folder)
    manifest, lora, entries = saved.manifest, saved.manifest["lora"], saved.tensors.entries
    scores = manifest["head"] == "score"
    whole = [*lora.get("modules_to_save", ()), *["score"] * scores]
    # peft copies each module that it trains whole, so it wants a tied weight under both names.
    names = {name: name for name in entries if ".lora_" in name and not is_within(name, ("mtp", ADDED))}
    names |= {name: own for name, own in ({n: n for n in entries} | manifest["ties"]).items() if is_within(name, whole)}
    if lost := [name for name in names.values() if name not in entries]:
        raise UsageError(f"the weights in {saved.tensors.folder} lack {lost[0]}")
    tensors = {
        peft_key(name, lora.get("target_parameters", [])): saved.tensors.read(own) for name, own in names.items()
    }
    with_rows = [name.split(".")[-2] for name in names if name.endswith(ROWS)]
    # By its task, peft would take the language model alone, in which the adapters' paths name nothing.
    by_class = not scores and model.config.get_text_config() is not model.config
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    settings = LoraConfig(
        **lora | {"modules_to_save": whole or None},
        task_type="SEQ_CLS" if scores else None if by_class else "CAUSAL_LM",
        auto_mapping=kind if by_class else None,
        base_model_name_or_path=base or manifest["base"]["name"],
        revision=None if base else manifest["base"].get("revision"),
        trainable_token_indices=dict.fromkeys(with_rows, manifest.get("lora_tokens", [])) or None,
        inference_mode=True,
    )
    settings.save_pretrained(str(folder))
    tensors |= _frozen_ends(saved, base)
    cast = {key: each.to(dtype) if dtype and each.is_floating_point() else each for key, each in tensors.items()}
    write_tensors(folder / WEIGHTS, {PREFIX + key: tensor.contiguous() for key, tensor in cast.items()})


def _frozen_ends(saved: SavedWeights, base: str | None) -> dict[str, Tensor]:
    """The embedding and the head, where peft could not make them from the base model and the trained rows."""
    if not (names := saved.manifest.get("edits", {}).get("exported")):
        return {}
    files = open_base(saved, base if base and user_path(base).is_dir() else None)
    if lost := [key for key in names.values() if key not in files.entries]:
        raise UsageError(f"the weights in {files.folder} lack {lost[0]}")
    return {name: files.read(key) for name, key in names.items()}


def unquantizable(saved: SavedWeights, model: Any) -> str | None:
    """A weight that the run quantized and transformers would not, as fused experts and Falcon's own linear layers."""
    names = saved.manifest.get("quantized", {}).get("weights", ())
    plain = {f"{path}.weight" for path, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)}
    return next((name for name in names if name not in plain), None)


def loading_options(saved: SavedWeights, model: Any) -> str:
    """More arguments for peft's from_pretrained, so that it gives the base that the adapters were trained on."""
    if not (record := saved.manifest.get("quantized")):
        return ""
    kind = record["kind"]
    options = "load_in_8bit=True" if kind == "int8" else f"load_in_4bit=True, bnb_4bit_quant_type={kind!r}"
    linears = [path for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    quantized = {name.removesuffix(".weight") for name in record["weights"]}
    if (kept := [path for path in linears if path not in quantized]) != ["lm_head"]:
        # transformers takes each as a pattern, and would quantize all the others.
        patterns = dict.fromkeys(re.sub(r"\.\d+\.", r".[0-9]+.", path) for path in kept)
        is_clear = not any(re.match(pattern, path) for pattern in patterns for path in quantized)
        options += f", llm_int8_skip_modules={list(patterns) if is_clear else kept!r}"
    return f", quantization_config=transformers.BitsAndBytesConfig({options})"


def initial_weights(saved: SavedWeights) -> WeightFiles | None:
    """Those that a run without LoRA began from, if they are still where they were."""
    match saved.manifest.get("initial"):
        case {"folder": str(folder), "fingerprint": fingerprint} if os.path.isdir(folder):  # noqa: PTH112
            with suppress(UsageError):
                found = WeightFiles.of(Path(folder), weight_files(Path(folder)))
                is_same = found.fingerprint() == fingerprint
                return edited_again(found, saved.manifest.get("edits")) if is_same else None
    return None
