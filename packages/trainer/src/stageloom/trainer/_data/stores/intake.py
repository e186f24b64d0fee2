"""From records to a store: each is recognised, rendered, tokenised in a batch with others, and fitted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise

from stageloom.trainer._data.config import DataConfig, Task
from stageloom.trainer._data.records.columns import Columns
from stageloom.trainer._data.records.record import BadRecordError
from stageloom.trainer._data.records.shapes import Dialogue, Fields, recognise
from stageloom.trainer._data.stores.store import ANSWER, PROMPT, SAME_RECORD, Marked, StoreWriter
from stageloom.trainer._data.stores.tally import Tally
from stageloom.trainer._data.tokens.chat import Chat, Draft
from stageloom.trainer._data.tokens.pieces import Piece, encode_pieces, in_chunks
from stageloom.trainer._data.tokens.tokenizer import Tokenizer

# A batch is big enough to keep the tokenizer's threads busy, and no bigger.
_BATCH_CHARACTERS = 1 << 19
_BATCH_PIECES = 4096
Encoded = list[Sequence[int]]


class Intake:
    def __init__(self, writer: StoreWriter, tokenizer: Tokenizer, config: DataConfig, task: Task) -> None:
        self.tally = Tally()
        self.columns = Columns(config.columns)
        self._writer, self._tokenizer, self._config, self._task = writer, tokenizer, config, task
        self._chat = Chat(tokenizer, parse_specials=config.special_tokens == "parse", scored=task.scored)
        self._special_ids = {tokens[-1] for tokens in tokenizer.encode_batch(tokenizer.specials) if tokens}
        self._holds_text: bool | None = None
        self._pieces: list[Piece] = []
        self._waiting: list[tuple[int, Callable[[Encoded], None]]] = []
        self._characters = 0

    def add_record(self, record: object) -> None:
        """Raises BadRecordError before any of the record is stored."""
        fields = Fields(record, self.columns)
        shape = recognise(fields, self._task)
        self.tally.use(fields.used, fields.unused)
        if isinstance(shape, str):
            self.add_text([shape] if shape.strip() else [])
        else:
            guarded = self._chat.guarded
            self._add_dialogue(shape)
            self.tally.with_specials += self._chat.guarded > guarded

    def add_text(self, text: Iterable[str], *, closes: bool = True) -> None:
        """One document, which may be too long to hold."""
        guarded, before = self._chat.guarded, ""
        for chunk in map(self._chat.guard, in_chunks(text, self._tokenizer)):
            if not before:
                self._require(text=True)
            opening = [] if before else self._tokenizer.opening(chunk)
            self._submit([Piece(before, chunk)], partial(self._extend, opening))
            before = chunk
        if before:
            self._submit([], partial(self._end, closes and not before.endswith(self._tokenizer.eos)))
        else:
            self.tally.drop("empty")
        self.tally.with_specials += self._chat.guarded > guarded

    def add_rows(self, examples: list[list[Marked]]) -> None:
        """The examples of one record, each a row or a pair of rows."""
        limit = self._config.sequence_length + (not self._task.scored)
        long = any(len(row.tokens) > limit for rows in examples for row in rows)
        if long and self._config.too_long == "drop":
            return self.tally.drop("too long")
        fitted = [truncate(rows, limit, self._tokenizer.bos_id) for rows in examples] if long else examples
        kept = [rows for rows in fitted if all(ANSWER in row.marks[1:] for row in rows)]
        if not kept:
            return self.tally.drop("no answer")
        if self._task.rows == 2 and kept[0][0].tokens == kept[0][1].tokens:
            return self.tally.drop("same answers" if examples[0][0] == examples[0][1] else "same once truncated")
        self.tally.truncated += long
        last = {token for rows in examples for row in rows for token in row.tokens[-1:]}
        self.tally.end_ids += sorted((last & self._special_ids).difference(self.tally.end_ids))
        self.tally.divided += len(kept) > 1
        for index, rows in enumerate(kept):
            for row in rows:
                self._writer.extend(row.tokens, bytes([SAME_RECORD]) + row.marks[1:] if index else row.marks)
                self._writer.end_document()
        return None

    def flush(self) -> None:
        encoded = iter(encode_pieces(self._tokenizer, self._pieces))
        for count, then in self._waiting:
            then(list(islice(encoded, count)))
        self._pieces, self._waiting, self._characters = [], [], 0
        self.tally.used_template = self._chat.used_template

    def _add_dialogue(self, dialogue: Dialogue) -> None:
        self._require(text=False)
        answers = [each for each in dialogue.endings[0] if each["role"] == "assistant"]
        # In a pair, saying nothing is an answer like any other.
        if self._task.rows == 1 and not any(each["content"].strip() or each.get("tool_calls") for each in answers):
            return self.tally.drop("no answer")
        sides = self._chat.drafts(dialogue)
        if not all(sides):
            return self.tally.drop("no answer")
        if self._task.rows == 2 and any(len(side) > 1 for side in sides):
            raise BadRecordError("the two sides differ in several turns, and the chat template rewrites earlier ones")
        drafts = [draft for side in sides for draft in side]
        pieces = [Piece(*pair) for draft in drafts for pair in pairwise(["", *draft.pieces])]
        return self._submit(pieces, partial(self._add_drafts, drafts))

    def _add_drafts(self, drafts: list[Draft], encoded: Encoded) -> None:
        remaining = iter(encoded)
        rows = [self._marked(draft, remaining) for draft in drafts]
        self.add_rows([rows] if self._task.rows == 2 else [[row] for row in rows])

    def _marked(self, draft: Draft, encoded: Iterator[Sequence[int]]) -> Marked:
        pieces = list(islice(encoded, len(draft.pieces)))
        if draft.opens:
            pieces[0] = [*self._tokenizer.opening(draft.pieces[0]), *pieces[0]]
        if draft.closes:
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

    def _end(self, closes: bool, _: Encoded) -> None:
        if closes:
            self._writer.extend([self._tokenizer.eos_id])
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
