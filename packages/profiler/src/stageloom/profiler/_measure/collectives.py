"""The ranks that measure together. They take every decision from the same gathered facts, so none waits in vain."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from stageloom.core import RankError, UsageError, get_backend

T = TypeVar("T")


class OutOfMemory(Exception):
    """Some rank ran out. Every rank raises this."""


class Collectives:
    """Object collectives over the ranks that measure together. A failure on one rank is raised on all."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if joined else (0, 1)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any rank fails, all raise."""
        result = failure = own = None
        try:
            result = work()
        except Exception as error:
            if get_backend().is_out_of_memory(error):
                failure = OutOfMemory.__name__, ""  # not kept, since its traceback holds the tensors
            else:
                failure, own = ("usage" if isinstance(error, UsageError) else type(error).__name__, str(error)), error
        outcomes = self.gather((result, failure))
        failures = [(rank, *failed) for rank, (_, failed) in enumerate(outcomes) if failed]
        # A tensor rank that only heard of another's failure is not its cause.
        failures = [failure for failure in failures if failure[1] != RankError.__name__] or failures
        if own is not None and any(rank == self.rank for rank, _, _ in failures):
            raise own
        for rank, kind, message in failures:
            if kind == "usage":
                raise UsageError(message)
            if kind != OutOfMemory.__name__:
                raise RankError(f"rank {rank} failed while profiling: {kind}: {message}", rank)
        if failures:
            raise OutOfMemory
        return [result for result, _ in outcomes]  # type: ignore[misc]

    @contextmanager
    def among(self, parts: Sequence[Sequence[int]]) -> Iterator[dist.ProcessGroup | None]:
        """A new group for each of these sets of ranks. Gives this rank's, or None if it is in none."""
        members = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        # Only a group that every rank helps to make gets a name that no earlier one has had.
        everyone, own = self.size == dist.get_world_size(), None
        for part in parts:
            if everyone or self.rank in part:
                made = dist.new_group([members[rank] for rank in part], use_local_synchronization=not everyone)
                own = made if self.rank in part else own
        try:
            yield own
        finally:
            if own is not None:
                dist.destroy_process_group(own)

    def first(self, work: Callable[[], T]) -> T | None:
        """Run on the first rank alone, and tell the others."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]
