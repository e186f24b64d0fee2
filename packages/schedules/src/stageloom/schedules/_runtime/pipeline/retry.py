"""Undoing a step that ran out of memory, where that is exact, so that it can run again on a leaner schedule."""

from __future__ import annotations

import gc
import traceback
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stageloom.core import RankError
from stageloom.schedules._plan.errors import DoesNotFit
from stageloom.schedules._plan.schedule import Stage
from stageloom.schedules._runtime.checks.microbatches import WriteWatch
from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.rendezvous import Rendezvous
from stageloom.schedules._runtime.model.spec import UnsplitModelSpec
from stageloom.schedules._runtime.pipeline.build import connect_stages
from stageloom.schedules._runtime.pipeline.engine import Engine
from stageloom.schedules._runtime.stage.blocks import LocalModel
from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.restore import unseeded_generators

#: Buffers are copied before every step, since batch norm writes to them without a trace.
_MOST_BUFFER_BYTES = 4 * 2**20
#: A rank hears of a failure when its operation ends. One that takes longer to vote is doing something else.
_VOTING_SECONDS = 30.0


class Retry:
    """Runs a step again after some rank has run out of memory in it. Every rank makes the same calls."""

    def __init__(
        self, group: dist.ProcessGroup | None, comm: Communicator, spec: UnsplitModelSpec, stages: Sequence[Stage]
    ) -> None:
        self._group, self._vote = group, _Vote(group, comm)
        self._holders = spec.holders([rank for start, stop, rank in stages for _ in range(start, stop)])
        self._undo: _Undo | None = None

    def begin(self, engine: Engine, microbatches: Iterable[Any]) -> Iterable[Any]:
        """The microbatches in a form that can be read twice. What is no sequence of them is the engine's to refuse."""
        self._undo = None
        if isinstance(microbatches, Tensor | Mapping | str) or not isinstance(microbatches, Iterable):
            return microbatches
        with engine.comm.guarded("the start of a step"):
            batches = list(microbatches)
            self._undo = _Undo(engine.model, batches)
        return batches

    def after(self, error: Exception, engine: Engine, step: int) -> Engine | None:
        """An engine on which to run the step again, or None on every rank if the error stands."""
        backend, undo = engine.comm.backend, self._undo
        if not (error.out_of_memory if isinstance(error, RankError) else backend.is_out_of_memory(error)):
            return None
        engine.comm.fail(error)
        if not self._vote.carried(step, bool(undo and undo.is_exact(error))) or not undo:
            return None
        try:
            engine.planner.tighten(undo.microbatches)
        except DoesNotFit:
            return None
        undo.apply()
        backend.release_memory()
        comm = Rendezvous(self._group, engine.comm.timeout).connect(backend)
        with comm.guarded(f"connecting again after step {step} ran out of memory"):
            warnings.warn(f"Step {step} ran out of memory, and runs again on a leaner schedule.", stacklevel=3)
            connect_stages(engine.planner.stages, self._holders, comm)
            self._vote = _Vote(self._group, comm)
        engine.comm.close()
        return replace(engine, comm=comm, _programs={})

    def end(self) -> None:
        """The step has succeeded, and its microbatches need not be held."""
        self._undo = None

    def decline(self) -> None:
        """This rank has failed outside a step, so the others need not wait for its vote."""
        self._vote.carried(0, False)


class _Undo:
    """What a step may change on this rank, as it was at the start."""

    def __init__(self, model: LocalModel, batches: Sequence[Any]) -> None:
        self.microbatches = len(batches)
        self._parameters, modules = list(model.parameters.values()), list(model.modules.values())
        slots = list(map(internals.buffer_slots, modules))
        buffers = [buffer for own in slots for buffer in own.values() if buffer is not None]
        # A hook may have passed a gradient on, and a finish_step may have run.
        self._possible = (
            not any(map(internals.has_hooks, self._parameters))
            and not any(hasattr(module, "finish_step") for module in modules)
            and sum(buffer.numel() * buffer.element_size() for buffer in buffers) <= _MOST_BUFFER_BYTES
        )
        if not self._possible:
            return
        self._attributes = [(own, dict(own)) for own in (*map(vars, modules), *slots)]
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in buffers]
        # Ranks that seeded them alike may have stopped at different draws.
        self._generators = [(restore, get()) for get, restore in unseeded_generators(modules)]
        self._earlier = [parameter.grad for parameter in self._parameters]
        self._watches = list(map(WriteWatch, batches))
        held = (value for module in modules for value in vars(module).values() if isinstance(value, Tensor))
        read = (*self._parameters, *self._earlier, *held)
        self._versions = [(tensor, internals.version(tensor)) for tensor in read if tensor is not None]

    def is_exact(self, error: BaseException) -> bool:
        # The frames hold the step's activations. Any other gradient that is left may have had a part of it added.
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        own = set(map(id, self._parameters))
        tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor) and id(each) not in own)
        return (
            self._possible
            and all(internals.version(tensor) == version for tensor, version in self._versions)
            and not any(watch.changed() for watch in self._watches)
            and all(buffer.shape == copy.shape for buffer, copy in self._buffers)
            and not any(tensor.is_leaf and internals.own_gradient(tensor) is not None for tensor in tensors)
        )

    @torch.no_grad()
    def apply(self) -> None:
        for parameter, earlier in zip(self._parameters, self._earlier, strict=True):
            parameter.grad = earlier
        for own, before in self._attributes:
            own.clear()
            own.update(before)
        for buffer, copy in self._buffers:
            if buffer.is_sparse or not torch.equal(buffer, copy):  # A constant may be a view that takes no writes.
                buffer.copy_(copy)
        for restore, state in self._generators:
            restore(state)


class _Vote:
    """How the ranks agree to run a step again. The failure has closed their communicator, so it uses the store."""

    def __init__(self, group: dist.ProcessGroup | None, comm: Communicator) -> None:
        name, self._ranks = comm.gather_all("naming the vote", uuid.uuid4().hex)[0], comm.ranks
        group = (group or dist.group.WORLD) if self._ranks > 1 else None
        self._store = None if group is None else dist.PrefixStore(f"stageloom/{name}", group.get_group_store())
        self._wait = timedelta(seconds=min(_VOTING_SECONDS, comm.timeout))

    def carried(self, step: int, vote: bool) -> bool:
        """Whether every rank voted to repeat this step. The first verdict that is given stands for all."""
        if self._store is None:
            return vote
        # The store is gone if its rank is.
        with suppress(RuntimeError):
            if vote and self._store.add(f"votes/{step}", 1) == self._ranks:
                self._store.compare_set("verdict", "", "yes")
            elif vote:
                with suppress(RuntimeError):
                    self._store.wait(["verdict"], self._wait)
            return self._store.compare_set("verdict", "", "no") == b"yes"
        return False
