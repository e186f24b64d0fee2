"""Whether `stageloom train` would take a plan, judged by the trainer's own checks and without torch."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.core._internal import parse_json
from stageloom.profiler import Plan, price
from stageloom.profiler._internal import Setting, limit_for, recomputing
from stageloom.schedules._internal import format_bytes, per_rank
from stageloom.trainer._config.trees import escaped
from stageloom.trainer._model.supported import EXPERTS, check_supported, text_settings
from stageloom.trainer._train.auto.known_types import KNOWN_TYPES
from stageloom.trainer._train.configs.load import load_config

#: Where an estimate keeps its model's config.json, among the facts about it.
MODEL_CONFIG = "model_config"
#: The fewest that transformers assumes for any common architecture.
_DEFAULT_POSITIONS = 1024


def check_runnable(path: Path, plan: Plan) -> None:
    """Raises a UsageError with the reason, if the plan in this file might be refused for the profiled model."""
    load_config(None, [f"pipeline.plan={escaped(str(path))}"])
    about = plan.profile.about
    if MODEL_CONFIG in about and isinstance(settings := parse_json(about[MODEL_CONFIG]), dict):
        _check_model(settings, plan)
    elif "objective" not in about:  # The trainer notes it when it measures, having accepted the model.
        raise UsageError("the profile does not say what model it is of. Make one with `stageloom profile`.")
    if plan.layout.tensor not in plan.profile.tensor_sizes:
        raise UsageError(f"the model cannot be split among {plan.layout.tensor} tensor ranks.")
    _check_memory(plan)


def _check_model(settings: dict[str, Any], plan: Plan) -> None:
    """An estimate covers more models than the trainer, and guesses at what a config.json leaves out."""
    check_supported(settings, "the model")
    settings = text_settings(settings)
    positions = settings.get("max_position_embeddings", settings.get("n_positions"))
    if plan.sequence_length > (positions if isinstance(positions, int) else _DEFAULT_POSITIONS):
        raise UsageError(f"the model's config does not allow {plan.sequence_length:,} positions.")
    if reason := refusal(settings, Setting.of(plan.layout, plan.sequence_length), plan.profile.about):
        raise UsageError(reason)
    has_units = "moe_intermediate_size" in settings or "intermediate_size" in settings
    if plan.layout.tensor > 1 and any(settings.get(key) for key in EXPERTS) and not has_units:
        raise UsageError("the tensor size must divide an expert's intermediate_size, which the config leaves out.")


def refusal(settings: dict[str, Any], at: Setting, about: dict[str, str]) -> str | None:
    """Why the trainer might refuse to divide an estimate's model so."""
    text = text_settings(settings)
    kind, heads = text.get("model_type"), text.get("num_attention_heads", text.get("n_head"))
    for axis, is_used, without in (
        ("expert", at.expert > 1, "--expert 1"),
        ("context", at.context > 1, "--context 1"),
        ("sequence", at.sequence_parallel, "--no-sequence-parallel"),
    ):
        if is_used and kind not in KNOWN_TYPES[axis]:
            return f"{kind} is not known to take {axis} parallelism. Plan with {without}, or measure the profile."
    if isinstance(heads, int) and heads < at.context * at.tensor:
        return f"the model's {heads} attention heads are too few for {at.context * at.tensor} context and tensor ranks."
    if "a base in" in about.get("tuning", "") and at.tensor > 1:
        return "tensor ranks cannot split quantized weights."
    return None


def _check_memory(plan: Plan) -> None:
    """The trainer has buffers that an estimate leaves out. It may recompute more."""
    profile, layout = plan.profile, plan.layout
    first = profile.memories[: layout.devices]
    has = first if len(first) == layout.devices else profile.device_memory or None
    limit = tuple(map(min, plan.limits, per_rank(limit_for(has, layout), layout.pipeline)))
    if math.inf in limit:
        return
    as_run = price(
        replace(profile, source="measured", assumptions=None),
        layout,
        global_batch=plan.global_batch,
        sequence_length=plan.sequence_length,
        memory_limit=limit,
        schedule=plan.schedule,
    )
    if not plan.fits or not recomputing(as_run, None).fits:
        rank = (as_run if plan.fits else plan).fullest
        needs = max(plan.peak_bytes[rank], as_run.peak_bytes[rank])
        raise UsageError(f"it would need {format_bytes(needs)} a device there, and has {format_bytes(limit[rank])}.")
