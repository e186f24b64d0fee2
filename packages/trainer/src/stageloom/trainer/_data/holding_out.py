"""Dividing a store into the training and the held-out examples."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig, Task
from stageloom.trainer._data.rows import DocumentRows, Examples, ListedRows, Row, Windows, cut, pack, write_plan
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._data.stores.cache import Cache, digest
from stageloom.trainer._data.stores.store import SAME_RECORD, Store
from stageloom.trainer._text import counted


@dataclass(frozen=True)
class HeldOutSplitter:
    """A part of a store is a range of tokens if it holds text, and a range of documents if it holds answers."""

    config: DataConfig
    task: Task
    cache: Cache
    #: What a token is called.
    unit: str

    def divide(self, store: Store, held_out_tokens: int) -> tuple[TokenSplit, TokenSplit | None]:
        """Hold out the end: about as many tokens as were asked for, but no more than a tenth."""
        everything = self._everything(store)
        if not held_out_tokens:
            at = len(everything)
        elif store.marks is None:
            at = _text_boundary(store, held_out_tokens)
        else:
            at = self._record_boundary(store, held_out_tokens)
        train = self._split(store, everything[:at], training=True)
        if not len(train):
            raise UsageError(
                f"data.path {self.config.path} has {counted(len(store), self.unit)} of text, too few for one training "
                f"sequence of {self.config.length:,} and the held-out part. "
                "Use more text, or lower data.sequence_length."
            )
        held_out = self._split(store, everything[at:]) if everything[at:] else None
        return train, held_out or None

    def whole(self, store: Store) -> TokenSplit:
        return self._split(store, self._everything(store))

    def _everything(self, store: Store) -> range:
        return range(len(store) if store.marks is None else store.documents)

    def _record_boundary(self, store: Store, tokens: int) -> int:
        width = self.task.rows
        examples = store.documents // width
        wanted = examples - (int(np.searchsorted(store.offsets, len(store) - tokens, side="right")) - 1) // width
        at = (examples - min(wanted, max(examples // 10, 1))) * width
        while store.marks is not None and store.marks[store.offsets[at]] == SAME_RECORD:
            at -= 1
        # A lone record is trained on.
        return at or store.documents

    def _split(self, store: Store, part: range, *, training: bool = False) -> TokenSplit:
        length = self.config.length
        packed = self.task.packs(self.config)
        key = [store.entry.facts["content"], part.start, part.stop, length, packed]
        plan = partial(self._plan, key, store, part)
        examples: Examples
        if store.marks is None:
            # Training leaves out the short sequence at the end.
            kept = part[: (len(part) - 1) // length * length + 1] if training else part
            examples = Windows(store, kept, length) if packed or not part else plan(cut)
            size = counted(len(part) - (not training), self.unit)
        else:
            examples = plan(pack) if packed else DocumentRows(store, part, self.task.rows, self.task.scored)
            size = counted(len(part) // self.task.rows, "pair" if self.task.rows == 2 else "example")
            size += f" in {counted(len(examples), 'packed row')}" if packed else ""
        own = self.task.format or self.task.images
        build: Callable[..., TokenSplit] = own.split if own else TokenSplit
        split = build(store, examples, digest([*key, training, self.task.scored]), size)
        return replace(split, start=part.start if store.marks is None else int(store.offsets[part.start]))

    def _plan(
        self, key: object, store: Store, part: range, rows: Callable[[Store, range, int], Iterator[Row]]
    ) -> ListedRows:
        build = partial(write_plan, rows(store, part, self.config.length))
        about = f"rows of {self.config.length:,} tokens, for {self.config.path}"
        return ListedRows(self.cache.entry(["rows", key], about, build))


def _text_boundary(store: Store, tokens: int) -> int:
    # A held-out token is predicted from those before it, so the part holds one more than it scores.
    size = min(tokens, max(len(store) // 10, 1)) + 1
    at = max(len(store) - size, 0)
    # The start of a document, if one is near, so that none is on both sides.
    start = int(store.offsets[np.searchsorted(store.offsets, at)])
    return start if start - at < size // 2 else at
