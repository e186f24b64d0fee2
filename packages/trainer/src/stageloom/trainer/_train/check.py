"""`stageloom check`, on one rank."""

import math
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stageloom.core import get_backend
from stageloom.precision import Policy
from stageloom.trainer._distributed.shards import pieces, region, whole
from stageloom.trainer._log import log
from stageloom.trainer._model.transformer_spec import TransformerSpec
from stageloom.trainer._objectives.unsplit import unsplit_step
from stageloom.trainer._precision.build import build_policy
from stageloom.trainer._train.banner import describe_job, describe_plan
from stageloom.trainer._train.float64 import KeepFloat64
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.blocks import build_blocks
from stageloom.trainer._train.pipeline.build import build_pipeline
from stageloom.trainer._train.pipeline.planned import PlannedPipeline

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4}
_NUDGE = 1e-3
_SHOWN = 5


class TensorCopy(NamedTuple):
    """One rank's copy of a parameter or a buffer, on the host."""

    name: str
    rank: int
    initial: Tensor
    gradient: Tensor | None


class Difference(NamedTuple):
    """How far one tensor is from the unsplit model's."""

    #: The largest difference, over the largest magnitude in the unsplit model's tensor.
    error: float
    what: str


def check_rank(job: Job) -> bool:
    """Whether the pipeline and the unsplit model agree."""
    dtype = torch.float64 if torch.float64 in get_backend().dtypes else torch.float32
    policy = build_policy(job.config.precision)
    log.info(describe_job(job, build_blocks(job, policy)[0]))  # Refuses a pattern that training would refuse.
    with build_pipeline(_with_room_for(job, policy.dtype, dtype), *build_blocks(job, Policy(dtype))) as pipe:
        log.info(describe_plan(job, pipe))
        state = deepcopy(job.objective.state_dict())
        loss, held = _step(job, pipe.eval(), dtype)
        job.objective.load_state_dict(state)
    verdict = [dist.get_rank() == 0 and _report(_compare(job, loss, held, dtype), dtype)]
    dist.broadcast_object_list(verdict, src=0)
    return verdict[0]


def _unrounded(job: Job) -> AbstractContextManager[object]:
    is_transformers = isinstance(job.model, TransformerSpec) or job.config.objective.teacher
    return KeepFloat64() if is_transformers else nullcontext()


