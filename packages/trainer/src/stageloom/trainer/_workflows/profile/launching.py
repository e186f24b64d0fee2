"""How `stageloom profile` starts its ranks."""

from pathlib import Path

from stageloom.core import get_backend
from stageloom.profiler import Profile
from stageloom.trainer._distributed.torchrun import is_rank
from stageloom.trainer._log import log
from stageloom.trainer._train.configs.load import load_config
from stageloom.trainer._train.trainer import prepare_job
from stageloom.trainer._workflows.profile.request import JSON, ProfileRequest

#: A profile is of the blocks, however the config would schedule them. Any batch then has a microbatch for each replica.
_ANY_LAYOUT = ["pipeline.schedule=auto", "pipeline.plan=null", "train.global_batch=4096", "train.micro_batch=1"]


def measure(config: Path, overrides: list[str], sweep: ProfileRequest, lengths: list[int] | None) -> Profile:
    each_length = [[f"data.sequence_length={length}"] for length in sorted(set(lengths))] if lengths else [[]]
    overrides = [*overrides, *_ANY_LAYOUT]
    if not is_rank():
        # Where the layout is left open, two devices are enough to measure the link.
        asked = load_config(config, overrides).parallel
        linked = "pipeline" in asked.auto and asked.tensor == 1 and get_backend().device_count() > 1
        overrides += ["parallel.data=1", *["parallel.pipeline=2"] * linked]
    jobs = [prepare_job(load_config(config, [*overrides, *length]), weights=False) for length in each_length]
    if (sweep.folder / JSON).exists():
        log.info(f"Resuming {sweep.folder / JSON}: the sizes that it has are not measured again.")

    from stageloom.trainer._launch.ranks import launch
    from stageloom.trainer._workflows.profile.measuring import profile_rank

    return launch(profile_rank, (jobs, sweep), ranks=jobs[0].config.parallel.ranks)
