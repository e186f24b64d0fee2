"""The parts of the pipeline runtime that this package drives itself. The two are released together."""

from stageloom.schedules._runtime.comm.communicator import Communicator
from stageloom.schedules._runtime.comm.payload import Packet
from stageloom.schedules._runtime.comm.rendezvous import Rendezvous
from stageloom.schedules._runtime.measure.message_costs import with_message_costs
from stageloom.schedules._runtime.pipeline import executor
from stageloom.schedules._runtime.pipeline.planner import digest
from stageloom.schedules._runtime.stage import boundary, recomputation
from stageloom.schedules._runtime.stage.boundary import Inlet
from stageloom.schedules._runtime.stage.gradients import unshare_new
from stageloom.schedules._runtime.utils import internals, pytree

__all__ = [
    "Communicator",
    "Inlet",
    "Packet",
    "Rendezvous",
    "boundary",
    "digest",
    "executor",
    "internals",
    "pytree",
    "recomputation",
    "unshare_new",
    "with_message_costs",
]
