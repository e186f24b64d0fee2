"""The one loop that runs every schedule.

All ranks' operations and messages are put in one order, that of the simulated step, and each rank keeps to its part of
it. A send and its receive have one place there: the moment at which the message is made. So the earliest call that has
not finished can always run, even on a device that does one thing at a time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, assert_never

from stageloom.core import Backend
from stageloom.core.devices import Mark
from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.operations import TRAITS, F, Op, OpKind, W
from stageloom.schedules._plan.schedule import Schedule, Stage
from stageloom.schedules._plan.simulator import Span, simulate
from stageloom.schedules._plan.validation import execution_order
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.parallel.gathering import Gatherer
from stageloom.schedules._runtime.stage.runner import StageRunner


class Route(NamedTuple):
    """One end of a message's way: the other rank, and the message's kind, reading stage and microbatch."""

    rank: int
    key: tuple[str, int, int]


class P2POp(NamedTuple):
    """A send, or the posting of a receive."""

    route: Route
    sending: bool


class Instruction(NamedTuple):
    """An operation, with the messages that go before and after it."""

    op: Op
    checkpointed: int
    #: How many of its savings each of the stage's blocks takes. Empty if none does.
    savings: tuple[int, ...]
    #: Whether the microbatch's backward is an I and a W.
    split: bool
    source: Route | None
    target: Route | None
    before: Sequence[P2POp]
    after: Sequence[P2POp]
    ends_stage: bool
    ends_microbatch: bool
    #: Whether only other replicas have its microbatch.
    idle: bool = False


@dataclass(frozen=True)
class Program:
    """One rank's row of a schedule, with everything worked out that does not depend on the data."""

    instructions: tuple[Instruction, ...] = ()
    #: The ranks that this one exchanges messages with.
    peers: frozenset[int] = frozenset()


def compile_schedule(schedule: Schedule, rank: int, costs: Costs | None = None) -> Program:
    """`costs` say when each message will exist. They must be the same on every rank."""
    rows = [iter(row) for row in simulate(*priceable(schedule, costs)).timeline]
    spans = [next(rows[each]) for each in execution_order(schedule)]
    return _compile(schedule.stages, spans, rank, "activation", schedule)


def priceable(schedule: Schedule, costs: Costs | None) -> tuple[Schedule, Costs]:
    """With no costs, the blocks count as equal and their savings as free."""
    return (schedule, costs) if costs else (replace(schedule, savings=()), Costs.unit(schedule.stages[-1].stop))


def compile_forward(stages: Sequence[Stage], microbatches: range, rank: int) -> Program:
    """Forwards only, as a wavefront."""
    period = max(Counter(stage.rank for stage in stages).values())
    near = [s for s in range(len(stages)) if any(stage.rank == rank for stage in stages[s : s + 2])]
    ticks = sorted((m * period + s, s, m) for s in near for m in microbatches)
    spans = [Span(Op(s, F, m), tick, tick + 1, 0) for tick, s, m in ticks]
    return _compile(stages, spans, rank, "evaluation", None)


def cut_short(program: Program, microbatches: int) -> Program:
    """For a replica that has only the first of its microbatches, and must still keep pace with the others."""

    def own(p2p_ops: Sequence[P2POp]) -> list[P2POp]:
        return [each for each in p2p_ops if each.route.key[2] < microbatches]

    kept = (each._replace(before=own(each.before), after=own(each.after)) for each in program.instructions)
    idle = (each._replace(source=None, idle=True) if each.op.microbatch >= microbatches else each for each in kept)
    return Program(tuple(idle), program.peers)


def _compile(
    stages: Sequence[Stage], spans: Sequence[Span], rank: int, forward: str, schedule: Schedule | None
) -> Program:
    """`spans` has every operation after those that it needs, which settles the order of those at the same time."""

    def ends(op: Op) -> tuple[Route | None, Route | None]:
        if not (step := TRAITS[op.kind].direction):
            return None, None
        kind = forward if step > 0 else "gradient"
        source, target = (
            Route(stages[other].rank, (kind, reader, op.microbatch)) if 0 <= other < len(stages) else None
            for other, reader in ((op.stage - step, op.stage), (op.stage + step, op.stage + step))
        )
        return source, target

    events: list[tuple[float, int, bool, Op | P2POp]] = []
    for index, (op, start, end, _) in enumerate(spans):
        owner, (_, target) = stages[op.stage].rank, ends(op)
        if owner == rank:
            events.append((start, index, False, op))
        if target and target.rank != owner and rank in (owner, target.rank):
            route = target if owner == rank else target._replace(rank=owner)
            events.append((end, index, True, P2POp(route, owner == rank)))
    # Each operation, and the messages on either side of it.
    ops: list[Op] = []
    gaps: list[list[P2POp]] = [[]]
    for *_, event in sorted(events):
        if isinstance(event, P2POp):
            gaps[-1].append(event)
        else:
            ops.append(event)
            gaps.append([])
    peers = frozenset(p2p.route.rank for gap in gaps for p2p in gap)
    split = {(op.stage, op.microbatch) for op in ops if op.kind is W}
    last_of_stage, last_of_microbatch = {op.stage: op for op in ops}, {op.microbatch: op for op in ops}
    instructions, before = [], gaps[0]
    for op, gap in zip(ops, gaps[1:], strict=True):
        s, _, m = op
        sent = max((at + 1 for at, p2p in enumerate(gap) if p2p.sending), default=0)
        last = last_of_stage[s] is op, last_of_microbatch[m] is op
        dropped = (schedule.dropped(s, m), schedule.savings_of(s, m)) if schedule else (0, ())
        instructions.append(Instruction(op, *dropped, (s, m) in split, *ends(op), before, gap[:sent], *last))
        before = gap[sent:]
    return Program(tuple(instructions), peers)


