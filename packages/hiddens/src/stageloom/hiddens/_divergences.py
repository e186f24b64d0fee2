"""The losses that compare a posterior with a unit Gaussian: the VAE's and A-MIM's."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from stageloom.core import UsageError
from stageloom.hiddens._gaussian import LOG_2PI, log_density, squared_norm, unit_kl, unit_log_prob
from stageloom.hiddens._loss import ClearingLoss, ScheduleOption
from stageloom.hiddens._options import choice, flag, number, text
from stageloom.hiddens._tensors import Values, cleared, wide


class VAEHiddenLoss(ClearingLoss):
    """`vae`: KL(q(z|x) || N(0, I)) at each position, from the sample or in closed form.

    A KL below `min_kl_value` counts as that value and has no gradient. `min_kl_per="dimension"` is free bits.
    """

    def __init__(
        self,
        loss_weight: float = 1.0,
        min_kl_value: float | None = None,
        name: str = "vae",
        *,
        closed_form: bool = False,
        min_kl_per: str = "position",
        input_name: str = "z",
        weight_schedule: ScheduleOption = None,
    ) -> None:
        super().__init__(loss_weight, name, weight_schedule=weight_schedule)
        self.min_kl_value = None if min_kl_value is None else number("min_kl_value", min_kl_value, 0)
        self.closed_form = flag("closed_form", closed_form)
        self.min_kl_per = choice("min_kl_per", min_kl_per, ("position", "dimension"))
        self.input_name = text("input_name", input_name)
        if self.min_kl_per == "dimension" and not self.closed_form:
            raise UsageError("min_kl_per=dimension needs each dimension's KL, so set closed_form=true")

    def _input_names(self) -> list[str]:
        z = self.input_name
        return [f"{z}_mean", f"{z}_logvar"] if self.closed_form else [z, f"{z}_log_prob"]

    def _loss(self, inputs: Values, batch_data: Any = None) -> Values:
        is_exact = self.closed_form or _is_mean(inputs, self.input_name)
        log_q, log_p = (_expected if is_exact else _sampled)(inputs, self.input_name)
        loss = kl = log_q - log_p
        if self.min_kl_value is not None and self.min_kl_per == "position":
            loss = kl.clamp(min=self.min_kl_value)
        elif self.min_kl_value is not None:
            loss = unit_kl(*_moments(inputs, self.input_name)).clamp(min=self.min_kl_value).sum(-1).T
        return {"loss": loss, "kl_div": kl, "log_prob_p_z": log_p, "log_prob_q_z_given_x": log_q}


class AMIMHiddenLoss(ClearingLoss):
    """`a_mim`: -(log P(z) + log q(z|x)) / 2 with a unit Gaussian anchor (arXiv 2003.02645).

    It rewards a narrow posterior without end, so it is the transform's `min_logvar` that bounds it.
    """

    def __init__(
        self,
        loss_weight: float = 1.0,
        hidden_aggregation_method: str = "sum",
        name: str = "mim",
        *,
        input_name: str = "z",
        weight_schedule: ScheduleOption = None,
    ) -> None:
        super().__init__(loss_weight, name, weight_schedule=weight_schedule)
        self.hidden_aggregation_method = choice("hidden_aggregation_method", hidden_aggregation_method, ("sum", "mean"))
        self.input_name = text("input_name", input_name)

    def _input_names(self) -> list[str]:
        return [self.input_name, f"{self.input_name}_log_prob"]

    def _loss(self, inputs: Values, batch_data: Any = None) -> Values:
        log_q, log_p = (_expected if _is_mean(inputs, self.input_name) else _sampled)(inputs, self.input_name)
        if self.hidden_aggregation_method == "mean":
            size = inputs[self.input_name].shape[-1]
            log_q, log_p = log_q / size, log_p / size
        return {"loss": -0.5 * (log_p + log_q), "log_prob_P_z": log_p, "log_prob_q_z_given_x": log_q}


def _is_mean(inputs: Values, z: str) -> bool:
    """In evaluation z is no sample, and the densities at the mean would not estimate what training minimises."""
    return inputs[z] is inputs.get(f"{z}_mean") and f"{z}_logvar" in inputs


def _moments(inputs: Values, z: str) -> tuple[Tensor, Tensor]:
    return wide(cleared(inputs, f"{z}_mean")), wide(cleared(inputs, f"{z}_logvar"))


def _sampled(inputs: Values, z: str) -> tuple[Tensor, Tensor]:
    """log q and log p, as [batch, sequence]."""
    return wide(cleared(inputs, f"{z}_log_prob", 2)).T, unit_log_prob(wide(cleared(inputs, z))).T


def _expected(inputs: Values, z: str) -> tuple[Tensor, Tensor]:
    """Their expectations under q."""
    mean, logvar = _moments(inputs, z)
    size = mean.shape[-1]
    log_q = log_density(logvar.sum(-1), size, LOG_2PI + 1)
    return log_q.T, log_density(squared_norm(mean) + logvar.exp().sum(-1), size).T
