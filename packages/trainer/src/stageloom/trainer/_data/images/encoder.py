"""From records with images to a store. Every image is decoded here, so that a bad one is found before training."""

import hashlib
import os
import re
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from stageloom.trainer._config.checks import user_path
from stageloom.trainer._data.config import DataConfig, Task
from stageloom.trainer._data.images.decoding import decoded, places, read_file, source_of
from stageloom.trainer._data.images.processor import ImageTokenizer, Layout
from stageloom.trainer._data.images.split import ImageSplit, Positions
from stageloom.trainer._data.images.store import Found, ImagePart, ImageWriter, changed_stamps
from stageloom.trainer._data.records.columns import Fields
from stageloom.trainer._data.records.directions import Tokens
from stageloom.trainer._data.records.images import IMAGE, RecordImages, captioned, refuse_other_media
from stageloom.trainer._data.records.messages import is_learnt
from stageloom.trainer._data.records.record import BadRecordError, shown
from stageloom.trainer._data.records.shapes import Dialogue
from stageloom.trainer._data.stores.cache import Entry, digest
from stageloom.trainer._data.stores.encoder import Encoded, RecordEncoder
from stageloom.trainer._data.stores.store import ANSWER, PROMPT, Marked, Store
from stageloom.trainer._data.tokens.chat import RenderedChat

_LAYOUTS_KEPT = 64


@dataclass(frozen=True)
class ImageFormat:
    """`Task.images`."""

    tokenizer: ImageTokenizer
    #: For a model whose positions have several axes.
    positions: Positions | None

    def cache_key(self, config: DataConfig, files: list[Path]) -> object:
        folders = sorted({str(folder) for file in files for folder in _folders(config, file)})
        return [self.tokenizer.processor.identity(), folders]

    def changed(self, entry: Entry) -> str | None:
        return changed_stamps(entry)

    def writer(self, folder: Path, vocabulary: int) -> ImageWriter:
        return ImageWriter(folder, vocabulary)

    def encoder(self, config: DataConfig, task: Task) -> "ImageEncoder":
        return ImageEncoder(self.tokenizer, config, task)

    def split(self, store: Store, examples: Any, fingerprint: str, size: str) -> ImageSplit:
        processor = self.tokenizer.processor
        return ImageSplit(store, examples, digest([fingerprint, processor.options]), size, processor, self.positions)


@dataclass
class _ChatWithImages(RenderedChat):
    """It has the first few of its record's."""

    images: tuple[Found, ...] = ()


