"""A readout that carries its own multiplier."""

import math
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from stageloom.core import UsageError
from stageloom.core._collectives import for_collective

# Without the first, Megatron takes a shard for a copy of rank 0's, and leaves it out of the gradient norm.
_SHARD_MARKS = {"tensor_model_parallel": True, "model_parallel": True, "partition_dim": 0, "partition_stride": 1}


class MuReadout(nn.Module):
    """`weight @ (output_mult * x / width ratio) + bias`. `Scaling.apply` sets the ratio.

    Args:
        in_features: The width.
        out_features: The number of logits, over all ranks.
        bias: Whether to have one.
        shared: An embedding or its matrix, to use as the weight. With True, each call is given the matrix.
        output_mult: A constant to tune, which then transfers across widths.
        zero_init: Start the weight and the bias at zero. A shared matrix is never touched.
        group: Ranks that each hold an equal, consecutive part of the vocabulary, and are given the same input.
        gather_output: With a group, whether each rank gets all the logits or only its own.
    """

    __jit_ignored_attributes__ = ("_ranks",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        shared: nn.Module | nn.Parameter | bool = False,
        output_mult: float = 1.0,
        zero_init: bool = False,
        group: dist.ProcessGroup | None = None,
        gather_output: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        ranks = 1 if group is None else group.size()
        if out_features % ranks:
            raise UsageError(f"{out_features} logits cannot be split equally over {ranks} ranks; pad the vocabulary")
        self.in_features, self.out_features = in_features, out_features
        self.output_mult, self.zero_init, self.gather_output = float(output_mult), zero_init, gather_output
        self._width_multiplier, self._is_scaled = 1.0, False
        self._rows, self._owns_weight, self._warned = out_features // ranks, shared is False, False
        self._ranks = _Ranks(group) if ranks > 1 else None
        weight: Any = None if isinstance(shared, bool) else getattr(shared, "weight", shared)
        if weight is not None:
            if not isinstance(weight, nn.Parameter):
                raise UsageError(f"shared must be an embedding, its weight or True, not a {type(shared).__name__}")
            self._local(weight)
            device, dtype = device or weight.device, dtype or weight.dtype
        elif self._owns_weight:
            weight = nn.Parameter(torch.empty(self._rows, in_features, device=device, dtype=dtype))
        self.weight: nn.Parameter | None
        self.bias: nn.Parameter | None
        self.register_parameter("weight", weight)
        values = torch.empty(self._rows, device=device, dtype=dtype)
        self.register_parameter("bias", nn.Parameter(values) if bias else None)
        for shard in (self.weight if self._owns_weight else None, self.bias):
            if shard is not None and self._ranks:
                shard.__dict__.update(_SHARD_MARKS)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As nn.Linear's."""
        bound = 0.0 if self.zero_init else 1 / math.sqrt(self.in_features)
        for tensor in (self.weight if self._owns_weight else None, self.bias):
            if tensor is not None and self._ranks and not tensor.is_meta:
                # Ranks that were seeded alike would otherwise draw the same rows.
                parts = [torch.empty_like(tensor).uniform_(-bound, bound) for _ in range(self._ranks.group.size())]
                tensor.copy_(parts[self._ranks.group.rank()])
            elif tensor is not None:
                tensor.uniform_(-bound, bound)

    def _multiplier(self) -> float:
        if not self._is_scaled and not self._warned:
            warnings.warn("this MuReadout has had no Scaling applied, so it takes its width ratio as 1", stacklevel=2)
            self._warned = True
        return self.output_mult * self._width_multiplier

    def forward(self, hidden: Tensor, weight: Tensor | None = None) -> Tensor:
        if weight is None:
            weight = self.weight
        if weight is None:
            raise ValueError("this MuReadout has no weight of its own: call it with the embedding's matrix")
        scaled = hidden * self._multiplier()
        if not torch.jit.is_scripting():
            return self._logits(scaled, weight)
        return functional.linear(scaled, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, multiplier={self.output_mult * self._width_multiplier:g}"

    def __prepare_scriptable__(self) -> "MuReadout":
        if self._ranks:
            raise UsageError("a MuReadout that is split over ranks cannot be scripted")
        return self

    def _logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if self._ranks is None:
            return functional.linear(hidden, weight, self.bias)
        group = self._ranks.group
        hidden = _SumGradients.apply(hidden, group)  # type: ignore[no-untyped-call]
        logits = functional.linear(hidden, self._local(weight), self.bias)
        if not self.gather_output:
            return logits
        gathered: Tensor = _Gather.apply(logits, group)  # type: ignore[no-untyped-call]
        return gathered

    def _local(self, weight: Any) -> Tensor:
        local: Tensor = weight.to_local() if self._ranks and hasattr(weight, "to_local") else weight
        if local.shape != (self._rows, self.in_features):
            wanted = (self._rows, self.in_features)
            raise UsageError(f"the shared matrix has shape {tuple(local.shape)} on this rank, and must have {wanted}")
        return local


class _Ranks:
    """A process group cannot be copied, and a copy of the model needs the same one."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, _: object) -> "_Ranks":
        return self


class _SumGradients(torch.autograd.Function):
    """The identity, whose gradient is summed over a group."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = for_collective(gradient.clone(memory_format=torch.contiguous_format), ctx.group)
        dist.all_reduce(total, group=ctx.group)
        return total.to(gradient), None


class _Gather(torch.autograd.Function):
    """Every rank computes the same loss from the result, so each keeps its own part of the gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, own = group, for_collective(logits.contiguous(), group)
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group=group)
        return torch.cat(parts, -1).to(logits)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.chunk(ctx.group.size(), -1)[ctx.group.rank()].contiguous(), None
