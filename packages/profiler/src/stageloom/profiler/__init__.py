"""Profile blocks, or estimate them, and find how to divide a model among devices. Only measuring imports torch."""

from typing import TYPE_CHECKING

from stageloom.profiler._estimate.devices import Device
from stageloom.profiler._estimate.estimate import estimate_profile
from stageloom.profiler._files.plans import read_plan, write_plan
from stageloom.profiler._files.profiles import read_profile, write_profile
from stageloom.profiler._measure.repeats import Repeats
from stageloom.profiler._network import Link, Network
from stageloom.profiler._plan.layout import Layout
from stageloom.profiler._plan.megatron import megatron_flags, megatron_plan
from stageloom.profiler._plan.plan import Plan
from stageloom.profiler._plan.price import price
from stageloom.profiler._plan.search import Ranking, find_plans
from stageloom.profiler._profile import Profile

if TYPE_CHECKING:
    from stageloom.profiler._measure.sweep import profile_blocks
else:

    def __getattr__(name: str) -> object:
        if name == "profile_blocks":
            from stageloom.profiler._measure.sweep import profile_blocks

            return profile_blocks
        raise AttributeError(f"stageloom.profiler has no {name!r}")


__all__ = [
    "Device",
    "Layout",
    "Link",
    "Network",
    "Plan",
    "Profile",
    "Ranking",
    "Repeats",
    "estimate_profile",
    "find_plans",
    "megatron_flags",
    "megatron_plan",
    "price",
    "profile_blocks",
    "read_plan",
    "read_profile",
    "write_plan",
    "write_profile",
]
