"""Examples for an encoder-decoder. Each is one document: a source, marked as a prompt, and then a target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig, Task
from stageloom.trainer._data.microbatch import IGNORED, Microbatch
from stageloom.trainer._data.records.columns import Columns, Fields
from stageloom.trainer._data.records.directions import exclusion
from stageloom.trainer._data.records.messages import PARTS, is_learnt
from stageloom.trainer._data.records.record import BadRecordError, lines_of, shown
from stageloom.trainer._data.records.shapes import recognise
from stageloom.trainer._data.records.values import is_missing
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.stores.store import ANSWER, Marked, StoreWriter, map_array
from stageloom.trainer._data.tokens.pieces import Piece, encode_pieces
from stageloom.trainer._data.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

UNLABELLED = -1
_BATCH = 2048
# No token is as long, so a text can be cut this early without changing the tokens that are kept.
_CHARACTERS_A_TOKEN = 64
Tokens = Sequence[int] | NDArray[Any]


class PairMicrobatch(Microbatch):
    """It adds what the encoder reads, true where that is not padding, and each row's class or -1."""

    source_ids: "torch.Tensor"
    source_mask: "torch.Tensor"
    class_labels: "torch.Tensor"


@dataclass(frozen=True)
class Seq2seqFormat:
    """A source and a target for each example."""

    kind: str
    #: How many classes its label may have, or 0 if labels are not read.
    classes: int

    def cache_key(self) -> object:
        return {"kind": self.kind, "seq2seq": True, "classes": self.classes}

    def check(self, facts: dict[str, Any], path: str) -> None:
        if self.classes and not facts["labelled"]:
            raise UsageError(
                f"a loss under hiddens.loss reads classes, and no record of {path} has one. "
                "Give the records a column called label, or name yours with data.columns=label:NAME."
            )

    def writer(self, folder: Path, vocabulary: int) -> "Seq2seqWriter":
        return Seq2seqWriter(folder, vocabulary)

    def encoder(self, writer: Any, tokenizer: Tokenizer, config: DataConfig, task: Task) -> "Seq2seqEncoder":
        return Seq2seqEncoder(writer, tokenizer, config, task, self.classes)

    def split(self, *fields: Any) -> "Seq2seqSplit":
        return Seq2seqSplit(*fields)


