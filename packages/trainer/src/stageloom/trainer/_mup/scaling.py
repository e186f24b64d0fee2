"""A run's model and optimizer groups under muP."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import ne
from typing import Any, Protocol, cast, runtime_checkable

import torch
from torch import nn

from stageloom.core import UsageError
from stageloom.models._internal import OwnTensors
from stageloom.mup import Depth, Scaling
from stageloom.schedules import Pipeline
from stageloom.trainer._model.keys import SCORE
from stageloom.trainer._model.model import Model, ModelSpec, Size
from stageloom.trainer._mup.anatomy import Anatomy, no_rule
from stageloom.trainer._mup.config import MupConfig
from stageloom.trainer._mup.factors import Factors, combine, split_groups, spread
from stageloom.trainer._mup.folds import SAME_HEADS, absorbed_multipliers, check_folds, own_record, transformer_record

#: For a group's method. Any other is a form of AdamW.
_RULES: dict[str | None, str] = {"sgd": "sgd", "muon": "muon"}


@runtime_checkable
class AbsorbsScaling(Protocol):
    """A model that takes no multipliers, and says itself how its weights and rates stand in for them."""

    def absorbed_scaling(
        self, mup: MupConfig, base: Model, doubled: Model
    ) -> tuple[Scaling, Iterable[tuple[str, Factors]]]: ...

    def expose_multipliers(self, factors: dict[str, Factors]) -> None:
        """For the coordinate check."""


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
    config: MupConfig
    #: None for a user's own model and for one that absorbs its scaling.
    anatomy: Anatomy | None

    def __getattr__(self, name: str) -> Any:
        if name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    @property
    def initialize(self) -> Callable[[str, nn.Module], None] | None:
        """A user's own modules are drawn by their reset_parameters(), which the scaling has taken over."""
        if (draw := self.model.initialize) is None:
            return None

        @torch.no_grad()
        def initialize(name: str, module: nn.Module) -> None:
            draw(name, module)
            name = module.path if isinstance(module, OwnTensors) else name
            for own, parameter in module.named_parameters(recurse=False):
                if (factor := self.factors[f"{name}.{own}"].initial) != 1:
                    parameter.mul_(factor)
                    # The factor is for the gain, which is one more.
                    if self.anatomy and self.anatomy.is_centred(module) and own == "weight":
                        parameter.add_(factor - 1)

        return initialize

    def describe(self) -> str:
        return f"{self.model.describe()}\n             {self.summary}"

    def record(self) -> dict[str, Any]:
        if not self.has_multipliers:
            return self.model.record()
        module, anatomy = self.model.module, self.anatomy
        folds = transformer_record(module, anatomy, self.scaling) if anatomy else own_record(module, self.scaling)
        return {**self.model.record(), "mup": folds}


def scale_model(model: Model, mup: MupConfig, build: Callable[[ModelSpec], Model]) -> Model:
    """`build` makes the model of another spec as this one was made."""
    if mup.base_width is None:
        return model
    anatomy = None if model.spec.is_custom or isinstance(model, AbsorbsScaling) else Anatomy.of(model.spec)
    module, size, is_pretrained = model.module, model.spec.size(), model.spec.config.is_pretrained
    try:
        spec = replace(model.spec, checkpoint=None).resized(
            Size(mup.base_width, mup.base_heads or size.heads, size.layers)
        )
    except UsageError as error:
        raise UsageError(f"mup.base_width and mup.base_heads do not fit: {error}") from None
    wider = spec.doubled()
    with torch.device("meta"):
        base, doubled = build(spec), build(wider)
    if isinstance(model, AbsorbsScaling):
        (scaling, found), has_multipliers = model.absorbed_scaling(mup, base, doubled), False
    else:
        (scaling, found), has_multipliers = _scale(model, mup, base, doubled, anatomy), not is_pretrained
    if anatomy:  # Its weights have served, and no plan counts them.
        anatomy.probe.to("meta")
    summary = f"muP: {size.width / mup.base_width:g} times the base width of {mup.base_width}"
    if mup.base_layers:
        summary += f", and {size.layers / mup.base_layers:g} times its depth of {mup.base_layers}"
    factors = combine(module, found)
    if is_pretrained:
        factors |= {name: each._replace(initial=1.0) for name, each in factors.items() if _is_loaded(name, model)}
        summary += ". Of the pretrained weights, only the rates are scaled"
    if has_multipliers:
        scaling.apply(module, rescale=True)
    else:
        for name, parameter in module.named_parameters():
            if not parameter.is_meta:  # Some modules are built with their values.
                parameter.detach().mul_(factors[name].initial)
    if anatomy:
        anatomy.probe.to("meta")  # Its values are no longer needed, and no plan counts them.
    return cast("Model", ScaledModel(model, scaling, factors, has_multipliers, summary, mup, anatomy))


