"""The weights in a run's folder: one safetensors file a rank, the tokenizer, and a manifest that is written last."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._model.checkpoint import Checkpoint, is_file_name, open_tensors
from stageloom.trainer._model.families import FAMILIES
from stageloom.trainer._model.hub import read_json
from stageloom.trainer._run.folder import WEIGHTS

VERSION = 1
MANIFEST = "weights.json"
TOKENIZER = "tokenizer"


@dataclass(frozen=True)
class Saved:
    manifest: dict[str, Any]
    tensors: Checkpoint

    @classmethod
    def read(cls, run: Path) -> "Saved":
        """`run` is a run's folder, or the weights' folder in it."""
        folder = run if (run / MANIFEST).exists() else run / WEIGHTS
        if not run.is_dir():
            raise UsageError(f"{run} is not a folder; name a run's folder, which is its run.dir")
        if not (folder / MANIFEST).exists():
            raise UsageError(f"{run} has no saved weights. They are written when `stageloom train` finishes.")
        manifest = read_json(folder / MANIFEST, "the weights' manifest")
        _check(manifest, folder / MANIFEST)
        for file in manifest["files"]:
            if not (folder / file).exists():
                raise UsageError(f"{folder / file} is missing. If the run spanned hosts, copy it from its rank's.")
            with open_tensors(folder / file) as tensors:
                if (tensors.metadata() or {}).get("save") != manifest["save"]:
                    raise UsageError(f"{folder / file} is from another run than {MANIFEST} beside it")
        return cls(manifest, Checkpoint.of(folder, manifest["files"]))


def _check(manifest: dict[str, Any], path: Path) -> None:
    if manifest.get("version") != VERSION:
        raise UsageError(f"{path} has version {manifest.get('version')!r}, and this stageloom reads {VERSION}")
    if part := next((name for name, is_whole in _PARTS.items() if not is_whole(manifest)), None):
        raise UsageError(f"{path} is damaged: it does not describe its {part}")


def _has_files(manifest: dict[str, Any]) -> bool:
    match manifest:
        case {"files": [*files], "save": str(), "ties": dict(ties)}:
            return bool(files) and all(map(is_file_name, files)) and all(map(_is_name, (*ties, *ties.values())))
    return False


def _has_model(manifest: dict[str, Any]) -> bool:
    match manifest:
        case {"head": "lm", "hiddens": dict(), "config": {"model_type": "t5"}}:
            return True
        case {"head": "lm" | "score", "function": str()}:
            return "hiddens" not in manifest
        case {"head": "lm" | "score", "config": {"model_type": str(kind)}}:
            return kind in FAMILIES and not {"hiddens", "function"} & set(manifest)
    return False


def _has_tokens(manifest: dict[str, Any]) -> bool:
    match manifest:
        case {"end_token_ids": [_, *_] as ends, "pad_token_id": pad}:
            return all(type(token) is int and 0 <= token < 1 << 31 for token in (*ends, 0 if pad is None else pad))
    return False


def _has_adapters(manifest: dict[str, Any]) -> bool:
    match manifest:
        case {
            "base": {"name": name, "folder": folder, "fingerprint": str()},
            "lora": {
                "r": int(rank),
                "lora_alpha": int(alpha) | float(alpha),
                "lora_dropout": int(dropout) | float(dropout),
                "fan_in_fan_out": bool(),
                "target_modules": [_, *_] as targets,
                **others,
            },
        }:
            in_range = 0 < rank < 1 << 31 and 0 < alpha < 1e30 and 0 <= dropout < 1
            return in_range and not others and all(map(_is_name, (name, folder, *targets)))
    return "lora" not in manifest


def _is_name(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) < 4096 and "\0" not in value


_PARTS = {"files": _has_files, "model": _has_model, "end tokens": _has_tokens, "adapters": _has_adapters}