class Seq2seqWriter(StoreWriter):
    """classes.bin holds each example's class, in int32."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        super().__init__(folder, vocabulary, extra=("classes",))
        self._longest = [0, 0]
        self.labelled = 0

    def add(self, source: list[int], target: list[int], label: int) -> None:
        self.extend(*Marked.of([source, target]))
        self.end_document()
        self._write("classes", label.to_bytes(4, "little", signed=True))
        self._longest = [max(self._longest[0], len(source)), max(self._longest[1], len(target))]
        self.labelled += label != UNLABELLED

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "longest": self._longest, "labelled": self.labelled}


class Seq2seqEncoder:
    """A line or a text is its own target. Under sft, a prompt is the source of its answer."""

    def __init__(
        self, writer: Seq2seqWriter, tokenizer: Tokenizer, config: DataConfig, task: Task, classes: int
    ) -> None:
        self._classes = classes
        self.statistics = DataStatistics()
        self.columns = Columns(config.columns)
        self._writer, self._tokenizer, self._config, self._task = writer, tokenizer, config, task
        self._waiting: list[tuple[str, str, int]] = []

    def add_text(self, text: Iterable[str], *, closes: bool = True) -> None:
        """Each line that is not blank counts as a record, and the file does not."""
        self.statistics.records -= 1
        self.statistics.text_files -= 1
        for line in lines_of(text, "a text file"):
            if line.strip():
                self.statistics.records += 1
                self._add(line, line, UNLABELLED)

    def add_record(self, record: object) -> None:
        fields = Fields(record, self.columns)
        shape = recognise(fields, self._task)
        if reason := exclusion(fields, self._task, has_answers=not isinstance(shape, str)):
            return self.statistics.drop(reason)
        label = self._label(fields.get("label")) if self._classes else UNLABELLED
        self.statistics.use(fields.used, fields.unused)
        if isinstance(shape, str):
            return self._add(shape, shape, label)
        if shape.written:
            return self._add(shape.written[0], shape.written[1], label)
        messages = [*(shape.context or []), *shape.endings[0]]
        if not messages or not is_learnt(messages[-1]):
            return self.statistics.drop("no answer")
        if PARTS in messages[-1] or shape.arguments or any(each.get("tool_calls") for each in messages):
            raise BadRecordError("a latent model learns a source and a whole target, with no tools or chat template")
        return self._add("\n".join(each["content"] for each in messages[:-1]), messages[-1]["content"], label)

    def flush(self) -> None:
        limit, end = self._config.length, self._tokenizer.eos_id
        texts = list(dict.fromkeys(text for *both, _ in self._waiting for text in map(str, both)))
        parse = self._config.special_tokens == "parse"
        tokens = dict(zip(texts, encode_texts(self._tokenizer, texts, limit, parse_specials=parse), strict=True))
        for source, target, label in self._waiting:
            is_long = max(len(tokens[source]), len(tokens[target])) >= limit
            if is_long and self._config.too_long == "drop":
                self.statistics.drop("too long")
                continue
            self.statistics.truncated += is_long
            self.statistics.with_specials += not parse and bool(self._tokenizer.special.search(f"{source} {target}"))
            self._writer.add([*tokens[source][: limit - 1], end], [*tokens[target][: limit - 1], end], label)
        self._waiting = []

    def _add(self, source: str, target: str, label: int) -> None:
        if not (source.strip() and target.strip()):
            return self.statistics.drop("empty")
        longest = _CHARACTERS_A_TOKEN * self._config.length
        self._waiting.append((source.strip()[:longest], target.strip()[:longest], label))
        return self.flush() if len(self._waiting) >= _BATCH else None

    def _label(self, value: Any) -> int:
        if value is None or is_missing(value) or (isinstance(value, str) and not value.strip()):
            return UNLABELLED
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = 0.5
        if not number.is_integer() or number >= self._classes:
            raise BadRecordError(f"the label is {shown(value)}, and must be a number from 0 to {self._classes - 1}")
        return max(int(number), UNLABELLED)


def encode_texts(
    tokenizer: Tokenizer, texts: Sequence[str], limit: int, *, parse_specials: bool = False
) -> list[Sequence[int]]:
    """Without an end token. A text of more than `limit` tokens may lose some of the rest."""
    cut = [text.strip()[: _CHARACTERS_A_TOKEN * limit] for text in texts]
    pieces = [Piece("", text if parse_specials else tokenizer.as_text(text)) for text in cut]
    return encode_pieces(tokenizer, pieces) if pieces else []


@dataclass(frozen=True)
class Seq2seqSplit(TokenSplit):
    """Gives PairMicrobatches."""

    @cached_property
    def _classes(self) -> NDArray[Any]:
        return map_array(self.store.entry.folder / "classes.bin", "<i4")

    def extent(self, microbatch: Any) -> tuple[int, int]:
        rows, length = super().extent(microbatch)
        return rows, max(length, microbatch["source_ids"].shape[1])

    def count(self, examples: Sequence[int]) -> int:
        return sum(len(self._pair(example)[1]) for example in examples)

    def largest(self, rows: int, device: "torch.device") -> Microbatch:
        """The longest source beside the longest target."""
        example = self.examples.widest()
        source, target, label = self._pair(example)
        longest = np.max([part.store.entry.facts["longest"] for part in self.parts], 0)
        row = np.resize(source, longest[0]), np.resize(target, longest[1]), label
        return pair_microbatch([row] * rows, [example] * rows, device)

    def _microbatch(self, examples: Sequence[int], device: "torch.device", *, masked: bool = True) -> Microbatch:
        return pair_microbatch([self._pair(example) for example in examples], examples, device)

    def _pair(self, example: int) -> tuple[Tokens, Tokens, int]:
        own, example = self.origin(example)
        ((span,),) = own.examples.rows(example)
        marks: Any = own.store.marks
        tokens, is_target = own.store.tokens(span.start, span.stop), marks[span.start : span.stop] == ANSWER
        return tokens[~is_target], tokens[is_target], int(own._classes[own.store.offsets.searchsorted(span.start)])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_classes"}


def pair_microbatch(
    rows: Sequence[tuple[Tokens, Tokens, int]], examples: Sequence[int], device: "torch.device"
) -> PairMicrobatch:
    """Each row is a source, a target and a class. The model puts its own start token in the first input's place."""
    import torch

    sources, targets, classes = zip(*rows, strict=True)
    source_ids, labels = _padded(sources, IGNORED), _padded(targets, IGNORED)
    inputs = np.zeros_like(labels)
    inputs[:, 1:] = labels[:, :-1].clip(min=0)
    return PairMicrobatch(
        input_ids=torch.from_numpy(inputs).to(device),
        labels=torch.from_numpy(labels).to(device),
        source_ids=torch.from_numpy(source_ids.clip(min=0)).to(device),
        source_mask=torch.from_numpy(source_ids != IGNORED).to(device),
        class_labels=torch.tensor(classes).to(device),
        lengths=tuple((len(target),) for target in targets),
        tokens=sum(map(len, targets)),
        host_labels=labels,
        examples=tuple(examples),
    )


def _padded(rows: Sequence[Tokens], filler: int) -> NDArray[np.int64]:
    table = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table
