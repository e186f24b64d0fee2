"""A torch Dataset as a run's data: its examples as they are, or as records to tokenise."""

import base64
import json
import random
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate

from stageloom.core import UsageError
from stageloom.core._internal import one_thread
from stageloom.trainer._data.base import Data, Split
from stageloom.trainer._data.config import USUAL_LENGTH, DataConfig
from stageloom.trainer._data.stores.cache import digest
from stageloom.trainer._text import counted
from stageloom.trainer._torch_private import tree_leaves, tree_map_only
from stageloom.trainer._user_code import blaming, build_named

_SAMPLED = 16


def open_datasets(config: DataConfig) -> list[Any]:
    """The training one, and the held-out one if there is any."""
    named = {"data.function": config.function, "data.held_out_function": config.held_out_function}
    datasets = list(config.given or (build_named(name, key, {}, object) for key, name in named.items() if name))
    for key, dataset in zip(named, datasets, strict=False):
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, IterableDataset | Mapping | str):
            raise UsageError(
                f"{key}={named[key]} is a {type(dataset).__name__}. Give a Dataset with __len__ and __getitem__, which "
                "can be shuffled and resumed, and not a DataLoader or a stream. Files go in data.path."
            )
        if not len(dataset):
            raise UsageError(f"{key}={named[key]} has no examples")
    return datasets


def dataset_data(datasets: Sequence[Any], name: str, seed: int) -> Data:
    with blaming(f"reading {name}"), one_thread():
        train, held_out, *_ = *(DatasetSplit(each, seed) for each in datasets), None
    sizes = f"{name}: {counted(len(datasets[0]), 'example')} to train on, {len(held_out or ()) or 'none'} held out"
    assert train
    return Data(train=train, held_out=held_out, lines=(sizes,))


class DatasetSplit(Split):
    """Each example is fetched under a seed of its own, so that every rank, and a resumed run, augments it alike."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        sample = [self.microbatch([at], torch.device("cpu")) for at in range(0, len(self), -(-len(self) // _SAMPLED))]
        self.fingerprint = digest([len(self), *map(_summary, tree_leaves(sample))])

    def __len__(self) -> int:
        return len(self._dataset)

    def microbatch(self, examples: Sequence[int], device: torch.device, drawn: int = 0) -> Any:
        def fetch(position: int, example: int) -> Any:
            _seed_all(self._seed, position)
            return self._dataset[example]

        with _generators_kept():
            fetched = [fetch(*each) for each in enumerate(examples, drawn)]
            collated = _collate_of(self._dataset)(fetched)
        # torch does not look inside a tokenizer's BatchEncoding.
        collated = dict(collated) if isinstance(collated, UserDict) else collated
        # A block may write to its microbatch, and a `collate` may hand on the Dataset's own tensors.
        return tree_map_only(torch.Tensor, lambda each: each.to(device, copy=True), collated)

    def largest(self, rows: int, device: torch.device) -> Any:
        return self.microbatch([at % len(self) for at in range(rows)], device)

    def tokens(self, microbatch: Any) -> int:
        tensors = (each for each in tree_leaves(microbatch) if isinstance(each, torch.Tensor) and each.dim())
        return len(next(tensors, "_"))

    def extent(self, microbatch: Any) -> tuple[int, int]:
        return self.tokens(microbatch), USUAL_LENGTH


def write_records(dataset: Any, name: str, path: Path, seed: int) -> str:
    """As JSON Lines, so that they are read, and their tokens cached, as any file's are."""
    with blaming(f"reading {name}"), one_thread(), _generators_kept(), path.open("w") as file:
        _seed_all(seed, 0)
        for at in range(len(dataset)):
            if not isinstance(record := dataset[at], Mapping | str):
                raise UsageError(
                    f"example {at} of {name} is a {type(record).__name__}. This model or objective takes records, such "
                    'as {"text": ...} or {"input_ids": ...}. Other examples need a model and an objective of your own.'
                )
            record = {"text": record} if isinstance(record, str) else dict(record)
            print(json.dumps(record, default=_as_json), file=file)
    return str(path)


def _as_json(value: Any) -> object:
    """An array, or an image as `datasets` gives one: decoded, or as its file's bytes."""
    if isinstance(value, bytes):
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if not hasattr(value, "getexif"):
        return value.tolist()
    from stageloom.trainer._data.images.decoding import embedded

    return embedded(value)


def _collate_of(dataset: Any) -> Any:
    """The parts that `random_split` gives keep that of the whole."""
    if isinstance(dataset, Subset) and not hasattr(dataset, "collate"):
        return _collate_of(dataset.dataset)
    return getattr(dataset, "collate", default_collate)


def _seed_all(seed: int, position: int) -> None:
    mixed = int(digest([seed, position])[:8], 16)
    random.seed(mixed)
    np.random.seed(mixed)
    torch.default_generator.manual_seed(mixed)


@contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _summary(value: object) -> object:
    """Floats only roughly, since another machine may round an augmentation differently."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, str | int) else None
    is_exact = not (value.is_floating_point() or value.is_complex())
    return [*value.shape, digest(value.tolist()) if is_exact else f"{value.abs().double().mean():.2e}"]
