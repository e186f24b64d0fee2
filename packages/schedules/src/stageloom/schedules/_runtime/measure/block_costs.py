"""Measures blocks through the stage code that the executor runs."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import Backend, UsageError, get_backend
from stageloom.core._context import blaming_split
from stageloom.core.devices import Kernels
from stageloom.schedules._plan.costs import BlockCost, Costs, Saving
from stageloom.schedules._runtime.checks.microbatches import listed
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.comm.rendezvous import Rendezvous
from stageloom.schedules._runtime.measure.benchmark import BlockBenchmark, Iteration
from stageloom.schedules._runtime.measure.exchanges import Exchanges
from stageloom.schedules._runtime.model.materialize import Initializer
from stageloom.schedules._runtime.model.spec import BlockSource, UnsplitModelSpec
from stageloom.schedules._runtime.parallel.collectives import AxisGroup
from stageloom.schedules._runtime.parallel.tensor_equivalence import blaming_plan
from stageloom.schedules._runtime.parallel.tensor_hooks import TensorHooks
from stageloom.schedules._runtime.parallel.tensor_plan import TensorStyles
from stageloom.schedules._runtime.parallel.wrapper import check_mesh_options
from stageloom.schedules._runtime.parallel_dims import TENSOR
from stageloom.schedules._runtime.stage import boundary, recomputation
from stageloom.schedules._runtime.stage.blocks import Block
from stageloom.schedules._runtime.stage.context import LossFn

_REPEATS, _MOST_REPEATS = 3, 15
_SECONDS_PER_BLOCK = 0.1
_TIMES = ("forward", "backward_input", "backward_weight", "split_overhead")
_SIZES: tuple[str, ...] = ("state", "activation", "weight_stash", "output")
_SIZES += ("transient_forward", "transient_input", "transient_backward", "transient_weight")


class BlockProbe:
    """Runs any one of a model's blocks as a stage, for a profiler. The arguments are those of `Pipeline`.

    With a mesh, blocks are split among its tensor ranks, which must all run the same benchmarks. Close it after. With
    `expert` or `context` above 1, a block has the first such rank's share of the work, and exchanges nothing.
    """

    def __init__(
        self,
        blocks: Iterable[BlockSource],
        loss_fn: LossFn | None = None,
        *,
        model: nn.Module | None = None,
        tied: Iterable[Sequence[str]] = (),
        initialize: Initializer | None = None,
        mesh: DeviceMesh | None = None,
        tensor_plan: TensorStyles | None = None,
        experts: Sequence[str] = (),
        expert: int = 1,
        context: int = 1,
        timeout: float = 600.0,
    ) -> None:
        self._backend, self._loss_fn = get_backend(), loss_fn
        self._spec = UnsplitModelSpec(blocks, self._backend, model=model, tied=tied, initialize=initialize)
        self.meta_modules = tuple(self._spec.meta_modules)
        #: Each parameter that several blocks hold, with their indices.
        self.ties = self._spec.shared()
        self._expert, self._context = expert, context
        self._experts = self._spec.expert_parameters(experts, expert) if expert > 1 else frozenset()
        self._comm: Communicator | None = None
        self._hooks: TensorHooks | None = None
        if mesh is not None:
            rendezvous = Rendezvous(None, timeout, mesh)
            check_mesh_options(rendezvous.dims, self.meta_modules, "none", tensor_plan is not None, True)
            if plan := self._spec.tensor_plan(tensor_plan, rendezvous.dims.size(TENSOR)):
                self._comm = rendezvous.connect(self._backend)
                self._hooks = TensorHooks(plan, AxisGroup(self._comm, TENSOR))

    def parameters(self, index: int, *, only_experts: bool = False) -> list[nn.Parameter]:
        """A block's parameters on the meta device, in the shapes that the first tensor and expert rank has."""
        found = []
        for name, parameter in self._spec.parameters_of(index).items():
            values = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            if name in self._experts:
                values = values.chunk(self._expert)[0]
            elif only_experts:
                continue
            if self._hooks:
                values = self._hooks.plan.roles[name].share(values, 0, self._hooks.axis.size)
            found.append(nn.Parameter(values, parameter.requires_grad))
            found[-1].grad_dtype = parameter.grad_dtype
            vars(found[-1]).update(vars(parameter))
        return found

    def anyone(self, flag: bool) -> bool:
        """Whether any tensor rank passes True. They must run as many iterations, whatever their clocks say."""
        return any(self._comm.gather("a benchmark", flag, TENSOR)) if self._comm else flag

    def close(self) -> None:
        if self._comm:
            self._comm.close()

    def guarded(self) -> AbstractContextManager[None]:
        """What one tensor rank raises inside, the others raise too. The probe and its mesh are then of no more use."""
        return self._comm.guarded("a benchmark") if self._comm else nullcontext()

    timed_cost = staticmethod(BlockBenchmark.timed_cost)

    def tune_kernels(self) -> dict[str, str]:
        return self._backend.tune_kernels(self._spec.compute_dtypes)

    def overhead(self, kernels: Mapping[str, str]) -> float:
        """What an operation costs when its block does next to nothing."""
        return _operation_overhead(self._backend, self._backend.kernels(kernels))

    def benchmark(
        self, index: int, sample: Any, given: Message | None, kernels: Mapping[str, str]
    ) -> AbstractContextManager[BlockBenchmark]:
        """Build the block and warm it up. `given` is the `output` of the benchmark before, or None for block 0."""
        spec, chosen = self._spec, self._backend.kernels(kernels)
        return _benchmarking(
            spec, index, given, chosen, sample, self._loss_fn, self._hooks, self._context, self._experts
        )


