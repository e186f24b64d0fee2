"""muP for Megatron's GPTModel, whose ranks each hold shards of some layers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import ParamKey, get_standard_config_overrides
from megatron.core.optimizer.optimizer_config import ParamPredicate
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from stageloom.core import UsageError
from stageloom.megatron._modules import chunks_of, view_of, wrappers_of
from stageloom.mup import Scaling, attention_scale

Shapes = dict[str, tuple[int, ...]]
Base = int | str | os.PathLike[str] | nn.Module | Sequence[nn.Module]
#: Tables whose rows are tokens, positions or experts, and the shared expert's gate, which has one.
_FIXED_ROWS = ("embeddings", "output_layer", "router", "shared_experts")
#: What goes by the head, and not by the hidden size.
_BY_HEAD = ("q_layernorm", "k_layernorm", "core_attention")


def apply_mup(
    model: nn.Module | Sequence[nn.Module],
    base: Base,
    *,
    base_head_dim: int | None = None,
    output_mult: float = 1.0,
    rescale: bool | None = None,
) -> MegatronScaling:
    """Give this rank's chunks muP's initial values and multipliers. Call it before the optimizer is made.

    Args:
        model: A GPTModel, or this rank's chunks of one, wrapped or not.
        base: The hidden size of the model that was tuned, that model's chunks in this layout, or a base-shapes file.
        base_head_dim: Its head size, if that was smaller. A base model tells its own.
        output_mult: A tuned multiplier on the logits.
        rescale: True for new weights and False for loaded ones. By default each chunk's values decide, as in
            `Scaling.apply`.
    """
    chunks = [_gpt(chunk) for chunk in chunks_of(model)]
    bases: list[Any] = [base] * len(chunks)
    if isinstance(base, nn.Module | list | tuple):
        bases = [_gpt(chunk) for chunk in chunks_of(base)]
        base_head_dim = base_head_dim or bases[0].config.kv_channels
        if len(bases) != len(chunks):
            raise UsageError(f"the model has {len(chunks)} chunks on this rank and base has {len(bases)}")
    elif (
        isinstance(base, bool) or not isinstance(base, int | str | os.PathLike) or (isinstance(base, int) and base < 1)
    ):
        raise UsageError(f"base must be a hidden size, a narrower GPTModel or a base-shapes file, not {base!r}")
    if getattr(chunks[0].config, "use_mup", False):
        raise UsageError("the config has use_mup, so muP would be applied twice. Turn it off, or leave out apply_mup.")
    views = [_as_in_whole_model(chunk) for chunk in chunks]
    scalings = [_scaling(view, each, output_mult) for view, each in zip(views, bases, strict=True)]
    scales = {} if base_head_dim is None else _attention_scales(chunks, base_head_dim)
    for attention, scale in scales.items():
        attention.softmax_scale = scale
    for view, scaling in zip(views, scalings, strict=True):
        scaling.apply(view, rescale=rescale)
    return MegatronScaling(views, scalings)


class MegatronScaling:
    """What an optimizer needs of the scaling of one rank's chunks."""

    def __init__(self, views: list[nn.Module], scalings: list[Scaling]) -> None:
        self._views = views
        #: One for each chunk, under the names and with the shapes of the whole model.
        self.scalings = scalings

    def param_groups(self, optimizer: str = "adamw", **options: Any) -> list[dict[str, Any]]:
        """Groups for a torch optimizer. The arguments are those of `Scaling.param_groups`."""
        pairs = zip(self._views, self.scalings, strict=True)
        return [group for view, scaling in pairs for group in scaling.param_groups(view, optimizer, **options)]

    def config_overrides(self, config: Any) -> dict[Any, Any]:
        """For `get_megatron_optimizer`, from its OptimizerConfig. They include Megatron's standard ones."""
        if config.optimizer != "adam" or config.lr is None:
            raise UsageError("config_overrides is for Megatron's adam, with lr set. For others, use param_groups.")
        kind = "adamw" if getattr(config, "decoupled_weight_decay", True) else "adam"
        members: dict[tuple[float, float], set[int]] = {}
        for group in self.param_groups(kind, lr=1.0, weight_decay=1.0):
            members.setdefault((group["lr"], group["weight_decay"]), set()).update(map(id, group["params"]))
        members.pop((1.0, 1.0), None)
        overrides = dict(get_standard_config_overrides(config))
        for (rate, decay), ids in members.items():
            key = ParamKey(predicate=ParamPredicate(name=f"mup {rate} {decay}", fn=partial(_among, ids)))
            overrides[key] = {"max_lr": config.lr * rate, "min_lr": (config.min_lr or 0.0) * rate, "wd_mult": decay}
        return overrides


