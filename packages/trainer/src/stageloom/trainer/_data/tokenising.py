"""The store of one path: from the cache, or built into it."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig, Task, cache_folder
from stageloom.trainer._data.encoding import SourceReader
from stageloom.trainer._data.files.sources import SourceSet
from stageloom.trainer._data.megatron.stores import copy_examples, map_documents, open_sets
from stageloom.trainer._data.records.images import ImagesFoundError
from stageloom.trainer._data.room import check_room
from stageloom.trainer._data.stores.cache import Cache, digest, stamp
from stageloom.trainer._data.stores.encoder import RecordEncoder
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.stores.store import Store, StorePart, StoreWriter
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._log import show_status

#: Raise it whenever the same records with answers would give other tokens or marks.
_RULES = 4
_MOST_CHANGES = 4
#: Given the store's writer and its encoder.
Fill = Callable[[StoreWriter, Any], None]


@dataclass(frozen=True)
class StoreBuilder:
    """Tokenises files for a task, through the cache."""

    config: DataConfig
    task: Task
    tokenizer: Tokenizer
    cache: Cache
    #: Only the entries of release 0.1.0 will do, and LookupError says that there is none.
    first_rules: bool = False
    #: The stores that the run will ask for, with their names. Its builders share the list.
    coming: list[tuple["StoreBuilder", SourceSet, str]] = field(default_factory=list, repr=False, compare=False)

    def store(self, found: SourceSet, name: str) -> Store:
        """`name` is for messages."""
        if not found.indexed:
            return self._cached(name, *self._described(found), partial(self._read, found))
        if self.task.format:
            raise UsageError(f"{name} is in Megatron's format, and this model reads lines of text or records")
        sets, has_answers = open_sets(found.indexed, self.task)
        files = [file for each in sets for file in (each.index, each.data)]

        def fill(writer: StoreWriter, encoder: RecordEncoder) -> None:
            if has_answers:
                copy_examples(sets, encoder, self.tokenizer, self.task)
            else:
                map_documents(sets, writer, self.tokenizer, encoder.statistics)

        shards = [] if has_answers else [(each.data.absolute(), each.dtype) for each in sets]
        return self._cached(name, files, "examples" if has_answers else "mapped", fill, shards)

    def _described(self, found: SourceSet) -> tuple[list[Path], object]:
        files = [file for source in found.sources for file in source.files]
        # The list of skipped records names their files.
        return files, [[each.format, self.config.skip_bad_records and each.name] for each in found.sources]

    def _key(self, files: list[Path], described: object) -> list[object]:
        return ["store", self.cache.contents(files), described, self._settings(), *self._of_images(files)]

    def _of_images(self, files: list[Path]) -> list[object]:
        if self.task.images:
            return [self.task.images.cache_key(self.config, files)]
        return ["may have images"] if self.task.seeks_images and not self.first_rules else []

    def _cached(
        self, name: str, files: list[Path], described: object, fill: Fill, shards: Sequence[tuple[Path, str]] = ()
    ) -> Store:
        stamps = [stamp(file) for file in files]
        key = self._key(files, described)

        def build(folder: Path) -> dict[str, Any]:
            own = self.task.format
            if self.coming and self.config.check_disk and not own:
                self._check_room(folder)
            kind = own or self.task.images
            writer = (kind.writer if kind else StoreWriter)(folder, self.tokenizer.vocabulary)
            with writer:
                # Or the collector walks all of transformers again and again, which takes a tenth of the time.
                if not gc.get_freeze_count():  # Or it would also undo another's.
                    writer.callback(gc.unfreeze)
                gc.freeze()
                encoder = (own.encoder if own else RecordEncoder)(writer, self.tokenizer, self.config, self.task)
                fill(writer, encoder)
                encoder.statistics.never_found = encoder.columns.never_found if encoder.statistics.columns else []
            for file, before in zip(files, stamps, strict=True):
                if stamp(file) != before:
                    raise UsageError(f"{file} changed while it was being read; run again when it is complete")
            if not writer.documents:
                raise UsageError(_nothing_usable(name, encoder.statistics))
            facts = {**writer.facts(), "tally": asdict(encoder.statistics)}
            return facts | {"content": digest(key[1])} if shards else facts

        if self.first_rules and not self.cache.has(key):
            raise LookupError(name)
        about = f"{name}, {self.task.kind}, {self.tokenizer.name}"

        def noting_images(folder: Path) -> dict[str, Any]:
            """So that the next start need not read up to the first of them again."""
            try:
                return build(folder)
            except ImagesFoundError:
                return {"has_images": True}

        for _ in range(_MOST_CHANGES):
            if (entry := self.cache.entry(key, about, noting_images)).facts.get("has_images"):
                raise ImagesFoundError
            # Which files hold the images is known only from an earlier reading.
            if not (changed := self.task.images and self.task.images.changed(entry)):
                return Store(entry, shards)
            key = [*key, changed]
        raise UsageError(f"the images of {name} keep changing; run again when they are complete")

    def _settings(self) -> list[object]:
        config = self.config
        settings = [self.tokenizer.identity(), config.columns, config.special_tokens, config.skip_bad_records]
        if self.task.format:
            return [*settings, self.task.format.cache_key(), config.length, config.too_long]
        if self.task.records == "text":
            return settings
        fitting = [self.task.rows, self.task.scored, config.length, config.too_long]
        rules = [] if self.first_rules else [_RULES, self.tokenizer.own_templates]
        return [*settings, self.tokenizer.chat_template, *fitting, *rules]

    def _read(self, found: SourceSet, writer: StoreWriter, encoder: RecordEncoder) -> None:
        with closing(TokenisingBar("tokenising")) as progress:
            if self.task.format:
                reader = SourceReader(found.sources, encoder, self.config, self.task)
                reader.add_all(partial(progress.update, reader))
                return encoder.flush()
            reader = self._reader(found)
            with closing(reader.encoded(reader.batches())) as encoded:
                for part, statistics, fields in encoded:
                    writer.add_part(part)
                    encoder.statistics.add(statistics)
                    encoder.columns.found |= fields
                    progress.update(reader)
        return None

    def _reader(self, found: SourceSet) -> SourceReader:
        if images := self.task.images:
            return SourceReader(found.sources, images.encoder(self.config, self.task), self.config, self.task)
        encoder = RecordEncoder(StorePart(self.tokenizer.vocabulary), self.tokenizer, self.config, self.task)
        return SourceReader(found.sources, encoder, self.config, self.task)

    def _check_room(self, folder: Path) -> None:
        """Once for all of a run's paths, by the process that holds the lock, so that none is being written."""
        wanted = {
            digest(key): (name, partial(builder._reader, found))
            for builder, found, name in self.coming
            if not found.indexed and not self.cache.has(key := builder._key(*builder._described(found)))
        }
        self.coming.clear()
        with closing(TokenisingBar("sizing")) as progress:
            check_room(list(wanted.values()), folder, cache_folder(self.config.cache_dir), progress.update)


def _nothing_usable(name: str, statistics: DataStatistics) -> str:
    if statistics.records == statistics.dropped.get("empty", 0):
        return f"{name} is empty: it has no text and no records"
    longer = " Raise data.sequence_length." if {"too long", "same once truncated"} & set(statistics.dropped) else ""
    return f"{name} has nothing to train on. {'; '.join(statistics.lines()[:2])}.{longer}"


class TokenisingBar:
    """A line of progress on the standard error."""

    def __init__(self, work: str) -> None:
        self._work, self._start = work, time.monotonic()
        self._due = self._start + 1

    def update(self, reader: SourceReader) -> None:
        if (now := time.monotonic()) < self._due:
            return
        share = reader.share_read()
        left = timedelta(seconds=round(min((now - self._start) * (1 - share) / share, 1e8)))
        show_status(f"{self._work:13}{share:4.0%} of {reader.total / 1e6:,.1f} MB, {left} left", else_print=True)
        self._due = now + (0.2 if sys.stderr.isatty() else 5)

    def close(self) -> None:
        show_status("")
