"""Every private name of another member that this package uses. The members are released together."""

from stageloom.precision._internal import Paths
from stageloom.schedules._plan.kinds import V_KINDS, canonical_kind
from stageloom.schedules._plan.recompute import canonical_mode
from stageloom.schedules._runtime import boundary, executor, internals, replay, structure
from stageloom.schedules._runtime.boundary import Inlet, Packet
from stageloom.schedules._runtime.gradients import unshare_new
from stageloom.schedules._runtime.links import Links
from stageloom.schedules._runtime.message_costs import with_message_costs
from stageloom.schedules._runtime.planner import digest
from stageloom.schedules._runtime.rendezvous import Rendezvous

__all__ = [
    "V_KINDS",
    "Inlet",
    "Links",
    "Packet",
    "Paths",
    "Rendezvous",
    "boundary",
    "canonical_kind",
    "canonical_mode",
    "digest",
    "executor",
    "internals",
    "replay",
    "structure",
    "unshare_new",
    "with_message_costs",
]
