"""A teacher's likeliest tokens for each document that a run will meet, worked out before its first step.

A document is found by its own tokens, and the folder by all else that its scores depend on. So no entry can be stale.
"""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stageloom.core import UsageError
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._data.base import Split
from stageloom.trainer._data.stores.cache import digest
from stageloom.trainer._distributed.collectives import gather, on_all, on_first_rank
from stageloom.trainer._files import matching, write_whole
from stageloom.trainer._log import log
from stageloom.trainer._objectives import teacher_files as files
from stageloom.trainer._objectives.distill_head import LOG_PROBS, TOKENS
from stageloom.trainer._objectives.objective import RunContext
from stageloom.trainer._objectives.teacher_scores import Scores, TeacherScores, Text, texts_of

#: A replica scores this many bytes' worth at a time, or so many tokens for each of its stages, and writes one file.
_FILE_BYTES, _STAGE_TOKENS = 64 << 20, 16384
_SECONDS_BETWEEN_LINES = 30


class CachedTeacher:
    """Every rank builds it together, and reads the folder."""

    def __init__(self, context: RunContext, folder: Path, scores: TeacherScores, identify: Callable[[], str]) -> None:
        """`identify` gives the teacher's fingerprint."""
        self._context, self._scores = context, scores
        self._origin = on_first_rank(lambda: _origin(scores, identify()), patient=True)
        self._folder = folder / f"v{files.VERSION}-{digest(self._origin)[:16]}"
        self._stored = self._open()
        found, train = len(self._stored), context.batches
        held_out = context.held_out and context.held_out.fingerprint
        # Runs that began at other places in the data, from a checkpoint, may end at the same one.
        end = train.consumed(context.steps), train.used(context.steps), train.examples(context.steps)
        order, start = (
            [train.split.fingerprint, held_out, context.model.seed, end],
            train.consumed(context.first_step - 1),
        )
        # It lists files that hold all that such a run needs, which spares a restart the pass over its data.
        receipt = self._folder / f"run-{digest(order)[:16]}.json"
        if not on_first_rank(partial(self._holds, receipt, start)):
            self._fill()
            on_first_rank(partial(_write_if_possible, receipt, {"from": start, "files": self._stored.names}))
        log.info(f"teacher      {self._folder}: {found:,} documents found, {len(self._stored) - found:,} scored now")

    def attach(self, microbatches: list[Any]) -> list[Any]:
        return [_with_scores(each, self._stored.read, self._scores.k) for each in microbatches]

    def _open(self) -> files.StoredScores:
        names = on_first_rank(lambda: [path.name for path in matching(self._folder, f"*{files.SUFFIX}")])
        stored = files.StoredScores(self._folder, names, self._origin)
        if len(set(gather(digest(stored.names)))) > 1:
            raise self._not_shared()
        return stored

    def _not_shared(self) -> UsageError:
        return UsageError(
            f"the ranks do not all see the same files in {self._folder}. Name a folder on a disk that all hosts share "
            "in objective.teacher_cache."
        )

    def _holds(self, receipt: Path, start: int) -> bool:
        with suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads(receipt.read_bytes())
            return bool(record["from"] <= start and set(record["files"]) <= set(self._stored.names))
        return False

    def _fill(self) -> None:
        """A folder that lacks nothing is not written to, so it may be read-only."""
        texts = labels = 0
        for text in self._missing():
            texts, labels = texts + 1, labels + int(text.counted.sum())
        if not texts:
            return
        scores, done, said, before = self._scores, 0, time.monotonic(), len(self._stored)
        on_first_rank(partial(self._make_room, files.bytes_for(labels, texts, scores.k), labels))
        tokens = min(_FILE_BYTES // files.bytes_for(1, 0, scores.k), _STAGE_TOKENS * scores.stages)
        for chunk in _chunks(self._missing(), tokens * scores.replicas):
            on_all(partial(self._write, scores(chunk)), patient=True)
            done += len(chunk)
            if time.monotonic() - said >= _SECONDS_BETWEEN_LINES:
                said = time.monotonic()
                log.info(f"teacher      {done:,} of {texts:,} documents scored")
        self._stored = self._open()
        if len(self._stored) < before + texts:
            raise self._not_shared()

    def _write(self, found: dict[bytes, Scores]) -> None:
        if found and self._scores.is_leader:
            files.write_scores(self._folder, found, self._origin)

    def _make_room(self, size: int, labels: int) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if size > (free := shutil.disk_usage(self._folder).free):
                raise UsageError(
                    f"the teacher's top {self._scores.k} for {labels:,} tokens takes {format_bytes(size)}, and "
                    f"{self._folder.parent} has {format_bytes(free)} free. Lower objective.teacher_top_k, name another "
                    "folder in objective.teacher_cache, or leave both out to run the teacher live."
                )
            write_whole(self._folder / "origin.json", self._origin.encode())
        except OSError as error:
            raise files.unwritable(self._folder, error) from None
        log.info(f"teacher      scoring {labels:,} tokens, which will take {format_bytes(size)} in {self._folder}")

    def _missing(self) -> Iterator[Text]:
        seen: set[bytes] = set()
        for split, example in self._examples():
            for text in texts_of(split.microbatch([example], torch.device("cpu"))):
                if (key := text.key) not in seen and key not in self._stored:
                    seen.add(key)
                    yield text

    def _examples(self) -> Iterator[tuple[Split, int]]:
        """Only those that the run has yet to meet."""
        context, train, seen = self._context, self._context.batches, set[int]()
        for step in range(context.first_step, context.steps + 1):
            yield from ((train.split, example) for example in train.examples(step) if example not in seen)
            seen.update(train.examples(step))
            if len(seen) == len(train.split):
                break
        if context.held_out is not None:
            yield from ((context.held_out, example) for example in range(len(context.held_out)))


def uncached(scores: TeacherScores, microbatches: list[Any]) -> list[Any]:
    """For a run that keeps no files. Every rank calls this."""
    own = [text for each in microbatches for text in texts_of(each)]
    texts = {text.key: text for theirs in gather(own) for text in theirs}
    scored = scores(list(texts.values())) if texts else {}
    found = {key: each for theirs in gather(scored if scores.is_leader else {}) for key, each in theirs.items()}
    return [_with_scores(each, found.__getitem__, scores.k) for each in microbatches]


def _with_scores(microbatch: Any, read: Callable[[bytes], Scores], k: int) -> Any:
    none = np.empty((0, k), np.int32), np.empty((0, k + 1), np.float32)
    tokens, log_probs = map(np.concatenate, zip(none, *(read(text.key) for text in texts_of(microbatch)), strict=True))
    return microbatch | {TOKENS: tokens, LOG_PROBS: log_probs}


def _chunks(texts: Iterable[Text], tokens: int) -> Iterator[list[Text]]:
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        if (size := size + len(text.inputs)) >= tokens:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _origin(scores: TeacherScores, teacher: str) -> str:
    divergence = scores.divergence
    origin = {
        "teacher": teacher,
        "dtype": str(scores.policy.dtype).removeprefix("torch."),
        "top_k": scores.k,
        "temperature": float(divergence.temperature),
        "vocabulary": divergence.shared,
    }
    return json.dumps(origin)


def _write_if_possible(receipt: Path, record: object) -> None:
    with suppress(OSError):
        write_whole(receipt, json.dumps(record).encode())
