"""The process that outlives a host's ranks: it restarts them, and saves their last step when the run cannot go on."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from stageloom.core import UsageError
from stageloom.trainer._checkpoint.manager import CheckpointManager
from stageloom.trainer._distributed import torchrun
from stageloom.trainer._launch.agent import RestartPolicy
from stageloom.trainer._launch.failures import Cause, Failure
from stageloom.trainer._launch.ranks import supervise
from stageloom.trainer._launch.signals import StopRequest
from stageloom.trainer._launch.supervisor_group import SupervisorGroup, join_supervisors
from stageloom.trainer._log import log
from stageloom.trainer._run.folder import hold, renew_run_id
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.recovery.flush import flush_snapshots
from stageloom.trainer._train.recovery.memory import HostMemory
from stageloom.trainer._train.recovery.reaper import reaper
from stageloom.trainer._train.recovery.watchdog import explain_hang

T = TypeVar("T")


def run_supervised(train: Callable[[Job], T], job: Job, *, from_script: bool = False) -> T:
    config, folder = job.config, job.config.run.folder
    supervisors = join_supervisors()
    with ExitStack() as cleanup:

        def claim_folder() -> str:
            cleanup.enter_context(hold(folder))
            return renew_run_id(folder)

        run_id = supervisors.share(claim_folder)
        memory = HostMemory.of(config, run_id)
        cleanup.enter_context(memory.in_use())
        # torchrun may yet restart this process, and then its ranks need the memory.
        cleanup.enter_context(reaper(os.getppid() if torchrun.is_rank() else os.getpid(), memory, folder, run_id))
        stop = cleanup.enter_context(StopRequest())
        at_start = CheckpointManager(folder).newest()
        policy = RestartPolicy(
            supervisors,
            stop,
            config.recovery.max_restarts,
            explain=lambda rank: explain_hang(memory.stack_file(rank)),
            stop_file=memory.stop_file,
            replan=lambda failure: memory.failure_file.write_text(failure.to_json()),
        )
        try:
            return supervise(
                train, job, config.parallel.ranks, policy, timeout=config.pipeline.timeout, from_script=from_script
            )
        except BaseException as error:
            # Weights that have diverged must not take the place of a good checkpoint.
            diverged = Failure.of(error).cause == Cause.STOP
            checkpoints = CheckpointManager(folder, keep_all=diverged)
            if problem := _save_last_step(memory, checkpoints, supervisors):
                log.error(problem)
            elif advice := _advice(checkpoints, at_start, diverged):
                log.info(advice)
            raise


def _save_last_step(memory: HostMemory, checkpoints: CheckpointManager, supervisors: SupervisorGroup) -> str:
    """Returns what went wrong, so that the failure stays the run's error."""
    problem = ""
    try:
        flush_snapshots(memory, checkpoints, supervisors.meet)
    except UsageError as error:
        problem = (
            f"The last step could not be saved ({str(error).partition('. ')[0].rpartition(': ')[2]}). It stays in "
            f"{memory.folder} until the same command resumes from it. Remove that folder to free the memory."
        )
    if supervisors.meet(checkpoints.partial_bytes) and supervisors.leads:
        with suppress(UsageError):
            checkpoints.finish_partials()
    return problem


def _advice(checkpoints: CheckpointManager, at_start: int, diverged: bool) -> str:
    step, earlier = [*checkpoints.steps(), 0, 0][:2]
    saved = f"Step {step} is saved in {checkpoints.path(step)}."
    if diverged and step:
        back = f"go back to step {earlier}" if earlier else "start again"
        return f"{saved} If its weights have diverged, remove that folder to {back}."
    return f"{saved} Run the same command to go on." if step > at_start else ""
