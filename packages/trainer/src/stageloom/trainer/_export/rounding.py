"""The narrowest dtype that keeps what a run has learnt."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from stageloom.trainer._export.saved import SavedWeights

#: The rounding error that is allowed, as a share of the update's norm.
_MOST_ERROR = 0.05
_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}


def choose_dtype(
    saved: SavedWeights, weights: Callable[[], Iterable[tuple[Tensor, Tensor]]] | None, *, is_folded: bool = False
) -> tuple[torch.dtype, str]:
    """With the reason. `weights` gives each one beside its initial values, and is None if those are not at hand.

    It is never narrower than the run's own, and never the other 16-bit dtype, whose range or precision is untried.
    """
    dtypes = saved.trained_dtypes()
    if (dtype := max(dtypes, key=lambda each: each.itemsize)).itemsize > 2 and len(dtypes) == 1:
        return dtype, f"in {_NAMES[dtype]}, as they were trained"
    if len(dtypes) > 1:
        return torch.float32, "in fp32, since the model's parts were trained in different dtypes"
    if "dtypes" not in saved.manifest and "lora" not in saved.manifest and not is_folded:
        return dtype, f"in {_NAMES[dtype]}, since only the run's checkpoints had their masters"
    if is_folded:
        return torch.float32, "in fp32, since muP's multipliers are folded in"
    if saved.manifest.get("from_scratch"):
        return dtype, f"in {_NAMES[dtype]}, as they were trained from scratch"
    if weights is None:
        return torch.float32, "in fp32, since without the initial weights the loss from rounding is not known"
    error = update = 0.0
    for weight, initial in weights():
        weight = weight.float()
        error += float((weight.to(dtype) - weight).norm()) ** 2
        update += float((weight - initial.to(dtype)).norm()) ** 2
    share = math.sqrt(error / update) if update else 0.0
    chosen = dtype if share <= _MOST_ERROR else torch.float32
    return chosen, f"in {_NAMES[chosen]}, since the error from rounding to {_NAMES[dtype]} is {share:.1%} of the update"
