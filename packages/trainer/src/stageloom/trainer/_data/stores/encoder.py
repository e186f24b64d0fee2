"""From records to a store: each is recognised, rendered, tokenised in a batch with others, and fitted."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, islice, takewhile
from operator import eq
from typing import NamedTuple

from stageloom.trainer._data.config import DataConfig, Task
from stageloom.trainer._data.records.columns import Columns, Fields
from stageloom.trainer._data.records.directions import MASKS, Tokens, exclusion, has_labels, segments, tokens
from stageloom.trainer._data.records.images import ImagesFoundError, RecordImages, refuse_lost_image
from stageloom.trainer._data.records.record import BadRecordError
from stageloom.trainer._data.records.shapes import Dialogue, recognise
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.stores.store import ANSWER, PROMPT, SAME_RECORD, Marked, StorePart, StoreWriter
from stageloom.trainer._data.tokens.chat import Chat, RenderedChat
from stageloom.trainer._data.tokens.pieces import CONTEXT, Piece, encode_pieces, in_chunks
from stageloom.trainer._data.tokens.tokenizer import Tokenizer

# A batch is big enough to keep the tokenizer's threads busy, and no bigger.
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096
_ANSWERS = re.compile(bytes([ANSWER]) + b"+")
Encoded = list[Sequence[int]]


class Chunk(NamedTuple):
    """Some of a document's text, after the end of the chunk before it."""

    before: str
    text: str


class End(NamedTuple):
    """What follows a document's chunks."""

    #: None if it had no text.
    tokens: list[int] | None
    has_specials: bool


