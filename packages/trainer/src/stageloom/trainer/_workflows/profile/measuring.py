"""`stageloom profile`, on one rank."""

import time
from collections.abc import Sequence

from stageloom.profiler import Profile
from stageloom.trainer._log import log
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.measure import profile_model
from stageloom.trainer._workflows.profile.request import JSON, ProfileRequest


def profile_rank(work: tuple[Sequence[Job], ProfileRequest]) -> Profile:
    """The jobs rise in sequence length."""
    jobs, sweep = work
    start, tensor = time.monotonic(), jobs[0].config.parallel.tensor

    def say(text: str) -> None:
        log.info(f"{time.monotonic() - start:6.1f} s  {text}")

    model, blocks = build_blocks(jobs[-1])
    say(", ".join([*map(str.strip, model.describe().splitlines()), f"in {jobs[-1].config.precision.dtype}"]))
    return profile_model(
        jobs,
        model,
        blocks,
        sweep.micro_batches,
        sweep.repeats,
        tensor=[ways for ways in range(1, tensor + 1) if not tensor % ways],
        path=sweep.folder / JSON,
        name=sweep.name,
        size=sweep.size,
        progress=say,
    )
