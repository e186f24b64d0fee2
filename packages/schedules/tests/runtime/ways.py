"""Makes a rank's tiny messages take the ways of larger ones, or of ranks on other machines."""

import os
import sys

from stageloom.schedules._runtime.comm import peer, rendezvous

WAYS = ("inline", "shared", "gloo", "mixed")
_REAL = peer.INLINE_BYTES, rendezvous._machine


def take_way(way):
    """Call it in a rank, before the Pipeline is built. In "mixed", size decides, and the ring is often full."""
    peer.INLINE_BYTES = {"inline": _REAL[0], "mixed": 70}.get(way, 0)
    rendezvous._machine = os.getpid if way == "gloo" else _REAL[1]
    if cpu := sys.modules.get("stageloom.backends.cpu._channel"):
        real = cpu.__dict__.setdefault("REAL", (cpu.RING_BYTES, cpu._offer_ring))
        cpu.RING_BYTES = 170 if way == "mixed" else real[0]
        cpu._offer_ring = (lambda store, _: store.set("offered", "no")) if way == "gloo" else real[1]
