"""The `data` section, and what each objective needs of the records."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose, user_path
from stageloom.trainer._config.load import not_a_key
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


@dataclass
class DataConfig:
    """The `data` section."""

    path: str = ""
    function: str | None = None
    sequence_length: int | None = None
    held_out_path: str | None = None
    held_out_function: str | None = None
    format: str | None = None
    subset: str | None = None
    split: str | None = None
    held_out_split: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    chat_template: str | None = None
    special_tokens: str = "text"
    packing: bool | None = None
    too_long: str = "truncate"
    skip_bad_records: bool = False
    cache_dir: str | None = None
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

    @property
    def rows(self) -> int:
        """In an example."""
        return 2 if self.records == "pairs" else 1

    def packs(self, config: DataConfig) -> bool:
        return self.records == "text" and not self.format if config.packing is None else config.packing
