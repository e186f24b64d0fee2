"""A run's blocks, profiled on its own data and with its own optimizer."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stageloom.core import UsageError, get_backend
from stageloom.profiler import Layout, Profile, Repeats, profile_blocks
from stageloom.trainer._model.expert_load import expert_modules
from stageloom.trainer._model.model import Model
from stageloom.trainer._model.teacher import WithTeacher
from stageloom.trainer._optimizer.build import build_optimizer
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._optimizer.muon import as_dear_as_whole
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.layout_checks import tensor_sizes
from stageloom.trainer._train.pipeline.profile_cache import cached_profile, runs_user_code

#: For the start of a run.
BRIEFLY = Repeats(tolerance=0.02, seconds=0.2)


def profile_model(
    jobs: Sequence[Job],
    model: Model,
    blocks: Sequence[nn.Module],
    micro_batches: Iterable[int],
    repeats: Repeats,
    *,
    layouts: Sequence[Layout] = (),
    sample: Any = None,
    links: bool = True,
    cached: bool = False,
    path: Path | None = None,
    name: str = "",
    size: str = "",
    progress: Callable[[str], object] | None = None,
) -> Profile:
    """`jobs` differ only in their sequence length. `sample` takes the place of the largest microbatch.

    What is measured `BRIEFLY` is always cached.
    """
    job, backend = jobs[0], get_backend()
    config, splits = job.config, {each.config.data.length: each.data.train for each in jobs}
    parallel, layouts = config.parallel, layouts or [config.parallel.layout()]
    scattered = {bool(each.sequence_parallel) for each in layouts if each.tensor > 1}
    sizes, kernels = list(micro_batches), _kernels(job)
    name = name or config.model.name or config.model.function or job.model.settings["model_type"]

    def microbatch(rows: int, length: int) -> Any:
        return splits[length].largest(rows, backend.device) if sample is None else sample

    def measure() -> Profile:
        objective, state = job.objective, deepcopy(job.objective.state_dict())
        whole = WithTeacher(model)
        profile = profile_blocks(
            blocks,
            microbatch,
            objective.loss,
            micro_batches=sizes,
            sequence_lengths=splits,
            repeats=repeats,
            optimizer=partial(_optimizer, config.optimizer),
            path=path,
            labels=["embedding", *map(_label, blocks[1:-1]), "head"],
            name=name,
            size=size,
            about={"dtype": config.precision.dtype, "objective": config.objective.kind}
            | ({} if config.optimizer.name == "adamw" else {"optimizer": config.optimizer.name}),
            tensor_sizes=tensor_sizes(config.parallel, job.model),
            layouts=layouts,
            tensor_plan=whole.tensor_plan(parallel.tensor_plan) if False in scattered else None,
            sequence_plan=whole.tensor_plan(parallel.tensor_plan, sequence=True) if True in scattered else None,
            experts=expert_modules(whole.module, blocks, is_custom=job.model.is_custom),
            tokens=job.data.train.tokens,
            progress=progress,
            model=whole.module,
            initialize=whole.initializer(model.initialize_randomly, randomly=True),
            kernels=kernels,
            measure_links=links,
        )
        objective.load_state_dict(state)  # How often its loss was called depends on the clock.
        return profile

    if not (cached or repeats == BRIEFLY) or path or not dist.is_initialized() or runs_user_code(job):
        return measure()
    samples = [(rows, length, microbatch(rows, length)) for rows in sizes for length in splits]
    return cached_profile(job, blocks, [samples, links, layouts, kernels, repeats, name, size], measure)


def _optimizer(config: OptimizerConfig, parameters: Sequence[Tensor]) -> Optimizer:
    """AdamW stands in where the user's refuses a few made-up parameters, as Muon does a vector."""
    try:
        return build_optimizer(config, parameters, lambda groups: list(map(as_dear_as_whole, groups)))
    except UsageError:
        return build_optimizer(OptimizerConfig(), parameters)


def _label(block: nn.Module) -> str:
    has_experts = any(path.endswith("experts") for path, _ in block.named_modules())
    return getattr(block, "profile_label", "expert layer" if has_experts else "layer")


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
