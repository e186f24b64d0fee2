"""A run's Pipeline, with its plan."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from stageloom.profiler import Plan, price
from stageloom.profiler._internal import recomputing
from stageloom.schedules import Case, Costs, DoesNotFit, Pipeline, Schedule, StepResult, simulate
from stageloom.schedules._internal import auto, fits, per_rank, resized, within_reach
from stageloom.trainer._data.batching import Batching
from stageloom.trainer._distributed.shards import local
from stageloom.trainer._model.teacher import is_teachers
from stageloom.trainer._train.pipeline.peak import Peak
from stageloom.trainer._train.pipeline.typical import FirstSteps

_TIGHTENINGS = 2


class PlannedPipeline(Pipeline):
    """A step is given this replica's microbatches, as `batching` makes them."""

    #: The schedule that it starts with, and what its profile says that a whole step costs.
    prediction: Plan
    batching: Batching
    first_steps: FirstSteps
    #: Of the step that is about to run, or 0 if they are not known.
    flops = 0.0
    #: None if the model's FLOPs are not known.
    peak: Peak | None
    #: Whether a replica may have to run as many microbatches as another.
    fills = False
    #: Ends a rank whose step or evaluation hangs.
    deadline: Callable[[], AbstractContextManager[None]] = nullcontext

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """A live teacher's tensors are not listed, so that no optimizer, checkpoint or callback meets them."""
        return (each for each in super().named_parameters() if not is_teachers(each[0]))

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return (each for each in super().named_buffers() if not is_teachers(each[0]))

    def teacher_bytes(self) -> int:
        return sum(local(each).nbytes for name, each in super().named_parameters() if is_teachers(name))

    def step(self, microbatches: Iterable[Any], *args: Any, **options: Any) -> StepResult:
        own, schedule = list(microbatches), self.schedule
        for count in sorted(set(self.gather(len(own)))) if self.fills else [len(own)]:
            if count > schedule.microbatches and not self._engine.planner.has(count):
                self._engine.planner.keep(_lengthened(replace(self.prediction, schedule=schedule), count))
        return super().step(own, *args, **options)

    @property
    def schedule(self) -> Schedule:
        """Of the next step."""
        return self.schedule_for(self.prediction.schedule.microbatches)

    def priced(self, schedule: Schedule) -> Plan:
        plan = self.prediction
        return price(
            plan.profile, plan.layout, global_batch=plan.global_batch, memory_limit=plan.memory_limit, schedule=schedule
        )

    def follow(self, replans: Sequence[tuple[int, Schedule]]) -> None:
        """Change schedules at the steps where an earlier run did."""
        self._replanner.adopt(replans)
        for _, schedule in replans:
            if not (plan := self.priced(schedule)).fits:
                raise DoesNotFit(plan.limits, plan.peak_bytes, "A later schedule of the pinned run does not fit")

    def allow_replans(self, steps: int, *, own_limit: bool) -> None:
        plan = self.prediction
        limit = plan.memory_limit
        if limit is None or not own_limit:
            limit = within_reach(plan.peak_bytes, limit or math.inf)
        self._limits = per_rank(limit, plan.layout.pipeline)
        self._replanner.search, self._replanner.steps = self._search, steps

    def correct(self, step_seconds: float | None) -> None:
        """Every rank calls it after a step, with that step's whole time, or None if that was disturbed."""
        self._replanner.work = self.first_steps.usual_flops(after=self.step_index)
        self._replanner.amend(step_seconds)
        self._replanner.review(self._engine, self.step_index)

    def replan(self) -> float:
        """Every rank calls it before a step. Returns the share of a step that a new schedule will save, or 0."""
        return self._replanner.replan(self._engine, self.step_index)

    def _review(self) -> None:
        """It waits for `correct` and `replan`, so that it counts towards neither a step's time nor its deadline."""

    def _work(self) -> float:
        return self.flops or super()._work()

    def _search(self, microbatches: int, reprice: Callable[[Costs], Costs], effort: float) -> Schedule | None:
        """The simulator's peaks leave out the update and count tied weights twice, so its limit is moved by that."""
        assert self.costs
        costs, plan, limits = reprice(self.costs), self.priced(self.schedule), self._limits
        for _ in range(1 + _TIGHTENINGS):
            ranks = zip(limits, plan.peak_bytes, simulate(plan.schedule, costs).peak_memory, strict=True)
            room = tuple(max(0.0, limit - priced + simulated) for limit, priced, simulated in ranks)
            case = Case(costs=costs, ranks=len(room), microbatches=microbatches, memory_limit=room)
            recompute = self.prediction.layout.recompute != "none"
            try:
                found = auto(case, stages=plan.schedule.stages, recompute=recompute, effort=effort, start=self.schedule)
            except DoesNotFit:
                break
            if fits((plan := self.priced(found)).peak_bytes, limits):
                return found
            effort /= 2
        return None

    def evaluate(self, microbatches: Iterable[Any], *args: Any, **options: Any) -> StepResult:
        with self.deadline():
            return super().evaluate(microbatches, *args, **options)


def _lengthened(plan: Plan, microbatches: int) -> Schedule:
    """For a step whose examples do not fit under the cap. The second pass starts with gradients, so it is priced."""
    layout, schedule = plan.layout, resized(plan.schedule, microbatches)
    batch = microbatches * layout.data * layout.micro_batch
    priced = price(plan.profile, layout, global_batch=batch, memory_limit=plan.memory_limit, schedule=schedule)
    return recomputing(priced, None).schedule
