"""Corrects a running pipeline's plan: times a few steps now and then, reprices them, and searches again if it pays."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median, mode

from stageloom.core import UsageError
from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.prices import rank_loads
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.simulator import simulate
from stageloom.schedules._plan.validation import validate
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel_dims import STAGE_AXES
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.pipeline.executor import Stopwatch, priceable
from stageloom.schedules._runtime.pipeline.planner import Planner, schedule_digest
from stageloom.schedules._runtime.pipeline.repricing import (
    Operation,
    Repricing,
    TimedStep,
    operations_of,
    step_model,
    summed,
)

#: A schedule, and the `step_index` from which steps with its number of microbatches run it.
Replan = tuple[int, Schedule]
#: Gives a schedule on the same stages and within the limits, for a number of microbatches and with an effort.
Search = Callable[[int, Repricing, float], Schedule | None]

#: How many steps are timed for one review, and how many a prediction rests on.
_WINDOW, _REMEMBERED = 4, 32
#: The share of a run that timing and reviews may take.
_OVERHEAD = 0.002
#: If all of a window's steps are this much slower than predicted, or all faster, the earlier ones no longer count.
_DRIFT = 0.1
_GAIN = 0.02
#: How much of the work must have moved between stages and parts for a first search, and for another.
_FIRST_SHIFT, _SHIFT = 0.02, 0.05
#: A search may take this share of the time that it can hope to win, which is at most `_HOPE` of what is left.
_STAKE, _HOPE = 0.25, 0.1
#: A run that is told to stop has only so long to finish a step and save it, and a search must leave it that.
_LEAST_SECONDS, _MOST_SECONDS, _LEAST_EFFORT = 0.5, 10.0, 0.05
#: A new schedule's first step is slow, and the least gain takes this many steps to add up to one.
_LEAST_STEPS = 50
#: A guess at a whole search, until one has been timed.
_SECONDS_PER_OPERATION, _LONGEST_SEARCH = 0.03, 120.0
_MOST_REPLANS = 64


@dataclass
class _Searches:
    """What earlier searches say of the next."""

    #: How the work was spread when the last was made.
    shares: list[float] | None = None
    whole_seconds: float | None = None
    wasted_seconds: float = 0.0


class Replanner:
    """Every rank makes the same calls. Each decision is taken from gathered figures, and so is the same on all."""

    def __init__(self, planner: Planner, steps: int | None, replans: Iterable[Replan] | None) -> None:
        self._planner, self.steps = planner, steps
        #: None where the schedule is not ours to change.
        self.search: Search | None = planner.replan if planner.may_replan and replans is None else None
        self.replans: list[Replan] = []
        #: For a typical step, once some have been timed. `work` is that step's, or None to go by the timed ones.
        self.step_seconds: float | None = None
        self.work: float | None = None
        self._timed: deque[TimedStep] = deque(maxlen=_REMEMBERED)
        self._window: list[TimedStep] = []
        #: All ranks' times, from a review that has just been made.
        self._reviewed: list[TimedStep] = []
        self._rows: dict[int, tuple[Schedule, list[Operation]]] = {}
        self._searches, self._spent = _Searches(), 0.0
        self._replaced: dict[int, Schedule] = {}
        # The window is the steps from this many to `_WINDOW` fewer. A plan's first step warms up.
        self._until_review = 1 + _WINDOW
        self.adopt(replans or ())

    def adopt(self, replans: Iterable[Replan]) -> None:
        """Follow an earlier run's. Any that cannot run on these stages is refused."""
        for each in replans:
            match each:
                case (int(first), Schedule() as schedule) if first >= 0:
                    validate(schedule)
                    self._planner.check_replan(schedule)
                    self.replans.append((first, schedule))
                case _:
                    raise UsageError("replans must be pairs of a step and a Schedule, as pipe.replans gives them")
        self.replans.sort(key=lambda replan: replan[0])

    def begin(self, step: int) -> None:
        """Put the plans of this step in force."""
        due = {schedule.microbatches: schedule for first, schedule in self.replans if first <= step}
        for microbatches, schedule in (self._replaced | due).items():
            if (old := self._planner.schedule_for(microbatches)) is not schedule:
                self._replaced.setdefault(microbatches, old)
                self._planner.switch(schedule)

    def stopwatch(self, comm: Communicator) -> Stopwatch | None:
        return Stopwatch(comm.backend) if 0 < self._until_review <= _WINDOW else None

    def record(self, engine: Engine, stopwatch: Stopwatch | None, seconds: float, work: float) -> None:
        """After a step that succeeded. It has waited for the device, so reading its times does not."""
        self._until_review, self._reviewed = self._until_review - 1, []
        if stopwatch is None:
            return
        microbatches = 1 + max((op.microbatch for op, *_ in stopwatch.marks), default=-1)
        row = self._row(engine, microbatches) if microbatches else []
        start = time.thread_time()
        times = summed(row, stopwatch.seconds())
        self._window.append(TimedStep(microbatches, times, work or 1.0, max(seconds, 1e-9)))
        self._spent += 2 * (time.thread_time() - start)  # Making the marks costs about as much as reading them.

    def amend(self, whole_seconds: float | None) -> None:
        """Give the last step's time with its update, or None if something has slowed it that will not again."""
        if self._window and 0 <= self._until_review < _WINDOW:
            last = self._window.pop()
            if whole_seconds is not None:
                self._window.append(last._replace(outside=max(0.0, whole_seconds - last.seconds)))

    def forget(self) -> None:
        """The planner has made leaner plans, which none of the earlier ones may replace."""
        self.replans, self._replaced, self._window, self._until_review = [], {}, [], 1 + _WINDOW
        self._timed.clear()

    def review(self, engine: Engine, step: int) -> None:
        """Correct the prediction, if that is due before `step`."""
        if self._until_review > 0:
            return
        with engine.comm.guarded(f"the review of the plan before step {step}"):
            start = time.thread_time()
            self._reviewed, spent = self._gathered(engine.comm)
            seconds = self._predict(self._reviewed) if self._reviewed else math.inf
            self._spent = time.thread_time() - start
            self._until_review = max(_WINDOW, math.ceil(spent / _OVERHEAD / seconds))

    def replan(self, engine: Engine, step: int) -> float:
        """After a review, look for a better plan from `step` on. Returns its gain, or 0."""
        window, self._reviewed, seconds = self._reviewed, [], self.step_seconds
        if not (window and seconds):
            return 0.0
        with engine.comm.guarded(f"the search for a new plan before step {step}"):
            if gain := self._replan(engine, window, step, seconds):
                self.step_seconds, self._until_review = seconds * (1 - gain), 1 + _WINDOW
                self._timed.clear()
            return gain

    def _row(self, engine: Engine, microbatches: int) -> list[Operation]:
        schedule = self._planner.schedule_for(microbatches)
        if microbatches not in self._rows or self._rows[microbatches][0] is not schedule:
            priced, costs = priceable(schedule, engine.costs)
            self._rows[microbatches] = schedule, operations_of(priced, engine.comm.rank, costs)
        return self._rows[microbatches][1]

    def _gathered(self, comm: Communicator) -> tuple[list[TimedStep], float]:
        """Of the ranks that run the same blocks, a step waits for the one that has the most to do."""
        (window, spent), self._window = (self._window, self._spent), []
        tag = f"the times of {len(window)} steps"
        for axis in STAGE_AXES:
            windows, costs = zip(*comm.gather(tag, (window, spent), axis), strict=True)
            steps = zip(*windows, strict=True)
            window, spent = [max(same, key=lambda step: (step.microbatches, step.busy)) for same in steps], max(costs)
        windows, costs = zip(*comm.gather(tag, (window, spent)), strict=True)
        joined = (
            ranks[0]._replace(operations={key: each for rank in ranks for key, each in rank.operations.items()})
            for ranks in zip(*windows, strict=True)
        )
        return list(joined), max(costs)

    def _predict(self, window: list[TimedStep]) -> float:
        steps = [*self._timed, *window]
        typical = step_model(steps, self.work or median(step.work for step in steps))
        if self._timed:
            before, now = median(map(typical, self._timed)), list(map(typical, window))
            if min(now) > before * (1 + _DRIFT) or max(now) < before / (1 + _DRIFT):
                self._timed.clear()
        self._timed += (step._replace(operations={}) for step in window)
        self.step_seconds = median(map(typical, self._timed))
        return self.step_seconds

    def _replan(self, engine: Engine, window: list[TimedStep], step: int, seconds: float) -> float:
        comm, searches, planner = engine.comm, self._searches, self._planner
        left = seconds * (steps := (self.steps or 0) - step)
        is_ending = steps < _LEAST_STEPS or _STAKE * _HOPE * left < _LEAST_SECONDS
        if not self.search or is_ending or len(self.replans) >= _MOST_REPLANS:
            return 0.0
        start, costs = time.thread_time(), engine.costs
        assert costs
        fits = [Repricing.fit(each, planner.stages, costs.overhead) for each in window]
        reprice, old = Repricing.median(fits), planner.usual_schedule(mode(each.microbatches for each in window))
        real = reprice(costs)
        shares, before = _shares(old, real), searches.shares or _shares(old, costs)
        shift = sum(abs(a - b) for a, b in zip(shares, before, strict=True)) / 2
        effort = self._effort(old, real, left, comm) if shift > (_SHIFT if searches.shares else _FIRST_SHIFT) else 0
        self._spent += time.thread_time() - start
        if not effort:
            return 0.0
        # All ranks search, so that none waits for long enough to take another for stalled. The first one's counts.
        start = time.perf_counter()
        found = self.search(old.microbatches, reprice, effort)
        own = found if comm.dims.own == comm.dims.everyone[0] else None, time.perf_counter() - start
        (new, *_), took = zip(*comm.gather_all(f"replacing schedule {schedule_digest(old)}", own), strict=True)
        searches.shares, searches.whole_seconds = shares, max(took) / effort
        # On each step's own times too, or noise would pass for a gain.
        gains = [_gain(old, new, fit(costs), each) for fit, each in zip(fits, window, strict=True)] if new else [0.0]
        if median(gains) <= _GAIN or min(gains) <= 0:
            searches.wasted_seconds += max(took)
            return 0.0
        if not any(schedule.microbatches == old.microbatches for _, schedule in self.replans):
            self.replans.insert(0, (0, old))
        self.replans.append((step, new))
        self.begin(step)
        engine.timing = real
        return median(gains)

    def _effort(self, schedule: Schedule, costs: Costs, left: float, comm: Communicator) -> float:
        """No order on these stages beats their busiest rank, so that bounds what a search can win."""
        hope = 1 - schedule.microbatches * max(rank_loads(schedule.stages, costs)) / simulate(schedule, costs).step_time
        seconds = min(_STAKE * min(hope, _HOPE) * left - self._searches.wasted_seconds, _MOST_SECONDS, comm.timeout / 4)
        guess = min(_LONGEST_SEARCH, _SECONDS_PER_OPERATION * sum(map(len, schedule.order)))
        effort = min(1.0, seconds / (self._searches.whole_seconds or guess))
        return effort if hope > _GAIN and seconds >= _LEAST_SECONDS and effort >= _LEAST_EFFORT else 0.0


def _gain(old: Schedule, new: Schedule, costs: Costs, step: TimedStep) -> float:
    """As a share of the whole step, with all that the simulator does not see."""
    before = simulate(old, costs).step_time
    return (before - simulate(new, costs).step_time) / max(before, step.seconds + step.outside)


def _shares(schedule: Schedule, costs: Costs) -> list[float]:
    parts = ("forward", "backward_input", "backward_weight", "split_overhead")
    seconds = [sum(getattr(b, part) for b in costs.blocks[s.start : s.stop]) for s in schedule.stages for part in parts]
    return [each / (sum(seconds) or 1) for each in seconds]
