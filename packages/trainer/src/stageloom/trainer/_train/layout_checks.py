"""Layouts that a run cannot have, refused before a rank starts."""

import math

from stageloom.core import UsageError
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._train.configs.loop import TrainConfig
from stageloom.trainer._train.configs.parallel import ParallelConfig
from stageloom.trainer._train.expert_checks import check_experts
from stageloom.trainer._train.teacher import check_teacher_layout, with_experts


def check_layout(
    parallel: ParallelConfig, train: TrainConfig, model: ModelSpec, blocks: int, teacher: ModelSpec | None = None
) -> None:
    data, tensor = parallel.data, parallel.tensor
    if parallel.pipeline > blocks:
        raise UsageError(
            f"parallel.pipeline={parallel.pipeline} is more than the model's {blocks} blocks "
            "(its layers, embedding and head). Lower it, or use a model with more layers."
        )
    if data % parallel.expert:
        raise UsageError(
            f"parallel.expert={parallel.expert} must divide parallel.data={data}, from whose ranks it takes its own."
        )
    if model.config.tower and (parallel.context > 1 or parallel.sequence):
        axis = "parallel.sequence" if parallel.sequence else f"parallel.context={parallel.context}"
        raise UsageError(f"{axis} divides a row's tokens, and images enter the model by whole rows. Leave it out.")
    if parallel.context > 1:
        _check_context(parallel, model)
    if parallel.expert > 1:
        check_experts(parallel.expert, with_experts(model, teacher))
    if teacher:
        check_teacher_layout(parallel, teacher)
    if train.microbatches < data:
        raise UsageError(
            f"parallel.data={data} needs a microbatch for each replica, and train.global_batch={train.global_batch} in "
            f"microbatches of {train.rows} makes {train.microbatches}. Lower train.micro_batch or parallel.data."
        )
    if parallel.tensor_plan and not model.is_custom:
        raise UsageError("parallel.tensor_plan is for model.function, and this model has a plan already; leave it out")
    if model.config.compile:
        if tensor > 1:
            raise UsageError(f"model.compile cannot trace the collectives of parallel.tensor={tensor}. Leave one out.")
        from stageloom.trainer._model.compiling import check_compiler

        check_compiler()
    if tensor == 1 or parallel.tensor_plan:
        return
    if model.is_custom:
        raise UsageError(
            f"parallel.tensor={tensor} does not know how to split model.function's blocks. Say how in "
            "parallel.tensor_plan, as in *.up:column,*.down:row, or use parallel.pipeline and parallel.data."
        )
    if setting := beyond_plain_lora(model):
        raise UsageError(f"parallel.tensor={tensor} cannot split {setting}. Use parallel.pipeline and parallel.data.")
    for what, size in model.divided_sizes().items():
        if size % tensor:
            allowed = ", ".join(map(str, tensor_sizes(parallel, model)))
            raise UsageError(
                f"parallel.tensor={tensor} does not divide the model's {size} {what}. Choose from {allowed}."
            )


def _check_context(parallel: ParallelConfig, model: ModelSpec) -> None:
    setting, name = f"parallel.context={parallel.context}", model.config.name or "this model"
    if problem := model.context_problem():
        raise UsageError(f"{setting} cannot split the rows of {name}, because {problem}. Leave it out.")
    if (heads := model.divided_sizes().get("attention heads")) and heads < parallel.context * parallel.tensor:
        raise UsageError(
            f"{setting} and parallel.tensor={parallel.tensor} need an attention head for each of their "
            f"{parallel.context * parallel.tensor} ranks, and {name} has {heads}. Lower one of them."
        )


def context_sizes(parallel: ParallelConfig, model: ModelSpec) -> tuple[int, ...]:
    """The numbers of context ranks among which the model's work divides equally. A user's blocks may allow more."""
    heads = 0 if model.context_problem() else model.divided_sizes().get("attention heads", 0) // parallel.tensor
    return (1, *(ways for ways in range(2, heads + 1) if not heads % ways))


def tensor_sizes(parallel: ParallelConfig, model: ModelSpec) -> tuple[int, ...]:
    """The numbers of tensor ranks that the model can have."""
    is_whole = model.config.compile or beyond_plain_lora(model)
    common = 1 if is_whole else math.gcd(*model.divided_sizes().values()) or parallel.tensor
    return tuple(ways for ways in range(1, common + 1) if not common % ways)


def beyond_plain_lora(model: ModelSpec) -> str | None:
    if not model.config.lora_rank:
        return None
    from stageloom.trainer._model import adapters  # A Llama from scratch is planned without torch.

    return adapters.beyond_plain_lora(model)