def measure_costs(
    blocks: Iterable[BlockSource],
    sample: Any = None,
    loss_fn: LossFn | None = None,
    *,
    samples: Iterable[Any] | None = None,
    initialize: Initializer | None = None,
    kernels: Mapping[str, str] | None = None,
) -> Costs:
    """Measure each block on a microbatch, or on several, holding one block at a time. Messages are not measured.

    Weights, gradients, buffers and random state are left as they were.
    """
    backend, given = get_backend(), samples_of(sample, samples) or [sample]
    spec = UnsplitModelSpec(blocks, backend, model=None, tied=(), initialize=initialize)
    choices = backend.tune_kernels(spec.compute_dtypes) if kernels is None else kernels
    return over_samples([measure(spec, backend.kernels(choices), each, loss_fn) for each in given])


def samples_of(sample: Any, samples: Iterable[Any] | None) -> list[Any]:
    if samples is None:
        return [] if sample is None else [sample]
    if sample is not None or not (found := listed(samples)):
        raise UsageError("pass sample= with one microbatch, or samples= with a list of one or more, but not both")
    return found


def over_samples(samples: Sequence[Costs]) -> Costs:
    """From the same blocks' costs on unlike microbatches: their mean times, and for each block its largest sizes."""
    if len(samples) == 1:
        return samples[0]
    blocks = tuple(map(_over_samples, zip(*(costs.blocks for costs in samples), strict=True)))
    return replace(samples[0], blocks=blocks, overhead=statistics.median(costs.overhead for costs in samples))


def _over_samples(same: Sequence[BlockCost]) -> BlockCost:
    count = max(len(cost.savings) for cost in same)
    ladders = [[*cost.savings, *[Saving(0, 0)] * (count - len(cost.savings))] for cost in same]

    def freed(whole: str, part: str) -> list[float]:
        """After each saving, the block holds the most that it then would for any sample."""
        held = [
            list(accumulate((-getattr(each, part) for each in ladder), initial=getattr(cost, whole)))
            for cost, ladder in zip(same, ladders, strict=True)
        ]
        return [before - after for before, after in pairwise(max(0, *each) for each in zip(*held, strict=True))]

    steps = zip(freed("activation", "bytes"), freed("weight_stash", "stash"), zip(*ladders, strict=True), strict=True)
    mean = statistics.fmean
    savings = tuple(
        Saving(size, mean(each.seconds for each in alike), stash, mean(each.weight_seconds for each in alike))
        for size, stash, alike in steps
    )
    values: dict[str, Any] = {name: mean(getattr(cost, name) for cost in same) for name in _TIMES}
    values |= {name: max(getattr(cost, name) for cost in same) for name in _SIZES}
    return replace(same[0], **values, rebuild=mean(cost.rebuild_seconds for cost in same), savings=savings)


def measure(
    spec: UnsplitModelSpec,
    kernels: Kernels,
    sample: Any,
    loss_fn: LossFn | None,
    hooks: TensorHooks | None = None,
    context: int = 1,
) -> Costs:
    overhead = _operation_overhead(spec.backend, kernels)
    costs, message = [], None
    for index in range(len(spec)):
        with _benchmarking(spec, index, message, kernels, sample, loss_fn, hooks, context) as benchmark:
            # Tensor ranks cannot each stop by their own clock.
            sizes, iteration = benchmark.sizes(), _typical_iteration(benchmark, 2 * _REPEATS if hooks else None)
            costs.append(benchmark.timed_cost(sizes, iteration, overhead))
            message = benchmark.output
    return Costs(blocks=tuple(_pooled(costs)), overhead=overhead)


