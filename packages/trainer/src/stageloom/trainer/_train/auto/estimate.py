"""A profile of a job on a machine, without running anything: the profiler's times, and the real blocks' weights."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from stageloom.core._internal import one_thread
from stageloom.profiler import Device, Profile, estimate_profile
from stageloom.profiler._internal import DEVICES, PAIRS, BlockProfile, Division, Measurement, Run, Tie, nearest_sheet
from stageloom.schedules import Saving
from stageloom.trainer._data.flat import most_tokens
from stageloom.trainer._data.split import TokenSplit
from stageloom.trainer._model.heads import ScoreBlock
from stageloom.trainer._model.quantization import count_weights
from stageloom.trainer._model.teacher import TeacherBlock
from stageloom.trainer._model.transformer import PROJECTOR, TOWER_LAYER
from stageloom.trainer._optimizer.config import OptimizerConfig
from stageloom.trainer._optimizer.state import state_fields
from stageloom.trainer._train.auto.machine import Machine
from stageloom.trainer._train.auto.tuning import tuning_options
from stageloom.trainer._train.configs.parallel import ParallelConfig
from stageloom.trainer._train.job import Job
from stageloom.trainer._train.pipeline.blocks import build_blocks

#: PCIe 4, and a 25 Gb/s port.
_SLOW_LINKS: dict[str, Any] = {"within_node_bandwidth": 16e9, "between_nodes_bandwidth": 3e9}
#: Layers that are not like Llama's may keep more than the estimate knows of.
_UNFAMILIAR = 1.4
_FAMILIAR = ("llama", "mistral", "qwen2")
_UNTRAINED: dict[str, Any] = dict.fromkeys(
    ("gradients", "deferred_gradients", "expert_gradients", "optimizer_state"), 0
)
_TIMES = ("forward", "backward_input", "recompute", "split_overhead")
_ACTIVATIONS = ("activation", "weight_stash", "transient_forward", "transient_input", "transient_backward")


def sheet_for(hardware: str) -> tuple[Device, bool]:
    """And whether it is this device's own. Another is taken for an A100 on slow links, which keeps traffic low."""
    known = nearest_sheet(hardware)
    sheet = known or DEVICES["a100"]
    return (sheet if known and "pcie" not in hardware.lower() else replace(sheet, **_SLOW_LINKS)), bool(known)


