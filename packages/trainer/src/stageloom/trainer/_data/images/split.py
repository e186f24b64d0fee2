"""Microbatches with their images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, cycle
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray

from stageloom.core import UsageError
from stageloom.trainer._data.images.processor import Arrays, Processor
from stageloom.trainer._data.images.store import ImageStore, is_same
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._data.rows import DocumentRows, Row
from stageloom.trainer._data.split import TokenSplit

#: From one document's tokens and its images' inputs, without pixels, to its positions as [axes, tokens].
Positions = Callable[[NDArray[np.int64], Arrays], NDArray[np.int64]]


class Images:
    """Which images each of a microbatch's documents has. The pipeline's checks and copies do not look inside it."""

    __slots__ = ("_split", "by_document")

    def __init__(self, split: "ImageSplit", by_document: Sequence[Sequence[int]]) -> None:
        self._split, self.by_document = split, by_document

    @property
    def keys(self) -> list[str]:
        """Those of the microbatch that are for the model."""
        return self._split.processor.keys

    @property
    def size(self) -> int:
        """How many values the tower is given."""
        return sum(int(self._split.images.sizes[image]) for own in self.by_document for image in own)

    def alone(self, document: int, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the processor gives the model for one document, whose `tokens` these are."""
        if not (images := [self._split.images.open(image) for image in self.by_document[document]]):
            return {}
        inputs = self._split.processor.inputs(images, tokens.cpu().numpy()[None])
        return {key: torch.from_numpy(each).to(tokens.device) for key, each in inputs.items()}

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Images({[list(own) for own in self.by_document]})"


