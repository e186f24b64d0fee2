"""An example as the model will see it."""

import re
from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from stageloom.trainer._data.rows import Span
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.store import ANSWER
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._text import counted, printable

LEGEND = "Tokens between [[ and ]] are learnt."
# Enough tokens for a whole character, and for SentencePiece to keep a leading space.
_LOOK_BACK = 8


def preview(split: TokenSplit, example: int, tokenizer: Tokenizer) -> Iterator[Text]:
    """A heading and a text for each document of the example."""
    name = next((f"{source.name}, " for source in split.sources if example in source.examples), "")
    split, example = split.origin(example)
    rows = split.examples.rows(example)
    for side, row in zip(("",) if len(rows) == 1 else (", chosen", ", rejected"), rows, strict=True):
        for number, span in enumerate(row, 1):
            tokens, learnt = split.store.tokens(span.start, span.stop).tolist(), _learnt(split, span)
            title = f"{name}example {example + 1}{side}" + (f", document {number}" if len(row) > 1 else "")
            yield Text(f"\n--- {title}: {counted(len(tokens), 'token')}, {sum(learnt):,} learnt", style="bold")
            yield _marked(tokens, learnt, tokenizer)


def _learnt(split: TokenSplit, span: Span) -> list[bool]:
    marks = split.store.marks
    return [False, *(marks is None or bool(marks[at] == ANSWER) for at in range(span.start + 1, span.stop))]


def _marked(tokens: list[int], learnt: list[bool], tokenizer: Tokenizer) -> Text:
    text, start = Text(), 0
    for is_learnt, run in groupby(learnt):
        stop = start + len(list(run))
        before = tokens[max(start - _LOOK_BACK, 0) : start]
        # A character that spans two runs is shown in the second.
        skip = len(tokenizer.decode(before).rstrip("\ufffd"))
        words = tokenizer.decode(before + tokens[start:stop])[skip:]
        words = printable(words.rstrip("\ufffd") if stop < len(tokens) else words)
        for token in (tokenizer.decode([each]) for each in tokenizer.unread):
            words = re.sub(f"({re.escape(token)}){{2,}}", lambda own: f"{own[1]}*{len(own[0]) // len(own[1])}", words)
        text.append(f"[[{words}]]" if is_learnt else words, style="green" if is_learnt else "")
        start = stop
    return text
