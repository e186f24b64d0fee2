"""The arguments of one call, in one form whichever of Megatron's three schedules they were meant for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import nn

from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_model_config
from stageloom.core import UsageError
from stageloom.megatron._modules import configs_in, wrappers_of

_TIED_TO_ORDER = "it relies on the order of Megatron's own schedule"
_REFUSED = {
    "cuda_graph_impl": "graphs are captured for the order of Megatron's own schedule",
    "enable_cuda_graph": "graphs are captured for the order of Megatron's own schedule",
    "external_cuda_graph": "graphs are captured for the order of Megatron's own schedule",
    "cpu_offloading": _TIED_TO_ORDER,
    "fine_grained_activation_offloading": _TIED_TO_ORDER,
    "moe_paged_stash": _TIED_TO_ORDER,
    "overlap_moe_expert_parallel_comm": "it is a schedule of its own",
    "hybrid_context_parallel": "it is a schedule of its own",
    "dynamic_context_parallel": "its ranks regroup at each microbatch, and all must do so in one order",
    "gtp_weight_remat_size": "weights are prefetched in the order of Megatron's own schedule",
    "expert_gtp_weight_remat_size": "weights are prefetched in the order of Megatron's own schedule",
    "delay_wgrad_compute": "only Megatron's combined schedule runs the weight gradients that it leaves",
    "defer_embedding_wgrad_compute": "auto, zb-h1 and zb-h2 already defer the output layer's weight gradient",
}


@dataclass(frozen=True, kw_only=True)
class Call:
    """What the step function was called with."""

    step: Callable[..., Any]
    chunks: list[nn.Module]
    iterators: list[Any]
    config: Any
    groups: Any
    microbatches: int
    forward_only: bool
    collect_non_loss_data: bool
    first_val_step: bool | None
    force_all_reduce: bool


def iterators_of(data_iterator: Any, chunks: int) -> list[Any]:
    if isinstance(data_iterator, list) and len(data_iterator) == chunks:
        return data_iterator
    if data_iterator is None or (chunks == 1 and not isinstance(data_iterator, list)):
        return [data_iterator] * chunks
    raise UsageError(f"data_iterator must be a list of {chunks}, with an iterator of its own for each model chunk")


def config_of(chunks: list[nn.Module]) -> Any:
    """Megatron's config, if nothing in it or around the model needs Megatron's own schedule."""
    try:
        config = get_model_config(chunks[0])
    except RuntimeError:
        raise UsageError("the model has no `config`: give it Megatron's TransformerConfig, as GPTModel has") from None
    for each, (name, reason) in product([config, *configs_in(chunks)], _REFUSED.items()):
        if getattr(each, name, None) not in (None, 1 if name.endswith("_size") else False, "none"):
            raise UsageError(f"{name} cannot be used here, since {reason}. Turn it off, or use Megatron's schedule.")
    for chunk in chunks:
        for wrapper in wrappers_of(chunk):
            if "FullySharded" in (name := type(wrapper).__name__) or "FSDP" in name:
                raise UsageError(
                    f"{name} frees weights that a deferred gradient or a recomputation still needs. Use Megatron's "
                    "DistributedDataParallel with its distributed optimizer, or Megatron's schedule."
                )
    return config


def refuse_module_groups(pg_collection: Any) -> None:
    if hasattr(pg_collection, "module_pgs"):
        raise UsageError("a MultiModuleProcessGroupCollection, with groups for each module, needs Megatron's schedule")


def groups_of(pg_collection: Any, p2p_communicator: Any) -> Any:
    if pg_collection is None:
        if p2p_communicator is not None:
            raise UsageError("p2p_communicator needs pg_collection too: pass both, or neither")
        if not parallel_state.model_parallel_is_initialized():
            raise UsageError("call parallel_state.initialize_model_parallel first, or pass pg_collection")
        return ProcessGroupCollection.use_mpu_process_groups()  # all, since each release finalises with more of them
    refuse_module_groups(pg_collection)
    # Later releases give None for a group that was never set, and to torch that means every rank.
    given = vars(pg_collection)
    missing = [name for name in ("tp", "cp", "dp_cp") if name not in given] + ["pp"] * (given.get("pp") is None)
    if missing:
        raise UsageError(f"pg_collection must also have {', '.join(missing)}")
    if p2p_communicator is not None and (
        type(p2p_communicator) is not P2PCommunicator or p2p_communicator.pp_group is not pg_collection.pp
    ):
        raise UsageError(
            "messages do not go through p2p_communicator here, so it must be Megatron's own P2PCommunicator on "
            "pg_collection.pp, or None. For another, use Megatron's schedule."
        )
    return pg_collection


def refuse_unsummed_positions(chunks: list[nn.Module]) -> None:
    """Megatron ties a multi-token stage's word embeddings to the first stage's, and not its positions."""
    for chunk in chunks:
        model: Any = wrappers_of(chunk)[-1]
        table = getattr(getattr(model, "embedding", None), "position_embeddings", None)
        copied = table is not None and getattr(model, "mtp_process", False) and not model.pre_process
        if copied and any(parameter.requires_grad for parameter in table.parameters()):  # type: ignore[union-attr]
            raise UsageError(
                "with mtp_num_layers, a pipeline holds two copies of the learned position embeddings, and Megatron "
                "never sums their gradients. Use position_embedding_type='rope', or no pipeline."
            )


def per_chunk(callback: Any, chunks: int) -> list[Any]:
    """Megatron takes one callback for all chunks, or a list."""
    return list(callback) if isinstance(callback, list | tuple) else [callback] * chunks
