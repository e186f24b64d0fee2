"""A run's supervisors. Under torchrun each rank has its own, and they agree through torchrun's store."""

import json
import os
import time
from collections.abc import Callable
from typing import Any

from torch.distributed import DistError

from stageloom.core import UsageError
from stageloom.core._internal import join_store
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._launch.failures import Cause, Failure, first_cause

_JOIN_SECONDS = 600
#: A supervisor only polls, so one that is silent for this long has gone.
_ANSWER_SECONDS = 10
_POLL_SECONDS = 0.05


class SupervisorGroup:
    """Of one: this process supervises all the ranks."""

    leads = True

    def share(self, work: Callable[[], str]) -> str:
        """The leader works, and everyone gets its result or its refusal."""
        return work()

    def has_failed(self) -> bool:
        return False

    def has_finished(self) -> bool:
        """Called once this supervisor's ranks have."""
        return True

    def agree(self, own: list[Failure]) -> Failure:
        """End this attempt, with the first cause that any supervisor saw."""
        return first_cause(own)

    def meet(self, progress: Callable[[], int] | None = None) -> bool:
        """Wait for the others, and say whether all came. With `progress`, they have time while it keeps changing."""
        return True


class _TorchrunGroup(SupervisorGroup):
    """One supervisor for each of torchrun's ranks."""

    def __init__(self) -> None:
        # torch's stubs lack `append`.
        self._store: Any = join_store(_JOIN_SECONDS)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.leads = self._rank == 0
        self._attempt = self._meetings = 0
        self._finished = self._broken = False

    def share(self, work: Callable[[], str]) -> str:
        if self.leads:
            try:
                self._store.set("shared", json.dumps([work(), None]))
            except UsageError as error:
                self._store.set("shared", json.dumps([None, str(error)]))
        result, refusal = json.loads(self._store.get("shared"))
        if refusal:
            self.meet()
            raise UsageError(refusal)
        return str(result)

    def has_failed(self) -> bool:
        try:
            return bool(self._store.check([f"{self._attempt}/failures"]))
        except DistError:
            return not self._finished

    def has_finished(self) -> bool:
        try:
            count: int = self._store.add(f"{self._attempt}/finished", int(not self._finished))
        except DistError:
            return True  # The store goes when its own host has finished.
        self._finished = True
        return count == self._size

    def agree(self, own: list[Failure]) -> Failure:
        failures, verdict = f"{self._attempt}/failures", f"{self._attempt}/verdict"
        self._attempt, self._finished = self._attempt + 1, False
        seen = list(own)
        try:
            self._store.append(failures, f"{self._rank} {first_cause(own).to_json() if own else ''}\n")
            everyone_came = self.meet()
            lines = [line.partition(" ") for line in self._store.get(failures).decode().splitlines()]
            seen += [Failure.from_json(text) for _, _, text in lines if text]
            if not everyone_came:
                absent = min(set(range(self._size)) - {int(rank) for rank, _, _ in lines}, default=0)
                seen.append(_lost(f"the host of rank {absent}"))
            return Failure.from_json(self._store.compare_set(verdict, "", first_cause(seen).to_json()).decode())
        except DistError:
            self._broken = True
            return first_cause([*seen, _lost("the host of torchrun's store")])

    def meet(self, progress: Callable[[], int] | None = None) -> bool:
        self._meetings += 1
        key, patience = f"meeting{self._meetings}", _JOIN_SECONDS if progress else _ANSWER_SECONDS
        deadline, arriving, seen = time.monotonic() + patience, 1, progress and progress()
        try:
            while not self._broken and self._store.add(key, arriving) < self._size:
                if time.monotonic() > deadline:
                    before, seen = seen, progress and progress()
                    self._broken, deadline = seen == before, time.monotonic() + patience
                arriving = 0
                time.sleep(_POLL_SECONDS)
        except DistError:
            self._broken = True
        return not self._broken


def join_supervisors() -> SupervisorGroup:
    return _TorchrunGroup() if torchrun.is_rank() else SupervisorGroup()


def _lost(what: str) -> Failure:
    return Failure(Cause.LOST, f"{what} does not answer. When it is back or replaced, the same command resumes.")
