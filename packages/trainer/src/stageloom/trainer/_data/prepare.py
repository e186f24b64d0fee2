"""From a config to the tokenizer and the splits. With byte tokens, this imports neither torch nor transformers."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import spelling, user_path
from stageloom.trainer._data.config import LONGEST, USUAL_LENGTH, DataConfig, Task, cache_folder
from stageloom.trainer._data.files.sources import SourceSet, find
from stageloom.trainer._data.holding_out import HeldOutSplitter
from stageloom.trainer._data.records.columns import listed
from stageloom.trainer._data.split import Split
from stageloom.trainer._data.stores.cache import Cache
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.stores.store import BLOCK, Store
from stageloom.trainer._data.stores.tokenising import StoreBuilder
from stageloom.trainer._data.tokens.tokenizer import ByteTokenizer, Tokenizer
from stageloom.trainer._run.saved import saved_value
from stageloom.trainer._text import read_text
from stageloom.trainer._train.schema import Config

_LONGEST_TEMPLATE = 1 << 20
_HELD_OUT = "the held-out data "


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: Split
    held_out: Split | None
    lines: tuple[str, ...]
    cache: Cache

    def used_tokens(self) -> set[int]:
        """Every token that occurs. They are read only once."""
        found: set[int] = set()
        for store in {split.store for split in (self.train, self.held_out) if split}:
            key, listing = ["tokens", store.entry.facts["content"]], partial(_list_tokens, store)
            facts = self.cache.entry(key, "a list of tokens", listing).facts if len(store) > BLOCK else listing(Path())
            found.update(facts["tokens"])
        return found

    def describe(self) -> list[str]:
        """For the banner: the sizes of the splits, and then what was truncated, dropped or skipped."""
        return list(self.lines)


def prepare_data(config: Config, tokenizer: Tokenizer | None = None) -> Data:
    """It fills in data.sequence_length. Any number of processes may call it at once.

    `tokenizer` is `load_tokenizer`'s, if it has been called.
    """
    data, task = config.data, Task(config.objective.kind, config.hiddens.enabled, config.hiddens.class_count)
    if data.packing and task.rows == 2:
        raise UsageError(f"pairs are not packed, so leave data.packing out with objective.kind={task.kind}")
    found = find(data.path, "data.path", data.split, data)
    if apart := _held_out_source(data):
        found.leave_out(apart)
    tokenising = StoreBuilder(data, task, tokenizer or load_tokenizer(config), Cache(cache_folder(data.cache_dir)))
    earlier = saved_value(config.run.folder, "config", "data", "sequence_length")
    earlier = earlier if type(earlier) is int and 0 < earlier <= LONGEST else None
    if earlier:  # A run goes on with the tokens that it began with.
        first = replace(tokenising, config=replace(data, sequence_length=data.sequence_length or earlier))
        with suppress(LookupError, UsageError):
            prepared = _divided(config, replace(first, first_rules=True), first.config, found, apart)
            if prepared.train.fingerprint == saved_value(config.run.folder, "identity", "data"):
                data.sequence_length = first.config.length
                return prepared
    if data.sequence_length is None:
        sources = [(found, f"data.path {data.path}"), *([(apart, _held_out_name(data))] if apart else [])]
        data.sequence_length, tokenising = _fitting(config, tokenising, sources, earlier)
    return _divided(config, tokenising, data, found, apart)


def _fitting(
    config: Config, tokenising: StoreBuilder, sources: list[tuple[SourceSet, str]], earlier: int | None
) -> tuple[int, StoreBuilder]:
    """The length that holds every record, up to the model's context, and what has tokenised them for it."""
    context = LONGEST
    if config.model.name:
        from stageloom.trainer._model.pretrained import context_length

        context = min(context, context_length(config) or context)
    unlimited = replace(tokenising, config=replace(config.data, sequence_length=context))
    stores = [unlimited.store(*source) for source in sources[: 1 + bool(config.evaluation.tokens)]]
    task = tokenising.task
    # Pretraining packs its text, and a file of text is a whole book. sft's records of text are examples like any other.
    records = [
        store
        for store in stores
        if store.marks is not None or task.seq2seq or (task.kind == "sft" and store.entry.facts["tally"]["columns"])
    ]
    longest = max((store.longest() - (not (task.scored or task.seq2seq)) for store in records), default=0)
    length = earlier or min(context, max(USUAL_LENGTH, longest))
    return length, unlimited if longest <= length else tokenising


