"""The `data` section, and what each objective needs of the records."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range, choose, user_path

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
    path: str = ""
    sequence_length: int | None = None
    held_out_path: str | None = None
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

    @property
    def length(self) -> int:
        """`sequence_length`, which preparing the data fills in."""
        return USUAL_LENGTH if self.sequence_length is None else self.sequence_length

    def check(self) -> None:
        for key, value in vars(self).items():
            if isinstance(value, str) and not value.strip() and (value or key != "path"):
                raise UsageError(f"data.{key} is empty; give it a value, or leave it out")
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


@dataclass(frozen=True)
class Task:
    """What `objective.kind` asks of the data."""

    kind: str
    #: Whether each example is a source and a target, for an encoder-decoder.
    seq2seq: bool = False
    #: How many classes its label may have, or 0 if labels are not read.
    classes: int = 0

    @property
    def rows(self) -> int:
        """In an example."""
        return 1 if self.kind in ("pretrain", "sft") else 2

    @property
    def scored(self) -> bool:
        """Whether a row's last token is an input, since a score is read there."""
        return self.kind == "orm"

    @property
    def packs(self) -> bool:
        """Unless data.packing says otherwise."""
        return self.kind == "pretrain" and not self.seq2seq
