"""A codebook that follows the moving averages of what each code was chosen for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from stageloom.core import Step, current_step
from stageloom.core._collectives import for_collective
from stageloom.hiddens._tensors import wide, without_autocast

# The weight of a code's old value, which keeps it in place until it is first chosen.
_INERTIA = 1e-5


@dataclass
class _Cells:
    """What the vectors nearest to each code come to. Any division of a step into parts gives the same."""

    #: [codes, width + 2]: their sum, their number and their summed squared error.
    totals: Tensor
    worst_error: Tensor
    worst_vector: Tensor

    def add(self, other: _Cells) -> _Cells:
        is_worse = (other.worst_error > self.worst_error)[:, None]
        return _Cells(
            self.totals + other.totals,
            torch.maximum(self.worst_error, other.worst_error),
            torch.where(is_worse, other.worst_vector, self.worst_vector),
        )

    def over(self, group: dist.ProcessGroup) -> _Cells:
        worst = for_collective(self.worst_error.clone(), group)
        dist.all_reduce(worst, dist.ReduceOp.MAX, group)
        worst = worst.to(self.worst_error)
        holds = (self.worst_error == worst)[:, None].to(worst.dtype)
        joined = for_collective(torch.cat([self.totals, self.worst_vector * holds, holds], 1), group)
        dist.all_reduce(joined, group=group)
        totals, vectors, holders = joined.to(worst.device).split(
            [self.totals.shape[1], self.worst_vector.shape[1], 1], 1
        )
        return _Cells(totals, worst, vectors / holders)


class Codebook(nn.Module):
    """It changes only when a step ends, so every microbatch, recomputation and replica sees the same codes."""

    codes: Tensor
    counts: Tensor
    sums: Tensor
    #: The share of the codes that the last step chose.
    use: Tensor

    def __init__(self, size: int, width: int, decay: float, dead_code_threshold: float) -> None:
        super().__init__()
        self.decay, self.dead_code_threshold = decay, dead_code_threshold
        for name, shape in (("codes", (size, width)), ("counts", (size,)), ("sums", (size, width)), ("use", ())):
            self.register_buffer(name, torch.empty(shape))
        # Not in buffers, which DistributedDataParallel overwrites with the first rank's before each forward.
        self._gathered: dict[object, _Cells] = {}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._agreed = False
        nn.init.normal_(self.codes, std=self.codes.shape[1] ** -0.5)
        for buffer in (self.counts, self.sums, self.use):
            buffer.zero_()

    @torch.no_grad()
    def nearest(self, vectors: Tensor, keep: Tensor) -> Tensor:
        """The index of each row's code. In training, the rows that `keep` marks count towards the next update."""
        codes = self.codes.to(vectors.dtype)
        with without_autocast(vectors):
            indices = torch.addmm(codes.square().sum(1), vectors, codes.T, alpha=-2).argmin(1)
            step = current_step()
            # A forward inside a backward is torch's checkpoint repeating one.
            if self.training and len(vectors) and not (step and step.replaying) and not ModuleTracker().is_bw:
                gathered = step.gathered if step else self._gathered
                cells = _measure(vectors, codes, indices, keep)
                gathered[self] = gathered[self].add(cells) if self in gathered else cells
        return indices

    @torch.no_grad()
    def finish_step(self, step: Step) -> None:
        cells = step.gathered.pop(self, None) or self._gathered.pop(self, None)
        if cells is None:  # Other replicas may have something, and they wait for this one.
            size, width = self.codes.shape
            cells = _Cells(*(self.codes.new_zeros(shape) for shape in ((size, width + 2), (size,), (size, width))))
        cells = _Cells(*(tensor.to(self.codes.dtype) for tensor in vars(cells).values()))
        if step.replicas is not None and not self._agreed:
            self._agree(step.replicas)
        self._update(cells if step.replicas is None else cells.over(step.replicas))

    def _agree(self, group: dist.ProcessGroup) -> None:
        """Replicas may have been seeded apart, and Megatron's wrapper and FSDP broadcast no buffers."""
        for buffer in self.buffers():
            first = for_collective(buffer.clone(), group)
            dist.broadcast(first, group=group, group_src=0)
            buffer.copy_(first)
        self._agreed = True

    def _update(self, cells: _Cells) -> None:
        chosen = cells.totals[:, -2]
        # A step that overflowed fp16 is skipped here as it is by the optimizer.
        if not (cells.totals.sum().isfinite() and chosen.any()):
            return
        self.counts.lerp_(chosen, 1 - self.decay)
        self.sums.lerp_(cells.totals[:, :-2], 1 - self.decay)
        self.codes.mul_(_INERTIA).add_(self.sums).div_(self.counts[:, None] + _INERTIA)
        self.use.copy_(chosen.count_nonzero() / len(chosen))
        self._restart(cells)

    def _restart(self, cells: _Cells) -> None:
        """Each dead code splits one of the cells with the most error, by moving to its farthest vector."""
        usual = self.counts.mean()
        (dead,) = torch.where(self.counts < self.dead_code_threshold * usual)
        if not len(dead):
            return
        errors = cells.totals[:, -1] * (cells.totals[:, -2] > 1)
        donors = errors.argsort(descending=True, stable=True)[: min(len(dead), int(errors.count_nonzero()))]
        dead, fresh = dead[: len(donors)], cells.worst_vector[donors]
        self.codes[dead], self.counts[dead], self.sums[dead] = fresh, usual, fresh * usual

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.bfloat16()` leaves the buffers in fp32, since a moving average stalls in 16 bits."""

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if wide(converted) is converted else tensor.to(converted.device)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def extra_repr(self) -> str:
        return f"{len(self.codes)}, {self.codes.shape[1]}, decay={self.decay:g}"


def _measure(vectors: Tensor, codes: Tensor, indices: Tensor, keep: Tensor) -> _Cells:
    errors = (vectors - codes.index_select(0, indices)).square_().sum(1, keepdim=True)
    # Padding goes to a cell of its own, which is dropped.
    cells, size = indices.where(keep, len(codes)), len(codes) + 1
    values = torch.cat([vectors, torch.ones_like(errors), errors], 1)
    totals = values.new_zeros(size, values.shape[1])
    # Each of the two sums in a fixed order only there.
    totals = totals.index_add_(0, cells, values) if totals.is_cpu else totals.index_put_((cells,), values, True)
    worst = errors.new_zeros(size).scatter_reduce_(0, cells, errors[:, 0], "amax")
    candidates = torch.arange(len(cells), device=cells.device) * (errors[:, 0] == worst[cells])
    rows = cells.new_zeros(size).scatter_reduce_(0, cells, candidates, "amax")
    return _Cells(totals[:-1], worst[:-1], vectors.index_select(0, rows[:-1]))
