"""Where a record has its images: in a column or in its messages, as TRL, LLaMA-Factory and OpenAI write them."""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from stageloom.trainer._data.records.columns import Fields, spelled
from stageloom.trainer._data.records.messages import said
from stageloom.trainer._data.records.record import BadRecordError, Message
from stageloom.trainer._data.records.shapes import Dialogue
from stageloom.trainer._data.records.values import holds_messages, is_missing, list_of
from stageloom.trainer._text import counted

#: Stands for an image in a message's content. Unicode keeps it, and the next, for a program's own use.
IMAGE, _END = "\ufdd0", "\ufdd1"
PLACEHOLDER = "<image>"
# While a record is recognised: the next of the column, the nth of the column, or the nth of those in the messages.
_MARK = re.compile(f"{IMAGE}(?:([cm])([0-9]{{1,6}}){_END})?")
_AT_AN_END = re.compile(rf"\A\s*{PLACEHOLDER}(?!.*</image>)|\n{PLACEHOLDER}\s*\Z", re.DOTALL)
_NAME_IT = "Name the column of images with data.columns=media:NAME"
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_KINDS = ("image", "image_url", "input_image")
_SOURCES = ("image", "image_url", "url", "path", "base64")
_TEXTS = ("messages", "history", "prompt", "input", "completion", "chosen", "rejected")


class ImagesFoundError(Exception):
    """Data that was read as text has images, and the model takes them. All of it has to be read for its processor."""


class RecordImages:
    """Takes the images out of a record's fields, and leaves marks in its messages."""

    def __init__(self, fields: Fields) -> None:
        self._inline: list[object] = []
        self._is_marked = False
        fields.record = record = dict(fields.record)
        for column in (fields.layout[name] for name in _TEXTS if name in fields.layout):
            if holds_messages(value := record[column]):
                record[column] = [self._message(each) for each in list_of(value, column)]
        column = fields.layout.get("media", "")
        self._has_column = bool(column) and ("media" in fields.mapping or spelled(column) not in _OTHER_MEDIA)
        self._column = _listed(fields.get("media"), column) if self._has_column else []
        if self._has_column:
            record[column] = None

    def __bool__(self) -> bool:
        return bool(self._column or self._is_marked)

    def place(self, dialogue: Dialogue, placeholder: str) -> list[object]:
        """Leaves one IMAGE in the messages for each that it returns. `placeholder` is the model's own."""
        if dialogue.context is None:
            raise BadRecordError("two whole texts have no place for an image; give them a prompt")
        asking = [
            each for part in (dialogue.context, *dialogue.endings) for each in part if each["role"] != "assistant"
        ]
        is_placed = self._is_marked or any(PLACEHOLDER in each["content"] for each in asking)
        written = placeholder if self._column and not is_placed else PLACEHOLDER
        for message in asking if self._has_column else ():
            message["content"] = message["content"].replace(written, IMAGE)
        sides = [self._side([*dialogue.context, *ending]) for ending in dialogue.endings]
        if any(images != sides[0][1] for _, images in sides):
            raise BadRecordError("the two sides have different images, and a pair's images belong in its prompt")
        shared = len(dialogue.context)
        dialogue.context, dialogue.endings = sides[0][0][:shared], [messages[shared:] for messages, _ in sides]
        return sides[0][1]

    def _side(self, messages: list[Message]) -> tuple[list[Message], list[object]]:
        if any(IMAGE in each["content"] for each in messages if each["role"] == "assistant"):
            raise BadRecordError("an answer has an image, and only text is learnt")
        messages = [dict(each) for each in messages]
        if not any(IMAGE in each["content"] for each in messages):
            for message in [each for each in messages if each["role"] == "user"][:1]:  # As TRL does.
                message["content"] = IMAGE * len(self._column) + message["content"]
        marks, following = [found for each in messages for found in _MARK.findall(each["content"])], count()
        places = [(kind or "c", int(number) if kind else next(following)) for kind, number in marks]
        wanted = {number for kind, number in places if kind == "c"}
        if wanted != set(range(len(self._column))) or any(k == "m" and n >= len(self._inline) for k, n in places):
            raise BadRecordError(
                f"the record has {counted(len(self._column), 'image')}, and its messages have places for {len(wanted)}"
                + ("" if self._has_column else f". {_NAME_IT}")
            )
        for message in messages:
            message["content"] = _MARK.sub(IMAGE, message["content"])
        return messages, [(self._column if kind == "c" else self._inline)[number] for kind, number in places]

    def _message(self, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        keys = {str(key).strip().lower(): key for key in message if message[key] is not None}
        message, where = dict(message), keys.get("content", keys.get("value", "content"))
        own = [each for key in ("image", "images") if key in keys for each in _listed(message.pop(keys[key]), key)]
        if isinstance(content := message.get(where, ""), list):
            message[where] = [*map(self._mark, own), *self._parts(content)]
        elif own and isinstance(content, str):
            message[where] = "".join(map(self._mark, own)) + content
        return message

    def _parts(self, parts: list[Any]) -> Iterator[Any]:
        for part in parts:
            given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
            if given.get("type", "image" if "image" in given else None) not in _KINDS:
                yield part
            elif key := next((key for key in _SOURCES if given.get(key)), None):
                yield self._mark(f"data:;base64,{given[key]}" if key == "base64" else given[key])
            else:
                self._is_marked = True
                yield f"{IMAGE}c{index}{_END}" if type(index := given.get("index")) is int else IMAGE

    def _mark(self, reference: object) -> str:
        """Equal images get equal marks, so that a pair's two conversations are seen to share their prompt."""
        self._is_marked = True
        if reference not in self._inline:
            self._inline.append(reference)
        return f"{IMAGE}m{self._inline.index(reference)}{_END}"


def refuse_other_media(fields: Fields) -> None:
    for column, value in fields.record.items() if "media" in fields.layout and "media" not in fields.mapping else ():
        if spelled(str(column)) in _OTHER_MEDIA and not is_missing(value) and value not in ("", []):
            raise BadRecordError(f"the record has {column}, and only images and text are read")


def refuse_lost_image(dialogue: Dialogue) -> None:
    """For a record with no column of images. If that has another name, the model would learn to guess."""
    messages = (each for part in (dialogue.context or (), *dialogue.endings) for each in part)
    if any(each["role"] == "user" and _AT_AN_END.search(each["content"]) for each in messages):
        raise BadRecordError(
            f"a question has {PLACEHOLDER}, and the record has no image for it. {_NAME_IT}, or take it as text with "
            "data.columns=media:none"
        )


def captioned(text: str) -> Dialogue:
    return Dialogue([said("user", "")], [[said("assistant", text)]])


def _listed(value: object, what: str) -> list[object]:
    """A table's cell may hold a list as text."""
    if isinstance(value, list) or (isinstance(value, str) and re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL)):
        return list_of(value, what)
    return [] if value is None else [value]
