"""A run's LoRA adapters, added to their base model's weights or written apart for peft."""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._export.saved import MANIFEST, SavedWeights
from stageloom.trainer._export.shards import write_tensors
from stageloom.trainer._hub import locate
from stageloom.trainer._model.keys import SCORE
from stageloom.trainer._model.pretrained import open_checkpoint
from stageloom.trainer._model.token_rows import ROWS
from stageloom.trainer._model.weights import INDEX, WeightFiles, weight_files

_ADAPTER = ".default"


def open_base(saved: SavedWeights, name: str | None) -> WeightFiles:
    """The weights that the adapters were trained on: where they were then, unless `name` says that they have moved."""
    base = saved.manifest["base"]
    name = name or (base["folder"] if os.path.isdir(base["folder"]) else base["name"])  # noqa: PTH112
    try:
        checkpoint = open_checkpoint(name, locate(name, ["config.json", INDEX], base.get("revision")))
    except UsageError as error:
        cause = str(error).replace("model.name=", "")
        raise UsageError(f"merging needs the base model, which --base can name: {cause}") from None
    if checkpoint.fingerprint() != base["fingerprint"]:
        raise UsageError(
            f"the weights in {checkpoint.folder} are not those that the adapters were trained on. "
            "Name a copy of the original with --base, or export with --lora apart."
        )
    return checkpoint


def merged(name: str, weight: Tensor, saved: SavedWeights) -> Tensor:
    """In at least fp32, if an adapter applies."""
    lora, path = saved.manifest["lora"], name.removesuffix(".weight")
    if (rows := _token_rows(path, saved)) is not None:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
        weight[saved.manifest["lora_tokens"]] = rows.to(weight.dtype)
    down, up = (f"{path}.lora_{half}{_ADAPTER}.weight" for half in "AB")
    if down not in saved.tensors.entries:
        return weight
    wide = torch.promote_types(weight.dtype, torch.float32)
    scale: float = lora["lora_alpha"] / lora["r"]
    outputs, inputs = weight.shape[:: -1 if lora["fan_in_fan_out"] else 1]
    shapes = [entry.shape for key in (up, down) if (entry := saved.tensors.entries.get(key))]
    if shapes != [(outputs, lora["r"]), (lora["r"], inputs)]:
        raise UsageError(f"the adapters of {path} in {saved.tensors.folder} are not as {MANIFEST} describes them")
    change = saved.tensors.read(up).to(wide) @ saved.tensors.read(down).to(wide) * scale
    return weight.to(wide) + (change.T if lora["fan_in_fan_out"] else change)


def _token_rows(path: str, saved: SavedWeights) -> Tensor | None:
    name = saved.manifest["ties"].get(f"{path}.{ROWS}", f"{path}.{ROWS}")
    return saved.tensors.read(name) if name in saved.tensors.entries else None


def write_adapters(saved: SavedWeights, folder: Path, dtype: torch.dtype | None, base: str | None = None) -> None:
    """`base` replaces the name of the model that peft will load them onto."""
    from peft import LoraConfig

    if base and user_path(base).is_dir():
        base = str(open_base(saved, base).folder)
    scores = saved.manifest["head"] == "score"
    names = [name for name in saved.tensors.entries if ".lora_" in name or name == SCORE]
    with_rows = [name.split(".")[-2] for name in names if name.endswith(ROWS)]
    settings = LoraConfig(
        **saved.manifest["lora"],
        task_type="SEQ_CLS" if scores else "CAUSAL_LM",
        modules_to_save=["score"] if scores else None,
        base_model_name_or_path=base or saved.manifest["base"]["name"],
        revision=None if base else saved.manifest["base"].get("revision"),
        trainable_token_indices=dict.fromkeys(with_rows, saved.manifest.get("lora_tokens", [])) or None,
        inference_mode=True,
    )
    settings.save_pretrained(str(folder))
    keys = {name: name.replace(_ADAPTER, "").replace(ROWS, "token_adapter.trainable_tokens_delta") for name in names}
    tensors = {f"base_model.model.{key}": saved.tensors.read(name) for name, key in keys.items()}
    write_tensors(folder / "adapter_model.safetensors", {key: t.to(dtype or t.dtype) for key, t in tensors.items()})


def initial_weights(saved: SavedWeights) -> WeightFiles | None:
    """Those that a run without LoRA began from, if they are still where they were."""
    match saved.manifest.get("initial"):
        case {"folder": str(folder), "fingerprint": fingerprint} if os.path.isdir(folder):  # noqa: PTH112
            with suppress(UsageError):
                found = WeightFiles.of(Path(folder), weight_files(Path(folder)))
                return found if found.fingerprint() == fingerprint else None
    return None
