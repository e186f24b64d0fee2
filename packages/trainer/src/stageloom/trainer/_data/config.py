"""The `data` section, and what each objective needs of the records."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose, user_path
from stageloom.trainer._config.load import not_a_key
from stageloom.trainer._config.settings import entries_of
from stageloom.trainer._user_code import is_named

FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow")
#: The parts of a record, each with the column names that it is known by, the likeliest first.
FIELDS = {
    "text": ("text", "content"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "prompt": ("prompt", "instruction", "question", "query"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "tools": ("tools", "functions"),
    "label": ("kto_tag", "label"),
    "segments": ("segments",),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "completion_mask": ("completion_mask", "loss_mask"),
    **{name: (name,) for name in ("assistant_masks", "attention_mask", "seq_lengths", "position_ids")},
    "chat_template_kwargs": ("chat_template_kwargs",),
    "weight": ("weight", "loss_weight", "sample_weight"),
    "margin": ("margin",),
    "media": ("images", "image", "videos", "video", "audios", "audio"),
}
#: Those that say how the others are learnt.
DIRECTIONS = tuple(FIELDS)[tuple(FIELDS).index("labels") :]
#: The length of a row of text if the config gives none, and the least that a row of examples then has.
USUAL_LENGTH, LONGEST = 128, 1 << 22
#: The keys that each of `data.sources` has for itself. Apart from the paths, the section's are their defaults.
_OWN_KEYS = (
    *("path", "format", "subset", "split", "held_out_path", "held_out_split"),
    *("columns", "special_tokens", "too_long", "skip_bad_records", "image_folder"),
)
_OWN_KEY = re.compile(rf"(?<![\w/.-])data\.({'|'.join(_OWN_KEYS)})\b")
_MOST_SOURCES = 256
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)


@dataclass
class DataConfig:
    """The data to train on. docs/data.md describes the files and the records."""

    #: [The data to train on](docs/data.md#paths).
    path: str = ""
    #: In place of a path: a function or a class that gives [a torch `Dataset`](docs/python.md#data).
    function: str | None = None
    #: The most input tokens in a row. Null is 128 for text files and for `pretrain`. For other records, null fits the
    #: longest record, from 128 up to [the model's context](docs/data.md#truncation). A resumed run keeps its length.
    sequence_length: int | None = None
    #: [Validation data](docs/data.md#held-out-data). It is never trained on, even with `evaluation.tokens=0`.
    held_out_path: str | None = None
    #: With `data.function`: a function or a class that gives the `Dataset` to evaluate on.
    held_out_function: str | None = None
    #: `text`, `jsonl`, `json`, `csv`, `tsv`, `parquet` or `arrow`, for every file. Null goes by each file's name.
    format: str | None = None
    #: A data set's configuration, or a folder within `data.path`.
    subset: str | None = None
    #: The split of a data set or folder to train on. Null is `train`.
    split: str | None = None
    #: The split of `data.held_out_path`, or of `data.path`, to evaluate on.
    held_out_split: str | None = None
    #: The column that holds each [field](docs/data.md#record-shapes). `none` leaves a field unread, as in `tools:none`.
    columns: dict[str, str] = field(default_factory=dict)
    #: A hub name, a folder or `bytes`. Null is the tokenizer of `model.name`, or `bytes` without one.
    tokenizer: str | None = None
    #: As `model.revision`, for a hub name in `data.tokenizer`.
    tokenizer_revision: str | None = None
    #: A Jinja file, or `none`. Null is the tokenizer's own.
    chat_template: str | None = None
    #: What a string such as `</s>` in the data becomes: ordinary `text`, or with `parse` the token.
    special_tokens: str = "text"
    #: Pack several examples into each row. Null packs for `pretrain` only. Preference pairs cannot be packed.
    packing: bool | None = None
    #: What happens to [a record that is longer than a row](docs/data.md#truncation): `truncate` or `drop`.
    too_long: str = "truncate"
    #: Skip [bad records](docs/data.md#bad-records) instead of stopping at one.
    skip_bad_records: bool = False
    #: Where tokenized data is cached. Null is `$STAGELOOM_CACHE`, or else `stageloom` in `$XDG_CACHE_HOME` or
    #: `~/.cache`.
    cache_dir: str | None = None
    #: Where the relative paths of [images](docs/images.md#records) start. Null is the data file's folder, and then the
    #: working folder. A source may have its own.
    image_folder: str | None = None
    #: Changes to the settings of the model's [image processor](docs/images.md#the-processor), such as `max_pixels`. An
    #: export keeps them.
    image_processor: dict[str, Any] = field(default_factory=dict)
    #: In place of a path: [several sources](docs/data.md#mixing-sources) by name, each with a `path` and a `weight`,
    #: and any of its own `format`, `subset`, `split`, `held_out_path`, `held_out_split`, `columns`, `special_tokens`,
    #: `too_long`, `skip_bad_records` and `image_folder`.
    sources: dict[str, Any] = field(default_factory=dict)
    #: The most processes that [tokenise](docs/data.md#tokenising). Null is one for each usable core.
    workers: int | None = None
    #: Refuse a corpus whose tokens [will not fit](docs/data.md#room-on-the-disk) in the cache. Turn it off for a disk
    #: that compresses.
    check_disk: bool = True
    #: The Trainer's Datasets, in place of the functions'.
    given: Any = not_a_key()

    @property
    def length(self) -> int:
        """`sequence_length`, which preparing the data fills in."""
        return USUAL_LENGTH if self.sequence_length is None else self.sequence_length

    def check(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, str) and not value.strip() and (value or key != "path"):
                raise UsageError(f"data.{key} is empty; give it a value, or leave it out")
        for key, name in (("function", self.function), ("held_out_function", self.held_out_function)):
            if name and not is_named(name):
                raise UsageError(f"data.{key}={name} must be FILE.py:FUNCTION or MODULE:FUNCTION")
        if (self.function or self.held_out_function) and (self.path or self.held_out_path or self.held_out_split):
            raise UsageError("data.function and data.held_out_function take the place of the paths; leave those out")
        check_range("data.sequence_length", self.length, 1, LONGEST)
        self.format = self.format and choose("data.format", self.format, FORMATS)
        self.special_tokens = choose("data.special_tokens", self.special_tokens, ("text", "parse"))
        self.too_long = choose("data.too_long", self.too_long, ("truncate", "drop"))
        order = ", and write the field first, as in data.columns=prompt:my_column"
        self.columns = {choose("data.columns", name, FIELDS, otherwise=order): to for name, to in self.columns.items()}
        if self.workers is not None:
            check_range("data.workers", self.workers, 1, 4096)
        if self.sources:
            self.sources = {name: _with_types(given) for name, given in self.sources.items()}
            self.mixed()

    def mixed(self) -> list["SourceConfig"]:
        """`sources` in the order of their names, so that the order in which they are written changes nothing."""
        if key := next(
            (k for k in ("path", "held_out_path", "function", "held_out_function") if getattr(self, k)), None
        ):
            unset = "data.path=" if key == "path" else f"data.{key}=null"
            raise UsageError(f"data.sources takes the place of data.{key}. Remove that, or pass {unset} to clear it.")
        check_range("the number of data.sources", len(self.sources), 1, _MOST_SOURCES)
        found = [self._source(str(name), self.sources[name]) for name in sorted(self.sources, key=str)]
        if 0 < len(without := [each.name for each in found if each.weight is None]) < len(found):
            raise UsageError(f"data.sources.{without[0]} has no weight. Give every source one, or none of them.")
        if all(each.weight == 0 for each in found):
            raise UsageError("every weight in data.sources is 0, so there is nothing to train on")
        return found

    def _source(self, name: str, given: Any) -> "SourceConfig":
        where = f"data.sources.{name[:80]}"
        if not re.fullmatch(r"\w[\w-]{0,63}", name):
            raise UsageError(f"{where}: a source's name is at most 64 letters, digits, _ and -")
        if not isinstance(given, dict) or given.get("path") is None:
            raise UsageError(
                f"{where} has no path. Each source has a name and keys below it, as in "
                "data.sources.web.path=web.jsonl data.sources.web.weight=70."
            )
        own = {key: value for key, value in given.items() if value is not None}
        if unknown := [str(key) for key in own if key not in ("weight", *_OWN_KEYS)]:
            raise UsageError(f"unknown key {where}.{unknown[0][:80]}. A source has weight, {', '.join(_OWN_KEYS)}.")
        if (weight := own.pop("weight", None)) is not None:
            if type(weight) not in (int, float):
                raise UsageError(f"{where}.weight must be a number, not {weight!r:.40}")
            check_range(f"{where}.weight", weight, 0)
        for key, value in own.items():
            own[key] = _typed(f"{where}.{key}", value, getattr(self, key))
        source = SourceConfig(name, weight, replace(self, sources={}, **own))
        try:
            source.data.check()
        except UsageError as error:
            raise UsageError(source.reworded(str(error))) from None
        if not source.data.path:
            raise UsageError(f"{where}.path is empty")
        return source


class SourceConfig(NamedTuple):
    """One of `data.sources`, with the section that it would have alone. A lone `data.path` has no name."""

    name: str
    weight: float | None
    data: DataConfig

    def reworded(self, message: str) -> str:
        """With its own keys in place of the section's."""
        return _OWN_KEY.sub(rf"data.sources.{self.name}.\1", message) if self.name else message


