"""The order of training. A step's examples depend only on the seed, the step and the global batch."""

import hashlib
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._data.split import Split
from stageloom.trainer._train.schema import Config

if TYPE_CHECKING:
    import torch

# Past this many examples the order is computed, not held, so that memory stops growing with the corpus.
_LONGEST_TABLE = 1 << 20


class TrainingBatches:
    """A new shuffle of all the examples for each epoch. Steps can be asked for in any order."""

    def __init__(self, split: Split, config: Config, device: "torch.device", *, offset: int = 0) -> None:
        """`offset` moves the whole order, for a run that was resumed with another batch size."""
        self._offset = offset
        # A replica uses only some of a step's microbatches, and the Pipeline moves those to the device.
        self._split, self._device = split, device if config.parallel.data == 1 else type(device)("cpu")
        self._batch, self._micro_batch = config.train.global_batch, config.train.micro_batch
        self._seed = config.run.seed
        self._epoch = 0
        self._order = shuffle(len(split), self._seed, 0)

    def at(self, step: int) -> list[Microbatch]:
        """The microbatches of this step, counted from 1."""
        return self._split.microbatches(self.examples(step), self._micro_batch, self._device)

    def prefetched(self, steps: range) -> Generator[list[Microbatch], None, None]:
        """Each step's microbatches. A thread builds the next ones meanwhile, and never touches the device."""
        import torch

        def on_host(step: int) -> list[Microbatch]:
            return self._split.microbatches(self.examples(step), self._micro_batch, torch.device("cpu"))

        def moved(microbatch: Microbatch) -> Microbatch:
            tensors = {key: each.to(self._device) for key, each in microbatch.items() if isinstance(each, torch.Tensor)}
            return cast("Microbatch", {**microbatch, **tensors})

        with ThreadPoolExecutor(1, "stageloom-data") as pool:
            building = [pool.submit(on_host, step) for step in steps[:1]]
            for step in steps:
                microbatches = [moved(each) for each in building.pop().result()]
                if step + 1 in steps:
                    building.append(pool.submit(on_host, step + 1))
                yield microbatches

    def examples(self, step: int) -> list[int]:
        return [self._example(position) for position in range(self.consumed(step - 1), self.consumed(step))]

    def consumed(self, step: int) -> int:
        """How many examples have been used when this step ends."""
        return self._offset + step * self._batch

    def _example(self, position: int) -> int:
        epoch, index = divmod(position, len(self._split))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, shuffle(len(self._split), self._seed, epoch)
        return int(self._order(index))


def shuffle(size: int, seed: int, epoch: int) -> Callable[[int], int]:
    """A permutation of `range(size)`."""
    if size > _LONGEST_TABLE:
        return partial(_feistel, size, f"{seed} {epoch}")
    # RandomState's stream, unlike Generator's, is the same in every NumPy release.
    return np.random.RandomState([seed, epoch]).permutation(size).item


def _feistel(size: int, key: str, index: int) -> int:
    """A Feistel network permutes a power of four. It is applied again until the result falls within `size`."""
    half = 1 << -(-(size - 1).bit_length() // 2)
    while True:
        left, right = divmod(index, half)
        for turn in range(4):
            mixed = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ int.from_bytes(mixed) % half
        index = left * half + right
        if index < size:
            return index
