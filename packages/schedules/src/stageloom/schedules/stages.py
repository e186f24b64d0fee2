"""For an adapter that runs another framework's stages on the executor: docs/pipeline.md. It imports torch."""

from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.payload import Message
from stageloom.schedules._runtime.comm.rendezvous import Rendezvous
from stageloom.schedules._runtime.measure.message_costs import with_message_costs
from stageloom.schedules._runtime.pipeline.executor import Program, compile_forward, compile_schedule, execute
from stageloom.schedules._runtime.pipeline.planner import schedule_digest
from stageloom.schedules._runtime.stage.boundary import StageInput, cut, pack_gradients, unpack_gradients
from stageloom.schedules._runtime.stage.gradients import unshare_new_gradients
from stageloom.schedules._runtime.stage.recomputation import (
    BlockState,
    clone_microbatch,
    fingerprint,
    fingerprints_differ,
)
from stageloom.schedules._runtime.stage.runner import StageRunner
from stageloom.schedules._runtime.utils import internals
from stageloom.schedules._runtime.utils.internals import direct_apply, has_hooks, is_accumulating, run_backward
from stageloom.schedules._runtime.utils.internals import version as tensor_version
from stageloom.schedules._runtime.utils.pytree import map_tensors, tensors_in

__all__ = [
    "BlockState",
    "Communicator",
    "Message",
    "Program",
    "Rendezvous",
    "StageInput",
    "StageRunner",
    "clone_microbatch",
    "compile_forward",
    "compile_schedule",
    "cut",
    "direct_apply",
    "execute",
    "fingerprint",
    "fingerprints_differ",
    "has_hooks",
    "is_accumulating",
    "is_transforming",
    "map_tensors",
    "pack_gradients",
    "run_backward",
    "schedule_digest",
    "tensor_version",
    "tensors_in",
    "unpack_gradients",
    "unshare_new_gradients",
    "with_message_costs",
]


def is_transforming() -> bool:
    """Whether `vmap` or another `torch.func` transform is running."""
    return internals.is_transforming()
