"""One rank's part in a step, from the microbatches to the reduced result."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stageloom.core import GradientSink, RankError, Step, UsageError
from stageloom.schedules._plan.operations import Op
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.simulator import Span, simulate
from stageloom.schedules._plan.trace import write_trace
from stageloom.schedules._runtime.checks.microbatches import DataCheck, ValueSample, listed
from stageloom.schedules._runtime.checks.private_inputs import PrivateInputs
from stageloom.schedules._runtime.checks.shared_buffers import BufferCheck, BufferReport, check_buffers
from stageloom.schedules._runtime.checks.unowned import Unowned, check_apart, describe
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.parallel.reduction import MeshGradients
from stageloom.schedules._runtime.parallel.tensor_equivalence import TensorEquivalenceCheck
from stageloom.schedules._runtime.parallel.weights import to_local
from stageloom.schedules._runtime.parallel.wrapper import DataTensorParallel
from stageloom.schedules._runtime.parallel_dims import (
    AXES,
    CONTEXT,
    DATA,
    EXCHANGE_AXES,
    EXPERT,
    LOCKSTEP_AXES,
    PIPELINE,
    REPLICA_AXES,
    TENSOR,
)
from stageloom.schedules._runtime.pipeline import executor
from stageloom.schedules._runtime.pipeline.context_lockstep import Lockstep
from stageloom.schedules._runtime.pipeline.executor import Program, Stopwatch
from stageloom.schedules._runtime.pipeline.fillers import filled
from stageloom.schedules._runtime.pipeline.overlap import Overlap, overlapping, plan_overlaps
from stageloom.schedules._runtime.pipeline.planner import Planner, schedule_digest
from stageloom.schedules._runtime.stage.block_stage import BlockStage
from stageloom.schedules._runtime.stage.blocks import LocalModel, derive_seed
from stageloom.schedules._runtime.stage.boundary import StageInput
from stageloom.schedules._runtime.stage.context import LossFn, StepContext
from stageloom.schedules._runtime.stage.gradients import StepGradients, global_norm
from stageloom.schedules._runtime.stage.losses import CountFn, LossAccumulator, Number, StepResult, check_whole_losses
from stageloom.schedules._runtime.stage.wgrad_store import WeightGradStore
from stageloom.schedules._runtime.utils import pytree

# Nothing holds back a fast first stage in an evaluation, so the ranks meet after this many microbatches each.
_EVALUATION_ROUND = 16


class _Report(NamedTuple):
    """What a rank tells its pipeline at the end of a call."""

    entries: list[Any]
    #: Its spans, or its outputs.
    extra: Any
    checksum: int
    buffers: BufferReport
    unowned: list[ValueSample]
    foreign_buffers: set[str]
    trains: bool = False


class _Compiled(NamedTuple):
    """This rank's part in the schedule for some number of microbatches."""

    schedule: Schedule | None
    program: Program
    schedule_digest: str
    #: The parameters whose gradients each stage completes, in the order in which the stages end.
    finished: dict[int, list[Tensor]]
    overlaps: dict[Op, Overlap]