def _divided(
    config: Config, tokenising: StoreBuilder, data: DataConfig, found: SourceSet, apart: SourceSet | None
) -> Data:
    task, tokenizer = tokenising.task, tokenising.tokenizer
    divider = HeldOutSplitter(data, task, tokenising.cache, "byte" if tokenizer.name == ByteTokenizer.name else "token")
    store = tokenising.store(found, f"data.path {data.path}")
    train, held_out = divider.divide(store, 0 if apart else config.evaluation.tokens)
    statistics = DataStatistics(**store.entry.facts["tally"])
    tokenizer.plain_chat = statistics.used_template and tokenizer.chat_template is None
    if store.marks is not None:
        tokenizer.end_ids = tuple(statistics.end_ids)
    notes = [*found.notes, *found.like_held_out(), *statistics.lines()]
    if statistics.never_found:
        raise UsageError(
            f"data.columns names {listed(statistics.never_found)}, which no record of {data.path} has. "
            "Check the spelling."
        )
    if task.classes and not store.entry.facts["labelled"]:
        raise UsageError(
            f"a loss under hiddens.loss reads classes, and no record of {data.path} has one. "
            "Give the records a column called label, or name yours with data.columns=label:NAME."
        )
    if task.kind == "sft" and store.marks is None:
        notes.append("this is plain text, so every token is learnt")
    if apart and config.evaluation.tokens:
        other = tokenising.store(apart, _held_out_name(data))
        name = _held_out_name(data).removeprefix(_HELD_OUT)
        held_out = divider.whole(other) or None
        if other.entry.facts["content"] == store.entry.facts["content"]:
            notes.append("the held-out data is also trained on")
        notes += [
            f"held out, {name}: {line}"
            for line in (*apart.notes, *DataStatistics(**other.entry.facts["tally"]).lines())
        ]
    sizes = f"{data.path}: {train.size} to train on, {held_out.size if held_out else 'none'} held out"
    return Data(tokenizer, train, held_out, (sizes, *notes), tokenising.cache)


def load_tokenizer(config: Config) -> Tokenizer:
    """The one that data.tokenizer names, or else the model's, or else bytes."""
    data = config.data
    key, name = ("data.tokenizer", data.tokenizer) if data.tokenizer else ("model.name", config.model.name)
    is_bytes = name is None or spelling(name) == ByteTokenizer.name
    no_template = spelling(data.chat_template or "") == "none"
    template = None if no_template or not data.chat_template else _read_template(data.chat_template)
    if is_bytes and template is None:
        return ByteTokenizer()

    from stageloom.trainer._data.tokens.pretrained import (
        PretrainedTokenizer,
        bytes_for_transformers,
        open_pretrained,
        own_template,
    )

    if is_bytes or name is None:
        return PretrainedTokenizer(ByteTokenizer.name, bytes_for_transformers(), template)
    source = open_pretrained(name, key, data.tokenizer_revision if data.tokenizer else config.model.revision)
    return PretrainedTokenizer(name, source, None if no_template else template or own_template(source))


def _read_template(name: str) -> str:
    template = read_text(user_path(name), "data.chat_template", _LONGEST_TEMPLATE)
    if "messages" not in template:
        raise UsageError(f"data.chat_template {name} is not a chat template: it should be Jinja that writes `messages`")
    return template


def _list_tokens(store: Store, _: Path) -> dict[str, list[int]]:
    return {"tokens": store.distinct_tokens()}


def _held_out_name(data: DataConfig) -> str:
    return _HELD_OUT + (data.held_out_path or data.path) + (f" ({data.held_out_split})" if data.held_out_split else "")


def _held_out_source(data: DataConfig) -> SourceSet | None:
    """Even with evaluation turned off, it must not be trained on."""
    if not (data.held_out_path or data.held_out_split):
        return None
    key = "data.held_out_path" if data.held_out_path else "data.path"
    return find(data.held_out_path or data.path, key, data.held_out_split, data)
