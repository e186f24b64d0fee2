"""A run's model and optimizer groups under muP."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import ne
from typing import Any, cast

import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.mup import Depth, Scaling
from stageloom.schedules import Pipeline
from stageloom.trainer._model.build import Model, build_model
from stageloom.trainer._model.families import FAMILIES
from stageloom.trainer._model.keys import SCORE
from stageloom.trainer._model.sizes import Size, resized, resized_settings, size_of
from stageloom.trainer._mup.factors import Factors, combine, split_groups, spread
from stageloom.trainer._mup.folds import absorbed_multipliers, family_record, is_centred, own_record
from stageloom.trainer._objectives.multi_token import MultiTokenPrediction
from stageloom.trainer._train.job import Job

#: What a layer adds to the residual stream. The first of these that it has in full.
_BRANCHES = (("post_attention_layernorm", "post_feedforward_layernorm"), ("self_attn", "mlp"), ("attn", "mlp"))


@dataclass(frozen=True)
class ScaledModel:
    """A `Model` under muP."""

    model: Model
    scaling: Scaling
    #: By parameter, what the trainer applies besides the scaling's own factors on the rates.
    factors: dict[str, Factors]
    #: Whether the modules carry the multipliers. If not, they are absorbed in `factors`.
    has_multipliers: bool
    summary: str

    def __getattr__(self, name: str) -> Any:
        if name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    @property
    def initialize(self) -> Callable[[str, nn.Module], None] | None:
        """A user's own modules are drawn by their reset_parameters(), which the scaling has taken over."""
        if (draw := self.model.initialize) is None:
            return None
        family = FAMILIES.get(self.model.spec.settings.get("model_type", ""))

        @torch.no_grad()
        def initialize(name: str, module: nn.Module) -> None:
            draw(name, module)
            for own, parameter in module.named_parameters(recurse=False):
                if (factor := self.factors[f"{name}.{own}"].initial) != 1:
                    parameter.mul_(factor)
                    if family and is_centred(family, module):  # The factor is for the gain, which is one more.
                        parameter.add_(factor - 1)

        return initialize

    def describe(self) -> str:
        return f"{self.model.describe()}\n             {self.summary}"

    def record(self) -> dict[str, Any]:
        if not self.has_multipliers:
            return self.model.record()
        module, kind = self.model.module, self.model.spec.settings.get("model_type")
        folds = family_record(module, FAMILIES[kind], self.scaling) if kind else own_record(module, self.scaling)
        return {**self.model.record(), "mup": folds}


def scale_model(job: Job, model: Model) -> Model:
    mup, module = job.config.mup, model.module
    if mup.base_width is None:
        return model
    size, is_pretrained = size_of(job), bool(job.config.model.name) and not job.config.model.from_scratch
    scaling, found = (_scale_t5 if job.config.hiddens.enabled else _scale)(job, module, *_narrow_and_wider(job))
    has_multipliers = not (is_pretrained or job.config.hiddens.enabled)
    summary = f"muP: {size.width / mup.base_width:g} times the base width of {mup.base_width}"
    if mup.base_layers:
        summary += f", and {size.layers / mup.base_layers:g} times its depth of {mup.base_layers}"
    factors = combine(module, found)
    if is_pretrained:
        added = _added(job, module)
        factors |= {name: each._replace(initial=1.0) for name, each in factors.items() if not name.startswith(added)}
        summary += ". Of the pretrained weights, only the rates are scaled"
    if has_multipliers:
        scaling.apply(module, rescale=True)
    else:
        for name, parameter in module.named_parameters():
            if not parameter.is_meta:  # A hiddens module has its values already.
                parameter.detach().mul_(factors[name].initial)
    return cast("Model", ScaledModel(model, scaling, factors, has_multipliers, summary))