@dataclass
class Engine:
    """Runs one rank's steps and evaluations."""

    comm: Communicator
    planner: Planner
    model: LocalModel
    wgrad_store: WeightGradStore
    sink: GradientSink
    reduction: str
    seed: int
    #: None without data or tensor ranks.
    parallel: DataTensorParallel | None = None
    private: PrivateInputs = field(default_factory=PrivateInputs)
    _programs: dict[int, _Compiled] = field(default_factory=dict)
    unowned: Unowned = field(default_factory=Unowned)
    #: How many of the pipeline's ranks trained anything in the latest step, and how many an unowned tensor.
    training_ranks: int = 0
    unowned_ranks: int = 0
    #: The elements in the microbatches of the latest step, if it was timed.
    work: int = 0

    def __post_init__(self) -> None:
        #: As the caller sees them.
        self.parameters = self.parallel.parameters if self.parallel else self.model.parameters
        # They decide the order of the messages, and ranks that were each given their own may differ on them.
        with self.comm.guarded("the Pipeline's constructor"):
            first = self.comm.dims.own == self.comm.dims.everyone[0]
            self.costs = self.comm.gather_all("sharing the costs", self.planner.costs if first else None)[0]
        #: The same, as they were last corrected.
        self.timing = self.costs

    def step(
        self,
        index: int,
        microbatches: Iterable[Any],
        loss_fn: LossFn,
        count_fn: CountFn | None,
        loss_scale: Number,
        trace: str | os.PathLike[str] | None,
        stopwatch: Stopwatch | None = None,
        watch: Lockstep | None = None,
    ) -> StepResult:
        with self._preparing(f"the start of step {index}"):
            batches = self._own(microbatches)
            self.private.check_measured(batches)
            if not callable(loss_fn):
                raise UsageError("step needs a loss_fn(output, microbatch) that returns a summed loss and its count")
            accumulator = LossAccumulator(batches, count_fn, self.reduction, loss_scale, self.comm.dims.size(CONTEXT))
            given, batches = len(batches), filled(batches, self.comm)
            most = self._paced(batches, f"the start of step {index}")
            _, program, name, finished, overlaps = self._program(most)
            program = executor.cut_short(program, len(batches)) if most > len(batches) else program
            self.work = sum(tensor.numel() for tensor in pytree.tensors_in(batches)) if stopwatch else 0
            scale = "a tensor" if isinstance(loss_scale, Tensor) else float(loss_scale)
            shared = f"step {index} (scale {scale}, {'with' if count_fn else 'no'} count_fn"
            shared += f", schedule {name}" if self._frees_weights else ""
            data, buffers = self._data_check(batches), BufferCheck(self.model.shared_buffers)
            stages = self._agree(shared, f"schedule {name}", batches, accumulator, list(finished))
        tag = f"step {index} ({len(batches)} microbatches, schedule {name}, counts {accumulator.totals}, scale {scale})"
        gradients = self._gradients(stages, accumulator, loss_fn)
        context = self._context(batches, loss_fn, accumulator, gradients, derive_seed(self.seed, index))
        context.fillers = len(batches) - given
        context.check = self._equivalence_check.before if self._equivalence_check else None
        context.check = watch.around(context.check) if watch else context.check
        stopwatch = stopwatch or (Stopwatch(self.comm.backend) if trace is not None else None)
        try:
            with self.comm.guarded(f"step {index}"):
                gradients.set_aside()
                with self._unsharded():
                    with self.model.foreign_buffers.watching(self._code(loss_fn)):
                        self._execute(program, tag, context, finished, overlaps, stopwatch)
                    gradients.adopt_inputs(self.parameters.values())
                    gradients.finish(self.comm)
                self.comm.drain()
                unowned = list(map(describe, self.trained_unowned())) if self.comm.ranks > 1 else []
                spans = stopwatch.spans() if stopwatch and trace is not None else None
                foreign_buffers = self.model.foreign_buffers.used
                trains = bool(unowned) or any(each.requires_grad for each in self.parameters.values())
                report = _Report(
                    accumulator.entries(), spans, data.checksum(), buffers.report(), unowned, foreign_buffers, trains
                )
                reports, entries = self._reports(f"the end of step {index}", tag, report, data)
            result, factor = accumulator.reduce(entries, training=True)
            self.training_ranks = sum(each.trains for each in reports)
            self.unowned_ranks = sum(bool(each.unowned) for each in reports)
            if watch:
                watch.finish()
            self._finish_modules(index, context.step)
        except BaseException:
            gradients.roll_back()
            raise
        if gradients.runs_hooks:
            with self.comm.guarded(f"the gradient hooks of step {index}"), self.comm.waiting(), torch.no_grad():
                gradients.commit(factor)
        else:
            gradients.commit(factor)
        if trace is not None and batches and not any(map(self.comm.dims.index, AXES)):
            costs = self.planner.costs
            simulated = simulate(self.planner.schedule_for(len(batches)), costs).timeline if costs else None
            real = tuple(tuple(Span._make((*span, 0)) for span in each.extra or ()) for each in reports)
            write_trace(trace, real, simulated)
        return result

    def evaluate(
        self, index: int, microbatches: Iterable[Any], loss_fn: LossFn | None, keep: bool, watch: Lockstep | None = None
    ) -> StepResult:
        with self._preparing("the start of an evaluation"):
            batches = self._own(microbatches)
            accumulator = LossAccumulator(batches, None, self.reduction, 1.0, self.comm.dims.size(CONTEXT))
            data = self._data_check(batches)
            given, batches = len(batches), filled(batches, self.comm)
            most = self._paced(batches, "the start of an evaluation")
            self._agree(f"an evaluation (at step {index}", "forwards only", batches, accumulator, [])
        gradients = StepGradients(self.model, self.wgrad_store.sink, scales_at_end=False)
        seed = derive_seed(self.seed, index, "evaluation")
        context = self._context(batches, loss_fn, accumulator, gradients, seed)
        context.fillers = len(batches) - given
        context.training, context.outputs = False, {} if keep else None
        context.check = watch.around(None) if watch else None
        tag = f"an evaluation ({len(batches)} microbatches{', returning outputs' if keep else ''})"
        size = _EVALUATION_ROUND * self.comm.ranks
        with self.comm.guarded("an evaluation"), self._unsharded():
            with self.model.foreign_buffers.watching(self._code(loss_fn)):
                for start in range(0, most, size):
                    if start:
                        self.comm.gather(f"microbatch {start} of {tag}", None)
                    chosen = range(start, min(start + size, most))
                    program = executor.compile_forward(self.planner.stages, chosen, self.comm.rank)
                    program = executor.cut_short(program, len(batches)) if most > len(batches) else program
                    self._execute(program, tag, context, {}, {})
                    self.comm.drain()
            messages = {
                at: message._replace(tensors=[t.cpu() for t in message.tensors])
                for at, message in (context.outputs or {}).items()
            }
            report = _Report(accumulator.entries(), messages, data.checksum(), {}, [], self.model.foreign_buffers.used)
            reports, entries = self._reports("the end of an evaluation", tag, report, data)
        result, _ = accumulator.reduce(entries, training=False)
        if watch:
            watch.finish()
        if not keep:
            return result
        messages = reports[self.planner.stages[-1].rank].extra
        return replace(result, outputs=[StageInput().join(messages[at]) for at in range(given)])

    def trained_unowned(self) -> list[Tensor]:
        return self.unowned.trained(self.parameters.values())

    def grad_norm(self, unowned: Iterable[Tensor]) -> float:
        gradients = {name: g for name, each in self.parameters.items() if (g := self.sink.get(each)) is not None}
        weights = self.parallel.weights if self.parallel else {}
        gradients |= {name: to_local(gradient) for name, gradient in gradients.items() if name in weights}
        gradients |= {f"unowned {self.comm.rank} {at}": gradient for at, gradient in enumerate(unowned)}
        return global_norm(gradients, {name: weight.shards for name, weight in weights.items()}, self.comm)

    def _code(self, loss_fn: LossFn | None) -> dict[int, object]:
        """What each of this rank's stages runs."""
        blocks = self.model.blocks
        return {
            index: ([blocks[at].own for at in range(start, stop)], loss_fn if blocks[stop - 1].is_last else None)
            for index, (start, stop, rank) in enumerate(self.planner.stages)
            if rank == self.comm.rank
        }

    @property
    def _frees_weights(self) -> bool:
        return bool(self.parallel and self.parallel.frees_weights)

    def _paced(self, batches: list[Any], tag: str) -> int:
        """How many microbatches the program is for. Replicas that gather for each all run that of the longest."""
        return max(self.comm.gather(tag, len(batches), DATA)) if self._frees_weights else len(batches)

    def _own(self, microbatches: Iterable[Any]) -> list[Any]:
        batches = listed(microbatches)
        return batches if 0 in self.model.blocks else list(map(self.private.hidden, batches))

    def _data_check(self, batches: list[Any]) -> DataCheck:
        has_copies = self.comm.dims.size(*LOCKSTEP_AXES, CONTEXT) > 1
        return DataCheck(batches if has_copies or self.comm.ranks > 1 else (), self.private, has_copies=has_copies)

    @contextmanager
    def _preparing(self, doing: str) -> Iterator[None]:
        """A mistake that every rank refuses alike leaves the pipeline usable. Any other failure is spread."""
        refusal = None
        with self.comm.guarded(doing):
            try:
                yield
            except RankError:
                raise
            except UsageError as error:
                self.comm.gather_all(f"a refusal ({error})", None)
                refusal = error
        if refusal:
            raise refusal

    def _agree(
        self, shared: str, own: str, batches: list[Any], accumulator: LossAccumulator, stages: list[int]
    ) -> list[int]:
        """Learn the replicas' counts, and the order in which the stages end on the first that has any work."""
        share, rank = (accumulator.share(), stages), self.comm.dims.own
        shares = {rank: share}
        if self.parallel:
            # What a collective holds follows from this, and gloo does not survive ranks that differ on it.
            trained = [
                (w.distributed.requires_grad, w.distributed.grad_dtype, bool(w.shards) and w.has_hooks)
                for w in self.parallel.weights.values()
            ]
            shared += f", trained parameters {zlib.crc32(repr(trained).encode()):08x}"
            own += f", {len(batches)} microbatches"
            self.comm.gather_across(f"{shared}, {own})", None, EXCHANGE_AXES)
            if self.comm.dims.size(*LOCKSTEP_AXES, CONTEXT) > 1:
                shapes = zlib.crc32(repr([tensor.shape for tensor in pytree.tensors_in(batches)]).encode())
                own += f" of shapes {shapes:08x}, counts {accumulator.totals}"
                self.comm.gather_across(f"{shared}, {own})", None, (*LOCKSTEP_AXES, CONTEXT))
            shares = self.comm.gather_across(f"{shared})", share, REPLICA_AXES)
            accumulator.join({replica: counts for replica, (counts, _) in shares.items()}, rank)
        for (size, _), order in shares.values():
            if size:
                return order
        raise UsageError("there are no microbatches: at least one is needed")

    def _reports(self, shared: str, tag: str, report: _Report, data: DataCheck) -> tuple[list[_Report], list[Any]]:
        """This pipeline's reports, and every replica's entries. Of ranks in lockstep, the first one's figures count.

        What is wrong in one replica is raised before the replicas meet, so that none of them finishes the call.
        """
        own = report.entries
        for axis in (*LOCKSTEP_AXES, CONTEXT):
            copies = self.comm.gather(f"the end of {tag}", (own, data.checksum(axis)), axis)
            data.compare((checksum for _, checksum in copies), self.comm, axis)
            if axis is CONTEXT:
                check_whole_losses([entries for entries, _ in copies])
            else:
                own = copies[0][0]
        reports = list(map(_Report._make, self.comm.gather(f"the end of {tag}", (own, *report[1:]))))
        data.compare((each.checksum for each in reports), self.comm, PIPELINE)
        check_buffers([each.buffers for each in reports])
        borrowed = {name for each in reports for name in each.foreign_buffers}
        self.model.foreign_buffers.compare(borrowed, self.parameters, self.comm)
        check_apart([each.unowned for each in reports])
        replicas = self.comm.gather_across(shared, [entry for each in reports for entry in each.entries], REPLICA_AXES)
        return reports, [entry for entries in replicas.values() for entry in entries]

    def _gradients(self, stages: list[int], accumulator: LossAccumulator, loss_fn: LossFn) -> StepGradients:
        mode: dict[str, Any] = {"scales_at_end": accumulator.scales_at_end, "unowned": self.unowned}
        if self.parallel:
            # Replicas with unequal shares would start sums and messages in different orders, which a device that
            # runs their streams one at a time may not survive.
            overlaps = accumulator.is_even or self.parallel.data.on_host(self.comm.backend.device)
            mode["overlaps"] = overlaps and not self._frees_weights  # Then only scalars and the like are left.
            return MeshGradients(self.model, self.sink, self.parallel, stages, loss_fn, **mode)
        return StepGradients(self.model, self.sink, **mode)

    def _unsharded(self) -> AbstractContextManager[None]:
        return self.parallel.unsharded() if self.parallel else nullcontext()

    @cached_property
    def _equivalence_check(self) -> TensorEquivalenceCheck | None:
        if not self.parallel or not self.parallel.hooks or not self.parallel.hooks.plan.checked:
            return None
        return TensorEquivalenceCheck(self.parallel.hooks, self.parallel.weights, self.model)

    @cached_property
    def _finishers(self) -> list[Callable[[Step], object]]:
        return [finish for module in self.model.modules.values() if (finish := getattr(module, "finish_step", None))]

    def _finish_modules(self, index: int, step: Step) -> None:
        if self._finishers:
            waiting = self.comm.waiting() if step.replicas else nullcontext()
            with self.comm.guarded(f"finish_step after step {index}"), waiting:
                for finish in self._finishers:
                    finish(step)

    def _context(
        self,
        batches: list[Any],
        loss_fn: LossFn | None,
        accumulator: LossAccumulator,
        gradients: StepGradients,
        seed: int,
    ) -> StepContext:
        groups = (
            {axis: group for axis, group in self.parallel.groups.items() if group.size > 1} if self.parallel else {}
        )
        return StepContext(
            backend=self.comm.backend,
            wgrad_store=self.wgrad_store,
            accumulator=accumulator,
            gradients=gradients,
            microbatches=batches,
            loss_fn=loss_fn,
            step_seed=seed,
            step=Step(
                replicas=self.comm.dims.group(DATA),
                tensor=groups.get(TENSOR),
                expert=groups.get(EXPERT),
                context=groups.get(CONTEXT),
            ),
        )

    def _program(self, microbatches: int) -> _Compiled:
        if not microbatches:
            return _Compiled(None, Program(), "none", {}, {})
        schedule = self.planner.schedule_for(microbatches)
        if microbatches not in self._programs or self._programs[microbatches].schedule is not schedule:
            program = executor.compile_schedule(schedule, self.comm.rank, self.timing)
            ending = [instruction.op.stage for instruction in program.instructions if instruction.ends_stage]
            finished: dict[int, list[Tensor]] = {stage: [] for stage in ending}
            seen: set[int] = set()
            for stage in reversed(ending):
                start, stop, _ = schedule.stages[stage]
                own = {id(p): p for at in range(start, stop) for p in self.model.blocks[at].parameters}
                finished[stage] = [parameter for key, parameter in own.items() if key not in seen]
                seen |= own.keys()
            # A sharded weight's gradient has memory only during its own block's operations.
            routed = [at for at, block in self.model.blocks.items() if block.experts and not self._frees_weights]
            overlaps = plan_overlaps(schedule, self.comm.rank, self.timing, routed) if routed else {}
            self._programs[microbatches] = _Compiled(schedule, program, schedule_digest(schedule), finished, overlaps)
        return self._programs[microbatches]

    def _execute(
        self,
        program: Program,
        tag: str,
        context: StepContext,
        finished: Mapping[int, list[Tensor]],
        overlaps: Mapping[Op, Overlap],
        stopwatch: Stopwatch | None = None,
    ) -> None:
        stages, blocks, enter = self.planner.stages, self.model.blocks, self.model.foreign_buffers.enter
        gatherer = self.parallel.gatherer() if self.parallel else None
        runners = {
            index: BlockStage([blocks[at] for at in range(start, stop)], context, partial(enter, index), gatherer)
            for index, (start, stop, rank) in enumerate(stages)
            if rank == self.comm.rank
        }

        def done(stage: int) -> None:
            context.gradients.stage_done(finished.get(stage, ()))
            context.gradients.blocks_done(range(stages[stage].start, stages[stage].stop))

        operations = ((each.op, each.checkpointed, each.savings) for each in program.instructions)
        gathering = gatherer.following(operations, stages) if gatherer else nullcontext()
        hiding = overlapping(overlaps, blocks, runners, self.comm.activity, stopwatch)
        with context.running(list(blocks.values())), gathering, hiding:
            executor.execute(
                program,
                tag,
                runners,
                self.comm,
                stage_done=done,
                microbatch_done=context.release,
                weights=gatherer,
                stopwatch=stopwatch,
            )