def estimate_job(
    job: Job,
    machine: Machine,
    tensor_sizes: Collection[int],
    names: Sequence[str] = (),
    layouts: Sequence[ParallelConfig] = (),
) -> Profile:
    """It has those of the tensor sizes that the profiler can estimate. `names` are the devices', where they differ.

    It also has the expert and context sizes of the `layouts`.
    """
    config, blocks, dtype = job.config, real_blocks(job), job.config.precision.dtype
    micro_batch, per_node = config.train.rows, math.lcm(*tensor_sizes)
    with one_thread():
        largest = job.data.train.largest(micro_batch, torch.device("cpu"))
    rows, length = job.data.train.extent(largest)
    labels = [getattr(block, "profile_label", "") for block in blocks]
    tower = [block for block, label in zip(blocks, labels, strict=True) if label == TOWER_LAYER]
    pixels = largest["images"].size if tower and "images" in largest else 0
    patches_a_token = pixels and pixels / _patch_size(blocks[0]) / (rows * length)
    # A device with no sheet cannot be ranked among the others.
    names = names if names and all(sheet_for(name)[1] for name in names) else [machine.hardware]
    sheets = [replace(sheet_for(name)[0], devices_per_node=per_node, dtypes=(dtype,)) for name in names]
    experts, contexts = ({1, *(getattr(each, name) for each in layouts)} for name in ("expert", "context"))
    settings = job.model.decoder_config() or _stand_in(job, blocks, per_node * math.lcm(*contexts))
    estimate = partial(estimate_profile, settings, sequence_lengths=length, dtype=dtype, context=contexts)
    options = tuning_options(config)
    estimate = partial(estimate, optimizer=options.pop("optimizer", "adamw"))
    plain = estimate(sheets[0], micro_batches=[rows], expert=[1])
    # Experts that the estimate does not know of are priced as if every rank had them all.
    known = experts if "experts" in plain.about else {1}
    plain = estimate(sheets[0], micro_batches=[rows], expert=known) if len(known) > 1 else plain
    if options.get("objective") in PAIRS and isinstance(split := job.data.train, TokenSplit):
        rows, most = rows // 2, most_tokens(split, shares=job.shares) if job.flat else 2 * length
        options["shared_prompt"] = min(0.99, max(0, 2 - most / length))
    base = estimate(sheets, micro_batches=[rows], expert=known, stack="stageloom", **options)

    # Multi-token prediction adds layers like the last, and a model that is no decoder has only the stand-in's one.
    middle = base.kinds[1:-1]
    models = ["embedding", *(middle[min(index, len(middle) - 1)] for index in range(len(blocks) - 2)), "head"]
    models = ["embedding" if label == PROJECTOR else model for model, label in zip(models, labels, strict=True)]
    state_of = partial(_state, config.optimizer)
    sizes = [(model, *state_of(block.parameters()).values()) for model, block in zip(models, blocks, strict=True)]
    # No backward reaches the blocks before the first that trains.
    leading = list(takewhile(_is_frozen, blocks))
    # Nor a frozen tower's later layers, though Qwen3-VL trains a merger between them.
    leading += filter(_is_frozen, tower) if config.model.tower == "frozen" else ()
    holders = defaultdict(list)
    for index, block in enumerate(blocks):
        for parameter in block.parameters():
            holders[parameter].append(index)
    ties = defaultdict(list)
    for parameter, indices in holders.items():
        if len(indices) > 1:
            ties[tuple(indices)].append(parameter)
    kinds = [repr((size, [tie for tie in ties if at in tie], blocks[at] in leading)) for at, size in enumerate(sizes)]
    examples = dict(zip(kinds, zip(models, blocks, strict=True), strict=True))
    fulls, tuneds = ({each.setting.division: each for each in profile.measurements} for profile in (plain, base))
    whole = fulls[Division()].kinds
    margin = 1 if getattr(settings, "model_type", None) in _FAMILIAR else _UNFAMILIAR
    is_fused = isinstance(blocks[-1], ScoreBlock) or getattr(blocks[-1], "is_fused", False)

    def measurement(at: Division) -> Measurement:
        tuned, full = tuneds[at], fulls[at._replace(sequence_parallel=False)]
        undivided = tuneds[at._replace(expert=1)].kinds
        likes = tuned.kinds if is_fused and job.model.head != "output" else tuned.kinds | {"head": full.kinds["head"]}
        costs = {}
        for kind, (model, block) in examples.items():
            parameters = whole[model].gradients / 4
            is_as_estimated = model == "embedding" or (model == "head" and options.get("objective") == "orm")
            adapters = undivided[model].gradients / 4 * at.tensor if "lora_rank" in options else 0
            size = 1 if is_as_estimated else count_weights(block) / (parameters + adapters * (model != "head"))
            like = _scaled(likes[model], size, max(size, 0.1) * margin)
            if block in tower:  # Each tensor rank has all of it. Its activations go by its width.
                work = patches_a_token * at.tensor
                like = _scaled(likes[model], size * work, math.sqrt(size) * work * _UNFAMILIAR)
            ways = 1 if block in tower else at.tensor
            costs[kind] = _with_state(like, state_of(block.parameters()), full.kinds[model], parameters, ways)
            if isinstance(block, TeacherBlock) or block in leading:
                costs[kind] = _forward_only(costs[kind])
            if at.expert > 1:
                costs[kind] = _with_own_experts(costs[kind], tuned.kinds[model], undivided[model])
        setting = replace(tuned.setting, micro_batch=micro_batch)
        return replace(tuned, setting=setting, kinds=costs, input_bytes=tuned.input_bytes + 4 * pixels)

    def tie(indices: Sequence[int], parameters: Sequence[Tensor]) -> Tie:
        state = state_of(parameters)
        held = tuple(dict.fromkeys(kinds[index] for index in indices))
        return Tie(kinds=held, weights=state["weights"], gradients=state["gradients"])

    return replace(
        base,
        source="measured",  # So that tensor ranks may be on any node.
        blocks=tuple(Run(kind, len(list(run))) for kind, run in groupby(kinds)),
        ties=tuple(tie(*each) for each in ties.items()),
        tensor_sizes=(1,),
        network=replace(base.network, devices_per_node=max(machine.started or machine.accelerators) or None),
        measurements=tuple(
            replace(each, setting=replace(each.setting, expert=size))
            for each in map(measurement, tuneds)
            for size in ([each.setting.expert] if known == experts else experts)
        ),
    )