def scale_groups(job: Job, model: Model, pipe: Pipeline, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(model, ScaledModel):
        return groups
    mup, rate = job.config.mup, job.config.optimizer.peak
    split = split_groups(groups, rate, {parameter: model.factors[name] for name, parameter in pipe.named_parameters()})
    scaled = model.scaling.param_groups(
        pipe, "adamw", lr=rate, params=split, scale_weight_decay=mup.scale_weight_decay, scale_eps=mup.scale_eps
    )
    # A rank whose blocks train nothing still needs a group.
    return scaled or groups


def describe_scaling(job: Job, model: Model) -> str:
    scaled = cast("ScaledModel", model)
    lines = [str(scaled.scaling)]
    if not job.config.mup.scale_weight_decay:
        lines.append("\nWith mup.scale_weight_decay=false, the factors on the decay are not used.")
    if not scaled.has_multipliers:
        lines.append("\nThis model has no multipliers. In their place, these rates have a further factor:")
        trained = (name for name, parameter in model.module.named_parameters() if parameter.requires_grad)
        lines += [f"  {name}  {rate:.4g}" for name in trained if (rate := scaled.factors[name].lr) != 1]
    return "\n".join(lines)


def scaling_record(model: Model) -> dict[str, Any] | None:
    """For a checkpoint: JSON values, the same on every rank and in every layout. None without muP."""
    return model.scaling.to_dict() if isinstance(model, ScaledModel) else None


def _added(job: Job, module: nn.Module) -> tuple[str, ...]:
    """How the names begin of what a run draws anew beside pretrained weights. Adapters keep peft's values."""
    stored = job.model.checkpoint.entries.get(SCORE) if job.model.checkpoint else None
    has_score = stored is not None and hasattr(module, "score") and stored.shape == module.get_parameter(SCORE).shape
    return "mtp.", "hiddens.", "latent_projection.", *(() if has_score else (SCORE,))


def _narrow_and_wider(job: Job) -> tuple[Job, Job]:
    """The base model, and one of twice its width. Neither has weights."""
    mup, size = job.config.mup, size_of(job)
    job = replace(job, model=replace(job.model, checkpoint=None))
    try:
        base = resized(job, Size(mup.base_width or 0, mup.base_heads or size.heads, size.layers))
    except UsageError as error:
        raise UsageError(f"mup.base_width and mup.base_heads do not fit: {error}") from None
    # Heads grow in size, so that the keys' and values' widths grow too, however few their heads are.
    doubled = size_of(base)._replace(width=2 * size_of(base).width)
    if job.config.model.function or job.config.hiddens.enabled:
        return base, resized(base, doubled)
    return base, replace(base, model=replace(base.model, settings=resized_settings(base.model.settings, doubled)))


def _scale(job: Job, module: nn.Module, base: Job, doubled: Job) -> tuple[Scaling, Iterable[tuple[str, Factors]]]:
    mup, model = job.config.mup, job.config.model
    narrow, wider = _empty(base), _empty(doubled)
    if [each.shape for each in narrow.parameters()] == [each.shape for each in wider.parameters()]:
        raise UsageError(
            f"muP builds model.function={model.function} at other widths, so it must take and use `hidden_size`"
        )
    options = (
        {"init": _own_init(module, base)} if model.function else {"init": "constant", "depth": _depth(job, module)}
    )
    scaling = _from_models(job, module, narrow, wider, output_mult=mup.output_mult, **options)
    drawn = [(name, Factors(initial=scale.init_scale)) for name, scale in scaling.parameters.items()]
    if not model.name or model.from_scratch:
        return scaling, drawn
    family = FAMILIES[job.model.settings["model_type"]]
    multipliers = absorbed_multipliers(module, family, scaling, mup.output_mult)
    return scaling, [*drawn, *((name, Factors.absorbing(factor)) for name, factor in multipliers)]


def _own_init(module: nn.Module, base: Job) -> str:
    """How the user's function draws its matrices: as torch does, or with one deviation at every width."""
    if any(parameter.is_meta for parameter in module.parameters()):
        return "fan_in"
    head: Any = "score" if base.config.objective.kind == "orm" else "lm"
    votes = 0
    for own, narrow in zip(
        module.parameters(), build_model(base.model, base.config, head=head).module.parameters(), strict=False
    ):
        if own.dim() == 2 and all(map(ne, own.shape, narrow.shape)) and spread(own) and spread(narrow):
            power = math.log(spread(own) / spread(narrow), own.shape[1] / narrow.shape[1])
            votes += 1 if power > -0.25 else -1
    return "constant" if votes > 0 else "fan_in"


def _scale_t5(job: Job, module: nn.Module, base: Job, doubled: Job) -> tuple[Scaling, Iterable[tuple[str, Factors]]]:
    from stageloom.trainer._latent.mup import shapes_like, t5_factors  # Other runs need not wait for T5.

    if job.config.hiddens.loss and len({cast("Any", each.model).latent_size for each in (base, doubled)}) > 1:
        raise UsageError(
            "the latent grows with the model, and so does a loss that sums over it, so muP could not transfer the "
            "loss's weight. Give the transform a latent_size."
        )
    narrow = _empty(base)
    shapes = shapes_like(module, narrow), shapes_like(module, _empty(doubled))
    scaling = _from_models(job, module, *shapes, init="constant")
    return scaling, t5_factors(module, narrow, scaling, job.config.mup)


def _from_models(job: Job, *models: Any, **options: Any) -> Scaling:
    try:
        return Scaling.from_models(*models, roles=job.config.mup.roles, **options)
    except UsageError as error:
        raise UsageError(f"mup: {error}".replace("roles=", "mup.roles")) from None


def _empty(job: Job) -> nn.Module:
    objective = job.config.objective
    with torch.device("meta"):
        model = build_model(job.model, job.config, head="score" if objective.kind == "orm" else "lm")
        if layers := [model.new_layer() for _ in range(objective.mtp_depth)]:
            model.module.add_module("mtp", MultiTokenPrediction(layers, model.hidden_size, norm=model.new_norm))
    return model.module


def _depth(job: Job, module: nn.Module) -> Depth | None:
    mup, kind = job.config.mup, job.model.settings["model_type"]
    if mup.base_layers is None:
        return None
    layers = f"{FAMILIES[kind].body}.{FAMILIES[kind].layers}"
    layer = module.get_submodule(f"{layers}.0")
    branches = next(names for names in _BRANCHES if all(hasattr(layer, name) for name in names))
    ratio, shrunk = (
        size_of(job).layers / mup.base_layers,
        ["c_proj"] * (kind == "gpt2" and job.config.model.from_scratch),
    )
    return Depth(layers, branches, alpha=mup.depth_alpha, ratio=ratio, shrunk=shrunk)
