"""What the run in a folder was trained with, for a config that leaves it open and resumes that run."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stageloom.core import UsageError
from stageloom.profiler import read_plan
from stageloom.trainer._precision.config import DTYPES
from stageloom.trainer._run.folder import PREDICTION
from stageloom.trainer._train.configs.schema import Config


@dataclass(frozen=True)
class EarlierRun:
    """Empty if the folder has no checkpoint, since the run then starts afresh."""

    dtype: str | None = None
    #: The `parallel` section's sizes and sharding, if they were planned on this hardware for this batch.
    layout: dict[str, Any] | None = None
    #: The dtype that the layout was planned in.
    planned_in: str | None = None


def earlier_run(config: Config, hardware: str) -> EarlierRun:
    if (dtype := _saved_dtype(config)) is None:
        return EarlierRun()
    try:
        plan = read_plan(config.run.folder / PREDICTION)
    except UsageError:
        return EarlierRun(dtype)
    train, about, limit = config.train, plan.profile.about, config.pipeline.memory_bytes
    batch = train.global_batch, min(train.micro_batch, train.global_batch)
    is_alike = about.get("hardware") == hardware and (plan.global_batch, plan.layout.micro_batch) == batch
    if not is_alike or (limit and max(plan.peak_bytes) > limit):
        return EarlierRun(dtype)
    layout = {key: getattr(plan.layout, key) for key in ("pipeline", "data", "tensor", "shard")}
    return EarlierRun(dtype, layout, about.get("dtype"))


def _saved_dtype(config: Config) -> str | None:
    """The newest checkpoint's. One that is damaged is reported when the ranks resume."""
    from stageloom.trainer._checkpoint.manager import CheckpointManager
    from stageloom.trainer._checkpoint.manifest import Checkpoint, DamagedError

    checkpoints = CheckpointManager(config.run.folder)
    for step in checkpoints.steps():
        with suppress(DamagedError, UsageError):
            match Checkpoint.read(checkpoints.path(step)).about:
                case {"config": {"precision": {"dtype": str(dtype)}}} if dtype in DTYPES:
                    return dtype
    return None
