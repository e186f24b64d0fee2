"""A trained latent model on disk: in a run's folder, or exported.

An export is a T5 that transformers loads, with hiddens.json and hiddens.safetensors beside it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._export.adapters import merged, open_base
from stageloom.trainer._export.choosing import open_saved
from stageloom.trainer._export.rounding import choose_dtype
from stageloom.trainer._export.saved import SavedWeights
from stageloom.trainer._export.shards import write_shards, write_tensors
from stageloom.trainer._export.writers import ExportOptions, cast
from stageloom.trainer._hub import read_json
from stageloom.trainer._latent.t5 import HIDDENS, PROJECTION, empty_t5, stored_keys
from stageloom.trainer._model.weights import WeightFiles, weight_files
from stageloom.trainer._run.folder import write_json

VERSION = 1
DESCRIPTION, WEIGHTS = "hiddens.json", "hiddens.safetensors"


@dataclass(frozen=True)
class StoredLatentModel:
    """Its settings, and where its files are."""

    settings: dict[str, Any]
    hiddens: dict[str, Any]
    tensors: WeightFiles
    tokenizer: Path
    #: A run's own weights, which under LoRA lack the T5's.
    run: SavedWeights | None = None

    @classmethod
    def read(cls, folder: Path) -> "StoredLatentModel":
        if (path := folder / DESCRIPTION).exists():
            record = read_json(path, "the latent's description")
            if record.get("version") != VERSION:
                raise UsageError(f"{path} has version {record.get('version')!r}, and this stageloom reads {VERSION}")
            settings = read_json(folder / "config.json", "the model's config")
            stored = cls(settings, record, WeightFiles.of(folder, [*weight_files(folder), WEIGHTS]), folder)
        else:
            saved = open_saved(folder)
            if "hiddens" not in saved.manifest:
                raise UsageError(f"{folder} was trained without a hiddens section, so it has no latents")
            stored = cls.of(saved)
        if not _is_whole(stored.hiddens):
            raise UsageError(f"{folder} is damaged: it does not describe its transforms")
        return stored

    @classmethod
    def of(cls, run: SavedWeights) -> "StoredLatentModel":
        if not isinstance(run.manifest["hiddens"], dict) or run.manifest.get("config", {}).get("model_type") != "t5":
            raise UsageError(f"{run.tensors.folder} is damaged: it does not describe its model")
        return cls(run.manifest["config"], run.manifest["hiddens"], run.tensors, run.tokenizer, run)

    def t5_weights(self, t5: nn.Module, base: str | None = None) -> Iterator[tuple[str, Tensor]]:
        """With any adapters merged in. `base` says where their base model has moved to."""
        adapted = self.run if self.run and "lora" in self.run.manifest else None
        source = open_base(adapted, base) if adapted else self.tensors
        for name, key in stored_keys(t5, source).items():
            yield name, merged(name, source.read(key), adapted) if adapted else source.read(key)


def _is_whole(hiddens: dict[str, Any]) -> bool:
    match hiddens:
        case {"transform": dict(entries), "own_classes": list(), "latent_size": int(size), "sequence_length": int(n)}:
            named = all(isinstance(each, dict) and isinstance(each.get("cls_name"), str) for each in entries.values())
            return named and size > 0 and n > 1
    return False


def write_latent_model(saved: SavedWeights, folder: Path, out: Path, options: ExportOptions) -> tuple[str, str]:
    """The hiddens module keeps its own dtype, since a codebook needs fp32."""
    if options.adapters_apart:
        raise UsageError("peft would run a latent model's adapters without its latent, so leave --lora apart out")
    stored = StoredLatentModel.of(saved)
    settings, tensors = stored.settings, stored.tensors
    t5 = empty_t5(settings)
    dtype, why = (options.dtype, "") if options.dtype else choose_dtype(saved, None)
    weights = stored.t5_weights(t5, options.base)
    write_shards(folder, ((name, cast(name, tensor, dtype)) for name, tensor in weights), options.shard_bytes)
    added = (key for key in tensors.entries if key.startswith((f"{HIDDENS}.", f"{PROJECTION}.")))
    write_tensors(folder / WEIGHTS, {key: tensors.read(key) for key in added})
    config = {key: value for key, value in settings.items() if key != "torch_dtype"}
    config |= {"architectures": ["T5ForConditionalGeneration"], "dtype": str(dtype).removeprefix("torch.")}
    write_json(folder / "config.json", config)
    write_json(folder / DESCRIPTION, {"version": VERSION, **saved.manifest["hiddens"]})
    return why, f"stageloom.trainer.latents.LatentModel({str(out)!r})"
