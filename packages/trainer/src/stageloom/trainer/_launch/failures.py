"""One failure usually brings down every rank. Only the first cause is reported."""

import json
import os
import sys
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from enum import IntEnum

from stageloom.core import RankError, StageloomError, UsageError
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._text import printable

# How long one of torchrun's ranks waits for another to report the failure.
_PATIENCE_SECONDS = 5
MEMORY_ADVICE = "Lower train.micro_batch or data.sequence_length, or use more devices."


class Cause(IntEnum):
    """From the most telling to the least."""

    SIGNAL = 0
    MISTAKE = 1
    #: The run stopped itself, on every rank at once.
    STOP = 2
    #: A host has gone, so only torchrun or the user can start the run again.
    LOST = 3
    #: The kernel killed a rank, since the host or its cgroup had no memory left.
    OOM_KILL = 4
    #: A rank was refused memory.
    OUT_OF_MEMORY = 5
    CRASH = 6
    #: A rank heard that another had failed.
    PEER = 7

    @property
    def passes(self) -> bool:
        """Whether a restart may help."""
        return self in (Cause.CRASH, Cause.PEER)

    @property
    def is_memory(self) -> bool:
        """Whether a restart may help, on a plan that takes less memory."""
        return self in (Cause.OOM_KILL, Cause.OUT_OF_MEMORY)


@dataclass(frozen=True)
class Failure:
    """Why a rank has ended."""

    cause: Cause
    message: str
    time: float = 0
    signal: int = 0
    #: Whether every supervisor has this same failure to report.
    agreed: bool = False
    #: Whether the ranks may try again as they were, if they find no remedy.
    may_repeat: bool = False

    def error(self) -> "RanksFailedError":
        return (_RanksRefusedError if self.cause == Cause.MISTAKE else RanksFailedError)(self)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Failure":
        record = json.loads(text)
        return cls(**{**record, "cause": Cause(record["cause"])})

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, RanksFailedError):
            return error.failure
        # A peer's mistake arrives as both a RankError and a UsageError.
        for kind, cause in ((RankError, Cause.PEER), (UsageError, Cause.MISTAKE), (StageloomError, Cause.STOP)):
            if isinstance(error, kind):
                return cls(cause, str(error), time.time())
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        summary = f"rank {os.environ.get('RANK', 0)} failed: {type(error).__name__}: {error}"
        return cls(Cause.CRASH, f"{summary}\nTraceback (most recent call last):\n{frames}", time.time())


class RanksFailedError(StageloomError):
    """Carries a rank's failure up to the caller."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class _RanksRefusedError(RanksFailedError, UsageError):
    """A script catches a mistake as a UsageError, wherever it was found."""


def first_cause(failures: Iterable[Failure]) -> Failure:
    return min(failures, key=lambda failure: (failure.cause, failure.time))


def report(failure: Failure) -> int:
    """Print the failure, and return the exit status."""
    if failure.cause.is_memory:
        failure = replace(failure, cause=Cause.MISTAKE, message=f"{failure.message}. {MEMORY_ADVICE}")
    status = 128 + failure.signal if failure.signal else 2 if failure.cause == Cause.MISTAKE else 1
    if failure.agreed and not torchrun.leads_host():
        time.sleep(1)  # For the one that speaks.
        return status
    if torchrun.is_rank() and failure.cause != Cause.CRASH and not failure.agreed:
        # The first rank to exit makes torchrun stop the others, so ranks take turns and only one gets to speak.
        turn = 2 if failure.cause == Cause.PEER else 0
        time.sleep(_PATIENCE_SECONDS * (turn + (not torchrun.leads_host())) / 2)
    with suppress(OSError):  # After a hang-up there is no terminal.
        print(("\n" if failure.signal else "error: ") + printable(failure.message), file=sys.stderr, flush=True)
    return status
