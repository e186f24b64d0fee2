"""AdamW, with a linear warm-up and a cosine decay."""

import math
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import AdamW

from stageloom.core import Backend
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._optimizer.shards import ShardAdamW


def decay_groups(trained: list[Tensor], config: OptimizerConfig) -> list[dict[str, Any]]:
    """Matrices decay, and the norms' gains do not."""
    return [
        {"params": [parameter for parameter in trained if parameter.ndim >= 2], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim < 2], "weight_decay": 0.0},
    ]


def build_adamw(groups: list[dict[str, Any]], config: OptimizerConfig, backend: Backend) -> AdamW:
    sharded = any(isinstance(parameter, DTensor) for group in groups for parameter in group["params"])
    return (ShardAdamW if sharded else AdamW)(
        groups, lr=config.peak, betas=(config.beta1, config.beta2), **backend.adamw_options()
    )


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate for `step`, counted from 1. It peaks as the warm-up ends, and is at its minimum on the last step."""
    warmup = max(1, round(config.warmup_ratio * steps))
    if step <= warmup:
        return config.peak * step / warmup
    remaining = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.peak * (config.min_lr_ratio + (1 - config.min_lr_ratio) * remaining)
