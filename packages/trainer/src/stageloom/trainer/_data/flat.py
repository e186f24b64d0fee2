"""A microbatch as one row with no padding, in which the answers of an example share their prompt."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._data.rows import DocumentRows, Row, Span
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.store import ANSWER, Store

if TYPE_CHECKING:
    import torch

_MOST_COMPARED = 4096

#: A document alone, or a prompt and then its answers.
Group = list[Span]


class Shape(NamedTuple):
    """What an example adds to a flat row."""

    #: The lengths of its groups.
    groups: tuple[tuple[int, ...], ...]
    labels: int
    #: As `TokenSplit.image_sizes`.
    images: tuple[int, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.groups))


def shape_of(split: TokenSplit, example: int, *, shares: bool) -> Shape:
    groups, marks = _groups(split.store, split.examples.rows(example), shares), split.store.marks
    labels = sum(
        span.stop - span.start - 1 if marks is None else np.count_nonzero(marks[span.start + 1 : span.stop] == ANSWER)
        for group in groups
        for span in group
    )
    images = (split.image_sizes(span.start, span.start + span.inputs) for group in groups for span in group)
    return Shape(_lengths(groups), int(labels), sum(images, ()))


def most_tokens(split: TokenSplit, *, shares: bool) -> int:
    """No example adds more to a flat row."""
    if split.mix:
        return max(most_tokens(part, shares=shares) for part in split.parts)
    examples = split.examples
    if not isinstance(examples, DocumentRows) or examples.width == 1:
        return shape_of(split, examples.widest(), shares=False).tokens
    documents, most = examples.documents, 0
    apart = np.diff(split.store.offsets[documents.start : documents.stop + 1 : examples.width])
    for compared, example in enumerate(np.argsort(-apart, kind="stable")):
        if apart[example] <= most or compared == _MOST_COMPARED:
            return max(most, int(apart[example]))
        most = max(most, shape_of(split, int(example), shares=shares).tokens)
    return most


def flat_microbatch(split: TokenSplit, examples: Sequence[int], device: "torch.device", *, shares: bool) -> Microbatch:
    rows = [split.examples.rows(example) for example in examples]
    widths = {sum(span.inputs for span in each[0]) for each in rows}
    # Only the last window can be shorter, and memory is planned for rows of them.
    if split.window or (len(rows[0]) == 1 and len(widths) == 1):
        return split.microbatch(examples, device)  # Equal rows have no padding, and suit the fastest kernels.
    return _joined(split, [_groups(split.store, each, shares) for each in rows], len(rows[0]), examples, device, True)


def largest_flat(split: TokenSplit, tokens: int, device: "torch.device", *, shares: bool) -> Microbatch:
    """At least so many tokens, all with labels, in the longest documents and the longest shared prompts."""
    rows = split.examples.rows(example := split.examples.widest())
    if split.window:
        return split.largest(-(-tokens // split.window), device)
    # Attention that keeps its scores takes the most for long documents, and the fullest row may have only short ones.
    whole, left = split.examples.longest(), tokens
    examples: list[list[Group]] = []
    while left > 0:
        size = min(whole.inputs, left if shares else -(-left // len(rows)))
        span = Span(whole.start, whole.start + size + (not whole.whole), whole.whole)
        if shares and len(rows) > 1 and size > 1:
            prompt = Span(span.start, span.start + size)
            examples.append([[prompt, *[Span(prompt.stop - 1, span.stop, span.whole)] * len(rows)]])
        else:
            examples.append([[span]] * len(rows))
        left -= sum(map(sum, _lengths(examples[-1])))
    return _joined(split, examples, len(rows), [example] * len(examples), device, False)


def _groups(store: Store, rows: list[Row], shares: bool) -> list[Group]:
    spans = [span for row in rows for span in row if span.inputs]
    if not (shares and len(rows) > 1 and (common := _common_prompt(store, spans))):
        return [[span] for span in spans]
    prompt = Span(spans[0].start, spans[0].start + common + 1)
    return [[prompt, *(Span(span.start + common, span.stop, span.whole) for span in spans)]]


def _common_prompt(store: Store, spans: list[Span]) -> int:
    """Each answer keeps the position that predicts its first token, so a shared position never has a label."""
    most = min(span.inputs for span in spans) - 1
    tokens = np.stack([store.tokens(span.start, span.start + most) for span in spans])
    apart = (tokens != tokens[0]).any(0)
    for span in (span for span in spans if not span.whole):
        apart |= True if store.marks is None else store.marks[span.start + 1 : span.start + 1 + most] == ANSWER
    return int(apart.argmax()) if apart.any() else most


def _lengths(groups: Iterable[Group]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(span.inputs for span in group) for group in groups)


def _joined(
    split: TokenSplit,
    examples: list[list[Group]],
    sides: int,
    indices: Sequence[int],
    device: "torch.device",
    masked: bool,
) -> Microbatch:
    import torch

    groups = [group for example in examples for group in example]
    row, shared = [span for group in groups for span in group], _lengths(groups)
    lengths = tuple(span.inputs for span in row)
    inputs, labels = split.fill([row], sum(lengths), masked)
    starts = (first * bool(at) for first, *rest in shared for at in range(1 + len(rest)))
    positions = np.concatenate([np.arange(start, start + size) for start, size in zip(starts, lengths, strict=True)])
    microbatch = Microbatch(
        input_ids=torch.from_numpy(inputs).to(device),
        labels=torch.from_numpy(labels).to(device),
        position_ids=torch.from_numpy(positions[None]).to(device),
        lengths=(lengths,),
        tokens=int(np.count_nonzero(labels != IGNORED)),
        host_labels=labels,
        examples=tuple(indices),
    )
    if len(shared) < len(lengths):
        microbatch["shared"] = shared
    if sides > 1:
        microbatch["spans"] = _own_spans(shared).reshape(-1, sides, 2).swapaxes(0, 1).reshape(-1, 2)
    return split.with_images(microbatch, [row], device) if masked else microbatch


def _own_spans(groups: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    ends = accumulate(size for group in groups for size in group)
    pieces = ((size, next(ends), bool(at) or len(group) == 1) for group in groups for at, size in enumerate(group))
    return np.array([(end - size, end) for size, end, is_own in pieces if is_own], np.int64)
