"""How a step's examples are divided among the replicas, and into microbatches."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from stageloom.trainer._data.base import Split
from stageloom.trainer._data.flat import Shape, flat_microbatch, shape_of
from stageloom.trainer._data.split import TokenSplit

if TYPE_CHECKING:
    import torch


class Size(NamedTuple):
    """An example's part in a flat row."""

    tokens: int
    flops: float
    #: How many values its images' pixels have.
    pixels: int = 0


class Microbatches(list[Any]):
    """One replica's, with the figures of the whole step."""

    #: What the logged speed counts.
    tokens = 0
    #: 0 if they are not known.
    flops = 0.0


@dataclass(frozen=True)
class Batching:
    """With `rows` alone, one process takes that many examples at a time, in order and padded."""

    #: The examples in a microbatch or, with a `cap`, their mean number.
    rows: int
    flat: bool = False
    #: Whether the answers of an example share their prompt.
    shares: bool = False
    #: With it the examples are regrouped into microbatches of equal FLOPs, and of at most so many tokens.
    cap: int | None = None
    flops: Callable[[Shape], float] | None = None
    replica: int = 0
    replicas: int = 1
    #: Beside `cap`, the most pixels' values in a microbatch.
    pixel_cap: int = 0
    #: Only a rank with the model's first block needs them.
    reads_pixels: bool = True

    def microbatches(
        self, split: Split, examples: Sequence[int], device: "torch.device", drawn: int = 0
    ) -> Microbatches:
        """Only this replica's are built. `drawn` is how many examples the run has used before these."""
        sizes = self.sizes(split, examples)
        own = self.groups(len(examples), sizes)[self.replica]

        def build(places: Sequence[int]) -> Any:
            return self.build(split, [examples[at] for at in places], device, drawn + places[0])

        # Only the main thread touches a device.
        with ThreadPoolExecutor(split.threads, "stageloom-images") as pool:
            built = Microbatches((pool.map if split.threads > 1 and device.type == "cpu" else map)(build, own))
        built.tokens, built.flops = split.count(examples), sum(size.flops for size in sizes)
        return built

    def sweep(
        self, split: Split, batch: int, device: "torch.device", only: range | None = None
    ) -> Iterator[Microbatches]:
        """Every example once, `batch` at a time."""
        examples = range(len(split)) if only is None else only
        for start in range(0, len(examples), batch):
            yield self.microbatches(split, examples[start : start + batch], device, examples[start])

    def build(self, split: Split, examples: Sequence[int], device: "torch.device", drawn: int = 0) -> Any:
        if isinstance(split, TokenSplit) and not self.reads_pixels:
            split = split.without_pixels
        if self.flat and isinstance(split, TokenSplit):
            return flat_microbatch(split, examples, device, shares=self.shares)
        return split.microbatch(examples, device, drawn)

    def sizes(self, split: Split, examples: Sequence[int]) -> list[Size]:
        if self.flops is None or not isinstance(split, TokenSplit):
            return []
        shapes = (shape_of(split, example, shares=self.shares) for example in examples)
        padded = split.window
        return [Size(max(shape.tokens, padded), self.flops(shape), sum(shape.images)) for shape in shapes]

    def groups(self, examples: int, sizes: Sequence[Size]) -> list[list[Sequence[int]]]:
        """For each replica, its microbatches, as places in the step."""
        places = range(examples)
        if self.cap is None:
            # Each replica takes a run of the microbatches that one process would have.
            whole: list[Sequence[int]] = [places[at : at + self.rows] for at in places[:: self.rows]]
            size, larger = divmod(len(whole), self.replicas)
            starts = [replica * size + min(replica, larger) for replica in range(self.replicas + 1)]
            return [whole[starts[replica] : starts[replica + 1]] for replica in range(self.replicas)]
        count = -(-examples // (self.rows * self.replicas))
        shares = _balanced(places, sizes, self.replicas)
        return [_heaviest_inside(_balanced(share, sizes, count, self.cap, self.pixel_cap)) for share in shares] + [
            []
        ] * (self.replicas - len(shares))


def _balanced(
    places: Sequence[int], sizes: Sequence[Size], count: int, cap: int = 0, pixel_cap: int = 0
) -> list[list[int]]:
    """Lightest first. Each example, from the dearest, joins the lightest group with room, or else begins another."""
    groups: list[tuple[float, int, int, list[int]]] = []
    for place in sorted(places, key=lambda at: -sizes[at].flops):
        (tokens, flops, pixels), may_join = sizes[place], len(groups) >= count
        full = []
        while may_join and groups and cap and (groups[0][1] + tokens > cap or groups[0][2] + pixels > pixel_cap):
            full.append(heapq.heappop(groups))
        load, held, seen, members = heapq.heappop(groups) if may_join and groups else (0.0, 0, 0, [])
        members.append(place)
        for group in (*full, (load + flops, held + tokens, seen + pixels, members)):
            heapq.heappush(groups, group)
    return [sorted(members) for *_, members in sorted(groups)]


def _heaviest_inside(groups: list[list[int]]) -> list[Sequence[int]]:
    """A pipeline fills and drains with the light ones, and neighbours differ little."""
    return [*groups[::2], *reversed(groups[1::2])]
