"""Saves a run's weights, each written whole by one of the ranks that hold it, and describes them for exporting."""

import json
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stageloom.core import UsageError
from stageloom.schedules import Pipeline
from stageloom.trainer._checkpoint.parts import checksum
from stageloom.trainer._checkpoint.state import is_stored
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._distributed.collectives import wait_for_all
from stageloom.trainer._distributed.shards import whole
from stageloom.trainer._export.saved import MANIFEST, VERSION, digest, names_of, tokenizer_folder
from stageloom.trainer._files import sync, write_whole
from stageloom.trainer._hub import read_json
from stageloom.trainer._model.architecture import config_of, empty_model, untied
from stageloom.trainer._model.keys import StoredModel
from stageloom.trainer._model.model import Model, ModelSpec
from stageloom.trainer._model.overrides import differences, overridden
from stageloom.trainer._model.vocabulary import EditedFiles
from stageloom.trainer._run.folder import TOKENIZER, WEIGHTS


def save_weights(
    pipe: Pipeline, model: Model, tokenizer: Tokenizer | None, run: Path, masters: Iterable[tuple[Tensor, Tensor]] = ()
) -> Path:
    """Every rank calls this. A parameter's master is saved in its place, and under LoRA the frozen ones are not."""
    folder, rank = run / WEIGHTS, dist.get_rank() if dist.is_initialized() else 0
    held = {id(tensor) for _, tensor in (*pipe.named_parameters(), *pipe.named_buffers())}
    wide = {id(parameter): master for parameter, master in masters}
    own = {
        found[0]: wide.get(id(tensor), tensor)
        for tensor, found in names_of(model.module).items()
        if id(tensor) in held
        and (is_stored(tensor) or not isinstance(tensor, nn.Parameter) or model.spec.checkpoint is None)
    }
    everyones = pipe.gather((list(own), uuid.uuid4().hex, any(isinstance(each, DTensor) for each in own.values())))
    writers = _writers([theirs for theirs, _, _ in everyones], any(sharded for _, _, sharded in everyones))
    save, files = everyones[0][1], {at: f"rank-{at}.safetensors" for at in sorted({0, *writers.values()})}
    tensors = {}
    for name, tensor in own.items():
        values = whole(tensor)
        if writers[name] == rank:
            tensors[name] = values.cpu().contiguous()
    mark, problem = _write_tensors(folder / files[rank], tensors, save) if rank in files else (None, None)
    if dist.is_initialized():
        wait_for_all()  # A slow disk is no stalled rank.
    _raise_any(pipe, problem, folder)
    checksums = {files[at]: each for at, each in enumerate(pipe.gather(mark)) if at in files}
    if rank == 0:
        try:
            manifest = {"version": VERSION, "save": save, "files": list(files.values()), "checksums": checksums}
            manifest |= describe(model, tokenizer, run, into=folder / TOKENIZER)
            write_whole(folder / MANIFEST, json.dumps({**manifest, "sha256": digest(manifest)}, indent=2).encode())
        except (OSError, UsageError) as error:
            problem = str(error)
    _raise_any(pipe, problem, folder)
    return folder


def _writers(held: list[list[str]], sharded: bool) -> dict[str, int]:
    """The first holder of each. Ranks that have only shares take turns, so that none has to hold a whole stage."""
    holders = defaultdict(list)
    for rank, names in enumerate(held):
        for name in names:
            holders[name].append(rank)
    return {name: ranks[turn % len(ranks) if sharded else 0] for turn, (name, ranks) in enumerate(holders.items())}


def _write_tensors(path: Path, tensors: dict[str, Tensor], save: str) -> tuple[str | None, str | None]:
    """The file's checksum, or what went wrong."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, path, {"format": "pt", "save": save})
        sync(path)
        return checksum(path), None
    except (OSError, SafetensorError) as error:
        return None, str(error)


def _raise_any(pipe: Pipeline, problem: str | None, folder: Path) -> None:
    """On every rank, so that none waits for one that has given up."""
    for rank, found in enumerate(pipe.gather(problem)):
        if found:
            raise UsageError(f"rank {rank} could not save its weights in {folder}: {found}")


def describe(model: Model, tokenizer: Tokenizer | None, run: Path, *, into: Path | None = None) -> dict[str, Any]:
    """It writes the tokenizer, by default to its `tokenizer_folder`, and has the checksums of those files."""
    record, spec = model.record(), model.spec
    dtypes = {parameter.dtype for parameter in model.module.parameters() if parameter.is_floating_point()}
    return {
        **record,
        "ties": {alias: found[0] for found in names_of(model.module).values() for alias in found[1:]},
        **(_write_tokenizer(tokenizer, run, into, spec.head == "score") if tokenizer else {"tokenizer_files": {}}),
        "dtypes": sorted(str(dtype).removeprefix("torch.") for dtype in dtypes),
        "from_scratch": spec.checkpoint is None and "function" not in record,
        "initial": _initial(spec),
        **({"overrides": changes} if (changes := _overridden(spec)) else {}),
    }


def _initial(spec: ModelSpec) -> dict[str, Any] | None:
    if spec.checkpoint is None:
        return None
    where = {"name": spec.config.name, "revision": spec.config.revision, "folder": str(spec.checkpoint.folder)}
    return where | {"fingerprint": spec.fingerprint()}


def _overridden(spec: ModelSpec) -> dict[str, Any]:
    """What `from_pretrained` has to be told, for an adapter's base to be the run's."""
    if not (files := spec.checkpoint) or not spec.config.lora_rank or spec.settings.get("is_encoder_decoder"):
        return {}
    source = read_json(files.folder / "config.json", "the model's config")
    changed, base = overridden(source, spec.config.overrides), files.base if isinstance(files, EditedFiles) else files
    # The files may have a head of their own although the config ties it, and peft would tie it again.
    is_parted = spec.settings.get("tie_word_embeddings") is False and source.get("tie_word_embeddings", True)
    if is_parted and StoredModel(empty_model(changed, spec.head), base).breaks_ties:
        changed = untied(changed)
    return {} if changed is source else differences(config_of(source), config_of(changed))


def _write_tokenizer(tokenizer: Tokenizer, run: Path, into: Path | None, scores: bool) -> dict[str, Any]:
    # transformers reads a score at the last token that is not padding, so the two must never be the same.
    pad_id = tokenizer.spare_id() if scores else None
    partial = run / f".{TOKENIZER}.partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        tokenizer.save(partial, pad_id=pad_id)
        written = sorted(filter(Path.is_file, partial.rglob("*")))
        files = {str(file.relative_to(partial)): checksum(file) for file in written}
        folder = into or tokenizer_folder(run, files)
        for name in files:
            sync(partial / name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).replace(folder / name)
    except OSError as error:
        raise UsageError(f"the tokenizer cannot be saved in {run}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    ends = list(dict.fromkeys((tokenizer.eos_id, *tokenizer.end_ids)))
    return {
        "end_token_ids": ends,
        "pad_token_id": pad_id,
        "tokenizer_files": files,
        "tokenizer_class": tokenizer.class_name,
    }
