"""Whether a corpus's tokens will fit on the disk, from a sample of all of it."""

import math
import os
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._data.encoding import Item, SourceReader
from stageloom.trainer._data.records.images import ImagesFoundError

#: Files are not looked into if the room is this many times their size, or `_MARGIN` times what their start suggests.
_AMPLE, _MARGIN = 200, 3
_FIRST_BATCHES, _SAMPLED_BATCHES = 16, 1024
#: A refusal needs the estimate to be over by so many of its standard deviations.
_DEVIATIONS = 4
#: A path's name, and what reads it from its start.
Corpus = tuple[str, Callable[[], SourceReader]]


def free_bytes(folder: Path) -> float:
    """Some network file systems report no size at all. Root may use the reserved blocks."""
    disk = os.statvfs(folder)
    return (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize if disk.f_blocks else math.inf


def check_room(corpora: Sequence[Corpus], folder: Path, cache: Path, tick: Callable[[SourceReader], None]) -> None:
    """The start of a file may be unlike the rest, so it can clear a corpus but never refuse one."""
    free = free_bytes(folder)
    if free > _AMPLE * sum(read().total for _, read in corpora):
        return
    try:
        guesses = [_from_the_start(read()) for _, read in corpora]
        if _MARGIN * sum(size for size, _ in guesses) <= free:
            return
        needed = _if_more_than(free, corpora, guesses, tick)
    # Tokenising reports the first mistake, which this need not be, and notes the images of the path that has them.
    except (UsageError, ImagesFoundError):
        return
    if needed:
        from stageloom.schedules._internal import format_bytes

        raise UsageError(
            f"the tokens of {' and '.join(name for name, _ in corpora)} would take about {format_bytes(needed)}, and "
            f"the disk of {cache} has {format_bytes(free)} free. Set data.cache_dir to a folder with more room, or "
            "free some with `stageloom cache --clear`. If the disk compresses its files, set data.check_disk=false."
        )


def _from_the_start(reader: SourceReader) -> tuple[float, float]:
    """The store's bytes and the number of batches, if the rest were like the first batches."""
    with closing(reader.batches()) as batches, closing(reader.encoded(islice(batches, _FIRST_BATCHES))) as encoded:
        sizes = [each.part.nbytes for each in encoded]
        share = reader.share_read() if len(sizes) == _FIRST_BATCHES else 1
    return sum(sizes) / share, len(sizes) / share


def _if_more_than(
    free: float, corpora: Sequence[Corpus], guesses: list[tuple[float, float]], tick: Callable[[SourceReader], None]
) -> float | None:
    """The bytes that they need. It stops reading once those before that place are sure to be too many."""
    stride = math.ceil(sum(batches for _, batches in guesses) / _SAMPLED_BATCHES)
    total = variance = 0.0
    for index, (_, read) in enumerate(corpora):
        reader, before, weights = read(), total, deque[int]()
        with closing(reader.encoded(_sampled(reader.batches(), stride, weights))) as encoded:
            for each in encoded:
                weight, size = weights.popleft(), each.part.nbytes
                total, variance = total + weight * size, variance + weight * (weight - 1) * size**2
                tick(reader)
                if total - _DEVIATIONS * math.sqrt(variance) > free:
                    # Reading is a few batches ahead.
                    own = (total - before) / reader.share_read()
                    return before + own + sum(size for size, _ in guesses[index + 1 :])
    return None


def _sampled(batches: Iterator[list[Item]], stride: int, weights: deque[int]) -> Iterator[list[Item]]:
    """One at random of every `stride`. `weights` gets the number that each stands for."""
    generator = random.Random(0)
    while True:
        count, chosen = 0, list[Item]()
        for count, batch in enumerate(islice(batches, stride), 1):
            chosen = chosen if generator.randrange(count) else batch
        if not count:
            return
        weights.append(count)
        yield chosen
