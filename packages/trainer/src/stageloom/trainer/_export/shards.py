"""Writes tensors as transformers does, holding one file's worth at a time."""

from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from stageloom.trainer._model.weights import INDEX, SINGLE
from stageloom.trainer._run.folder import write_json


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> None:
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        write_tensors(folder / str(len(written)), shard)
        written.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            flush()
            size = 0
        shard[key] = tensor
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    # Only now is their number known, which is part of each name.
    count = len(written)
    files = [f"model-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)] if count > 1 else [SINGLE]
    for at, file in enumerate(files):
        (folder / str(at)).rename(folder / file)
    if count > 1:
        where = {key: file for file, keys in zip(files, written, strict=True) for key in keys}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": where})


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, path, {"format": "pt"})
    # safetensors makes its files private to their owner, and a model server often runs as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)
