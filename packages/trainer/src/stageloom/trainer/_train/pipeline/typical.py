"""What a run's microbatches will be like, from its first steps. Memory is planned on the largest, and time on these."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist

from stageloom.core import get_backend
from stageloom.trainer._data.batching import Batching, Size
from stageloom.trainer._data.flat import largest_flat, most_tokens
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._model.flops import Flops
from stageloom.trainer._train.job import Job

_EXAMPLES, _FEWEST_STEPS, _MOST_STEPS = 1024, 2, 64
_MICROBATCHES = 32
#: How many steps it takes to tell a usual one.
_ENOUGH_STEPS = 10
_NEARLY = 0.95
#: What a wrong number of labels costs a sample, beside a wrong number of tokens.
_LABELS_MATTER = 0.3


@dataclass
class FirstSteps:
    """The same steps whatever the run's length, so that a resumed or extended run is batched as it was."""

    job: Job
    flops: Flops | None
    _groups: dict[int, list[list[list[Size]]]] = field(default_factory=dict)

    def batching(self, rows: int, *, reads_pixels: bool = True) -> Batching:
        """This rank's."""
        parallel, batching = self.job.config.parallel, replace(self._plain, rows=rows)
        replica = dist.get_rank() // (parallel.context * parallel.tensor) % parallel.data if parallel.data > 1 else 0
        cap = None if self.job.config.train.micro_batch else self._cap(rows)
        pixel_cap = self._pixel_cap(rows)
        return replace(batching, cap=cap, replica=replica, pixel_cap=pixel_cap, reads_pixels=reads_pixels)

    def tokens(self, rows: int) -> list[list[int]]:
        """Of each microbatch, for each replica of each step, if they are regrouped."""
        return [[sum(size.tokens for size in group) for group in groups] for groups in self._regrouped(rows)]

    def largest(self, rows: int) -> Any:
        split, device = self.job.data.train, get_backend().device
        if not (self.job.flat and isinstance(split, TokenSplit)):
            return split.largest(rows, device)
        tokens = self.batching(rows).cap or rows * self._most
        if not self._images:
            return largest_flat(split, tokens, device, shares=self.job.shares)
        host, shares = torch.device("cpu"), self.job.shares
        return self._images.filled(
            lambda more: largest_flat(split, tokens + more, host, shares=shares), self._pixel_cap(rows), device
        )

    def typical(self, rows: int) -> Any:
        """The first steps' microbatch that is nearest their mean. None if that is about the largest."""
        split, batching, host = self.job.data.train, self.batching(rows), torch.device("cpu")
        if not isinstance(split, TokenSplit):
            return None
        first: list[Any] = []
        for examples, sizes in zip(self._examples, self._sizes, strict=True):
            groups = [group for own in batching.groups(len(examples), sizes) for group in own]
            groups = [group for group in groups if batching.cap or len(group) == rows]
            spread = groups[:: -(-len(groups) // _MICROBATCHES)]
            first += [
                replace(batching, reads_pixels=False).build(split, [examples[at] for at in group], host)
                for group in spread
            ]
            if len(first) >= _MICROBATCHES:
                break
        tokens, labels = fmean(each["input_ids"].numel() for each in first), fmean(each["tokens"] for each in first)
        largest = self.largest(rows)
        is_full = tokens >= _NEARLY * largest["input_ids"].numel() and labels >= _NEARLY * largest["tokens"]
        pixels = fmean(map(_pixels, first))
        if is_full and pixels >= _NEARLY * _pixels(largest) and 2 * fmean(map(_scores, first)) >= _scores(largest):
            return None

        def distance(each: Any) -> float:
            apart = abs(each["tokens"] - labels) / (labels or 1)
            seen = abs(_pixels(each) / pixels - 1) if pixels else 0
            return float(abs(each["input_ids"].numel() / tokens - 1) + _LABELS_MATTER * apart + seen)

        # Where few have images, the nearest has none, and the tower would be planned as if it cost nothing.
        first = [each for each in first if _pixels(each)] or first
        return batching.build(split, min(first, key=distance)["examples"], get_backend().device)

    def usual_flops(self, *, after: int) -> float:
        """Of the median step among those still to come, or if few are, among all. 0 if they are not known."""
        return median(coming if len(coming := self._flops[after:]) >= _ENOUGH_STEPS else self._flops)

    @cached_property
    def _flops(self) -> list[float]:
        """Of those that the run has."""
        steps = (
            sizes or self._plain.sizes(self.job.data.train, examples)
            for examples, sizes in zip(self._examples[: self.job.config.train.steps], self._sizes, strict=False)
        )
        return [sum(size.flops for size in sizes) for sizes in steps]

    def _cap(self, rows: int) -> int:
        return max(self._most, *map(max, self.tokens(rows)))

    def _pixel_cap(self, rows: int) -> int:
        if not self._images:
            return 0
        sides = 1 if self.job.shares else len(self._images.examples.rows(0))
        most: int = self._images.most_in_a_document * sides
        if self.job.config.train.micro_batch:
            return rows * most
        return max(most, *(sum(size.pixels for size in group) for own in self._regrouped(rows) for group in own))

    def _regrouped(self, rows: int) -> list[list[list[Size]]]:
        if rows not in self._groups:
            regrouped = replace(self._plain, rows=rows, cap=0)
            self._groups[rows] = [
                [[sizes[at] for at in group] for group in groups]
                for sizes in self._sizes
                for groups in regrouped.groups(len(sizes), sizes)
            ]
        return self._groups[rows]

    @property
    def _images(self) -> Any:
        """The training split, if it is an ImageSplit."""
        return self.job.data.train if self.job.config.model.tower else None

    @cached_property
    def _plain(self) -> Batching:
        job = self.job
        return Batching(1, job.flat, job.shares, flops=self.flops, replicas=job.config.parallel.data)

    @cached_property
    def _examples(self) -> list[Sequence[int]]:
        batches = self.job.batches(torch.device("cpu"))
        steps = min(max(-(-_EXAMPLES // batches.batch), _FEWEST_STEPS), _MOST_STEPS)
        return [batches.examples(step) for step in range(1, steps + 1)]

    @cached_property
    def _sizes(self) -> list[list[Size]]:
        if self.job.config.train.micro_batch:
            return [[] for _ in self._examples]
        return [self._plain.sizes(self.job.data.train, examples) for examples in self._examples]

    @cached_property
    def _most(self) -> int:
        assert isinstance(self.job.data.train, TokenSplit)
        return most_tokens(self.job.data.train, shares=self.job.shares)


def _pixels(microbatch: Any) -> int:
    return int(microbatch["images"].size) if "images" in microbatch else 0


def _scores(microbatch: Any) -> int:
    """Roughly, of attention."""
    return sum(length**2 for row in microbatch["lengths"] for length in row)