def real_blocks(job: Job) -> list[nn.Module]:
    """With the weights that the ranks' will have. Our operators' probes run a backward, after which no fork is safe."""
    plain = replace(job.model, is_reference=True, config=replace(job.model.config, balancing_weight=0))
    with one_thread():
        return build_blocks(job if job.model.is_custom else replace(job, model=plain))[1]


def _is_frozen(block: nn.Module) -> bool:
    return not any(each.requires_grad for each in block.parameters())


def _patch_size(first: nn.Module) -> float:
    return next((each.shape[1:].numel() for each in first.parameters() if each.dim() > 1), math.inf)


def _stand_in(job: Job, blocks: Sequence[nn.Module], heads: int) -> dict[str, Any]:
    """A Llama of the model's width. Each block is priced as its layer, in proportion to their parameters."""
    widths = (parameter.shape[-1] for parameter in blocks[0].parameters() if parameter.dim() == 2)
    width = -(-next(widths, job.config.model.hidden_size) // heads) * heads
    sizes = {"hidden_size": width, "num_attention_heads": heads, "vocab_size": job.model.vocabulary or width}
    return {"model_type": "llama", "num_hidden_layers": 1, **sizes}


def _state(optimizer: OptimizerConfig, parameters: Iterable[Tensor]) -> dict[str, float]:
    """A frozen weight has neither a gradient nor the optimizer's state, and one in 16 bits has a master copy."""
    every = list(parameters)
    trained = [each for each in every if each.requires_grad]
    return {
        "weights": sum(each.numel() * each.element_size() for each in every),
        "gradients": sum(4 * each.numel() for each in trained),
        "optimizer_state": sum(4 * each.numel() for each in trained if each.element_size() < 4)
        + sum(field.nbytes for each in trained for field in state_fields(optimizer, each).values() if field.dim()),
    }


def _scaled(like: BlockProfile, time: float, memory: float) -> BlockProfile:
    scaled: dict[str, Any] = {name: getattr(like, name) * time for name in _TIMES}
    scaled |= {name: getattr(like, name) * memory for name in _ACTIVATIONS}
    freed = min(time, memory)  # What is kept beyond the estimate may have no saving.
    savings = (
        Saving(s.bytes * freed, s.seconds * time, s.stash * freed, s.weight_seconds * time) for s in like.savings
    )
    return replace(like, **scaled, rebuild=like.rebuild and like.rebuild * time, savings=tuple(savings), mlp=None)


def _with_state(
    like: BlockProfile, whole: dict[str, float], full: BlockProfile, parameters: float, ways: int
) -> BlockProfile:
    """`full` is the estimate for one of `ways` tensor ranks, of a block that trains all its `parameters`."""
    state: dict[str, Any] = {name: size / ways for name, size in whole.items()}
    trained = state["gradients"] * ways / 4 / parameters
    state |= {name: getattr(full, name) * trained for name in ("backward_weight", "optimizer")}
    return replace(like, **state, deferred_gradients=state["gradients"], expert_weights=0, expert_gradients=0)


def _forward_only(like: BlockProfile) -> BlockProfile:
    none: dict[str, Any] = dict.fromkeys(("backward_input", "split_overhead", "activation", "weight_stash"), 0)
    return replace(like, **none, savings=())


def _with_own_experts(real: BlockProfile, divided: BlockProfile, undivided: BlockProfile) -> BlockProfile:
    """Less what the estimate says that the other expert ranks hold."""
    if not real.gradients:
        divided, undivided = (replace(each, **_UNTRAINED) for each in (divided, undivided))
    state: dict[str, Any] = {
        name: max(getattr(divided, name), getattr(real, name) - getattr(undivided, name) + getattr(divided, name))
        for name in ("weights", "gradients", "deferred_gradients", "optimizer_state")
    }
    return replace(real, **state, expert_weights=divided.expert_weights, expert_gradients=divided.expert_gradients)
