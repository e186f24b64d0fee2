"""A run's profiles, kept in the data cache under a key of everything that they depend on."""

import hashlib
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Profile
from stageloom.profiler._internal import from_record, to_record, with_memory
from stageloom.schedules._internal import device_name
from stageloom.trainer._data.config import cache_folder
from stageloom.trainer._data.stores.cache import Cache, digest
from stageloom.trainer._distributed.collectives import gather, on_first_rank
from stageloom.trainer._optimizer.config import RATE_KEYS
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.parts import names_code

#: Any other setting is in the key, so that a new one is safe. What the data's keys change shows in the samples.
_IRRELEVANT = {
    "run": ("dir", "seed", "trace"),
    "data": ("path", "held_out_path", "cache_dir"),
    "train": ("steps", "epochs", "global_batch"),
    "optimizer": RATE_KEYS,
    "pipeline": ("schedule", "plan", "kernels", "recompute", "memory_limit", "timeout"),
}
_IRRELEVANT_SECTIONS = ("version", "checkpoint", "recovery", "evaluation", "sample", "tracking")
_PACKAGES = ("core", "schedules", "precision", "mup", "hiddens", "models", "profiler", "trainer")
#: The environment variables that choose a library's kernels, allocator or links.
_VARIABLES = re.compile("ASCEND_|ATEN_|CUBLAS|CUDA_|DNNL_|GLOO_|[HN]CCL_|MALLOC_|MKL_|NVIDIA_|OMP_|ONEDNN_|(PY)?TORCH_")
#: If more of a device's memory than this goes during a measurement, another program has taken it.
_MOST_TAKEN = 0.1


def cached_profile(job: Job, blocks: Sequence[nn.Module], request: object, measure: Callable[[], Profile]) -> Profile:
    """Every rank calls this, and the first one's cache decides. `request` has the samples and the other arguments."""
    own = [
        _plain([_settings(job), job.model.settings, request]),
        [list(_structure(each)) for each in blocks],
        _machine(),
    ]
    key, at_start = ["profile", gather(digest(own))], _memory_at_start()
    if found := on_first_rank(lambda: _read(job, key)):
        profile, taken = found
        return with_memory(profile, [max(0, min(a - taken, b)) for a, b in zip(at_start, _free_memory(), strict=True)])
    profile = measure()
    # A device's libraries take memory when they are first used, which on a hit is after the plan is made.
    ranks = (
        zip(at_start, profile.memories, strict=True) if profile.memories else [(min(at_start), profile.device_memory)]
    )
    taken = max(0, *(before - int(after) for before, after in ranks)) if min(at_start) < sys.maxsize else 0
    if profile.measurements and not profile.out_of_memory and taken <= _MOST_TAKEN * min(at_start):
        on_first_rank(lambda: _write(job, key, profile, taken))
    return profile


def _read(job: Job, key: object) -> tuple[Profile, int] | None:
    with suppress(UsageError, OSError):
        if entry := Cache(cache_folder(job.config.data.cache_dir)).find(key):
            return from_record(Profile, entry.facts["profile"]), entry.facts["taken"]
    return None


def _write(job: Job, key: object, profile: Profile, taken: int) -> None:
    facts = {"profile": to_record(with_memory(profile, [0])), "taken": taken}
    with suppress(UsageError):
        Cache(cache_folder(job.config.data.cache_dir)).entry(key, f"a profile of {profile.label}", lambda _: facts)


def _free_memory() -> list[int]:
    """What each rank has for the blocks."""
    backend = get_backend()
    backend.release_memory()
    gather(None)  # Ranks may share their memory.
    with backend.track_memory() as meter:
        free = backend.memory_capacity() - meter.live
    return gather(free)


@cache
def _memory_at_start() -> list[int]:
    """Before this process first measured anything. The host's changes by itself, so nothing is inferred from it."""
    counts = gather(get_backend().device_count())
    return _free_memory() if any(counts) else [sys.maxsize] * len(counts)


def runs_user_code(job: Job) -> bool:
    """No key can tell whether that has changed."""
    config = job.config
    given = (section.given for section in (config.model, config.data, config.objective, config.optimizer))
    return (
        names_code(config) or job.model.runs_user_code or bool(job.callbacks) or any(each is not None for each in given)
    )


def _settings(job: Job) -> dict[str, object]:
    return {
        name: {key: value for key, value in asdict(section).items() if key not in _IRRELEVANT.get(name, ())}
        for name, section in vars(job.config).items()
        if name not in _IRRELEVANT_SECTIONS
    }


def _structure(block: nn.Module) -> Iterator[object]:
    for path, module in block.named_modules():
        switches = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
        yield path, type(module).__module__, type(module).__qualname__, switches
    for name, tensor in (*block.named_parameters(), *block.named_buffers()):
        yield name, tensor.shape, tensor.dtype, tensor.requires_grad and tensor.grad_dtype


def _plain(value: object) -> object:
    """With a hash for each array. A mixture's work depends on the very tokens."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, _plain(value.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def _machine() -> object:
    backend = get_backend()
    variables = {name: value for name, value in os.environ.items() if _VARIABLES.match(name)}
    hardware = socket.gethostname(), backend.name, backend.describe(), backend.device_count(), torch.get_num_threads()
    return hardware, device_name(backend), variables, _software(type(backend).__module__.rpartition(".")[0])


@cache
def _software(backend: str) -> object:
    """Any installed package may bring a kernel. Our own source changes without its version doing so."""
    installed = sorted({found.name for folder in sys.path for found in Path(folder).glob("*.dist-info")})
    source = hashlib.sha256()
    for spec in filter(None, map(find_spec, filter(None, [backend, *(f"stageloom.{name}" for name in _PACKAGES)]))):
        for folder in spec.submodule_search_locations or ():
            for file in sorted(Path(folder).rglob("*.py")):
                with suppress(OSError):  # An editor may leave a link to nothing.
                    source.update(file.read_bytes())
    return sys.version, torch.__version__, installed, source.hexdigest()
