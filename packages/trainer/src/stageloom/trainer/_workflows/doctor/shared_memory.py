"""Room in shared memory, for the ranks' messages and for the copy of the last step."""

import shutil
import tempfile

from stageloom.schedules._internal import format_bytes
from stageloom.trainer._train.configs.recovery import RecoveryConfig
from stageloom.trainer._workflows.doctor.result import Request, Result, Status

_NEEDED_A_RANK = 16 * 2**20
_COMFORTABLE = 2**30
#: Two copies of float32 weights and of AdamW's two moments.
_BYTES_A_PARAMETER = 24
_REMEDY = (
    "Give the container more, with `docker run --shm-size=64g` or `--ipc=host`, or on Kubernetes an emptyDir of medium "
    "Memory at /dev/shm. On a host, remove what old jobs left there."
)


def check(request: Request) -> Result:
    folder, needed = RecoveryConfig().memory_folder, _NEEDED_A_RANK * (request.ranks or 1)
    total, _, free = shutil.disk_usage(folder)
    facts = {"folder": str(folder), "free_bytes": free, "total_bytes": total}
    summary = f"{format_bytes(free)} free in {folder}"
    if free < needed:
        return Result(Status.FAIL, f"{summary}, and the ranks need {format_bytes(needed)}", _REMEDY, facts)
    # A quota or a container's limit shows only when pages are written.
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(request.ranks or 1):
            file.write(bytes(_NEEDED_A_RANK))
    summary += f", which can keep the last step of about {free / _BYTES_A_PARAMETER / 1e6:,.0f}M trained parameters"
    if free < _COMFORTABLE:
        return Result(Status.WARN, summary, _REMEDY, facts)
    return Result(Status.OK, summary, facts=facts)
