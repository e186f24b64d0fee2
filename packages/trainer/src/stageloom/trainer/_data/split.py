"""Tokenised examples, as microbatches."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from stageloom.trainer._data.base import Source, Split
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._data.rows import Examples, Row, Windows
from stageloom.trainer._data.stores.store import ANSWER, Store

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class TokenSplit(Split):
    """Rows of a store's tokens, padded on the right."""

    prefetches = True
    store: Store
    examples: Examples
    fingerprint: str
    #: Its size in words, such as `12 pairs`.
    size: str
    #: Where its tokens begin in the store.
    start: int = field(default=0, kw_only=True)
    sources: Sequence[Source] = field(default=(), kw_only=True)
    #: What knows the sources' own splits, if it is a mix.
    mix: Any = field(default=None, kw_only=True)

    @property
    def parts(self) -> Sequence[Self]:
        """Each source's own split, with its own store."""
        return self.mix.splits if self.mix else [self]

    def origin(self, example: int) -> tuple[Self, int]:
        """The one of `parts` that has this example, and its number there."""
        return self.mix.origin(example) if self.mix else (self, example)

    @property
    def window(self) -> int:
        """The rows' width if they are all windows of packed text, and otherwise 0."""
        widths = [part.examples.width if isinstance(part.examples, Windows) else 0 for part in self.parts]
        return max(widths) if all(widths) else 0

    def beside(self, start: int, stop: int) -> bytes:
        """What else tells a document from another with the same tokens, such as its images."""
        return b""

    @property
    def without_pixels(self) -> Self:
        """For a rank that does not read its images."""
        return self

    def image_sizes(self, start: int, stop: int) -> tuple[int, ...]:
        """How many values the pixels have, of each image that begins in a range of tokens."""
        return ()

    def with_images(self, microbatch: Microbatch, rows: Sequence[Row], device: "torch.device") -> Microbatch:
        return microbatch

    def __len__(self) -> int:
        return len(self.examples)

    def microbatch(self, examples: Sequence[int], device: "torch.device", drawn: int = 0) -> Microbatch:
        return self._microbatch(examples, device)

    def largest(self, rows: int, device: "torch.device") -> Microbatch:
        """The longest example in every row, with a label on its prompt too."""
        import torch

        largest = self._microbatch([self.examples.widest()] * rows, device, masked=False)
        if any(len(row) > 1 for part in self.parts for row in part.examples.rows(part.examples.widest())):
            # Keeping documents apart takes memory, and so does a long one where attention keeps its scores.
            width = largest["input_ids"].shape[1]
            largest["lengths"] = ((width - 1, 1),) * rows
            largest["position_ids"] = torch.from_numpy(positions(largest["lengths"], width)).to(device)
        return largest

    def tokens(self, microbatch: Microbatch) -> int:
        return sum(map(sum, microbatch["lengths"]))

    def extent(self, microbatch: Microbatch) -> tuple[int, int]:
        rows, length = microbatch["input_ids"].shape
        return rows, length

    def count(self, examples: Sequence[int]) -> int:
        return sum(span.inputs for example in examples for row in self.examples.rows(example) for span in row)

    def _microbatch(self, examples: Sequence[int], device: "torch.device", *, masked: bool = True) -> Microbatch:
        # Data is prepared, and mistakes in it are reported, without the seconds that this import takes.
        import torch

        rows = [row for side in zip(*map(self.examples.rows, examples), strict=True) for row in side]
        lengths = tuple(tuple(span.inputs for span in row) for row in rows)
        inputs, labels = self.fill(rows, max(map(sum, lengths)), masked)
        microbatch = Microbatch(
            input_ids=torch.from_numpy(inputs).to(device),
            labels=torch.from_numpy(labels).to(device),
            lengths=lengths,
            tokens=int(np.count_nonzero(labels != IGNORED)),
            host_labels=labels,
            examples=tuple(examples),
        )
        if any(len(row) > 1 for row in rows):
            microbatch["position_ids"] = torch.from_numpy(positions(lengths, inputs.shape[1])).to(device)
        return self.with_images(microbatch, rows, device) if masked else microbatch

    def fill(self, rows: list[Row], width: int, masked: bool) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        # Nothing attends to padding or is learnt from it, so any token serves and no pad token is needed.
        inputs = np.zeros((len(rows), width), np.int64)
        labels = np.full_like(inputs, IGNORED)
        for index, row in enumerate(rows):
            at = 0
            for span in row:
                tokens = self.store.tokens(span.start, span.stop)
                inputs[index, at : at + span.inputs] = tokens[: span.inputs]
                targets = labels[index, at : at + len(tokens) - 1]
                targets[:] = tokens[1:]
                if masked and self.store.marks is not None:
                    targets[self.store.marks[span.start + 1 : span.stop] != ANSWER] = IGNORED
                at += span.inputs
        return inputs, labels


def positions(lengths: Sequence[Sequence[int]], width: int) -> NDArray[np.int64]:
    counting = np.arange(width, dtype=np.int64)
    return np.stack([np.concatenate([counting[:size] for size in (*row, width - sum(row))]) for row in lengths])
