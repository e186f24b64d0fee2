"""Which backend a run would use, and whether each of its devices computes."""

import os
from typing import Any

import torch
import torch.distributed as dist

from stageloom.core import get_backend
from stageloom.core._internal import backend_states, choose_backend
from stageloom.schedules._internal import format_bytes
from stageloom.trainer._distributed.collectives import on_all
from stageloom.trainer._launch.ranks import launch
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SIDE = 256
#: A device with less than this share of the roomiest one's free memory is taken to have another user.
_EVEN = 0.8


def check(request: Request) -> Result:
    choice = choose_backend()
    backend, count = choice.backend, choice.backend.device_count()
    ranks = request.ranks or max(1, count)
    devices = launch(on_all, _on_own_device, ranks=ranks)
    dtypes = [name for name in _DTYPES if all(name in each["dtypes"] for each in devices)]
    facts = {"backend": backend.name, "reason": choice.reason, "count": count, "dtypes": dtypes, "ranks": devices}
    facts["backends"] = {state.name: state.problem or state.description for state in backend_states()}
    free = [each["free_bytes"] for each in devices]
    summary = f"{backend.name}: {backend.describe()}; {format_bytes(min(free))} free a rank; {', '.join(dtypes)}"
    if wrong := [each["device"] for each in devices if not each["multiplies"]]:
        remedy = "Take that device out of service, or hide it from stageloom, and run the vendor's diagnostics."
        return Result(Status.FAIL, f"{', '.join(wrong)} gave a wrong matrix product", remedy, facts)
    if not count and not os.environ.get("STAGELOOM_BACKEND") and torch.accelerator.is_available():
        remedy = f"torch sees a {torch.accelerator.current_accelerator()} device that no backend takes. "
        return Result(Status.WARN, summary, f"{remedy}Install its backend, if there is one: {choice.reason}.", facts)
    if ranks <= count and min(free) < _EVEN * max(free):
        remedy = f"{devices[free.index(min(free))]['device']} has less free memory than the rest. End the job that "
        return Result(Status.WARN, summary, f"{remedy}holds it, or leave the device out.", facts)
    return Result(Status.OK, summary, facts=facts)


def _on_own_device() -> dict[str, Any]:
    backend = get_backend()
    # Small whole numbers, whose products every precision gets exactly.
    left, right = torch.randint(-3, 4, (2, _SIDE, _SIDE), generator=torch.Generator().manual_seed(dist.get_rank()))
    product = backend.kernels({}).input_gradient(left.float().to(backend.device), right.float().to(backend.device))
    return {
        "device": str(backend.device),
        "multiplies": torch.equal(product.cpu(), (left @ right).float()),
        "free_bytes": backend.memory_capacity(),
        "dtypes": [name for name, dtype in _DTYPES.items() if dtype in backend.dtypes],
    }
