"""What a config trains, in the terms of an estimate."""

from typing import Any

from stageloom.profiler._internal import OBJECTIVES
from stageloom.trainer._train.configs.schema import Config

#: For an adapter that is continued. Its rank hardly changes a block's time or activations.
_USUAL_RANK = 16


def tuning_options(config: Config) -> dict[str, Any]:
    """Keywords for `estimate_profile`."""
    model, objective = config.model, config.objective
    options: dict[str, Any] = {"live_reference": objective.kind == "dpo" and objective.reference == "live"}
    if objective.kind in OBJECTIVES:
        options["objective"] = objective.kind
    if config.optimizer.is_built_in:
        options["optimizer"] = config.optimizer.name
    if model.lora_rank or model.lora_adapter:
        options |= {key: getattr(model, key) for key in ("lora_targets", "lora_dropout", "quantize")}
        options["lora_rank"] = model.lora_rank or _USUAL_RANK
    return options
