"""The public face of the runtime."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from stageloom.core import DotGrad, GradientSink, UsageError, get_backend
from stageloom.schedules._plan.costs import Costs
from stageloom.schedules._plan.per_rank import GivenLimit
from stageloom.schedules._plan.schedule import Schedule
from stageloom.schedules._plan.sizes import parse_bytes
from stageloom.schedules._runtime.checks.microbatches import listed
from stageloom.schedules._runtime.checks.private_inputs import PrivateInputs
from stageloom.schedules._runtime.comm.rendezvous import Rendezvous
from stageloom.schedules._runtime.measure import block_costs
from stageloom.schedules._runtime.measure.message_costs import with_message_costs
from stageloom.schedules._runtime.model.materialize import Initializer
from stageloom.schedules._runtime.model.remote import RemoteWeights, fetch
from stageloom.schedules._runtime.model.spec import BlockSource, UnsplitModelSpec
from stageloom.schedules._runtime.parallel.tensor_plan import TensorStyles
from stageloom.schedules._runtime.parallel.weights import to_local
from stageloom.schedules._runtime.parallel.wrapper import DataTensorParallel, check_mesh_options
from stageloom.schedules._runtime.parallel_dims import CONTEXT, EXPERT, REPLICA_AXES, TENSOR
from stageloom.schedules._runtime.pipeline.build import place_blocks
from stageloom.schedules._runtime.pipeline.clip_guard import ClipGuard
from stageloom.schedules._runtime.pipeline.context_check import compare_with_whole_rows
from stageloom.schedules._runtime.pipeline.context_paths import Paths, PathWatch
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.pipeline.free_memory import measure_free_memory
from stageloom.schedules._runtime.pipeline.planner import Planner
from stageloom.schedules._runtime.pipeline.replanner import Replan, Replanner
from stageloom.schedules._runtime.pipeline.retry import Retry
from stageloom.schedules._runtime.pipeline.speeds import pooled_costs
from stageloom.schedules._runtime.stage.context import LossFn
from stageloom.schedules._runtime.stage.losses import REDUCTIONS, CountFn, StepResult
from stageloom.schedules._runtime.stage.wgrad_store import WeightGradStore

T = TypeVar("T")


class Pipeline:
    """Runs a sequence of blocks across the ranks of a process group, with the gradients of the unsplit model.

    The first block is called with the microbatch, and each later one with the output of the one before. A block whose
    `forward` has a `batch` parameter also gets the microbatch. Every rank builds the Pipeline with the same arguments,
    and makes the same calls on it with the same microbatches. docs/pipeline.md describes each argument.

    In a `mesh`, each replica passes microbatches of its own, and results are those of all together: docs/parallel.md.
    """

    def __init__(
        self,
        blocks: Iterable[BlockSource],
        schedule: str | Schedule = "auto",
        recompute: str | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        mesh: DeviceMesh | None = None,
        shard: Literal["none", "optimizer", "weights"] = "none",
        tensor_plan: TensorStyles | None = None,
        check_tensor_plan: bool = True,
        check_context: bool = True,
        experts: Sequence[str] = (),
        bucket_size: float | str = "25MiB",
        split: Sequence[int] | None = None,
        stages_per_rank: int | None = None,
        costs: Costs | None = None,
        sample: Any = None,
        samples: Iterable[Any] | None = None,
        loss_fn: LossFn | None = None,
        microbatches: int | None = None,
        memory_limit: GivenLimit | None = None,
        steps: int | None = None,
        replans: Iterable[Replan] | None = None,
        model: nn.Module | None = None,
        tied: Iterable[Sequence[str]] = (),
        initialize: Initializer | None = None,
        reduction: Literal["token", "microbatch"] = "token",
        seed: int | None = None,
        timeout: float = 600.0,
        kernels: Mapping[str, str] | None = None,
        sink: GradientSink | None = None,
        on_step: Callable[[StepResult], object] | None = None,
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
        rendezvous = Rendezvous(group, timeout, mesh)
        dims = rendezvous.dims
        try:
            backend = get_backend()
            samples = block_costs.samples_of(sample, samples)
            _check_options(reduction, costs, samples or None, steps)
            spec = UnsplitModelSpec(blocks, backend, model=model, tied=tied, initialize=initialize)
            self._state, self._non_block = spec.state(), spec.non_block
            check_mesh_options(dims, spec.meta_modules, shard, tensor_plan is not None, bool(experts))
            plan = spec.tensor_plan(tensor_plan, dims.size(TENSOR), checked=check_tensor_plan)
            expert_names = spec.expert_parameters(experts, dims.size(EXPERT))
            bucket_bytes = parse_bytes(bucket_size)
            planner = Planner(
                schedule,
                recompute,
                ranks=rendezvous.ranks,
                blocks=len(spec),
                split=split,
                stages_per_rank=stages_per_rank,
                microbatches=microbatches,
                memory_limit=memory_limit,
                has_costs=costs is not None or bool(samples),
                replicated=dims.size(*REPLICA_AXES) > 1,
                expect_memory=backend.expect_memory,
            )
        except Exception as error:
            rendezvous.refuse(error)
            raise
        comm = rendezvous.connect(backend)
        self._close = weakref.finalize(self, comm.close)
        with comm.guarded("the Pipeline's constructor"):
            choices = dict(backend.tune_kernels(spec.compute_dtypes) if kernels is None else kernels)
            # The first rank's choices hold for all, so that a block gives the same bits wherever it runs.
            tag = f"building a pipeline of {len(spec)} blocks ({reduction} mean"
            tag += ", measured)" if samples else ")"
            parallel = None
            if dims.spread():
                parallel = DataTensorParallel(comm, plan, expert_names, shard, bucket_bytes)
                tag += f" with shard={shard}, buckets of {bucket_bytes} bytes"
                tag += f" and weights {spec.digest(plan, expert_names)}"
            self._kernels, seed = comm.gather_all(tag, (choices, torch.initial_seed() if seed is None else seed))[0]
            fetch(spec.given, comm)
            sink = DotGrad() if sink is None else sink
            wgrad_store = WeightGradStore(
                backend.kernels(self._kernels), DotGrad() if parallel else sink, backend.device
            )
            if samples:
                hooks = parallel.hooks if parallel else None
                with self._non_block.refusing_unfilled():
                    own = [
                        block_costs.measure(spec, wgrad_store.kernels, each, loss_fn, hooks, dims.size(CONTEXT))
                        for each in samples
                    ]
                costs = with_message_costs(pooled_costs(block_costs.over_samples(own), comm), comm)
            if parallel:
                costs = comm.gather_all("the costs", costs if dims.own == dims.everyone[0] else None)[0]
            memory = measure_free_memory(spec.meta_modules, costs, comm, shard) if samples and costs else None
            planner.fix_placement(costs, memory)
            self._replanner = Replanner(planner, steps, replans)
            self._model = place_blocks(spec, planner, comm, seed, parallel)
            self._remote_weights = None
            if comm.ranks > 1:
                self._remote_weights = RemoteWeights(
                    spec.whole, spec.given, spec.remote(self._model), self._model.blocks
                )
            # A mesh's collectives do not outlive a failure, and a sink has heard of gradients by then.
            retries = planner.may_tighten and mesh is None and type(sink) is DotGrad
            self._retry = Retry(group, comm, spec, planner.stages) if retries else None
        self._engine = Engine(comm, planner, self._model, wgrad_store, sink, reduction, seed, parallel)
        self._engine.private = PrivateInputs.of(spec.meta_modules[0], samples, is_limited=memory_limit is not None)
        self._parameters = self._engine.parameters
        self._clip_guard = ClipGuard(self._model, self._parameters, spec.whole)
        self._on_step = on_step
        #: The kinds of call that split rows have yet to be checked for. Each one's check covers those before it.
        self._unchecked = ["outputs", "losses", "step"]
        #: None if split rows are not checked.
        self._paths: Paths | None = {} if check_context and dims.size(CONTEXT) > 1 else None
        #: How many steps have run. Random draws depend on it, so set it when resuming.
        self.step_index = 0

    def step(
        self,
        microbatches: Iterable[Any],
        loss_fn: LossFn,
        count_fn: CountFn | None = None,
        *,
        loss_scale: Tensor | float = 1.0,
        trace: str | os.PathLike[str] | None = None,
    ) -> StepResult:
        """Add the gradient of the step's loss, times `loss_scale`, to each local parameter's.

        `loss_fn(output, microbatch)` returns a summed loss and its count. `count_fn(microbatch)` returns that count
        beforehand, or a dict of counts with the main one under "loss". `trace` is a path for a Perfetto trace.
        """
        self._reclaim()
        if self._remote_weights:
            self._remote_weights.release()  # Those that were loaded since are about to go stale.
        microbatches = self._checked("step", microbatches, loss_fn)
        start = time.perf_counter()
        self._replanner.begin(self.step_index)
        while True:
            stopwatch = self._replanner.stopwatch(self._engine.comm)
            microbatches = self._retry.begin(self._engine, microbatches) if self._retry else microbatches
            try:
                with self._running(), self._watching(microbatches, loss_fn) as watch:
                    result = self._engine.step(
                        self.step_index, microbatches, loss_fn, count_fn, loss_scale, trace, stopwatch, watch
                    )
                break
            except Exception as error:
                if not (engine := self._retry and self._retry.after(error, self._engine, self.step_index)):
                    raise
                self._engine, self._close = engine, weakref.finalize(self, engine.comm.close)
                self._replanner.forget()
        if self._retry:
            self._retry.end()
        self._replanner.record(self._engine, stopwatch, time.perf_counter() - start, self._work())
        unowned = self._engine.unowned if self._engine.unowned_ranks > 1 else ()
        self._clip_guard.arm(unowned, is_split=self._engine.training_ranks > 1)
        self.step_index += 1
        self._review()
        if self._on_step:
            self._on_step(result)
        return result

    def _work(self) -> float:
        return self._engine.work

    def _review(self) -> None:
        self._replanner.review(self._engine, self.step_index)
        self._replanner.replan(self._engine, self.step_index)

    def evaluate(
        self, microbatches: Iterable[Any], loss_fn: LossFn | None = None, *, return_outputs: bool = False
    ) -> StepResult:
        """Run forwards only, without gradients. Call `eval()` first to turn dropout off."""
        self._reclaim()
        microbatches = self._checked("losses" if loss_fn else "outputs", microbatches, loss_fn)
        with self._running(), self._watching(microbatches, loss_fn) as watch:
            return self._engine.evaluate(self.step_index, microbatches, loss_fn, return_outputs, watch)

    def _checked(self, kind: str, microbatches: Iterable[Any], loss_fn: LossFn | None) -> Iterable[Any]:
        if self._paths is None:
            return microbatches
        with self._engine.comm.guarded("the check of split rows"):
            microbatches = listed(microbatches)
        if kind in self._unchecked:
            with self._running():
                if compare_with_whole_rows(self._engine, self.step_index, microbatches, loss_fn, {}):
                    del self._unchecked[: self._unchecked.index(kind) + 1]
        return microbatches

    @contextmanager
    def _watching(self, microbatches: Iterable[Any], loss_fn: LossFn | None) -> Iterator[PathWatch | None]:
        if self._paths is None:
            yield None
            return
        watch = PathWatch(self._engine, self.step_index, list(microbatches), loss_fn, self._paths)
        with watch.running():
            yield watch

    def _reclaim(self) -> None:
        if self._remote_weights and self._remote_weights.displaced:
            with self._engine.comm.guarded("taking the weights back from another Pipeline"):
                self._remote_weights.reclaim(self._engine.comm)

    @contextmanager
    def _running(self) -> Iterator[None]:
        parallel = self._engine.parallel
        with self._non_block.refusing_unfilled(), parallel.unlocked() if parallel else nullcontext():
            yield

    def grad_norm(self) -> float:
        """The 2-norm of the whole model's gradient. Every rank must call it."""
        with self._engine.comm.guarded("grad_norm"):
            return self._engine.grad_norm(self._unowned_gradients())

    def _unowned_gradients(self) -> list[Tensor]:
        return [tensor.grad for tensor in self._engine.trained_unowned() if tensor.grad is not None]

    def gather(self, value: T) -> list[T]:
        """A small picklable value from every rank, in their order. A rank's failure ends it, as it ends a step."""
        with self._engine.comm.guarded("gather"):
            return self._engine.comm.gather_all("gather", value)

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Scale the gradients as torch's function does, by the whole model's norm, and return that norm.

        Gradients are left alone if the norm is not finite.
        """
        if not max_norm > 0:
            raise UsageError(f"max_norm must be positive, not {max_norm!r}")
        norm = self.grad_norm()
        if math.isfinite(norm) and (factor := max_norm / (norm + 1e-6)) < 1:
            for gradient in (*map(self._engine.sink.get, self.parameters()), *self._unowned_gradients()):
                if gradient is not None:
                    to_local(gradient).mul_(factor)
        return norm

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            self._engine.sink.put(parameter, None)
        for tensor in self._engine.unowned:
            tensor.grad = None

    def train(self, mode: bool = True) -> Self:
        self._non_block.train(mode)
        for block in self._model.blocks.values():
            block.module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under the unsplit model's names. They are DTensors if a mesh splits or shards."""
        return iter(self._parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return iter(self._parameters.values())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, module.get_buffer(own)) for name, (module, own) in self._model.buffer_names.items())

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the unsplit model's `state_dict()`. As there, the tensors are the live ones."""
        return self._state.local(self._model)

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the unsplit model's `state_dict()` on the first rank's host. All must call it; the rest get {}."""
        self._reclaim()
        with self._engine.comm.guarded("full_state_dict"):
            return self._state.whole(self._model, self._engine.comm)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy this rank's part from the whole model's state, or from its own. Every rank must call it."""
        self._reclaim()
        self._state.load(self._model, state_dict, self._engine.comm)

    def block(self, index: int) -> nn.Module:
        """One of `local_blocks`, as it runs: for a factory, the module that it built."""
        if index not in self._model.blocks:
            raise UsageError(f"block {index} is not on this rank, which runs {self.local_blocks}")
        return self._model.blocks[index].own

    @property
    def local_blocks(self) -> list[int]:
        """The indices of the blocks that this rank runs."""
        return list(self._model.blocks)

    @property
    def costs(self) -> Costs | None:
        """The costs that were given or measured."""
        return self._engine.planner.costs

    @property
    def kernels(self) -> dict[str, str]:
        """The kernel choices in use. Pass them as `kernels=` to repeat a run to the bit."""
        return dict(self._kernels)

    @property
    def predicted_seconds(self) -> float | None:
        """The time of a usual `step`, from the real ones. It is None until five have run."""
        return self._replanner.step_seconds

    @property
    def replans(self) -> list[Replan]:
        """Each schedule with its first `step_index`, if any has been replaced. Pass them back to repeat a run."""
        return list(self._replanner.replans)

    def schedule_for(self, microbatches: int) -> Schedule:
        """The schedule that a step of this many microbatches runs next."""
        self._replanner.begin(self.step_index)
        return self._engine.planner.schedule_for(microbatches)

    def close(self) -> None:
        """Release the connections and their threads. Dropping the Pipeline does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self._engine.comm.fail(error)
            if self._retry and self._engine.comm.backend.is_out_of_memory(error):
                self._retry.decline()
        self.close()


def _check_options(reduction: str, costs: object, sample: object, steps: object) -> None:
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise UsageError(f"steps is how many the run will have, so it cannot be {steps!r}")
    if reduction not in REDUCTIONS:
        raise UsageError(f"reduction must be 'token' or 'microbatch', not {reduction!r}")
    if costs is not None and not isinstance(costs, Costs):
        raise UsageError(f"costs must be a Costs, such as read_case(path).costs, not a {type(costs).__name__}")
    if costs is not None and sample is not None:
        raise UsageError("pass costs=, or sample= to measure them on, but not both")
