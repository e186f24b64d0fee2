"""Finds the training rows of one source that hold what another source holds out.

Documents are compared by their tokens, so it makes no difference which files, formats or slices they came from.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.cache import Cache
from stageloom.trainer._data.stores.store import BLOCK, Store

#: Where in a document, in sixteenths, tokens are compared before all of them are. Chats begin and end alike.
_PROBES = (2, 5, 8, 11, 13, 15)
_PRIME = 1_000_003


def shared_rows(train: TokenSplit, held_out: Sequence[TokenSplit], eos: int, cache: Cache) -> NDArray[np.int64]:
    """In order. A large store is read only once."""

    def find(_: Path) -> dict[str, Any]:
        stretches = np.array(list(_shared_tokens(train, held_out, eos)), np.int64).reshape(-1, 2)
        rows: Any = train.examples
        return {"rows": rows.touching(stretches).tolist() if len(stretches) else []}

    key = ["shared rows", train.fingerprint, [split.fingerprint for split in held_out]]
    is_large = held_out and len(train.store) > BLOCK
    facts = cache.entry(key, "a list of rows that are held out elsewhere", find).facts if is_large else find(Path())
    return np.array(facts["rows"], np.int64)


def _shared_tokens(train: TokenSplit, held_out: Sequence[TokenSplit], eos: int) -> Iterator[tuple[int, int]]:
    """A held-out part runs to its store's end, and may begin within a document."""
    wanted: dict[int, list[tuple[TokenSplit, int, int, int]]] = defaultdict(list)
    for split in held_out:
        first = int(np.searchsorted(split.store.offsets, split.start, side="right")) - 1
        for starts, lengths, keys in _keyed(split.store, range(first, split.store.documents), eos):
            for start, length, key in zip(starts.tolist(), lengths.tolist(), keys.tolist(), strict=True):
                wanted[key].append((split, start, length, max(split.start - start, 0)))
    known, begins = np.fromiter(wanted, np.int64), dict[bytes, int]()
    for starts, lengths, keys in _keyed(train.store, range(train.store.documents if wanted else 0), eos):
        for at in np.flatnonzero(np.isin(keys, known)):
            for split, start, length, begin in wanted.pop(int(keys[at]), ()):
                content = _content(split, start, length)
                begins[content] = min(begin, begins.get(content, begin))
            start, length = int(starts[at]), int(lengths[at])
            if (held := begins.get(_content(train, start, length), length)) < length:
                yield start + held, start + length


def _keyed(store: Store, documents: range, eos: int) -> Iterator[tuple[NDArray[np.int64], ...]]:
    """Blocks of starts, lengths and keys. A last EOS is left off, since a lone text file gets none."""
    for first in documents[::BLOCK]:
        offsets = store.offsets[first : min(first + BLOCK, documents.stop) + 1]
        starts, lengths = offsets[:-1], np.diff(offsets) - (store.tokens_at(offsets[1:] - 1) == eos)
        keys = lengths
        for probe in _PROBES:
            keys = keys * _PRIME + store.tokens_at(starts + lengths * probe // 16)  # It wraps round.
        yield starts, lengths, keys


def _content(split: TokenSplit, start: int, length: int) -> bytes:
    digest, stop = hashlib.sha256(split.beside(start, start + length)), start + length
    for at in range(start, stop, BLOCK):
        digest.update(split.store.tokens(at, min(at + BLOCK, stop)).astype("<i4").tobytes())
    return digest.digest()
