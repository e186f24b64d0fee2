"""Which of a run's saved steps is exported: the newest that is whole, with its master weights."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.best import StepChoice
from stageloom.trainer._checkpoint.chunks import Chunk, Record
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._checkpoint.manifest import MANIFEST as CHECKPOINT_MANIFEST
from stageloom.trainer._checkpoint.manifest import Checkpoint, DamagedError
from stageloom.trainer._checkpoint.parts import read_parts
from stageloom.trainer._export.saved import MANIFEST, SavedWeights, check_description, read_manifest, tokenizer_folder
from stageloom.trainer._model import weights
from stageloom.trainer._run.folder import CHECKPOINTS, TOKENIZER, WEIGHTS

#: Describes a run's model from its config. It is given the run's folder and the checkpoint's.
Rebuild = Callable[[Path, Path], dict[str, Any]]


@dataclass(frozen=True)
class _Masters(weights.WeightFiles):
    """A checkpoint's weights in their widest form, read whole whatever layout wrote them."""

    #: For each name, one of its chunks, and the parts with only its chunks.
    stored: dict[str, tuple[Chunk, list[Record]]] = field(default_factory=dict)

    @classmethod
    def in_checkpoint(cls, checkpoint: Checkpoint) -> "_Masters":
        by_key: dict[str, list[Record]] = defaultdict(list)
        for part in checkpoint.parts:
            for record in part["chunks"]:
                by_key[record["key"]].append({**part, "chunks": [record]})
        spelt = {dtype: name for name, dtype in weights.DTYPES.items()}
        stored, entries = {}, {}
        for name in (key.removeprefix("model.") for key in list(by_key) if key.startswith("model.")):
            parts = by_key.get(f"master.{name}") or by_key[f"model.{name}"]
            chunk = Chunk.read(parts[0]["chunks"][0])
            stored[name] = chunk, parts
            entries[name] = weights.TensorInfo("", chunk.shape, spelt.get(chunk.dtype, ""))
        return cls(checkpoint.folder, entries, stored=stored)

    def read(self, key: str) -> Tensor:
        chunk, parts = self.stored[key]
        whole = torch.empty(chunk.shape, dtype=chunk.dtype)
        read_parts(self.folder, parts, [(chunk._replace(offsets=(0,) * whole.dim(), sizes=chunk.shape), whole)])
        return whole


def open_saved(path: Path, step: StepChoice = None, rebuild: Rebuild | None = None) -> SavedWeights:
    """`path` is a run's folder, or its weights or one of its checkpoints."""
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder; name a run's folder, which is its run.dir")
    problems: list[str] = []
    for attempt in _attempts(path, step, rebuild):
        try:
            return replace(attempt(), passed_over=tuple(problems))
        except DamagedError as error:
            problems.append(str(error))
    raise UsageError(
        f"{'. '.join(problems)}. Nothing else in {path} is whole."
        if problems
        else f"{path} has no saved weights and no checkpoint. Name a run's folder, which is its run.dir."
    )


def _attempts(path: Path, step: StepChoice, rebuild: Rebuild | None) -> Iterator[Callable[[], SavedWeights]]:
    if (path / CHECKPOINT_MANIFEST).exists() and (place := path.resolve()).parent.name == CHECKPOINTS:
        checkpoints = CheckpointManager(place.parents[1])
        if step is not None and checkpoints.path(checkpoints.find(step)) != place:
            raise UsageError(f"{path} is not the checkpoint that --step {step} means. Name its run's folder.")
        yield partial(_from_checkpoint, place.parents[1], place, rebuild)
        return
    run, final = (path.resolve().parent, path) if (path / MANIFEST).exists() else (path, path / WEIGHTS)
    checkpoints = CheckpointManager(run)
    folders = map(checkpoints.path, checkpoints.steps() if step is None else [checkpoints.find(step)])
    attempts = [partial(_from_checkpoint, run, folder, rebuild) for folder in folders]
    if step is None and (final / MANIFEST).exists():
        # Weights without checksums are also without their masters, and the last checkpoint has both.
        is_first_form = _lacks_checksums(final) and final.resolve() == (run / WEIGHTS).resolve()
        attempts.insert(is_first_form, partial(SavedWeights.read, final))
    yield from attempts


def _lacks_checksums(final: Path) -> bool:
    try:
        return "checksums" not in json.loads((final / MANIFEST).read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def _from_checkpoint(run: Path, folder: Path, rebuild: Rebuild | None) -> SavedWeights:
    try:
        checkpoint = Checkpoint.read(folder)
        checkpoint.verify()
    except DamagedError as error:
        raise DamagedError(f"{folder} is damaged: {error}") from None
    description = checkpoint.about.get("description") or _first_description(run, checkpoint, rebuild)
    files = description.get("tokenizer_files")
    tokenizer = tokenizer_folder(run, files) if files else run / WEIGHTS / TOKENIZER
    check_description(description, folder / CHECKPOINT_MANIFEST)
    saved = SavedWeights(description, _Masters.in_checkpoint(checkpoint), tokenizer, checkpoint.progress["step"])
    saved.verify_tokenizer()
    return saved


def _first_description(run: Path, checkpoint: Checkpoint, rebuild: Rebuild | None) -> dict[str, Any]:
    """Release 0.1.0 described the model only when a run finished. Otherwise it is built again from the config."""
    model = checkpoint.about["config"]["model"]
    floats = {each.dtype for key, each in checkpoint.index().items() if key.startswith("model.")}
    if (run / WEIGHTS / MANIFEST).exists() and _lacks_checksums(run / WEIGHTS):
        facts = {
            "dtypes": [str(dtype).removeprefix("torch.") for dtype in floats if dtype.is_floating_point],
            "from_scratch": not model["function"] and (not model["name"] or model["from_scratch"]),
        }
        return read_manifest(run / WEIGHTS) | facts
    if rebuild is None:
        raise UsageError(f"{checkpoint.folder} does not describe its model. `stageloom export` can use it.")
    return rebuild(run, checkpoint.folder)