@dataclass(frozen=True)
class ImageSplit(TokenSplit):
    """A microbatch also has the processor's inputs for its images, if it has any."""

    # Pillow decodes and resizes outside Python's lock.
    threads = 4
    processor: Processor
    positions: Positions | None = None
    #: Without it, pixels are on the meta device, and no image is read.
    reads_pixels: bool = True

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def images(self) -> ImageStore:
        return ImageStore([part.store for part in self.parts], self._shifts)

    @cached_property
    def without_pixels(self) -> Self:
        return replace(self, reads_pixels=False)

    def beside(self, start: int, stop: int) -> bytes:
        return b"".join(map(self.images.sha256, self.images.within(start, stop)))

    def image_sizes(self, start: int, stop: int) -> tuple[int, ...]:
        own = self.images.within(start, stop)
        return tuple(self.images.sizes[own.start : own.stop].tolist())

    def with_images(self, microbatch: Microbatch, rows: Sequence[Row], device: torch.device) -> Microbatch:
        own = [self.images.within(span.start, span.start + span.inputs) for row in rows for span in row]
        return self._added(microbatch, own, device)

    def largest(self, rows: int, device: torch.device) -> Microbatch:
        """Every row is the longest, and has the images of the row that has the most."""
        text = super().largest(rows, torch.device("cpu"))
        return self._placed(text, len(text["lengths"]) * self.most_in_a_document, device)[0]

    def filled(self, text: Callable[[int], Microbatch], size: int, device: torch.device) -> Microbatch:
        """`text(0)`, with images of at least this size over its tokens. `text(n)` has room for n more tokens."""
        more = 0
        size = size if self._heaviest else 0
        while not (found := self._placed(text(more), size, device))[1]:
            more += max(len(self._tokens(image)) for image in self._heaviest) + 1
        return found[0]

    @property
    def most_in_a_document(self) -> int:
        return sum(int(self.images.sizes[image]) for image in self._heaviest)

    @property
    def _shifts(self) -> Sequence[int]:
        return list(vars(self.store).get("starts", [0]))

    @cached_property
    def _heaviest(self) -> range:
        """The images of the document that has the most."""
        found, sums = [range(0)], np.concatenate([[0], self.images.sizes.cumsum()])
        for part, shift in zip(self.parts, self._shifts, strict=False):
            if isinstance(part.examples, DocumentRows) and (own := part.examples.documents):
                firsts = np.searchsorted(self.images.starts, part.store.offsets[own.start : own.stop + 1] + shift)
                found.append(range(*firsts[np.diff(sums[firsts]).argmax() :][:2]))
        return max(found, key=lambda images: int(sums[images.stop] - sums[images.start]))

    def _tokens(self, image: int) -> list[int]:
        return self.processor.tokens(self.images.layout(image))

    def _placed(self, text: Microbatch, size: int, device: torch.device) -> tuple[Microbatch, bool]:
        """With images in place of its first tokens, and whether all have found room."""
        tokens = text["input_ids"].numpy()
        plain = min(set(range(len(marked := self.processor.marked_tokens) + 1)).difference(marked))
        tokens[np.isin(tokens, marked)] = plain
        pieces = list(_pieces(text))
        room, own = [slice(start, stop) for _, start, stop in pieces], [list[int]() for _ in pieces]
        for image in cycle(self._heaviest):
            new = [*self._tokens(image), plain]
            at = next((at for at, left in enumerate(room) if left.stop - left.start >= len(new)), None)
            if size <= 0 or at is None:
                break
            tokens[pieces[at][0], room[at].start : room[at].start + len(new)] = new
            room[at], size = slice(room[at].start + len(new), room[at].stop), size - int(self.images.sizes[image])
            own[at].append(image)
        return self._added(text, own, device), size <= 0

    def _added(self, microbatch: Microbatch, own: Sequence[Sequence[int]], device: torch.device) -> Microbatch:
        found: dict[str, Any] = dict(microbatch)
        if images := [image for each in own for image in each]:
            tokens, layouts = microbatch["input_ids"].cpu().numpy(), {each: self.images.layout(each) for each in images}
            arrays = self.processor.joined([layouts[image].arrays for image in images])
            arrays |= self.processor.token_types(tokens)
            if self.reads_pixels:
                pixels = {image: self._pixels(image) for image in layouts}
                arrays |= self.processor.joined([pixels[image] for image in images])
            else:
                for key in layouts[images[0]].pixels:
                    shape = self.processor.joined_shape(key, [layouts[image].pixels[key] for image in images])
                    found[key] = torch.empty(shape, dtype=torch.float32, device="meta")
            if self.positions:
                arrays["position_ids"] = self._positions(self.positions, microbatch, own)
            found |= {key: torch.from_numpy(each) for key, each in arrays.items()} | {"images": Images(self, own)}
        moved = {key: t.to(device) for key, t in found.items() if isinstance(t, torch.Tensor) and not t.is_meta}
        return cast("Microbatch", found | moved)

    def _pixels(self, image: int) -> Arrays:
        layout, pixels = self.processor.prepared(self.images.open(image), "an image")
        if not is_same(layout, self.images.layout(image)):
            raise UsageError("the model's processor lays out an image by its content, and only its size may matter")
        return pixels

    def _positions(self, of: Positions, microbatch: Microbatch, own: Sequence[Sequence[int]]) -> NDArray[np.int64]:
        """Each document's are those that it has alone. An answer's go on from its shared prompt's."""
        tokens, pieces = microbatch["input_ids"].cpu().numpy(), list(_pieces(microbatch))
        groups = microbatch.get("shared") or [(0,)] * len(pieces)
        ends = accumulate(map(len, groups))
        prompts = [end - len(group) for group, end in zip(groups, ends, strict=True) for _ in group]
        found = None
        for at, (prompt, (row, start, stop)) in enumerate(zip(prompts, pieces, strict=True)):
            parts = list(dict.fromkeys((prompt, at)))
            whole = np.concatenate([tokens[pieces[each][0], pieces[each][1] : pieces[each][2]] for each in parts])
            arrays = [self.images.layout(image).arrays for each in parts for image in own[each]]
            inputs = (self.processor.joined(arrays) if arrays else {}) | self.processor.token_types(whole[None])
            positions = of(whole, inputs)
            found = np.zeros((len(positions), *tokens.shape), np.int64) if found is None else found
            found[:, row, start:stop] = positions[:, start - stop :]
        assert found is not None
        return found


def _pieces(microbatch: Microbatch) -> Iterator[tuple[int, int, int]]:
    """Each document's row, start and stop."""
    for row, lengths in enumerate(microbatch["lengths"]):
        yield from ((row, stop - size, stop) for size, stop in zip(lengths, accumulate(lengths), strict=True))