class RecordEncoder:
    """Turns records into a store's tokens, and counts what it leaves out."""

    def __init__(self, writer: StoreWriter | StorePart, tokenizer: Tokenizer, config: DataConfig, task: Task) -> None:
        self.statistics = DataStatistics()
        self.columns = Columns(config.columns)
        #: The file whose records are being added.
        self.source = ""
        self._writer, self._tokenizer, self._config, self._task = writer, tokenizer, config, task
        self._chat = Chat(tokenizer, parse_specials=config.special_tokens == "parse", scored=task.scored)
        self._special_ids = {tokens[-1] for tokens in tokenizer.encode_batch(tokenizer.specials) if tokens}
        self._holds_text: bool | None = None
        self._pieces: list[Piece] = []
        self._waiting: list[tuple[int, Callable[[Encoded], None]]] = []
        self._characters = 0

    @property
    def knows_kind(self) -> bool:
        """Whether it has met text or an answer. From then on, no record's fate depends on those before it."""
        return self._holds_text is not None

    def new_part(self) -> StorePart:
        """What follows is stored there, and counted afresh. Call `flush` first."""
        self._writer, self.statistics = StorePart(self._tokenizer.vocabulary), DataStatistics()
        return self._writer

    def add_record(self, record: object) -> None:
        """Raises BadRecordError before any of the record is stored."""
        fields = Fields(record, self.columns)
        if self._task.seeks_images and RecordImages(Fields(record, self.columns)):
            raise ImagesFoundError
        shape, sees = self._recognise(fields), self._task.seeks_images or self._task.images
        if sees and isinstance(shape, Dialogue) and "media" not in fields.layout and self.columns.reads("images"):
            refuse_lost_image(shape)
        reason = exclusion(fields, self._task, has_answers=isinstance(shape, Dialogue | list))
        self.statistics.use(fields.used, fields.unused)
        if reason:
            self.statistics.drop(reason)
        elif isinstance(shape, Tokens):
            self._add_tokens(shape)
        elif isinstance(shape, list):
            self._add_segments(shape)
        elif isinstance(shape, str):
            self.add_text([shape] if shape.strip() else [])
        else:
            guarded = self._chat.guarded
            self._add_dialogue(shape)
            self.statistics.with_specials += self._chat.guarded > guarded

    def _recognise(self, fields: Fields) -> str | Dialogue | Tokens | list[str]:
        """Text is preferred to tokens, which may be another tokenizer's, unless only they say what is learnt."""
        if self._task.rows == 1:
            worded = any(fields.peek(name) is not None for name in ("text", "messages", "completion", "chosen"))
            if "input_ids" in fields.layout and (not worded or any(map(fields.peek, MASKS))):
                return tokens(fields, self._tokenizer.vocabulary)
            if "segments" in fields.layout and (not worded or has_labels(fields)) and self._task.records == "answers":
                return segments(fields)
        return recognise(fields, self._task)

    def _add_tokens(self, record: Tokens) -> None:
        if self._task.records == "text" and record.learnt and not all(map(all, record.learnt)):
            raise BadRecordError("the record says which of its tokens are learnt; set objective.kind=sft")
        self._require(text=self._task.records == "text" or record.learnt is None)
        if self._waiting:  # Earlier records come first.
            self.flush()
        for at, ids in enumerate(record.ids):
            if len(ids) < 2:
                self.statistics.drop("empty")
            elif record.learnt and not self._holds_text:
                self.add_rows([[Marked(ids, bytes(record.learnt[at]))]])
            else:
                self._end(ids)

    def _add_segments(self, pieces: list[str]) -> None:
        """They hold their own special tokens."""
        self._require(text=False)
        if pieces:
            self._add_rendered(
                [RenderedChat(pieces, False, not pieces[-1].rstrip().endswith(self._tokenizer.specials))]
            )
        else:
            self.statistics.drop("no answer")

    def add_text(self, text: Iterable[str], *, closes: bool = True) -> None:
        """One document, which may be too long to hold."""
        for chunk in self.chunks(text, closes=closes):
            self.add_chunk(chunk)

    def chunks(self, text: Iterable[str], *, closes: bool) -> Iterator[Chunk | End]:
        """It stores and counts nothing, so any copy of this encoder may add them."""
        before, has_specials = "", False
        for given in in_chunks(text, self._tokenizer):
            chunk = self._chat.guard(given)
            yield Chunk(before[-CONTEXT:], chunk)
            before, has_specials = chunk, has_specials or len(chunk) > len(given)
        end = [self._tokenizer.eos_id] if closes and not before.endswith(self._tokenizer.eos) else []
        yield End(end if before else None, has_specials)

    def add_chunk(self, chunk: Chunk | End) -> None:
        if isinstance(chunk, Chunk):
            self._require(text=True)
            opening = [] if chunk.before else self._tokenizer.opening(chunk.text)
            self._submit([Piece(*chunk)], partial(self._extend, opening))
        elif (end := chunk.tokens) is None:
            self.statistics.drop("empty")
        else:
            self._submit([], lambda _: self._end(end))
            self.statistics.with_specials += chunk.has_specials

    def add_rows(self, examples: list[list[Marked]], ends: set[int] | None = None) -> None:
        """The examples of one record, each a row or a pair of rows. `ends` has its answers' last tokens."""
        limit = self._config.length + (not self._task.scored)
        long = any(len(row.tokens) > limit for rows in examples for row in rows)
        if long and self._config.too_long == "drop":
            return self.statistics.drop("too long")
        fitted = [self._truncated(rows, limit) for rows in examples] if long else examples
        kept = [rows for rows in fitted if all(ANSWER in row.marks[1:] for row in rows)]
        if not kept:
            return self.statistics.drop("no answer")
        if self._task.rows == 2 and kept[0][0].tokens == kept[0][1].tokens:
            return self.statistics.drop("same answers" if examples[0][0] == examples[0][1] else "same once truncated")
        self.statistics.truncated += long
        if ends is None:
            ends = {token for rows in examples for row in rows for token in self._ends(row)}
        self.statistics.end_ids += sorted((ends & self._special_ids).difference(self.statistics.end_ids))
        self.statistics.divided += len(kept) > 1
        for index, rows in enumerate(kept):
            for row in rows:
                self._store(row._replace(marks=bytes([SAME_RECORD]) + row.marks[1:]) if index else row)
        return None

    def _truncated(self, rows: list[Marked], limit: int) -> list[Marked]:
        return truncate(rows, limit, self._tokenizer.bos_id)

    def _store(self, row: Marked) -> None:
        self._writer.extend(row.tokens, row.marks)
        self._writer.end_document()

    def _ends(self, row: Marked) -> list[int]:
        """The last token of each answer. A row that was marked elsewhere may learn a line end after it."""
        ends = [found.end() - 1 for found in _ANSWERS.finditer(row.marks)]
        if ends and not self._task.scored and (at := ends[-1]) and row.marks[at - 1] == ANSWER:
            ends[-1] -= row.tokens[at - 1] in self._special_ids and self._tokenizer.decode([row.tokens[at]]).isspace()
        return [row.tokens[at] for at in ends]

    def flush(self) -> None:
        encoded = iter(encode_pieces(self._tokenizer, self._pieces))
        for count, then in self._waiting:
            then(list(islice(encoded, count)))
        self._pieces, self._waiting, self._characters = [], [], 0
        self.statistics.used_template = self._chat.used_template

    def _add_dialogue(self, dialogue: Dialogue) -> None:
        self._require(text=False)
        answers = [each for each in dialogue.endings[0] if each["role"] == "assistant"]
        # In a pair, saying nothing is an answer like any other.
        if self._task.rows == 1 and not any(each["content"].strip() or each.get("tool_calls") for each in answers):
            return self.statistics.drop("no answer")
        sides = self._chat.render_endings(dialogue)
        if not all(sides):
            return self.statistics.drop("no answer")
        if self._task.rows == 2 and any(len(side) > 1 for side in sides):
            raise BadRecordError(
                "the two sides differ in several turns, and the chat template rewrites earlier ones or ends them with "
                "no special token"
            )
        return self._add_rendered([chat for side in sides for chat in side])

    def _add_rendered(self, chats: list[RenderedChat]) -> None:
        pieces = []
        for chat in chats:
            if self._task.scored:  # It is scored on the tokens of the whole text, wherever those divide.
                pieces += [Piece("", chat.pieces[0]), Piece("", "".join(chat.pieces))]
            else:
                before = accumulate(chat.pieces, lambda earlier, text: earlier[-CONTEXT:] + text, initial="")
                pieces += map(Piece, before, chat.pieces)
        self._submit(pieces, partial(self._add_encoded, chats))

    def _add_encoded(self, chats: list[RenderedChat], encoded: Encoded) -> None:
        remaining = iter(encoded)
        rows = [self._marked(chat, remaining) for chat in chats]
        ends = None
        if any(chat.answers for chat in chats):  # What is learnt may break off at a token that ends no answer.
            answers = [answer[-CONTEXT:] for chat in chats for answer in chat.answers or chat.pieces[1::2]]
            ends = {self._tokenizer.eos_id for chat in chats if chat.closes}
            ends.update(each[-1] for each in encode_pieces(self._tokenizer, [Piece("", a) for a in answers]) if each)
        self.add_rows([rows] if self._task.rows == 2 else [[row] for row in rows], ends)

    def _marked(self, chat: RenderedChat, encoded: Iterator[Sequence[int]]) -> Marked:
        pieces = list(islice(encoded, len(chat.pieces)))
        if self._task.scored:
            prompt, whole = pieces
            shared = sum(1 for _ in takewhile(bool, map(eq, prompt, whole)))
            pieces = [whole[:shared], whole[shared:]]
        if chat.opens:
            pieces[0] = [*self._tokenizer.opening(chat.pieces[0]), *pieces[0]]
        if chat.closes:
            pieces[-1] = [*pieces[-1], self._tokenizer.eos_id]
        return Marked.of(pieces)

    def _require(self, *, text: bool) -> None:
        if self._holds_text not in (None, text):
            this, earlier = ("plain text", "have answers") if text else ("a prompt and answer", "are plain text")
            raise BadRecordError(f"this is {this}, and the records before it {earlier}. One run takes one kind")
        self._holds_text = text

    def _submit(self, pieces: list[Piece], then: Callable[[Encoded], None]) -> None:
        self._pieces += pieces
        self._waiting.append((len(pieces), then))
        self._characters += sum(len(piece.text) for piece in pieces)
        if self._characters > _BATCH_CHARACTERS or len(self._pieces) > _BATCH_PIECES:
            self.flush()

    def _extend(self, opening: list[int], encoded: Encoded) -> None:
        self._writer.extend([*opening, *encoded[0]] if opening else encoded[0])

    def _end(self, tokens: list[int]) -> None:
        self._writer.extend(tokens)
        self._writer.end_document()


def truncate(rows: list[Marked], limit: int, bos: int | None) -> list[Marked]:
    """The prompt gives way to its answer from the front, down to half the row. What is still over comes off the end.

    Both rows of a pair keep the same part of their prompt.
    """
    room = max(limit - max(len(row.first_answer) for row in rows), limit // 2)
    fitted = []
    for row in rows:
        kept = int(room > 1 and row.tokens[:1] == [bos])
        resume = kept + max(row.first_answer.start - room, 0)
        marks = (row.marks[:kept] + row.marks[resume:])[:limit].rstrip(bytes([PROMPT]))
        fitted.append(Marked((row.tokens[:kept] + row.tokens[resume:])[: len(marks)], marks))
    return fitted