class Stopwatch:
    """Notes when each operation starts and ends on the device, without waiting for it."""

    def __init__(self, backend: Backend) -> None:
        self.mark = backend.mark
        self.marks: list[tuple[Op, Mark, Mark]] = []
        self._origin = backend.mark()
        self._nested: list[tuple[Op, Op, Mark, Mark]] = []

    @contextmanager
    def inside(self, host: Op, op: Op) -> Iterator[None]:
        """Around a part of `op` that runs during `host`."""
        start = self.mark()
        yield
        self._nested.append((host, op, start, self.mark()))

    def seconds(self) -> list[float]:
        """Each operation's own time, wherever it was spent."""
        own = {op: end.seconds_since(start) for op, start, end in self.marks}
        for host, op, start, end in self._nested:
            own[host] -= (moved := end.seconds_since(start))
            own[op] += moved
        return list(own.values())

    def spans(self) -> list[tuple[Op, float, float]]:
        return [(op, a.seconds_since(self._origin), b.seconds_since(self._origin)) for op, a, b in self.marks]


def execute(
    program: Program,
    tag: str,
    runners: Mapping[int, StageRunner],
    comm: Communicator,
    *,
    stage_done: Callable[[int], None],
    microbatch_done: Callable[[int], None],
    weights: Gatherer | None = None,
    stopwatch: Stopwatch | None = None,
) -> None:
    """Run one rank's program. `tag` says what the step is, and must be the same on every rank."""
    made: dict[Hashable, Message] = {}

    def exchange(p2p_ops: Sequence[P2POp]) -> None:
        for (rank, key), sending in p2p_ops:
            if sending:
                comm.send(rank, key, made.pop(key))
            else:
                comm.post_receive(rank)

    comm.announce(tag, program.peers)
    for instruction in program.instructions:
        op, _, _, _, source, target, before, after, ends_stage, ends_microbatch, idle = instruction
        comm.activity.doing = op
        comm.poll()
        message = None
        exchange(before)
        if source:
            message = made.pop(source.key) if source.rank == comm.rank else comm.receive(*source)
        start = stopwatch.mark() if stopwatch else None
        message = None if idle else _perform(runners[op.stage], instruction, message)
        if stopwatch and start:  # Before the exchange, which may wait for another rank.
            stopwatch.marks.append((op, start, stopwatch.mark()))
        if target and message is not None:
            made[target.key] = message
        if weights:  # An idle replica's gathers too come before the messages, or each could wait for the other.
            weights.pass_through(op)
        exchange(after)
        if weights:
            weights.leave()
        if ends_microbatch:
            microbatch_done(op.microbatch)
        if ends_stage:
            stage_done(op.stage)
    comm.activity.doing = "the end of the step"
    for runner in runners.values():
        runner.finish()


def _perform(runner: StageRunner, instruction: Instruction, message: Message | None) -> Message | None:
    op, checkpointed, savings, split = instruction[:4]
    match op.kind:
        case OpKind.FORWARD:
            if savings:  # A runner that offers none need not know of them.
                forward: Callable[..., Message | None] = runner.forward
                return forward(op.microbatch, message, checkpointed, defer=split, savings=savings)
            return runner.forward(op.microbatch, message, checkpointed, defer=split)
        case OpKind.BACKWARD_INPUT | OpKind.FULL_BACKWARD:
            return runner.backward(op.microbatch, message)
        case OpKind.RECOMPUTE:
            runner.recompute(op.microbatch)
        case OpKind.BACKWARD_WEIGHT:
            runner.weight_gradients(op.microbatch)
        case _:
            assert_never(op.kind)
    return None
