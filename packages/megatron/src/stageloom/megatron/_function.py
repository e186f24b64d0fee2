"""The function that takes the place of Megatron's schedules."""

from __future__ import annotations

import weakref
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.megatron._flags import megatrons_arguments, schedule_settings
from stageloom.megatron._high_availability import LossCallback, loss_receivers
from stageloom.megatron._modules import chunks_of
from stageloom.megatron._step.call import Call, config_of, groups_of, iterators_of, refuse_module_groups
from stageloom.megatron._step.options import Options
from stageloom.megatron._step.session import Session
from stageloom.megatron._step.stage import Shared
from stageloom.schedules import Schedule

_DEFAULTS: dict[str, Any] = {"schedule": "auto", "recompute": None, "memory_limit": None, "timeout": 600.0}
# Training scripts ask for the function again at every step, so what has been learnt is kept with the model.
_sessions: weakref.WeakKeyDictionary[nn.Module, Session] = weakref.WeakKeyDictionary()


def get_forward_backward_func(
    pp_size: int | None = None,
    vp_size: int | None = None,
    schedule_pg_collection: Any = None,
    *,
    schedule: str | Schedule | None = None,
    recompute: str | None = None,
    memory_limit: float | str | Sequence[float | str] | None = None,
    args: Namespace | None = None,
    on_losses: LossCallback | None = None,
    kernels: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> ForwardBackward:
    """A function with the arguments and the results of Megatron's. docs/megatron.md describes each option.

    Megatron chooses among its functions by the first three arguments. Here one function serves all sizes.

    What has been measured stays with the model, so a script may ask for the function again at every step. It is not
    stored in checkpoints. A named schedule applies from the first step, unless there is a `memory_limit`. The first
    call for a model sets its `timeout`. An error on one rank is raised on all ranks of its pipeline.

    No method of a class is replaced. During a call the model's layers carry their own `forward` and `_forward_impl`,
    and while savings are looked for, Megatron's linear and fused activation Functions have an `output_recipe`.

    The embedding, the head and multi-token layers take no savings. Other layers take only those that can be rebuilt
    without communication. Under `force_all_reduce`, with several optimizer instances, or under a wrapper that reduces
    from autograd's hooks, a chunk's last microbatch defers no weight gradient.
    """
    refuse_module_groups(schedule_pg_collection)
    given = {"schedule": schedule, "recompute": recompute, "memory_limit": memory_limit, "timeout": timeout}

    def configure() -> tuple[Options, list[LossCallback]]:
        flags = megatrons_arguments() if args is None else args
        settings: dict[str, Any] = _DEFAULTS | schedule_settings(flags)
        settings |= {name: value for name, value in given.items() if value is not None}
        receivers = loss_receivers(flags, on_losses, flag_decides=args is not None)
        return Options.checked(**settings, kernels=kernels), receivers

    return ForwardBackward(configure, pp_size)


class ForwardBackward:
    """Runs one step's forwards and backwards. Every rank of the model calls it."""

    def __init__(self, configure: Callable[[], tuple[Options, list[LossCallback]]], pp_size: int | None) -> None:
        self._configure, self._pp_size = configure, pp_size
        self._flags = megatrons_arguments()
        self._options, self._receivers = configure()
        #: The schedule of the last training step.
        self.schedule: Schedule | None = None
        #: The kernel choices of the last call. Pass them as `kernels=` to repeat a run to the bit.
        self.kernels: dict[str, str] = {}

    def __call__(
        self,
        *,
        forward_step_func: Callable[..., Any],
        data_iterator: Any,
        model: nn.Module | list[nn.Module],
        num_microbatches: int,
        seq_length: int,
        micro_batch_size: int,
        decoder_seq_length: int | None = None,
        forward_only: bool = False,
        collect_non_loss_data: bool = False,
        first_val_step: bool | None = None,
        adjust_tensor_shapes_fn: Callable[..., Any] | None = None,
        p2p_communicator: Any = None,
        pg_collection: Any = None,
        force_all_reduce: bool | None = False,
    ) -> list[Any]:
        """What the loss function reported for each microbatch, on the last rank, and an empty list on the others.

        Shapes travel with the tensors, so the lengths, the microbatch size and `adjust_tensor_shapes_fn` are not read.
        """
        if (flags := megatrons_arguments()) is not self._flags:  # parsed after this function was asked for
            (self._options, self._receivers), self._flags = self._configure(), flags
        chunks, groups = chunks_of(model), groups_of(pg_collection, p2p_communicator)
        if self._pp_size == 1 < groups.pp.size():
            raise UsageError(
                f"pp_size=1 asks for no pipeline, and the pipeline group has {groups.pp.size()} ranks. "
                "Pass a pg_collection whose pp is this rank alone."
            )
        session = _session(chunks[0], groups.pp, self._options.timeout)
        try:
            with session.comm.guarded("the start of a step"):
                whole = isinstance(num_microbatches, int | Integral) and not isinstance(num_microbatches, bool)
                if not whole or num_microbatches < 1:
                    raise UsageError(f"num_microbatches must be a whole number from 1, not {num_microbatches!r}")
                call = Call(
                    step=forward_step_func,
                    chunks=chunks,
                    iterators=iterators_of(data_iterator, len(chunks)),
                    config=config_of(chunks),
                    groups=groups,
                    microbatches=int(num_microbatches),
                    forward_only=bool(forward_only),
                    collect_non_loss_data=collect_non_loss_data,
                    first_val_step=first_val_step,
                    force_all_reduce=bool(force_all_reduce),
                )
                if (timers := call.config.timers) is not None:
                    timers("forward-backward", log_level=1).start(barrier=call.config.barrier_with_L1_time)
                shared = session.run(call, self._options)
        except BaseException:
            _sessions.pop(chunks[0]).comm.close()  # on every rank, so the next call connects them again
            raise
        self.kernels = dict(session.choices)
        if not forward_only:
            self.schedule = session.schedule
            _finalize(shared)
        if timers is not None:
            timers("forward-backward").stop()
        for receiver in [] if forward_only else self._receivers:
            receiver(shared.results)
        return shared.results


def _session(chunk: nn.Module, group: Any, timeout: float) -> Session:
    if chunk in _sessions and _sessions[chunk].group is not group:
        _sessions.pop(chunk).comm.close()
    if chunk not in _sessions:
        _sessions[chunk] = session = Session(group, timeout)
        weakref.finalize(session, session.comm.close)
    return _sessions[chunk]


def _finalize(shared: Shared) -> None:
    call = shared.call
    if call.config.finalize_model_grads_func is None:
        return
    tokens = None
    if call.config.calculate_per_token_loss:
        tokens = torch.zeros([], dtype=torch.int, device=shared.backend.device)
        for count in shared.tokens:
            tokens += count
    call.config.finalize_model_grads_func(
        call.chunks, tokens, pg_collection=call.groups, force_all_reduce=call.force_all_reduce
    )
