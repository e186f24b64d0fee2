"""bitsandbytes' 8-bit AdamW, with the blocks of the unsplit tensor in every layout.

A moment is a byte for each value, split as the weight is, and a scale for each block of consecutive values. Every rank
has all the scales. Where all ranks hold whole blocks, each updates its own. Otherwise the rows travel to one rank.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stageloom.core import UsageError, get_backend
from stageloom.core._collectives import for_collective
from stageloom.trainer._distributed.shards import local, pieces
from stageloom.trainer._hub import import_bitsandbytes
from stageloom.trainer._optimizer.adamw import ShardAdamW
from stageloom.trainer._optimizer.exchange import Overlap, Round, from_all, plan_rounds
from stageloom.trainer._optimizer.state import BLOCK, state_of

#: The kernels count in 32 bits, and the CPU's makes copies in fp32.
_AT_ONCE = 1 << 22
_CODES, _SCALES = ("state1", "state2"), ("absmax1", "absmax2")


class AdamW8bit(ShardAdamW):
    """All of `ranks` build this together, and step together."""

    def __init__(self, groups: list[dict[str, Any]], ranks: dist.ProcessGroup | None, **options: Any) -> None:
        super().__init__(groups, **options)
        self._ranks, device = ranks, get_backend().device
        create_map = import_bitsandbytes().functional.create_dynamic_map
        self._maps = [create_map(signed=signed).to(device) for signed in (True, False)]
        self._check_kernel(device)
        parameters = [parameter for parameter, _ in self.others()]
        shards = {
            at: each for at, each in enumerate(parameters) if not all(p.is_replicate() for p in _placements(each))
        }
        blocks = {number: _own_blocks(each) for number, each in shards.items()}
        cut = set[int]().union(*from_all([number for number, own in blocks.items() if own is None], ranks))
        self._split = list(shards)
        self._blocks = {
            number: own.to(device) for number, own in blocks.items() if own is not None and number not in cut
        }
        self._rounds = plan_rounds({number: shards[number] for number in sorted(cut)}, ranks, _rows_between_blocks)

    def update_others(self) -> None:
        members = self.others()
        states = [state_of(self, parameter, group) for parameter, group in members]
        #: For each split tensor, the new scales of the blocks that this rank updates, and zeros for the others.
        scales = {number: torch.stack([states[number][name] for name in _SCALES]).zero_() for number in self._split}
        for number, ((parameter, group), state) in enumerate(zip(members, states, strict=True)):
            if parameter.grad is None:
                continue
            state["step"] += 1
            tensors = [local(each) for each in (parameter, parameter.grad, *(state[name] for name in _CODES))]
            if number not in scales:
                self._update(tensors, [state[name] for name in _SCALES], group, int(state["step"]))
            elif (blocks := self._blocks.get(number)) is not None:
                self._update(tensors, own := [state[name][blocks] for name in _SCALES], group, int(state["step"]))
                scales[number][:, blocks] = torch.stack(own)
        for each in self._rounds:
            self._update_whole_rows(each, members, scales)
        if scales:
            flat = for_collective(torch.cat(list(scales.values()), 1), self._ranks)
            dist.all_reduce(flat, dist.ReduceOp.MAX, self._ranks)
            for number, both in zip(scales, flat.split([each.shape[1] for each in scales.values()], 1), strict=True):
                for name, values in zip(_SCALES, both, strict=True) if members[number][0].grad is not None else ():
                    states[number][name].copy_(values)

    def _update_whole_rows(
        self, exchange: Round, members: Sequence[tuple[Tensor, Mapping[str, Any]]], scales: Mapping[int, Tensor]
    ) -> None:
        def view(field: str, overlap: Overlap) -> Tensor:
            parameter = members[overlap.part.tensor][0]
            gradient = parameter if parameter.grad is None else parameter.grad  # The other ranks still wait for one.
            return overlap.in_shard({**self.state[parameter], "weight": parameter, "grad": gradient}[field])

        dtypes = {"weight": torch.float32, "grad": torch.float32} | dict.fromkeys(_CODES, torch.uint8)
        views: dict[str, Callable[[Overlap], Tensor]] = {field: partial(view, field) for field in dtypes}
        wholes = {field: exchange.gather(views[field], dtype) for field, dtype in dtypes.items()}
        for part in exchange.parts:
            parameter, group = members[part.tensor]
            if parameter.grad is not None:
                state, rows, width = self.state[parameter], part.box[0], math.prod(part.shape[1:])
                blocks = slice(rows.start * width // BLOCK, -(-rows.stop * width // BLOCK))
                own = [state[name][blocks].clone() for name in _SCALES]
                self._update([each[part] for each in wholes.values()], own, group, int(state["step"]))
                scales[part.tensor][:, blocks] = torch.stack(own)
        for field in ("weight", *_CODES):
            for overlap, values in exchange.scatter(wholes[field], dtypes[field]):
                view(field, overlap).copy_(values)

    def _update(self, tensors: Sequence[Tensor], scales: Sequence[Tensor], group: Mapping[str, Any], step: int) -> None:
        """`tensors` are whole blocks of a weight, its gradient and its two moments."""
        dense = [each.contiguous() for each in tensors]
        for start in range(0, dense[0].numel(), _AT_ONCE):
            weight, gradient, first, second = (each.view(-1)[start : start + _AT_ONCE] for each in dense)
            own = [each[start // BLOCK : (start + _AT_ONCE) // BLOCK] for each in scales]
            settings = *group["betas"], 0.0, 0.0, group["eps"], step, group["lr"]
            import_bitsandbytes().functional.optimizer_update_8bit_blockwise(
                "adam", gradient, weight, first, second, *settings, *self._maps, *own, group["weight_decay"]
            )
        for tensor, copy in zip(tensors, dense, strict=True):
            if copy is not tensor:
                tensor.copy_(copy)

    def _check_kernel(self, device: torch.device) -> None:
        tensors = [
            torch.ones(BLOCK, dtype=dtype, device=device) for dtype in (torch.float32, torch.uint8) for _ in "12"
        ]
        try:
            self._update(tensors, list(torch.zeros(2, 1, device=device)), self.defaults, 1)
        except RuntimeError as error:
            raise UsageError(
                f"this bitsandbytes has no 8-bit AdamW for {device.type}: {str(error).splitlines()[0][:200]} "
                "Upgrade it, or use optimizer.name=adamw."
            ) from None


def _placements(tensor: Tensor) -> Any:
    return getattr(tensor, "placements", ())


def _rows_between_blocks(shape: Sequence[int]) -> int:
    return BLOCK // math.gcd(BLOCK, math.prod(shape[1:]))


def _own_blocks(tensor: Tensor) -> Tensor | None:
    """Which blocks this rank's memory consists of, in order. None if it has only a part of some."""
    found, shape = pieces(tensor), local(tensor).shape
    firsts = torch.arange(0, shape.numel(), BLOCK)
    if not found:
        return firsts
    lasts = (firsts + BLOCK).clamp(max=shape.numel()) - 1
    # The places of each block's two ends in the unsplit tensor. Places rise through a rank's memory.
    rest, places = torch.stack([firsts, lasts]), torch.zeros(2, len(firsts), dtype=torch.long)
    for dim in reversed(range(tensor.dim())):
        runs = sorted({(offsets[dim], offsets[dim] + values.shape[dim]) for offsets, values in found})
        places += torch.cat([torch.arange(*run) for run in runs])[rest % shape[dim]] * math.prod(
            tensor.shape[dim + 1 :]
        )
        rest = rest // shape[dim]
    ends = (places[0] + BLOCK).clamp(max=tensor.numel()) - 1
    is_whole = (places[0] % BLOCK == 0) & (places[1] == ends) & (places[1] - places[0] == lasts - firsts)
    return places[0] // BLOCK if is_whole.all() else None