def _among(ids: set[int], parameter: Tensor) -> bool:
    return id(parameter) in ids


def _gpt(chunk: nn.Module) -> Any:
    if not isinstance(model := wrappers_of(chunk)[-1], GPTModel):
        raise UsageError(f"apply_mup takes a GPTModel, not a {type(model).__name__}. For others, use Scaling itself.")
    return model


class _TiedEmbedding(nn.Module):
    """Stands for the embedding that the head shares."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight


def _as_in_whole_model(model: Any) -> Any:
    """The chunk with its layers numbered through, and a last stage's copy of a tied embedding under that name."""
    layers = nn.ModuleDict({str(layer.layer_number - 1): layer for layer in model.decoder.layers})
    children = {"decoder": view_of(model.decoder, layers=layers)}
    if model.post_process and model.share_embeddings_and_output_weights and not hasattr(model, "embedding"):
        children["embedding"] = nn.ModuleDict({"word_embeddings": _TiedEmbedding(model.output_layer.weight)})
    return view_of(model, **children)


def _whole_shapes(view: Any) -> Shapes:
    config, shapes, declared = view.config, {}, _declared_shapes(view)
    for name, parameter in view.named_parameters(remove_duplicate=False):
        shape = list(parameter.shape)
        if getattr(parameter, "tensor_model_parallel", False):
            of_expert = ".experts." in name
            shape[parameter.partition_dim] *= (
                config.expert_tensor_parallel_size if of_expert else config.tensor_model_parallel_size
            )
        shapes[name] = declared.get(parameter, tuple(shape))
    return shapes


def _declared_shapes(view: nn.Module) -> dict[Tensor, tuple[int, ...]]:
    """Megatron marks a weight as a shard only when it draws it, which it skips if the weights are to be loaded."""
    shapes: dict[Tensor, tuple[int, ...]] = {}
    layers: list[Any] = list(view.modules())
    for layer in layers:
        if isinstance(layer, VocabParallelEmbedding):
            shapes[layer.weight] = layer.num_embeddings, layer.embedding_dim
        elif isinstance(layer, ColumnParallelLinear | RowParallelLinear) and layer.weight is not None:
            shapes[layer.weight] = layer.output_size, layer.input_size
    return shapes


def _scaling(view: Any, base: Any, output_mult: float) -> Scaling:
    shapes = _whole_shapes(view)
    options: dict[str, Any] = {"shapes": shapes, "partial": True, "init": "constant", "output_mult": output_mult}
    options["readouts"] = {"output_layer": None}
    # With a fixed number of key heads or a fixed size of expert, these would look like readouts.
    options["roles"] = dict.fromkeys(("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"), "hidden")
    # A shared expert's gate sums over the width, and is no module whose input could be scaled.
    options["roles"]["shared_experts.gate_weight"] = "hidden"
    if isinstance(base, str | os.PathLike):
        return Scaling.from_base_shapes(view, base, **options)
    if isinstance(base, int):
        narrow, delta = (_resized(shapes, times * base / view.config.hidden_size) for times in (1, 2))
        return Scaling.from_models(view, narrow, delta, **options)
    narrow = _whole_shapes(_as_in_whole_model(base))
    if base.config.hidden_size == view.config.hidden_size:  # no axis differs, so none would be known as a width
        return Scaling.from_models(view, narrow, _resized(narrow, 2), **options)
    return Scaling.from_models(view, narrow, **options)


def _resized(shapes: Mapping[str, tuple[int, ...]], factor: float) -> Shapes:
    """The shapes of a model whose every width is `factor` times this one's."""
    resized = {}
    for name, shape in shapes.items():
        owner = name.rpartition(".")[0]
        fixed = len(shape) if owner.endswith(_BY_HEAD) else int(owner.endswith(_FIXED_ROWS))
        resized[name] = shape[:fixed] + tuple(max(1, round(size * factor)) for size in shape[fixed:])
    return resized


def _attention_scales(chunks: list[Any], base_head_dim: int) -> dict[Any, float]:
    config = chunks[0].config
    scale = attention_scale(config.kv_channels, base_head_dim)
    if config.softmax_scale is not None or base_head_dim == config.kv_channels:
        return {}
    cores = [each.core_attention for chunk in chunks for each in chunk.modules() if isinstance(each, Attention)]
    if config.multi_latent_attention or not all(isinstance(core, DotProductAttention) for core in cores):
        raise UsageError(
            "this attention fixes its scale when it is built. Keep the head size of the base model, or build the "
            f"model with softmax_scale={scale!r} in its config."
        )
    return {core: scale / (core.layer_number if config.apply_query_key_layer_scaling else 1) for core in cores}
