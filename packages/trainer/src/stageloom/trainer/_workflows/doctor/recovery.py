"""A run whose last rank is killed, and which has to go on from host memory to the same result."""

import os
import signal
from dataclasses import replace

import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook

from stageloom.trainer._run.folder import METRICS
from stageloom.trainer._text import counted
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.loop import train_rank
from stageloom.trainer._workflows.doctor.result import Request, Result, Status
from stageloom.trainer._workflows.doctor.training import train_and_compare

#: An update waits for the copy of the step before, so by then every rank has kept step 1.
_KILL_AFTER = 2
_BEFORE = "logged-before-the-kill"


def check(request: Request) -> Result:
    result = train_and_compare(request, _train_and_die_once, {"max_restarts": 1, "snapshot_every": 1})
    if result.status is Status.FAIL:
        return replace(result, summary=f"after a kill, {result.summary}")
    before, after = ((request.folder / name).read_text().splitlines() for name in (_BEFORE, f"run/{METRICS}"))
    # A line has its step's seconds, so a step that was run again has another.
    kept = sum(first == second for first, second in zip(before, after, strict=False))
    if not kept:
        return Result(Status.FAIL, "after a kill, the run started again from its first step", facts=result.facts)
    summary = f"a rank was killed after step {len(before)}; the run kept {counted(kept, 'step')}, and ended right"
    return Result(Status.OK, summary, facts={**result.facts, "killed_after": len(before), "steps_kept": kept})


def _train_and_die_once(job: Job) -> None:
    """In a forward of the next step. A timer could miss a run this short, and leave the disk to restore it."""
    metrics, copy = job.config.run.folder / METRICS, job.config.run.folder.with_name(_BEFORE)

    def die_when_due(*_: object) -> None:
        if metrics.exists() and (logged := metrics.read_text()).count("\n") >= _KILL_AFTER:
            copy.write_text(logged)
            os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == dist.get_world_size() - 1 and not copy.exists():
        register_module_forward_pre_hook(die_when_due)
    train_rank(job)