class ImageEncoder(RecordEncoder):
    """An image's tokens take its placeholder's place in the text, as in the processor's own call."""

    _writer: ImagePart

    def __init__(self, tokenizer: ImageTokenizer, config: DataConfig, task: Task) -> None:
        super().__init__(ImagePart(tokenizer.vocabulary), tokenizer, config, task)
        self._processor, self._feature = tokenizer.processor, tokenizer.decode([tokenizer.processor.feature])
        self._layouts: dict[tuple[int, int], Layout] = {}
        #: Of the record that is being read, and of the one that is being stored.
        self._references: list[object] = []
        self._storing: tuple[Found, ...] = ()

    def new_part(self) -> ImagePart:
        super().new_part()
        self._writer = ImagePart(self._tokenizer.vocabulary)
        return self._writer

    def add_rows(self, examples: list[list[Marked]], ends: set[int] | None = None) -> None:
        if self._storing and all(row.first_answer.start > self._config.length for rows in examples for row in rows):
            return self.statistics.drop("too long")
        return super().add_rows(examples, ends)

    def _recognise(self, fields: Fields) -> str | Dialogue | Tokens | list[str]:
        images = RecordImages(fields)
        refuse_other_media(fields)
        shape, self._references = super()._recognise(fields), []
        shape = captioned(shape) if images and isinstance(shape, str) else shape
        if isinstance(shape, Dialogue):
            self._references = images.place(shape, self._processor.placeholder)
        elif images or (isinstance(shape, Tokens) and any(self._processor.feature in ids for ids in shape.ids)):
            raise BadRecordError("a record with images needs messages, or a prompt and an answer, and not tokens")
        return shape

    def _add_dialogue(self, dialogue: Dialogue) -> None:
        """An image that no answer follows is not read."""
        messages = [*(dialogue.context or ()), *dialogue.endings[0]]
        last = max((at for at, each in enumerate(messages) if is_learnt(each)), default=0)
        del self._references[sum(each["content"].count(IMAGE) for each in messages[:last]) :]
        super()._add_dialogue(dialogue)

    def _add_rendered(self, chats: list[RenderedChat]) -> None:
        placeholder = self._processor.placeholder
        counts = ["".join(chat.pieces).count(placeholder) for chat in chats]
        stray = any(self._feature in piece.replace(placeholder, "") for chat in chats for piece in chat.pieces)
        if stray or counts != sorted(counts) or counts[-1] != len(self._references):
            raise BadRecordError(
                f"the record has {len(self._references)} images, and the chat template has written {counts[-1]} of "
                f"{placeholder} for it. Check data.chat_template, and that the text has none of the images' tokens"
            )
        images = tuple(map(self._read, self._references))
        # As the processor does, the BOS is added where the template has left it out.
        super()._add_rendered(
            [_ChatWithImages(self._expanded(chat, images), True, chat.closes, chat.answers, images) for chat in chats]
        )

    def _add_encoded(self, chats: list[RenderedChat], encoded: Encoded) -> None:
        self._storing = chats[0].images if isinstance(chats[0], _ChatWithImages) else ()
        super()._add_encoded(chats, encoded)
        self._storing = ()

    def _truncated(self, rows: list[Marked], limit: int) -> list[Marked]:
        """Only the end comes off, back to an answer. Without its image, an answer would teach the model to guess."""
        if not self._storing:
            return super()._truncated(rows, limit)
        marks = (row.marks[:limit].rstrip(bytes([PROMPT])) for row in rows)
        return [Marked(row.tokens[: len(kept)], kept) for row, kept in zip(rows, marks, strict=True)]

    def _store(self, row: Marked) -> None:
        features = [at for at, token in enumerate(row.tokens) if token == self._processor.feature]
        firsts = [0, *accumulate(each.features for each in self._storing)]
        if len(features) not in firsts or any(ANSWER in row.marks[at : at + 2] for at in features):
            raise RuntimeError("a row's tokens do not match its images")
        for image, first in zip(self._storing, firsts[: firsts.index(len(features))], strict=False):
            self._writer.add_image(image, features[first])
        super()._store(row)

    def _expanded(self, chat: RenderedChat, images: tuple[Found, ...]) -> list[str]:
        texts = (each.layout.text for each in images)
        pieces = (piece.split(self._processor.placeholder) for piece in chat.pieces)
        expanded = [first + "".join(next(texts) + each for each in rest) for first, *rest in pieces]
        for prompt, answer in zip(expanded[::2], expanded[1::2], strict=True):
            if self._feature in answer or prompt.endswith(self._feature):
                raise BadRecordError("the chat template writes an image in an answer, or right before one")
        return expanded

    def _read(self, reference: object) -> Found:
        source = source_of(reference)
        where = source if isinstance(source, bytes) else self._find(source)
        data, what = (where, "an image") if isinstance(where, bytes) else (read_file(where), f"the image {where}")
        image = decoded(data, what)
        if (layout := self._layouts.pop(image.size, None)) is None:
            layout = self._processor.prepared(image, what)[0]
        self._layouts[image.size] = layout
        if len(self._layouts) > _LAYOUTS_KEPT:
            del self._layouts[next(iter(self._layouts))]
        return Found(hashlib.sha256(data).digest(), where, layout, layout.text.count(self._feature))

    def _find(self, name: str) -> Path:
        folders = _folders(self._config, Path(self.source))
        for path in places(name, folders) if not re.search("[\0\ud800-\udfff]", name) else ():
            self._writer.watch(path)
            if os.path.exists(path):  # noqa: PTH110 (it does not raise for a name that is too long)
                return path
        where = "" if Path(name).is_absolute() else f" from {' and '.join(map(str, folders))}; see data.image_folder"
        raise BadRecordError(f"the image {shown(name)} is missing{where and f' (looked{where})'}")


def _folders(config: DataConfig, file: Path) -> list[Path]:
    """Where a relative path in this file starts."""
    if config.image_folder:
        return [user_path(config.image_folder).absolute()]
    return list(dict.fromkeys([file.absolute().parent, Path.cwd()]))
