"""From each source's files to its splits, and from several sources' splits to a mix."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig, SourceConfig
from stageloom.trainer._data.files.sources import SourceSet, find
from stageloom.trainer._data.holding_out import HeldOutSplitter
from stageloom.trainer._data.mixing import Part, mix
from stageloom.trainer._data.overlap import shared_rows
from stageloom.trainer._data.records.columns import listed
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.tokenising import StoreBuilder
from stageloom.trainer._data.tokens.tokenizer import ByteTokenizer
from stageloom.trainer._data.turns import whole_weights
from stageloom.trainer._text import counted

_HELD_OUT = "the held-out data "


@dataclass(frozen=True)
class Divided:
    """One source's splits."""

    train: TokenSplit
    held_out: TokenSplit | None
    statistics: DataStatistics
    #: Its sizes, and then its notes.
    lines: list[str]


@dataclass(frozen=True)
class SourceFiles:
    """One source's files, and what tokenises them."""

    config: SourceConfig
    builder: StoreBuilder
    found: SourceSet
    apart: SourceSet | None
    #: evaluation.tokens.
    tokens: int

    def at(self, length: int) -> "SourceFiles":
        return replace(self, builder=replace(self.builder, config=replace(self.config.data, sequence_length=length)))

    def paths(self, *, own_name: bool = False) -> list[tuple[SourceSet, str]]:
        """Those that are tokenised, with their names for messages."""
        data, name = self.config.data, f"data.path {self.config.data.path}"
        found = [(self.found, self.config.reworded(name) if own_name else name)]
        return found + ([(self.apart, _held_out_name(data))] if self.apart and self.tokens else [])

    def longest(self) -> int:
        """Pretraining packs its text, and a file of text is a whole book. sft's records of text are examples."""
        task, longest = self.builder.task, 0
        with _naming(self.config):
            stores = [self.builder.store(*path) for path in self.paths()]
        for store in stores:
            is_records = task.records == "answers" and store.entry.facts["tally"]["columns"]
            if store.marks is not None or task.format or is_records:
                tokens = store.length(store.longest(range(store.documents)))
                longest = max(longest, tokens if task.scored or task.format else tokens - 1)
        return longest

    def divided(self, length: int) -> Divided:
        with _naming(self.config):
            return self._divided(length)

    def _divided(self, length: int) -> Divided:
        builder, task, data = self.builder, self.builder.task, replace(self.config.data, sequence_length=length)
        unit = "byte" if builder.tokenizer.name == ByteTokenizer.name else "token"
        divider, (own, *apart) = HeldOutSplitter(data, task, builder.cache, unit), self.paths()
        store = builder.store(*own)
        train, held_out = divider.divide(store, 0 if self.apart else self.tokens)
        statistics = DataStatistics(**store.entry.facts["tally"])
        notes = [*self.found.notes, *self.found.like_held_out(), *statistics.lines()]
        if statistics.never_found:
            missing = listed(statistics.never_found)
            raise UsageError(f"data.columns names {missing}, which no record of {data.path} has. Check the spelling.")
        if task.format:
            task.format.check(store.entry.facts, data.path)
        if task.records == "answers" and store.marks is None:
            notes.append("this is plain text, so every token is learnt")
        for found, name in apart:
            other = builder.store(found, name)
            held_out = divider.whole(other) or None
            if other.entry.facts["content"] == store.entry.facts["content"] and self.config.weight != 0:
                notes.append("the held-out data is also trained on")
            others = [*found.notes, *DataStatistics(**other.entry.facts["tally"]).lines()]
            notes += [f"held out, {name.removeprefix(_HELD_OUT)}: {line}" for line in others]
        trained = "not trained on" if self.config.weight == 0 else f"{train.size} to train on"
        sizes = f"{data.path}: {trained}, {held_out.size if held_out else 'none'} held out"
        return Divided(train, held_out, statistics, [sizes, *map(self.config.reworded, notes)])


@contextmanager
def _naming(source: SourceConfig) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if not source.name:
            raise
        raise UsageError(source.reworded(str(error))) from None


def find_sources(configs: list[SourceConfig], shared: StoreBuilder, tokens: int) -> list[SourceFiles]:
    """Files that any source names as held out are left out of all, even with evaluation turned off."""
    sources = []
    for config in configs:
        with _naming(config):
            found, apart = (
                find(config.data.path, "data.path", config.data.split, config.data),
                _held_out_source(config.data),
            )
        sources.append(SourceFiles(config, replace(shared, config=config.data), found, apart, tokens))
    for source in sources:
        if source.apart:
            source.found.leave_out(source.apart)
        if others := [each.apart for each in sources if each is not source and each.apart]:
            files, indexed = [f for each in others for f in each.sources], [p for each in others for p in each.indexed]
            source.found.leave_out(theirs := SourceSet(files, indexed))
            if source.config.weight != 0 and source.found.is_within(theirs):
                raise _all_held_out(source.config.name)
    return sources


def _all_held_out(name: str) -> UsageError:
    return UsageError(f"all of data.sources.{name} is held out by other sources, so none of it may be trained on")


def mixed(
    configs: list[SourceConfig], divided: list[Divided], builder: StoreBuilder, unit: str
) -> tuple[TokenSplit, TokenSplit | None, list[str]]:
    parts, lines, nothing = [], [], np.empty(0, np.int64)
    for config, own in zip(configs, divided, strict=True):
        others = [each.held_out for each in divided if each is not own and each.held_out and config.weight != 0]
        parts.append(
            Part(config.name, 0, own.train, shared_rows(own.train, others, builder.tokenizer.eos_id, builder.cache))
        )
        if not len(parts[-1]):
            raise _all_held_out(config.name)
        lines += [f"{config.name}, {own.lines[0]}", *(f"  {line}" for line in own.lines[1:])]
        if count := len(parts[-1].left_out):
            lines.append(f"  {counted(count, unit)} left out, for holding what another source holds out")
    given = {
        part.name: len(part) if each.weight is None else each.weight for part, each in zip(parts, configs, strict=True)
    }
    parts = [replace(part, weight=weight) for part, weight in zip(parts, whole_weights(given), strict=True)]
    held_out = [
        replace(part, split=each.held_out, left_out=nothing)
        for part, each in zip(parts, divided, strict=True)
        if each.held_out
    ]
    _refuse_twins(trained := [part for part in parts if part.weight])
    return mix(trained), mix(held_out) if held_out else None, lines


def _refuse_twins(parts: list[Part]) -> None:
    """They would be shuffled alike, so a step would have its rows twice."""
    names: dict[str, str] = {}
    for part in parts:
        if (first := names.setdefault(part.fingerprint, part.name)) != part.name:
            raise UsageError(
                f"data.sources.{first} and data.sources.{part.name} have the same rows. Check their paths, or give "
                "one of them both weights."
            )


def _held_out_name(data: DataConfig) -> str:
    return _HELD_OUT + (data.held_out_path or data.path) + (f" ({data.held_out_split})" if data.held_out_split else "")


def _held_out_source(data: DataConfig) -> SourceSet | None:
    """Even with evaluation turned off, it must not be trained on."""
    if not (data.held_out_path or data.held_out_split):
        return None
    key = "data.held_out_path" if data.held_out_path else "data.path"
    return find(data.held_out_path or data.path, key, data.held_out_split, data)
