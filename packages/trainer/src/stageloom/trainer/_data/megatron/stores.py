"""Stores from Megatron's files, and Megatron's files from a store."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stageloom.core import UsageError
from stageloom.trainer._config.checks import user_path
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.megatron.indexed import SIDES, Indexed, file_of, part_of, stem_of, write_indexed
from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._data.stores.encoder import RecordEncoder
from stageloom.trainer._data.stores.statistics import DataStatistics
from stageloom.trainer._data.stores.store import ANSWER, BLOCK, Marked, Store, StoreWriter
from stageloom.trainer._data.tokens.tokenizer import Tokenizer

_PARTS = ("input_ids", "labels")
_LONGEST_SEQUENCE = (1 << 31) - 1


def open_sets(prefixes: list[Path], task: Task) -> tuple[list[Indexed], bool]:
    """The sets in order, and whether they hold answers: input_ids then labels, for each side of each prefix."""
    stems = list(dict.fromkeys(map(stem_of, prefixes)))
    plain = all(file_of(prefix, ".bin").exists() and stem_of(prefix) == prefix for prefix in prefixes)
    rows = next((rows for rows, sides in SIDES.items() if _has_side(stems[0], sides[0])), 0)
    if (plain or not rows) and task.rows == 1:
        return [Indexed(prefix) for prefix in prefixes], False
    if task.records == "text" or not _has_side(stems[0], SIDES[task.rows][0]):
        holds = ("plain text", "examples for objective.kind=sft", "pairs")[0 if plain else rows]
        raise UsageError(f"the Megatron files {stems[0]}* hold {holds}, which objective.kind={task.kind} cannot use")
    return [Indexed(part_of(stem, side, part)) for stem in stems for side in SIDES[task.rows] for part in _PARTS], True


def map_documents(sets: list[Indexed], writer: StoreWriter, tokenizer: Tokenizer, statistics: DataStatistics) -> None:
    """Only the ends of the documents are stored. The tokens stay where they are."""
    for indexed in sets:
        last = 0
        for ends in indexed.document_ends():
            statistics.records += len(ends)
            if len(kept := ends[np.diff(ends, prepend=last) > 0]):
                writer.add_mapped(kept - last)
                last = int(kept[-1])
        for block in indexed.blocks():
            _check_tokens(block, indexed, tokenizer)
    if statistics.records > writer.documents:
        statistics.dropped["empty"] = statistics.records - writer.documents


def copy_examples(sets: list[Indexed], encoder: RecordEncoder, tokenizer: Tokenizer, task: Task) -> None:
    for first in range(0, len(sets), 2 * task.rows):
        group = sets[first : first + 2 * task.rows]
        for number, documents in enumerate(zip_longest(*(each.documents() for each in group)), 1):
            rows = []
            for indexed, tokens, labels in zip(group[::2], documents[::2], documents[1::2], strict=True):
                if not _aligned(tokens, labels):
                    raise UsageError(
                        f"{indexed.data}, document {number}: the labels do not match. Each should be the token in "
                        f"the same place, or {IGNORED}, and all the sets should have the same documents."
                    )
                _check_tokens(tokens, indexed, tokenizer)
                rows.append(Marked(tokens.tolist(), (labels != IGNORED).tobytes()))
            encoder.statistics.records += 1
            encoder.add_rows([rows])


def check_prefix(given: Path) -> Path:
    prefix = user_path(str(given))
    if prefix.is_dir():
        raise UsageError(f"--megatron {given} is a folder; add a name for the files, as in {given / 'corpus'}")
    return prefix.with_suffix("") if prefix.suffix in (".bin", ".idx") else prefix


def write_store(store: Store, prefix: Path, vocabulary: int, task: Task) -> list[Path]:
    """No file is replaced until all have been written."""
    # Megatron's own rule.
    dtype = "<u2" if vocabulary < 65500 else "<i4"
    jobs = [(prefix, dtype, range(store.documents), False)]
    if store.marks is not None:
        sides = enumerate(SIDES[task.rows])
        jobs = [
            (part_of(prefix, side, part), "<i4", range(row, store.documents, task.rows), part == "labels")
            for row, side in sides
            for part in _PARTS
        ]
    partials = [file_of(job[0], f"{suffix}.partial") for job in jobs for suffix in (".bin", ".idx")]
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        for name, kind, documents, labels in jobs:
            write_indexed(name, kind, partial(_lengths, store, documents), _tokens(store, documents, labels))
        return [file.replace(file.with_suffix("")) for file in partials]
    except OSError as error:
        raise UsageError(f"the Megatron files {prefix}* cannot be written: {error.strerror}") from None
    finally:
        for file in partials:
            with suppress(OSError):
                file.unlink()


def _has_side(stem: Path, side: str) -> bool:
    return file_of(part_of(stem, side, "input_ids"), ".idx").exists()


def _aligned(tokens: NDArray[Any] | None, labels: NDArray[Any] | None) -> bool:
    if tokens is None or labels is None or len(tokens) != len(labels):
        return False
    return bool(np.all((labels == tokens) | (labels == IGNORED)))


def _check_tokens(tokens: NDArray[Any], indexed: Indexed, tokenizer: Tokenizer) -> None:
    for token in (int(tokens.min(initial=0)), int(tokens.max(initial=0))):
        if not 0 <= token < tokenizer.vocabulary:
            raise UsageError(
                f"{indexed.data} has the token {token:,}, and the tokenizer ({tokenizer.name}) has "
                f"{tokenizer.vocabulary:,} tokens. Set data.tokenizer to the one that the file was written with."
            )


def _lengths(store: Store, documents: range) -> Iterator[NDArray[np.int64]]:
    for first in range(0, len(documents), BLOCK):
        block = np.array(documents[first : first + BLOCK])
        lengths = store.offsets[block + 1] - store.offsets[block]
        if lengths.max() > _LONGEST_SEQUENCE:
            raise UsageError(f"Megatron's format ends at {_LONGEST_SEQUENCE:,} tokens a document; split the text file")
        yield lengths


def _tokens(store: Store, documents: range, labels: bool) -> Iterator[NDArray[Any]]:
    for start, end in map(store.span, documents):
        for at in range(start, end, BLOCK):
            tokens = store.tokens(at, min(at + BLOCK, end))
            if labels and store.marks is not None:
                tokens = np.where(store.marks[at : at + len(tokens)] == ANSWER, tokens.astype(np.int32), IGNORED)
            yield tokens
