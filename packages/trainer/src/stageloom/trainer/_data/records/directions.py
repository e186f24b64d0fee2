"""A record's columns that say whether and how it is learnt, and records that come already marked."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from stageloom.trainer._data.config import Task
from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._data.records.columns import Fields
from stageloom.trainer._data.records.messages import switch
from stageloom.trainer._data.records.record import BadRecordError, shown
from stageloom.trainer._data.records.values import checked, list_of, text_of

MASKS = ("labels", "completion_mask", "assistant_masks")
_TRUTHS = {"true": True, "false": False}


@dataclass
class Tokens:
    """A record that was tokenised elsewhere."""

    #: A record that was packed holds several documents.
    ids: list[list[int]]
    #: None for plain text.
    learnt: list[list[bool]] | None


def exclusion(fields: Fields, task: Task, *, has_answers: bool) -> str | None:
    """Why the record is to be left out, if it is. Refuses what no objective here can obey."""
    if (weight := fields.get("weight")) is not None and (number := _value(weight)) != 1:
        if number == 0:
            return "weight 0"
        raise _unread(fields, "weight", f"is {shown(weight)}, and a record is learnt with weight 1 or not at all")
    if not has_answers:
        return None
    if fields.peek("media") is not None:
        raise _unread(fields, "media", "has something that an answer may depend on, and only text is learnt")
    if task.rows == 2 and _value(fields.peek("margin")) not in (None, 0):
        raise _unread(fields, "margin", "asks for a margin of the pair's own, which the losses here do not take")
    if task.format or (label := _value(fields.peek("label"))) != 0:
        return None
    if label is False and task.rows == 1:
        fields.get("label")
        return "labelled as bad"
    if label is False or task.rows == 1:
        raise _unread(fields, "label", "is 0 or false, which may mark an answer to avoid. Write true or false if so")
    return None


def _unread(fields: Fields, name: str, problem: str) -> BadRecordError:
    return BadRecordError(f"{fields.label(name)} {problem}. To train without it, set data.columns={name}:none")


def _value(cell: object) -> object:
    """A table holds numbers and truths as text."""
    if isinstance(cell, str):
        with suppress(ValueError):
            return _TRUTHS[word] if (word := cell.strip().lower()) in _TRUTHS else float(cell)
    return cell


def template_arguments(fields: Fields) -> dict[str, Any]:
    if (value := fields.get("chat_template_kwargs")) is None:
        return {}
    match checked(list_of(value, what := fields.label("chat_template_kwargs")), what):
        case [dict(arguments)]:
            return arguments
    raise BadRecordError(f"{what} should be an object")


def has_labels(fields: Fields) -> bool:
    """A transcript may have segments of another kind beside its text."""
    value = fields.peek("segments")
    first = value[0] if isinstance(value, list) else None
    return "text" not in fields.mapping and isinstance(first, dict) and isinstance(first.get("label"), bool)


def segments(fields: Fields) -> list[str]:
    """axolotl's text with no template, as prompts and answers in turns."""
    what, marked = fields.label("segments"), [(False, "")]
    for segment in list_of(fields.get("segments") or [], what):
        match segment:
            case {"label": label, "text": text} if label is not None:
                marked.append((bool(switch({"train": label}, f"a segment of {what}")), text_of(text, what)))
            case _:
                raise BadRecordError(f"each of {what} should be an object with a label and text")
    runs = ["".join(text for _, text in run) for _, run in groupby(marked, key=lambda pair: pair[0])]
    return runs[: len(runs) // 2 * 2]


def tokens(fields: Fields, vocabulary: int) -> Tokens:
    ids = _numbers(fields, "input_ids")
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise BadRecordError(f"input_ids has tokens outside the tokenizer's {vocabulary:,}; set data.tokenizer")
    beside = (*MASKS, "attention_mask", "position_ids")
    masks = {name: _numbers(fields, name) for name in beside if fields.peek(name) is not None}
    if other := next((name for name, mask in masks.items() if len(mask) != len(ids)), None):
        raise BadRecordError(f"{fields.label(other)} and input_ids have different lengths")
    if "labels" in masks:
        if any(label not in (token, IGNORED) for token, label in zip(ids, masks["labels"], strict=True)):
            raise BadRecordError(f"each of labels should be the token in the same place, or {IGNORED}")
        masks["labels"] = [label != IGNORED for label in masks["labels"]]
    real, positions = masks.pop("attention_mask", None), masks.pop("position_ids", None)
    if fields.peek("seq_lengths") is not None:
        lengths = _numbers(fields, "seq_lengths")
        if min(lengths, default=0) < 0 or sum(lengths) != len(ids):
            raise BadRecordError(f"{fields.label('seq_lengths')} should add up to the length of input_ids")
        positions = [at for length in lengths for at in range(length)]
    documents = _documents([at for at in range(len(ids)) if real is None or real[at]], real, positions, fields)
    learnt = [[all(mask[at] for mask in masks.values()) for at in each] for each in documents] if masks else None
    return Tokens([[ids[at] for at in each] for each in documents], learnt)


def _documents(kept: list[int], real: list[int] | None, positions: list[int] | None, fields: Fields) -> list[list[int]]:
    """The places of each. TRL restarts the positions with each document, and axolotl numbers them in the mask."""
    documents = [kept[:1]]
    for before, at in pairwise(kept):
        if (real and real[at] != real[before]) or (positions and positions[at] == 0):
            documents.append([])
        elif positions and positions[at] - positions[before] not in (1, at - before):
            raise _unread(fields, "position_ids", "has a jump, and positions here count up from each document's start")
        documents[-1].append(at)
    return documents


def _numbers(fields: Fields, name: str) -> list[int]:
    value = fields.get(name) or []
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list) or not {int, bool}.issuperset(map(type, value)):
        raise BadRecordError(f"{fields.label(name)} should be a list of whole numbers")
    return value
