"""The speed of messages between neighbouring ranks, and the speed and result of a sum over all of them."""

import statistics
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from stageloom.core import get_backend
from stageloom.core._collectives import for_collective
from stageloom.schedules._internal import measure_messages
from stageloom.trainer._distributed.collectives import on_all
from stageloom.trainer._launch.ranks import launch
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

_SMALL, _LARGE = 1024, 16 * 2**20
_REPEATS = 3
#: Bytes a second. Any bus between two devices does better, so a slower link goes through a socket.
_SLOW = 2e9
_REMEDY = (
    "The devices seem to talk through the host's sockets. Unset any variable that turns off the collective library's "
    "peer-to-peer or shared-memory transport."
)


def check(request: Request) -> Result:
    ranks = request.ranks or 2
    if ranks == 1:
        return Result(Status.SKIP, "one rank has no links")
    found = launch(_measure, None, ranks=ranks)
    pairs = [pair for own in found for pair in own["pairs"]]
    slowest, summing = min(pairs, key=lambda pair: pair["bytes_per_second"]), found[0]["sum_bytes_per_second"]
    facts = {"pairs": pairs, "sum_bytes_per_second": summing, "library": found[0]["library"]}
    if wrong := [str(rank) for rank, own in enumerate(found) if not own["sum_is_right"]]:
        return Result(Status.FAIL, f"a sum over the ranks came out wrong on rank {', '.join(wrong)}", facts=facts)
    summary = f"{slowest['bytes_per_second'] / 1e9:.3g} GB/s and {slowest['latency_seconds'] * 1e6:,.0f} us "
    summary += "between ranks {} and {}".format(*slowest["ranks"]) + (", the slowest pair" if ranks > 2 else "")
    summary += f"; a sum over {ranks} ranks at {summing / 1e9:.3g} GB/s"
    if 0 < (devices := get_backend().device_count()) < ranks:
        summary += "; ranks share a device, so both pass through the host"
    elif devices and slowest["bytes_per_second"] < _SLOW:
        return Result(Status.WARN, summary, _REMEDY, facts)
    return Result(Status.OK, summary, facts=facts)


def _measure(_: None) -> list[dict[str, Any]]:
    pairs = []
    for pair in pairwise(range(dist.get_world_size())):
        group = dist.new_group(list(pair))
        if dist.get_rank() in pair:
            # A message's time comes in two parts: on the link, and on the ranks' processors.
            latency, seconds = map(sum, measure_messages([_SMALL, _LARGE], group=group))
            if dist.get_rank() == pair[0]:
                pairs.append({"ranks": pair, "latency_seconds": latency, "bytes_per_second": _LARGE / seconds})
    own = {"pairs": pairs, "library": get_backend().process_group_backend, **_sum()}
    return on_all(lambda: own)


def _sum() -> dict[str, Any]:
    backend, ranks = get_backend(), dist.get_world_size()
    pattern, times, right = torch.arange(_LARGE // 4).remainder(251).float(), [], True
    for _ in range(1 + _REPEATS):
        values = for_collective((pattern * (dist.get_rank() + 1)).to(backend.device), None)
        dist.barrier()
        start = backend.mark()
        dist.all_reduce(values)
        times.append(backend.mark().seconds_since(start))
        right &= torch.equal(values.cpu(), pattern * (ranks * (ranks + 1) // 2))
    return {"sum_is_right": right, "sum_bytes_per_second": _LARGE / statistics.median(times[1:])}