def _with_room_for(job: Job, trained: torch.dtype, dtype: torch.dtype) -> Job:
    """The memory limit is meant for the run's dtype. Widen it with the check's, so that the plan stays alike."""
    if not (limits := job.config.pipeline.memory_limits):
        return job
    sizes = (size * dtype.itemsize // trained.itemsize for size in (limits if isinstance(limits, tuple) else [limits]))
    return job.with_settings("pipeline", memory_limit=",".join(f"{size}B" for size in sizes))


@torch.no_grad()
def _nudge(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """At the initial weights DPO's margins are zero, as are half of LoRA's gradients, and that would hide a fault."""
    for name, parameter in parameters:
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
            for piece in pieces(parameter):
                piece.values.add_(region(noise, piece).to(piece.values), alpha=_NUDGE)


def _step(job: Job, pipe: PlannedPipeline, dtype: torch.dtype) -> tuple[float, list[TensorCopy]]:
    """The pipeline's loss, and on the first rank every rank's tensors."""
    batches, objective, rank = job.batches(get_backend().device, pipe.batching), job.objective, dist.get_rank()
    tensors = dict((*pipe.named_parameters(), *pipe.named_buffers()))
    initial = {name: whole(tensor).to("cpu", copy=True) for name, tensor in tensors.items()}
    with objective.running(replace(job.context(pipe, batches), policy=Policy(dtype))), _unrounded(job):
        _nudge(pipe.named_parameters())
        microbatches = objective.prepare(batches.at(1), "train")
        loss = pipe.step(
            microbatches, objective.loss, objective.counts if objective.counts(microbatches[0]) else None
        ).objective
    own = [
        TensorCopy(name, rank, initial[name], t.grad if t.grad is None else whole(t.grad).cpu())
        for name, t in tensors.items()
    ]
    # A copy that the stage's first rank has too, to the bit, would only fill the memory.
    checksums = {copy.name: _checksum(copy.gradient) for copy in own}
    first = rank - rank % (job.config.parallel.ranks // job.config.parallel.pipeline)
    firsts = pipe.gather(checksums)[first]
    own = [copy for copy in own if rank == first or checksums[copy.name] != firsts[copy.name]]
    ranks: list[list[TensorCopy]] = [[] for _ in range(dist.get_world_size())]
    dist.gather_object(own, ranks if rank == 0 else None, dst=0)
    return loss, [copy for copies in ranks for copy in copies]


def _checksum(gradient: Tensor | None) -> int | None:
    return None if gradient is None else zlib.crc32(gradient.to_dense().reshape(-1).view(torch.uint8).numpy().data)


def _compare(job: Job, loss: float, held: list[TensorCopy], dtype: torch.dtype) -> list[Difference]:
    # On the host, which has more room for a whole model than one device does.
    model, blocks = build_blocks(replace(job, model=replace(job.model, is_reference=True)), Policy(dtype))
    values = {copy.name: copy.initial for copy in held}
    needed = set(nn.ModuleList(blocks).parameters())
    parameters = model.module.named_parameters()
    if lost := [name for name, p in parameters if name not in values and (p.requires_grad or p in needed)]:
        return [Difference(0, "the loss"), *(Difference(math.inf, f"{name} on no rank") for name in lost)]
    _fill(model.module.eval(), values)
    with _unrounded(job):  # DPO scores its reference as the step is made.
        step = unsplit_step(job.objective, model, blocks, job.batches(torch.device("cpu")).at(1))
        _nudge(model.module.named_parameters())
        expected = step()
    gradients = {name: p.grad for name, p in model.module.named_parameters() if p.requires_grad}
    # A gradient that cancels out, as a reward model's last bias does, is all rounding and has no size of its own.
    largest = max((float(each.abs().max()) for each in gradients.values() if each is not None), default=0)
    floor = largest * 10 * torch.finfo(dtype).eps / _TOLERANCES[dtype]
    return [
        Difference(_error(torch.tensor(loss, dtype=dtype), torch.tensor(expected, dtype=dtype), 0), "the loss"),
        *(
            Difference(_error(copy.gradient, gradients.get(copy.name), floor), f"{copy.name} on rank {copy.rank}")
            for copy in held
            if copy.name in gradients or copy.gradient is not None
        ),
    ]


def _fill(model: nn.Module, values: dict[str, Tensor]) -> None:
    """Replace each tensor under all of its names, so that ties survive."""
    real: dict[Tensor, Tensor] = {b: values[name] for name, b in model.named_buffers() if name in values}
    real |= {p: nn.Parameter(values[name], p.requires_grad) for name, p in model.named_parameters() if name in values}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, real.get(tensor, tensor))


def _error(found: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if found is None or expected is None:
        # A weight that only padding reaches has a gradient of zeros in one and none in the other.
        return math.inf if any(each is not None and each.any() for each in (found, expected)) else 0
    error = float((found - expected).abs().max()) / (max(float(expected.abs().max()), floor) or 1)
    return math.inf if math.isnan(error) else error


def _report(differences: list[Difference], dtype: torch.dtype) -> bool:
    tolerance, name = _TOLERANCES[dtype], str(dtype).removeprefix("torch.")
    wrong = sum(difference.error > tolerance for difference in differences)
    log.info(f"\nThe worst relative differences from the unsplit model, in {name}:")
    for error, what in sorted(differences, reverse=True)[:_SHOWN]:
        log.info(f"  {error:<9.1e} {what}")
    compared = f"the loss and {len(differences) - 1} gradients"
    if wrong:
        log.info(f"\nFAILED: of {compared}, {wrong} differ by more than {tolerance:.0e}.")
    else:
        log.info(f"\nOK: {compared} match to within {tolerance:.0e}.")
    return not wrong
