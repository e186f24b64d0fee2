"""Encoding a text in pieces, so that no token spans two of them.

A prompt keeps the tokens that it has alone, as it will at inference, and its answer starts on a token of its own.
Wherever the tokenizer would have split there anyway, the tokens are exactly those of the whole text.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stageloom.trainer._data.tokens.tokenizer import BREAK, ByteTokenizer, Tokenizer

# Longer than a word or a special token, which is as far as a tokenizer looks back.
CONTEXT = 48
_CHUNK = 1 << 14
# Something has to stand before a piece, or SentencePiece would give it a leading space.
_ANCHORS = ("\n", "0", "\x01")
# Places where tokenizers split, the surest first. Each pattern finds the last one.
_SEAMS = tuple(re.compile(f"(?s:.*){seam}") for seam in (r"\w(?= \w)", r"\S\n(?=\w)", r"\S(?= )", r"\w(?=[^\w\s'])"))


class Piece(NamedTuple):
    """A text, and the text that it follows."""

    #: The text that stands before it. Only its end is read.
    before: str
    text: str


def encode_pieces(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> list[Sequence[int]]:
    if isinstance(tokenizer, ByteTokenizer):
        parts = (tokenizer.encode_batch(piece.text.split(BREAK)) for piece in pieces)
        return [b"".join(map(bytes, each)) for each in parts]
    contexts = [piece.before[-CONTEXT:].rpartition(BREAK)[2] for piece in pieces]
    splits = [piece.text.split(BREAK) for piece in pieces]
    distinct = list(dict.fromkeys(contexts))
    alone = dict(zip(distinct, tokenizer.encode_batch(distinct), strict=True))
    joined = tokenizer.encode_batch([context + parts[0] for context, parts in zip(contexts, splits, strict=True)])
    encoded: list[Sequence[int]] = []
    for context, (first, *rest), tokens in zip(contexts, splits, joined, strict=True):
        known = alone[context]
        own = list(tokens[len(known) :] if tokens[: len(known)] == known else _after_a_break(tokenizer, first))
        for part in rest:
            own += _after_a_break(tokenizer, part)
        encoded.append(own)
    return encoded


def in_chunks(text: Iterable[str], tokenizer: Tokenizer) -> Iterator[str]:
    """A long text, cut anew between words into chunks that a tokenizer's threads can share."""
    pending = ""
    for more in text:
        pending += more
        start = 0
        while len(pending) - start > _CHUNK + CONTEXT:
            end = start + _CHUNK
            seam = next((found.end() for each in _SEAMS if (found := each.match(pending, end - 1024, end))), end)
            specials = tokenizer.special.finditer(pending, seam - CONTEXT, seam + CONTEXT)
            seam = next((found.start() for found in specials if found.start() < seam < found.end()), seam)
            yield pending[start:seam]
            start = seam
        pending = pending[start:]
    if pending:
        yield pending


def _after_a_break(tokenizer: Tokenizer, text: str) -> Sequence[int]:
    for anchor in _ANCHORS:
        known, tokens = tokenizer.encode_batch([anchor, anchor + text])
        if known and tokens[: len(known)] == known:
            return tokens[len(known) :]
    return tokenizer.encode_batch([text])[0]
