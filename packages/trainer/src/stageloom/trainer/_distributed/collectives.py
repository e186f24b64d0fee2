"""Small values that all ranks exchange. Every rank makes the same calls."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from stageloom.core import UsageError

T = TypeVar("T")

_LONGEST_PAUSE = 0.1


def gather(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_all(work: Callable[[], T], *, patient: bool = False) -> list[T]:
    """Each rank's result. If one is refused, all are, so that none waits for one that has given up.

    The work may take as long as the process group's limit or, if `patient`, as long as it likes.
    """
    outcome: tuple[Any, UsageError | None]
    try:
        outcome = work(), None
    except UsageError as error:
        outcome = None, error
    if patient:
        wait_for_all()
    outcomes: list[tuple[Any, UsageError | None]] = gather(outcome)
    for _, refusal in outcomes:
        if refusal:
            raise refusal
    return [result for result, _ in outcomes]


def on_first_rank(work: Callable[[], T], *, patient: bool = False) -> T:
    """Every rank gets the result, or raises the refusal."""
    nothing: Callable[[], Any] = type(None)
    return on_all(work if dist.get_rank() == 0 else nothing, patient=patient)[0]


def wait_for_all() -> None:
    """A barrier with no time limit. Each rank needs a watchdog, which ends it if it does not progress."""
    store, ranks = _store(), dist.get_world_size()
    # No rank comes to the next barrier before all have come to this one, so one counter serves them all.
    everyone = -(-store.add("barrier", 1) // ranks) * ranks
    _poll(lambda: store.add("barrier", 0) >= everyone)


def all_agree(topic: str, value: int | None, seconds: float) -> bool:
    """Whether every rank comes within `seconds` with this value. None is a veto. All that come get the same answer.

    It works when the ranks' connections have failed.
    """
    store, verdict, deadline = _store(), f"{topic}/verdict", time.monotonic() + seconds
    is_last = value is not None and store.add(f"{topic}/{value}", 1) == dist.get_world_size()
    if value is not None and not is_last:
        _poll(lambda: store.check([verdict]) or time.monotonic() > deadline)
    return store.compare_set(verdict, "", "yes" if is_last else "no") == b"yes"


def _store() -> dist.Store:
    assert dist.group.WORLD
    return dist.PrefixStore("stageloom/together", dist.group.WORLD.get_group_store())


def _poll(is_over: Callable[[], bool]) -> None:
    """Unlike a blocking wait, it shows the watchdog that this rank is alive."""
    pause = 0.0005
    while not is_over():
        time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
