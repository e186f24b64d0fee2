"""From a path's files to parts of a store. One process reads, and others parse, render and tokenise."""

import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig, Task
from stageloom.trainer._data.files.file import File
from stageloom.trainer._data.files.hub import Dataset
from stageloom.trainer._data.files.json_records import JsonLine, parsed
from stageloom.trainer._data.records.record import BadRecordError
from stageloom.trainer._data.stores.encoder import Chunk, End, RecordEncoder
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.stores.store import StorePart
from stageloom.trainer._data.workers import map_in_order, usable_cores

#: Batches end at the same records with any number of workers, so even the order of the counts is the same.
_BATCH_BYTES, _RECORD_BYTES = 1 << 18, 64
#: A source's name, a line or a record's number, and the record or the chunk of text.
Item = tuple[str, int, Any]


class Encoded(NamedTuple):
    """What a batch has become."""

    part: StorePart
    statistics: DataStatistics
    #: The fields that its records have.
    found: set[str]


class SourceReader:
    """Reads a path's files once, through one encoder."""

    def __init__(
        self, sources: Sequence[File | Dataset], encoder: RecordEncoder, config: DataConfig, task: Task
    ) -> None:
        self._sources, self._encoder, self._config, self._task = sources, encoder, config, task
        self._sizes = [sum(file.stat().st_size for file in source.files) for source in sources]
        self.total, self._before, self._source = sum(self._sizes), 0, sources[0]

    def share_read(self) -> float:
        return min(max(self._before + self._source.bytes_read(), 1) / max(self.total, 1), 1)

    def add_all(self, tick: Callable[[], None]) -> None:
        """In this process, for a format whose encoder writes files of its own."""
        for item in self._items(tick):
            self._add(*item)
            tick()

    def batches(self) -> Generator[list[Item], None, None]:
        batch: list[Item] = []
        size = 0
        try:
            for item in self._items():
                batch.append(item)
                if (size := size + _RECORD_BYTES + _size_of(item[2])) >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        except UsageError:
            yield batch  # It may hold an earlier mistake.
            raise
        if batch:
            yield batch

    def encoded(self, batches: Iterable[list[Item]]) -> Generator[Encoded, None, None]:
        """Close it to end the workers."""
        workers = min(self._config.workers or usable_cores(), usable_cores())
        return map_in_order(self._encode, batches, workers, lambda: self._encoder.knows_kind)

    def _encode(self, batch: list[Item]) -> Encoded:
        encoder = self._encoder
        part = encoder.new_part()
        for item in batch:
            self._add(*item)
        encoder.flush()
        return Encoded(part, encoder.statistics, encoder.columns.found)

    def _items(self, tick: Callable[[], None] | None = None) -> Iterator[Item]:
        """With `tick`, a text file is one item, to be read as it is added."""
        for source, size in zip(self._sources, self._sizes, strict=True):
            self._source = source
            # A lone text is followed by nothing, so there is nothing to mark its end for.
            closes = len(self._sources) > 1
            if not (isinstance(source, File) and source.format == "text"):
                yield from ((source.name, *each) for each in source.records(self._encoder.columns))
            elif self._task.rows == 2:
                raise UsageError(
                    f"{source.name} is plain text, and objective.kind={self._task.kind} needs records with a chosen "
                    "and a rejected answer. Set data.path to a file of them or, if this is one, set data.format."
                )
            elif tick:
                yield source.name, 0, _Text(_ticking(source.text(), tick), closes)
            else:
                yield from ((source.name, 0, each) for each in self._encoder.chunks(source.text(), closes=closes))
            self._before += size

    def _add(self, name: str, number: int, given: Any) -> None:
        encoder, statistics = self._encoder, self._encoder.statistics
        encoder.source = name
        statistics.records += not isinstance(given, Chunk)
        statistics.text_files += isinstance(given, End | _Text)
        try:
            if number:
                encoder.add_record(parsed(given))
            elif isinstance(given, _Text):
                encoder.add_text(given.pieces, closes=given.closes)
            else:
                encoder.add_chunk(given)
        except BadRecordError as error:
            if not number:
                raise UsageError(f"{name}: {error}.") from None
            problem = f"{name}, {'line' if number > 0 else 'record'} {abs(number)}: {error}"
            if not self._config.skip_bad_records:
                raise UsageError(f"{problem}. To leave bad records out, set data.skip_bad_records=true.") from None
            statistics.skip(problem)


class _Text(NamedTuple):
    pieces: Iterator[str]
    closes: bool


def _size_of(record: object) -> int:
    if isinstance(record, JsonLine | Chunk):
        return len(record.text)
    try:
        return len(pickle.dumps(record))
    except RecursionError:
        return _BATCH_BYTES


def _ticking(text: Iterator[str], tick: Callable[[], None]) -> Iterator[str]:
    for piece in text:
        yield piece
        tick()