@contextmanager
def _benchmarking(
    spec: UnsplitModelSpec,
    index: int,
    given: Message | None,
    kernels: Kernels,
    sample: Any,
    loss_fn: LossFn | None,
    hooks: TensorHooks | None,
    context: int = 1,
    experts: frozenset[str] = frozenset(),
) -> Iterator[BlockBenchmark]:
    with spec.temporary_block(index, hooks) as block:
        try:
            exchanges, names = Exchanges(context), {id(each): name for name, each in spec.parameters_of(index).items()}
            own = spec.meta_modules[index].named_parameters()
            exchanges.watch(block.module, [path for path, each in own if names[id(each)] in experts])
            sample, group = recomputation.clone_microbatch(sample), hooks.axis if hooks else None
            blaming = (
                blaming_plan(block, spec.backend, bool(hooks.plan.sequence))
                if hooks and hooks.plan.checked
                else nullcontext()
            )
            with (
                blaming_split(spec.backend) if context > 1 else nullcontext(),
                blaming,
                BlockBenchmark(
                    block, given, spec.backend, kernels, sample, loss_fn, group, exchanges
                ).ready() as benchmark,
            ):
                yield benchmark
        except Exception as error:
            error.add_note(f"stageloom: while measuring block {index} on the sample")
            raise


def _typical_iteration(benchmark: BlockBenchmark, count: int | None = None) -> Iteration:
    iterations = [benchmark.sized_iteration] if benchmark.sized_iteration else []
    while len(iterations) < (count or _MOST_REPEATS):
        if (
            not count
            and len(iterations) >= _REPEATS
            and sum(sum(iteration.values()) for iteration in iterations) > _SECONDS_PER_BLOCK
        ):
            break
        iteration = benchmark.iteration()
        iterations.append(iteration | benchmark.recomputation_iteration() if len(iterations) < _REPEATS else iteration)
    names = dict.fromkeys(name for iteration in iterations for name in iteration)
    return {name: statistics.median(each[name] for each in iterations if name in each) for name in names}


def average(ranks: Sequence[Costs]) -> Costs:
    """One set of costs from each rank's measurement of the same blocks."""
    blocks = [_median(same) for same in zip(*(costs.blocks for costs in ranks), strict=True)]
    return replace(ranks[0], blocks=tuple(blocks), overhead=statistics.median(costs.overhead for costs in ranks))


def _median(same: Sequence[BlockCost]) -> BlockCost:
    times: dict[str, Any] = {name: statistics.median(getattr(cost, name) for cost in same) for name in _TIMES}
    ladders = zip(*(cost.savings for cost in same if len(cost.savings) == len(same[0].savings)), strict=True)
    savings = (
        replace(
            alike[0],
            seconds=statistics.median(each.seconds for each in alike),
            weight_seconds=statistics.median(each.weight_seconds for each in alike),
        )
        for alike in ladders
    )
    rebuild = statistics.median(cost.rebuild_seconds for cost in same)
    return replace(same[0], **times, rebuild=rebuild, savings=tuple(savings))


def _pooled(costs: Sequence[BlockCost]) -> list[BlockCost]:
    """Blocks of one class and size, and about one speed, get one time. Noise would otherwise decide the split."""
    alike = defaultdict(list)
    for index, cost in enumerate(costs):
        alike[cost.name, cost.state, cost.activation, cost.output, *(each.bytes for each in cost.savings)].append(index)
    pooled = list(costs)
    for indices in alike.values():
        typical = _median([costs[index] for index in indices])
        for index in indices:
            if typical.work / 1.5 <= costs[index].work <= typical.work * 1.5:
                pooled[index] = replace(
                    costs[index], **{name: getattr(typical, name) for name in (*_TIMES, "rebuild", "savings")}
                )
    return pooled


def _operation_overhead(backend: Backend, kernels: Kernels) -> float:
    message, _ = boundary.cut(torch.zeros(1, device=backend.device, requires_grad=True))
    with BlockBenchmark(Block(nn.Tanh(), 1, 3), message, backend, kernels, None, None).ready() as benchmark:
        iteration = _typical_iteration(benchmark)
    return (iteration["forward"] + iteration["backward"]) / 2
