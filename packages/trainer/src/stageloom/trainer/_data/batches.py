"""The order of training. A step's examples depend only on the seed, the step and the global batch."""

import hashlib
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stageloom.trainer._data.base import Source, Split
from stageloom.trainer._data.batching import Batching, Microbatches
from stageloom.trainer._data.turns import turns_for
from stageloom.trainer._text import counted

if TYPE_CHECKING:
    import torch

# Past this many examples the order is computed, not held, so that memory stops growing with the corpus.
_LONGEST_TABLE = 1 << 20


class TrainingBatches:
    """The sources take turns, and each is shuffled anew for each pass. Steps can be asked for in any order."""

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
        self._sources = split.sources or [Source("", range(len(split)), split.fingerprint, 1)]
        self._turns = turns_for(tuple(source.weight for source in self._sources))
        #: Each source's latest epoch, and its order.
        self._orders: dict[int, tuple[int, Callable[[int], int]]] = {}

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
            real = {key: t for key, t in microbatch.items() if torch.is_tensor(t) and not t.is_meta}
            return microbatch | {key: t.to(self._device) for key, t in real.items()}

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
        counts = zip(self._sources, self._turns.counts(self.consumed(step)), strict=True)
        return self._skipped | {each.fingerprint: self._skip(each) + count for each, count in counts}

    def describe_start(self, unit: str) -> str:
        used = self.used(0)
        places = (
            f"{each.name or 'the data'} "
            + (f"goes on after {counted(n, unit)}" if (n := used[each.fingerprint]) else "starts from its beginning")
            for each in self._sources
        )
        return "; ".join(places)

    def _skip(self, source: Source) -> int:
        return self._skipped.get(source.fingerprint, 0)

    def _example(self, position: int) -> int:
        number, earlier = self._turns.at(position)
        source = self._sources[number]
        epoch, index = divmod(earlier + self._skip(source), len(source.examples))
        if (order := self._orders.get(number)) is None or order[0] != epoch:
            order = self._orders[number] = epoch, shuffle(len(source.examples), self._seed, epoch)
        return source.examples[order[1](index)]


def describe_repeats(split: Split, examples: int) -> str:
    """How often a run of so many examples goes through each source."""
    weights = tuple(source.weight for source in split.sources)
    shares = (
        f"{each.name} {100 * each.weight / sum(weights):.3g}%, {_figure(count / len(each.examples))} times over"
        for each, count in zip(split.sources, turns_for(weights).counts(examples), strict=True)
    )
    return "; ".join(shares)


def _figure(times: float) -> str:
    return f"{times:.3g}" if times < 100 else f"{times:,.0f}"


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
