"""A run's blocks, profiled on its own data and with its own optimizer."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from torch import nn

from stageloom.core import UsageError, get_backend
from stageloom.precision import MasterWeights
from stageloom.profiler import Profile, Repeats, profile_blocks
from stageloom.trainer._data.microbatch import Microbatch
from stageloom.trainer._model.build import Model
from stageloom.trainer._model.tensor_plan import tensor_plan
from stageloom.trainer._objectives.build import build_objective
from stageloom.trainer._objectives.tokens import SharedHeadBlock
from stageloom.trainer._optimizer.adamw import build_adamw, decay_groups
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.layout_checks import tensor_sizes

#: For the start of a run.
BRIEFLY = Repeats(tolerance=0.02, seconds=0.2)


def profile_model(
    jobs: Sequence[Job],
    model: Model,
    blocks: Sequence[nn.Module],
    micro_batches: Iterable[int],
    repeats: Repeats,
    *,
    tensor: Iterable[int] | None = None,
    sample: Microbatch | None = None,
    path: Path | None = None,
    name: str = "",
    size: str = "",
    progress: Callable[[str], object] | None = None,
) -> Profile:
    """`jobs` differ only in their sequence length. `sample` takes the place of the largest microbatch.

    A run measures its links once, so with a `sample` they are left out.
    """
    job, backend = jobs[0], get_backend()
    config, splits = job.config, {each.config.data.length: each.data.train for each in jobs}
    ways = list(tensor or [config.parallel.tensor])
    return profile_blocks(
        blocks,
        lambda rows, length: sample or splits[length].largest(rows, backend.device),
        build_objective(job).loss,
        micro_batches=micro_batches,
        sequence_lengths=splits,
        repeats=repeats,
        optimizer=lambda parameters: MasterWeights(
            build_adamw(decay_groups(parameters, config.optimizer), config.optimizer, backend)
        ),
        path=path,
        labels=["embedding", *map(_label, blocks[1:-1]), "head"],
        name=name or config.model.name or config.model.function or job.model.settings["model_type"],
        size=size,
        about={"dtype": config.precision.dtype, "objective": config.objective.kind},
        tensor_sizes=tensor_sizes(config, job.model),
        tensor=ways,
        tensor_plan=tensor_plan(model.module, config.parallel) if max(ways) > 1 else None,
        tokens=lambda microbatch: sum(map(sum, microbatch["lengths"])),
        progress=progress,
        model=model.module,
        initialize=model.initialize_randomly,
        kernels=_kernels(job),
        measure_links=sample is None,
    )


def _label(block: nn.Module) -> str:
    if isinstance(block, SharedHeadBlock):
        return "multi-token layer"
    return "expert layer" if any(path.endswith("experts") for path, _ in block.named_modules()) else "layer"


def _kernels(job: Job) -> dict[str, str] | None:
    """Those that the config pins, or else those that its plan was measured with on this hardware."""
    plan, backend = job.plan, get_backend()
    if plan.backend not in (None, backend.name):
        raise UsageError(
            f"{job.config.pipeline.kernels} holds kernels for the {plan.backend} backend, and this run is on "
            f"{backend.name}. Use pipeline.kernels=auto."
        )
    if plan.kernels is None and plan.saved and plan.saved.profile.about.get("hardware") == backend.describe():
        return plan.saved.profile.kernels
    return plan.kernels