def scale_groups(model: Model, pipe: Pipeline, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(model, ScaledModel):
        return groups
    mup = model.config
    split = split_groups(groups, {parameter: model.factors[name] for name, parameter in pipe.named_parameters()})
    scaled = []
    for kind in ("adamw", "sgd", "muon"):
        if own := [group for group in split if _RULES.get(group.get("method"), "adamw") == kind]:
            options = {"scale_weight_decay": mup.scale_weight_decay, "scale_eps": mup.scale_eps and kind == "adamw"}
            scaled += model.scaling.param_groups(pipe, kind, params=own, **options)  # type: ignore[arg-type]
    # A rank whose blocks train nothing still needs a group.
    return scaled or groups


def hidden_matrices(model: Model) -> set[str] | None:
    """The parameters whose inputs and outputs both grow with the width. None without muP."""
    if not isinstance(model, ScaledModel):
        return None
    return {name for name, scale in model.scaling.parameters.items() if scale.role == "hidden"}


def describe_scaling(model: Model) -> str:
    scaled = cast("ScaledModel", model)
    lines = [str(scaled.scaling)]
    if not scaled.config.scale_weight_decay:
        lines.append("\nWith mup.scale_weight_decay=false, the factors on the decay are not used.")
    if not scaled.has_multipliers:
        lines.append("\nThis model has no multipliers. In their place, these rates have a further factor:")
        trained = (name for name, parameter in model.module.named_parameters() if parameter.requires_grad)
        lines += [f"  {name}  {rate:.4g}" for name in trained if (rate := scaled.factors[name].lr) != 1]
    return "\n".join(lines)


def scaling_record(model: Model) -> dict[str, Any] | None:
    """For a checkpoint: JSON values, the same on every rank and in every layout. None without muP."""
    return model.scaling.to_dict() if isinstance(model, ScaledModel) else None


def _is_loaded(name: str, model: Model) -> bool:
    """A run draws the others anew, beside pretrained weights. Adapters keep peft's values."""
    files = model.spec.checkpoint
    if name == SCORE:
        return bool(
            files and SCORE in files.entries and files.entries[SCORE].shape == model.module.get_parameter(SCORE).shape
        )
    return name.partition(".")[0] not in model.added


def _scale(
    model: Model, mup: MupConfig, base: Model, doubled: Model, anatomy: Anatomy | None
) -> tuple[Scaling, Iterable[tuple[str, Factors]]]:
    module, spec, narrow, wider = model.module, model.spec, base.module, doubled.module
    if [each.shape for each in narrow.parameters()] == [each.shape for each in wider.parameters()]:
        raise UsageError(
            f"muP builds model.function={spec.config.function} at other widths, so it must take and use `hidden_size`"
        )
    options = (
        {"init": "constant", "depth": _depth(spec, mup, anatomy)} if anatomy else {"init": _own_init(module, base.spec)}
    )
    scaling = scaling_from(mup, module, narrow, wider, output_mult=mup.output_mult, **options)
    drawn = [(name, Factors(initial=scale.init_scale)) for name, scale in scaling.parameters.items()]
    if anatomy:
        _check_rules(model, base, scaling, anatomy, mup)
    if not anatomy or not spec.config.is_pretrained:
        return scaling, drawn
    multipliers = absorbed_multipliers(module, anatomy, scaling, mup.output_mult)
    return scaling, [*drawn, *((name, Factors.absorbing(factor)) for name, factor in multipliers)]


def _check_rules(model: Model, base: Model, scaling: Scaling, anatomy: Anatomy, mup: MupConfig) -> None:
    """Refuses an architecture whose widths do not all follow its hidden size, or whose multipliers cannot be folded."""
    for path in scaling.readouts:
        role, weight = scaling.parameters.get(f"{path}.weight"), model.module.get_parameter(f"{path}.weight")
        is_inside = path.startswith(f"{anatomy.layers}.") and ".lora_A." not in path and len(weight) > 1
        if is_inside and role and role.role == "readout" and not mup.roles:
            raise no_rule(
                model.module, f"{path}, whose outputs do not grow with the width", "Give it one in mup.roles."
            )
    own, narrow = model.spec.size(), base.spec.size()
    if own.width * narrow.heads != narrow.width * own.heads and not scaling.attention:
        raise no_rule(model.module, "the scale of its attention", SAME_HEADS)
    check_folds(anatomy, scaling)


def _own_init(module: nn.Module, base: ModelSpec) -> str:
    """How the user's function draws its matrices: as torch does, or with one deviation at every width."""
    if any(parameter.is_meta for parameter in module.parameters()):
        return "fan_in"
    votes = 0
    for own, narrow in zip(module.parameters(), base.build().module.parameters(), strict=False):
        if own.dim() == 2 and all(map(ne, own.shape, narrow.shape)) and spread(own) and spread(narrow):
            power = math.log(spread(own) / spread(narrow), own.shape[1] / narrow.shape[1])
            votes += 1 if power > -0.25 else -1
    return "constant" if votes > 0 else "fan_in"


def scaling_from(mup: MupConfig, *models: Any, **options: Any) -> Scaling:
    try:
        return Scaling.from_models(*models, roles=mup.roles, **options)
    except UsageError as error:
        raise UsageError(f"mup: {error}".replace("roles=", "mup.roles")) from None


def _depth(spec: ModelSpec, mup: MupConfig, anatomy: Anatomy) -> Depth | None:
    if mup.base_layers is None:
        return None
    ratio, shrunk = spec.size().layers / mup.base_layers, anatomy.shrunk() * spec.config.from_scratch
    return Depth(anatomy.layers, anatomy.branches(), alpha=mup.depth_alpha, ratio=ratio, shrunk=shrunk)