def _with_types(given: Any) -> Any:
    """A config gives all of a source's values as text. What cannot be read stays so, and is refused later."""
    if not isinstance(given, dict):
        return given
    typed = dict(given)
    if isinstance(weight := given.get("weight"), str):
        with suppress(ValueError):
            typed["weight"] = int(weight) if weight.isdecimal() else float(weight)
    if isinstance(flag := given.get("skip_bad_records"), str):
        typed["skip_bad_records"] = _FLAGS.get(flag.lower(), flag)
    return typed


def _typed(key: str, value: Any, usual: Any) -> Any:
    if isinstance(usual, dict):
        value = entries_of(value, dict, key) if isinstance(value, str) else value
        if not isinstance(value, dict) or not all(type(each) in (str, int) for each in value.values()):
            raise UsageError(f"{key} must be pairs such as prompt:my_column")
        return {name: str(column) for name, column in value.items()}
    is_flag = isinstance(usual, bool)
    if type(value) not in ((bool,) if is_flag else (str, int)):
        raise UsageError(f"{key} must be {'true or false' if is_flag else 'some text'}, not {value!r:.40}")
    return value if is_flag else str(value)


def cache_folder(named: str | None) -> Path:
    """`named` is data.cache_dir."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return user_path(named or os.environ.get("STAGELOOM_CACHE") or f"{home}/stageloom")


class ExampleFormat(Protocol):
    """Stores and batches records in a way of its own, in place of rows for a decoder."""

    def cache_key(self) -> object: ...

    def check(self, facts: dict[str, Any], path: str) -> None:
        """Refuse the training store with these facts, if it cannot serve."""

    def writer(self, folder: Path, vocabulary: int) -> Any:
        """A StoreWriter."""

    def encoder(self, writer: Any, tokenizer: Any, config: DataConfig, task: "Task") -> Any:
        """It has the members of a RecordEncoder."""

    def split(self, *fields: Any) -> Any:
        """A TokenSplit, from that class's fields."""


@dataclass(frozen=True)
class Task:
    """What an objective asks of the data."""

    #: objective.kind, for messages.
    kind: str
    #: Every token of a `text` is learnt, the `answers` to prompts are, or `pairs` of answers are compared.
    records: str
    #: Whether a row's last token is an input, since a score is read there.
    scored: bool = False
    format: ExampleFormat | None = None
    #: Whether the model takes images. The first that is met then raises ImagesFoundError.
    seeks_images: bool = False
    #: An ImageFormat, which reads them.
    images: Any = None

    @property
    def rows(self) -> int:
        """In an example."""
        return 2 if self.records == "pairs" else 1

    def packs(self, config: DataConfig) -> bool:
        return self.records == "text" and not self.format if config.packing is None else config.packing
