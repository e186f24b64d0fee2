"""DPO, SimPO and reward losses. Each tensor has one entry a row: the chosen rows, then their rejected rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from stageloom.core import UsageError
from stageloom.trainer._config.checks import check_range
from stageloom.trainer._objectives.config import DPO_BETA, SIMPO_BETA, SIMPO_GAMMA, check_margin_options


class PairLoss(NamedTuple):
    """One entry a pair, in at least fp32. The batch's loss is `losses.mean()`. The rewards have no gradient."""

    losses: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


def dpo_loss(
    log_probs: Tensor,
    reference: Tensor,
    lengths: Tensor,
    *,
    beta: float = DPO_BETA,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    sft_weight: float = 0.0,
) -> PairLoss:
    """Direct preference optimisation, from each answer's summed log-probability and its number of tokens."""
    check_margin_options(beta, loss_type, label_smoothing, sft_weight)
    log_probs, reference, lengths = _rows(log_probs=log_probs, reference=reference, lengths=lengths)
    ratios = log_probs - reference.detach()
    margins = _margins(ratios / lengths.clamp(min=1) if loss_type == "ipo" else ratios)
    losses = _margin_losses(margins, beta, loss_type, label_smoothing)
    return PairLoss(_with_sft(losses, log_probs, lengths, sft_weight), *(beta * ratios.detach()).chunk(2))


def simpo_loss(
    log_probs: Tensor,
    lengths: Tensor,
    *,
    beta: float = SIMPO_BETA,
    gamma: float = SIMPO_GAMMA,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    sft_weight: float = 0.0,
) -> PairLoss:
    """SimPO, which has no reference. A reward is `beta` times the mean log-probability, and should win by `gamma`."""
    check_margin_options(beta, loss_type, label_smoothing, sft_weight)
    check_range("gamma", gamma, 0)
    log_probs, lengths = _rows(log_probs=log_probs, lengths=lengths)
    means = log_probs / lengths.clamp(min=1)
    losses = _margin_losses(_margins(means) - gamma / beta, beta, loss_type, label_smoothing)
    return PairLoss(_with_sft(losses, log_probs, lengths, sft_weight), *(beta * means.detach()).chunk(2))


def reward_loss(scores: Tensor) -> PairLoss:
    """The Bradley-Terry loss of a reward model's scores."""
    (scores,) = _rows(scores=scores)
    return PairLoss(-logsigmoid(_margins(scores)), *scores.detach().chunk(2))


def _margins(rows: Tensor) -> Tensor:
    chosen, rejected = rows.chunk(2)
    return chosen - rejected


def _margin_losses(margins: Tensor, beta: float, loss_type: str, smoothing: float) -> Tensor:
    if loss_type == "ipo":
        return (margins - 1 / (2 * beta)).square()
    if loss_type == "hinge":
        return (1 - beta * margins).relu()
    losses = -logsigmoid(beta * margins)
    return (1 - smoothing) * losses - smoothing * logsigmoid(-beta * margins) if smoothing else losses


def _with_sft(losses: Tensor, log_probs: Tensor, lengths: Tensor, weight: float) -> Tensor:
    """Shared out so that the mean over the pairs gains the mean over the chosen tokens."""
    pairs = len(losses)
    return losses - weight * pairs * log_probs[:pairs] / lengths[:pairs].sum().clamp(min=1) if weight else losses


def _rows(**given: Tensor) -> list[Tensor]:
    """Refuses shapes that would broadcast, and widens 16 bits, in which a long answer's sum has no decimals."""
    name, first = next(iter(given.items()))
    if first.ndim != 1 or not len(first) or len(first) % 2:
        raise UsageError(
            f"{name} must have one number for each chosen row and then for each rejected row, "
            f"not the shape {tuple(first.shape)}"
        )
    for other, tensor in given.items():
        if tensor.shape != first.shape:
            raise UsageError(f"{other} has the shape {tuple(tensor.shape)}, and {name} has {tuple(first.shape)}")
    return [tensor.to(first.device, torch.promote_types(first.dtype, torch.float32)) for tensor in given.values()]
