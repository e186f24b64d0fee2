"""Layouts that a run cannot have, refused before a rank starts."""

import math
from collections.abc import Mapping
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._model.families import FAMILIES
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._train.schema import Config


def check_layout(config: Config, model: ModelSpec) -> None:
    data, tensor, train = config.parallel.data, config.parallel.tensor, config.train
    if train.microbatches < data:
        raise UsageError(
            f"parallel.data={data} needs a microbatch for each replica, and train.global_batch={train.global_batch} in "
            f"microbatches of {train.micro_batch} makes {train.microbatches}. Lower train.micro_batch or parallel.data."
        )
    if config.parallel.tensor_plan and not config.model.function:
        raise UsageError("parallel.tensor_plan is for model.function, and this model has a plan already; leave it out")
    if tensor == 1 or config.parallel.tensor_plan:
        return
    if config.model.function:
        raise UsageError(
            f"parallel.tensor={tensor} does not know how to split model.function's blocks. Say how in "
            "parallel.tensor_plan, as in *.up:column,*.down:row, or use parallel.pipeline and parallel.data."
        )
    for what, size in _divided_sizes(config, model.settings).items():
        if size % tensor:
            allowed = ", ".join(map(str, tensor_sizes(config, model)))
            raise UsageError(
                f"parallel.tensor={tensor} does not divide the model's {size} {what}. Choose from {allowed}."
            )


def tensor_sizes(config: Config, model: ModelSpec) -> tuple[int, ...]:
    """The numbers of tensor ranks that the model can have."""
    if config.model.function:
        common = config.parallel.tensor
    else:
        common = math.gcd(*_divided_sizes(config, model.settings).values())
    return tuple(ways for ways in range(1, common + 1) if not common % ways)


def _divided_sizes(config: Config, settings: Mapping[str, Any]) -> dict[str, int]:
    sizes: Any = settings.get
    if config.hiddens.enabled:
        from stageloom.trainer._latent.t5 import empty_t5

        return {"attention heads": empty_t5(settings).config.num_heads}
    if config.model.name:  # A config.json may leave out what is transformers' default.
        from stageloom.trainer._model.architecture import empty_model

        whole = empty_model(settings, "lm").config
        sizes = lambda name: getattr(whole, name, None)  # noqa: E731
    found = {"attention heads": sizes("num_attention_heads"), "key-value heads": sizes("num_key_value_heads")}
    if FAMILIES[settings["model_type"]].experts:
        found["units in an expert"] = sizes("moe_intermediate_size") or sizes("intermediate_size")
    if settings["model_type"] == "gpt2":
        found["units in an MLP"] = sizes("n_inner")
    return {what: size for what, size in found.items() if size}
