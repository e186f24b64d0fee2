"""The hiddens module's tensors, gathered from a checkpoint's shards."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.megatron._nemo.checkpoint import Stored, open_checkpoint, stored
from stageloom.megatron._nemo.files import Archive, Folder

_SHARD = re.compile(r"(?:mp_rank_(\d{1,6})/|tp_rank_(\d{1,6})_pp_rank_\d{1,6}/)?model_weights\.ckpt")
# What comes before it depends on the model's class and on mixed precision.
_KEY = re.compile(r"(?:^|\.)((?:hidden_transforms|hidden_loss_transforms)\.\d+\..+)")


def hiddens_weights(
    files: Archive | Folder, top: str, wanted: Mapping[str, Tensor], max_bytes: int
) -> dict[str, Tensor]:
    """A tensor for each of `wanted`, in its shape. `top` is the folder of the config among `files`."""
    shards: dict[int, dict[str, Tensor]] = {}
    for name in sorted(files.sizes):
        if name.startswith(top) and (match := _SHARD.fullmatch(name.removeprefix(top))):
            with files.on_disk(name) as path:
                found = _read(path, f"{name} in {files.path}", wanted)
            if (max_bytes := max_bytes - sum(tensor.nbytes for tensor in found.values())) < 0:
                raise UsageError(f"the hiddens weights in {files.path} take more than max_bytes; raise it to read them")
            shard = shards.setdefault(int(match[1] or match[2] or 0), {})
            for key, tensor in found.items():
                if not _same(shard.setdefault(key, tensor), tensor):
                    raise UsageError(
                        f"{name} in {files.path} and another file of that tensor-parallel rank both hold {key}, and "
                        "they differ. Keep it only in the file of the stage that trained it."
                    )
    if not shards:
        if any(name.startswith(f"{top}model_weights/") for name in files.sizes):
            raise UsageError(
                f"{files.path} holds a distributed checkpoint, model_weights/, whose index is a pickle that could run "
                "code. Load it in NeMo, and torch.save its state dict as model_weights.ckpt beside the config."
            )
        raise UsageError(f"there is no model_weights.ckpt in {files.path}. For new weights, pass weights=False.")
    if sorted(shards) != list(range(len(shards))):
        raise UsageError(f"{files.path} has tensor-parallel ranks {sorted(shards)}, so a shard is missing")
    ordered = [shards[rank] for rank in sorted(shards)]
    return {key: _joined(key, ordered, like.shape, files.path) for key, like in wanted.items()}


def _read(path: Path, where: str, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = {}
    with open_checkpoint(path, where) as checkpoint:
        for name, entry in checkpoint.entries.items():
            if (match := _KEY.search(name)) is None or (key := match[1]).endswith("_extra_state"):
                continue
            if key not in wanted:
                raise UsageError(f"{where} has {name}, for which the hiddens config builds nothing")
            if key in found:
                raise UsageError(f"{where} has two hiddens modules with {key}. Keep the keys of one.")
            found[key] = checkpoint.tensor(_fitting(stored(entry), wanted[key], f"{name} in {where}"))
    return found


def _fitting(saved: Stored | None, like: Tensor, what: str) -> Stored:
    if saved is None:
        raise UsageError(f"{what} is not a plain, dense tensor")
    if len(saved.shape) != like.dim() or any(size > whole for size, whole in zip(saved.shape, like.shape, strict=True)):
        raise UsageError(f"{what} does not fit the config's shape {tuple(like.shape)}")
    if saved.dtype.is_floating_point != like.is_floating_point():
        raise UsageError(f"{what} is {saved.dtype}, which cannot stand for {like.dtype}")
    if saved.span < math.prod(saved.shape):
        raise UsageError(f"{what} claims more values than the file holds, and is refused")
    if saved.span > like.numel():
        raise UsageError(f"{what} is a view that is spread over a larger tensor. Save a contiguous copy of it.")
    return saved


def _same(one: Tensor, other: Tensor) -> bool:
    return one is other or (one.dtype is other.dtype and torch.equal(one, other))


def _joined(key: str, shards: list[dict[str, Tensor]], shape: torch.Size, where: Path) -> Tensor:
    if not all(key in shard for shard in shards):
        raise UsageError(f"{where} lacks the weight {key}, which the hiddens config needs")
    parts = [shard[key] for shard in shards]
    if all(part.shape == shape for part in parts):
        if not all(_same(part, parts[0]) for part in parts[1:]):
            raise UsageError(f"every shard of {where} holds all of {key}, and they differ")
        return parts[0]
    for axis in range(len(shape)):
        if all((*p.shape[:axis], p.shape[axis] * len(parts), *p.shape[axis + 1 :]) == shape for p in parts):
            return torch.cat(parts, axis)
    raise UsageError(
        f"{key} in {where} has {len(parts)} part(s) of shape {tuple(parts[0].shape)}, which do not make the config's "
        f"{tuple(shape)}. A shard is missing, or the config is another model's."
    )
