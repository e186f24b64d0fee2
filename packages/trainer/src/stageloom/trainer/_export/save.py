"""Saves a run's weights. Each is written whole, by one of the ranks that hold it."""

import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stageloom.core import UsageError
from stageloom.schedules import Pipeline
from stageloom.trainer._checkpoint.parts import checksum
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._distributed.collectives import wait_for_all
from stageloom.trainer._distributed.shards import whole
from stageloom.trainer._export.description import describe, names_of
from stageloom.trainer._export.saved import MANIFEST, VERSION, digest
from stageloom.trainer._files import write_whole
from stageloom.trainer._model.model import Model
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
        and (tensor.requires_grad or not isinstance(tensor, nn.Parameter) or model.spec.checkpoint is None)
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
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return checksum(path), None
    except (OSError, SafetensorError) as error:
        return None, str(error)


def _raise_any(pipe: Pipeline, problem: str | None, folder: Path) -> None:
    """On every rank, so that none waits for one that has given up."""
    for rank, found in enumerate(pipe.gather(problem)):
        if found:
            raise UsageError(f"rank {rank} could not save its weights in {folder}: {found}")
