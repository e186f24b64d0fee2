"""A diagonal Gaussian posterior."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import threshold

from stageloom.core import UsageError
from stageloom.hiddens._options import number, text, whole
from stageloom.hiddens._tensors import (
    MASK,
    Values,
    cleared,
    example_means,
    harmless,
    in_memory_order,
    mask_of,
    project,
    wide,
)
from stageloom.hiddens._transform import BaseHiddenTransform, Diagnostics, require

LOG_2PI = math.log(2 * math.pi)
# Burda et al., "Importance weighted autoencoders": a unit is active if its mean varies this much over the data.
_ACTIVE_VARIANCE = 0.01
_WORTH_FUSING = 1 << 14


class GaussianHiddenTransform(BaseHiddenTransform):
    """`cond_gaussian`. Gives z, z_mean, z_logvar and z_log_prob, in at least fp32. In evaluation z is the mean.

    Any of them that the inputs already hold is used as it is. `output_name` takes the place of z in all four.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int | None = None,
        min_logvar: float | None = -6,
        init_method_std: float = 0.02,
        name: str = "cond_gaussian",
        model_parallel_cfg: Any = None,
        *,
        latent_size: int | None = None,
        max_logvar: float | None = None,
        input_name: str = "hiddens",
        output_name: str = "z",
    ) -> None:
        super().__init__(name, model_parallel_cfg)
        self.hidden_size = whole("hidden_size", hidden_size)
        self.latent_size = _latent_size(self.hidden_size, ffn_hidden_size, latent_size)
        self.ffn_hidden_size = 2 * self.latent_size
        self.min_logvar = None if min_logvar is None else number("min_logvar", min_logvar)
        lowest = -math.inf if self.min_logvar is None else self.min_logvar
        self.max_logvar = None if max_logvar is None else number("max_logvar", max_logvar, lowest)
        self.init_method_std = number("init_method_std", init_method_std, 0)
        self.input_name, self.output_name = text("input_name", input_name), text("output_name", output_name)
        self.hiddens_to_mean_logvar = nn.Linear(self.hidden_size, self.ffn_hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.hiddens_to_mean_logvar.weight, std=self.init_method_std)
        nn.init.zeros_(self.hiddens_to_mean_logvar.bias)

    @property
    def input_names(self) -> list[str]:
        return [self.input_name, MASK]

    @property
    def output_names(self) -> list[str]:
        z = self.output_name
        return [f"{z}_mean", f"{z}_logvar", z, f"{z}_log_prob"]

    def diagnostics(self, outputs: Mapping[str, Any]) -> Diagnostics:
        mask, (mean, logvar) = mask_of(outputs), (outputs[name] for name in self.output_names[:2])
        examples, keep = mask.any(1).sum(), mask.T[..., None]
        # Across examples at each position, since an offset that a position always has carries no information.
        present = keep.sum(1, keepdim=True)
        centre = torch.where(keep, mean, 0).sum(1, keepdim=True) / present.clamp(min=1)
        freedom = (present - 1).clamp(min=0).sum()
        active = (torch.where(keep, mean - centre, 0).square().sum((0, 1)) > _ACTIVE_VARIANCE * freedom).sum()
        comparable = examples * (freedom > 0)
        return {
            "kl": (example_means(unit_kl(mean, logvar).sum(-1).T, mask).sum(), examples),
            "active_units": (active * comparable, comparable),
        }

    def sample_prior(self, positions: int, examples: int, generator: torch.Generator | None = None) -> Values:
        z = torch.randn(examples, positions, self.latent_size, generator=generator).transpose(0, 1)
        values = torch.zeros_like(z), torch.zeros_like(z), z, unit_log_prob(z)
        return dict(zip(self.output_names, values, strict=True))

    def _prepared(self, inputs: Mapping[str, Any]) -> Values:
        is_given = all(name in inputs for name in self.output_names[:2])
        require(self, [MASK] if is_given else self.input_names, inputs)
        return dict(inputs)

    def _transform(self, inputs: Values, batch_data: Any = None) -> Values:
        names = mean_name, logvar_name, z_name, log_prob_name = self.output_names
        if mean_name in inputs and logvar_name in inputs:
            mean, logvar = wide(cleared(inputs, mean_name)), wide(cleared(inputs, logvar_name))
        else:
            mean, logvar = project(self.hiddens_to_mean_logvar, inputs, self.input_name, self.hidden_size).chunk(2, -1)
        if self.max_logvar is not None:
            logvar = logvar.clamp(max=self.max_logvar)
        if self.min_logvar is not None:
            # As `clamp`, with a gradient at the floor itself, and in a third of its backward's time.
            logvar = threshold(logvar, _just_below(self.min_logvar, logvar.dtype), self.min_logvar)
        if z_name not in inputs:
            z, log_prob = self._draw(mean, logvar)
        elif inputs.get(log_prob_name) is None:
            z = wide(cleared(inputs, z_name))
            log_prob = -0.5 * (LOG_2PI + logvar + (z - mean).square() * (-logvar).exp()).sum(-1)
        else:
            z, log_prob = wide(cleared(inputs, z_name)), wide(cleared(inputs, log_prob_name, 2))
        return dict(zip(names, map(harmless, (mean, logvar, z, log_prob)), strict=True))

    def _draw(self, mean: Tensor, logvar: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return mean, log_density(logvar.sum(-1), logvar.shape[-1])
        drawn: tuple[Tensor, Tensor] = _Draw.apply(mean, logvar)  # type: ignore[no-untyped-call]
        return drawn


class _Draw(torch.autograd.Function):
    """A reparameterised sample and its log-density, with one pass in the backward where autograd's makes four."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, logvar: Tensor) -> tuple[Tensor, Tensor]:
        noise = in_memory_order(torch.randn_like, mean)
        offset = (0.5 * logvar).exp_().mul_(noise)
        ctx.save_for_backward(offset, logvar)
        # (z - mean) / std is the noise itself, and subtracting would lose it when the variance is small.
        return mean + offset, log_density(torch.addcmul(logvar, noise, noise).sum(-1), logvar.shape[-1])

    @staticmethod
    def backward(ctx: Any, for_z: Tensor, for_log_prob: Tensor) -> tuple[Tensor, Tensor]:
        offset, logvar = ctx.saved_tensors
        if torch.is_grad_enabled():  # For a second derivative: a factor of one, through which the offset varies.
            offset = offset * (0.5 * (logvar - logvar.detach())).exp()
        return for_z, torch.addcmul(-0.5 * for_log_prob.unsqueeze(-1), for_z, offset, value=0.5)


def log_density(summed: Tensor, size: int, constant: float = LOG_2PI) -> Tensor:
    """-(summed + size * constant) / 2, in one operation."""
    return torch.rsub(summed, -0.5 * size * constant, alpha=0.5)


def unit_kl(mean: Tensor, logvar: Tensor) -> Tensor:
    """Each dimension's KL divergence from a unit Gaussian."""
    return 0.5 * (mean.square() + logvar.exp() - 1 - logvar)


def unit_log_prob(z: Tensor) -> Tensor:
    return log_density(squared_norm(z), z.shape[-1])


def squared_norm(tensor: Tensor) -> Tensor:
    if tensor.requires_grad and tensor.numel() >= _WORTH_FUSING:
        fused: Tensor = _SquaredNorm.apply(tensor)  # type: ignore[no-untyped-call]
        return fused
    return (tensor * tensor).sum(-1)


class _SquaredNorm(torch.autograd.Function):
    """One pass each way, where autograd's makes five."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        norm: Tensor = torch.linalg.vector_norm(tensor, dim=-1)
        return norm * norm

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        tensor: Tensor = ctx.saved_tensors[0]
        return tensor * (gradient + gradient).unsqueeze(-1)


def _just_below(value: float, dtype: torch.dtype) -> float:
    """A number that `dtype` tells from `value`, with at most one other between them."""
    return value - max(abs(value), 1e-30) * torch.finfo(dtype).eps


def _latent_size(hidden_size: int, ffn_hidden_size: int | None, latent_size: int | None) -> int:
    size = None if latent_size is None else whole("latent_size", latent_size)
    if ffn_hidden_size is None:
        return size or hidden_size
    half, odd = divmod(whole("ffn_hidden_size", ffn_hidden_size, 2), 2)
    if odd or size not in (None, half):
        raise UsageError(
            f"ffn_hidden_size={ffn_hidden_size} must be twice the latent's size, for a mean and a log-variance. "
            "Leave it out, and set latent_size."
        )
    return half
