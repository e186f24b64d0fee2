"""The order of training. A step's examples depend only on the seed, the step and the global batch."""

import hashlib
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stageloom.trainer._data.base import Split
from stageloom.trainer._data.batching import Batching, Microbatches
from stageloom.trainer._text import counted

if TYPE_CHECKING:
    import torch

# Past this many examples the order is computed, not held, so that memory stops growing with the corpus.
_LONGEST_TABLE = 1 << 20


class TrainingBatches:
    """A new shuffle of all the examples for each epoch. Steps can be asked for in any order."""

    def __init__(
        self,
        split: Split,
        device: "torch.device",
        *,
        batch: int,
        batching: Batching,
        seed: int,
        offset: int = 0,
        skipped: Mapping[str, int] | None = None,
    ) -> None:
        """`offset` moves the whole order, for a run that was resumed with another batch size.

        `skipped` is what `used` gave in the run that this one started from.
        """
        self.split, self.batch, self.batching = split, batch, batching
        self._device, self._seed, self._offset = device, seed, offset
        self._skipped = dict(skipped or {})
        self._epoch, self._order = 0, shuffle(len(split), seed, 0)

    def at(self, step: int, device: "torch.device | None" = None) -> Microbatches:
        """This replica's microbatches of a step, counted from 1."""
        examples, drawn = self.examples(step), self.consumed(step - 1)
        return self.batching.microbatches(self.split, examples, device or self._device, drawn)

    def prefetched(self, steps: range) -> Generator[Microbatches, None, None]:
        """Each step's microbatches. A thread builds the next ones meanwhile, and never touches the device."""
        import torch

        if not self.split.prefetches:
            yield from map(self.at, steps)
            return

        def moved(microbatch: dict[str, Any]) -> dict[str, Any]:
            return microbatch | {key: t.to(self._device) for key, t in microbatch.items() if torch.is_tensor(t)}

        with ThreadPoolExecutor(1, "stageloom-data") as pool:
            building = [pool.submit(self.at, step, torch.device("cpu")) for step in steps[:1]]
            for step in steps:
                microbatches = building.pop().result()
                microbatches[:] = map(moved, microbatches)
                if step + 1 in steps:
                    building.append(pool.submit(self.at, step + 1, torch.device("cpu")))
                yield microbatches

    def restarted(self) -> "TrainingBatches":
        """The order from its very first example."""
        return TrainingBatches(
            self.split, self._device, batch=self.batch, batching=self.batching, seed=self._seed, skipped=self._skipped
        )

    def examples(self, step: int) -> list[int]:
        return [self._example(position) for position in range(self.consumed(step - 1), self.consumed(step))]

    def consumed(self, step: int) -> int:
        """How many examples have been used when this step ends."""
        return self._offset + step * self.batch

    def used(self, step: int) -> dict[str, int]:
        """How far each source's order has come when this step ends, by its fingerprint."""
        key = self.split.fingerprint
        return self._skipped | {key: self._skipped.get(key, 0) + self.consumed(step)}

    def describe_start(self, unit: str) -> str:
        used = self.used(0)[self.split.fingerprint]
        return f"the data goes on after {counted(used, unit)}" if used else "the data starts from its beginning"

    def _example(self, position: int) -> int:
        epoch, index = divmod(position + self._skipped.get(self.split.fingerprint, 0), len(self.split))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, shuffle(len(self.split), self._seed, epoch)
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
