"""The public face of a plan."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from stageloom.core import UsageError
from stageloom.mup import _plan, _widths
from stageloom.mup._applying import apply_plan
from stageloom.mup._attach import attach, kind_of, watch_ratios
from stageloom.mup._attention import attention_from_base, attention_from_size, is_amplified
from stageloom.mup._base_shapes import read_base_shapes, write_base_shapes
from stageloom.mup._depth import Depth, count_layers
from stageloom.mup._groups import Splitter, as_groups
from stageloom.mup._layouts import stated_stds
from stageloom.mup._lookup import HasParameters, scale_named, scales_of
from stageloom.mup._names import join
from stageloom.mup._planning import Options, Planner, Readouts
from stageloom.mup._rules import BaseShape, ParameterScale, Shape, optimizer_name, suits_muon
from stageloom.mup._survey import Shapes, Survey, among_ranks, plain_keys, shapes_of
from stageloom.mup._table import table

Model = TypeVar("Model", bound=nn.Module)
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


class Scaling:
    """How each parameter of a model scales from a base model. It is keyed by name, and holds no tensor.

    Make one with `from_models`, `from_base_shapes` or `from_dict`. It serves the model's copies, shards and pipeline
    stages too. The number of experts is never a fan, and Gemma's multiplier on its embeddings stays the base model's.
    """

    def __init__(self, plan: _plan.Plan) -> None:
        if not isinstance(plan, _plan.Plan):
            raise UsageError("make a Scaling with Scaling.from_models(model, base=..., delta=...)")
        self._plan = plan

    @classmethod
    def from_models(
        cls,
        model: nn.Module,
        base: nn.Module | Shapes,
        delta: nn.Module | Shapes | None = None,
        *,
        depth: Depth | None = None,
        roles: Mapping[str, str] | None = None,
        readouts: Readouts = (),
        transposed: Sequence[str] = (),
        output_mult: float = 1.0,
        init: str | None = None,
        shapes: Shapes | None = None,
        partial: bool = False,
    ) -> Scaling:
        """An axis is a width if it differs between `base` and `delta`, or without one between `base` and `model`.

        Only shapes are read, so any of the three may be on the meta device.

        Args:
            model: The model to scale.
            base: The model that was tuned, or its shapes by name.
            delta: A model that differs from `base` along every width, or its shapes.
            depth: Turns on scaling with the number of layers.
            roles: Roles by name or glob, in place of the inferred ones. A pattern that matches nothing is an error.
            readouts: Modules to treat as readouts. For one that is handed its weight at each call, map it to that
                weight, as in `{"head": "embed.weight"}`.
            transposed: Matrices stored as [in, out], other than embeddings, transposed convolutions and GPT-2's.
            output_mult: A constant on every readout's input.
            init: How the model draws its weights, "fan_in" or "constant". By default it is "constant" if the model
                has a config of transformers or Megatron.
            shapes: The whole tensors' shapes by name, where parameters are plain shards. A DTensor needs none.
            partial: The model is one stage, so the base may have more parameters, and it needs no readout.
        """
        survey, narrow = Survey(model), shapes_of(base, "base")
        if depth and depth.ratio is None:
            if partial:
                raise UsageError("a part of a model does not show its depth, so give Depth(ratio=)")
            layers = count_layers(depth, survey.tensors, "the model")
            depth = replace(depth, ratio=layers / count_layers(depth, narrow, "the base model"))
        narrow = _widths.align(survey, narrow, "the base model", depth, partial)
        given = shapes_of(shapes or {}, "shapes")
        whole = survey.global_shapes(given, {name: tuple(shape) for name, shape in narrow.items()})
        wide = whole if delta is None else shapes_of(delta, "delta")
        widths = _widths.differing(narrow, _widths.align(survey, wide, "the delta model", depth, partial))
        if delta is not None and not any(size for shape in widths.values() for size in shape):
            raise UsageError("the base and delta models have the same shapes; make delta wider along every width")
        _widths.warn_of_unmarked(whole, narrow, widths)
        options = Options(init or _usual_init(model), roles or {}, readouts, transposed, output_mult, depth, partial)
        attention = (
            {} if isinstance(base, Mapping) else attention_from_base(survey.modules, Survey(base).modules, depth)
        )
        return cls(_planned(survey, whole, widths, options, attention))

    @classmethod
    def from_base_shapes(
        cls,
        model: nn.Module,
        path: str | os.PathLike[str],
        *,
        base_head_dim: int | None = None,
        depth: Depth | None = None,
        roles: Mapping[str, str] | None = None,
        readouts: Readouts = (),
        transposed: Sequence[str] = (),
        output_mult: float = 1.0,
        init: str | None = None,
        shapes: Shapes | None = None,
        partial: bool = False,
    ) -> Scaling:
        """From a file of microsoft/mup or NeMo. It holds neither the base model's head size nor its depth."""
        if depth and depth.ratio is None:
            raise UsageError("a base-shapes file does not say how deep the base model is, so give Depth(ratio=)")
        survey = Survey(model)
        widths = _widths.align(survey, plain_keys(read_base_shapes(path)), str(path), depth, partial)
        whole = survey.global_shapes(shapes_of(shapes or {}, "shapes"), widths)
        if shapes is None and among_ranks():
            _widths.warn_of_uneven(whole, widths)
        options = Options(init or _usual_init(model), roles or {}, readouts, transposed, output_mult, depth, partial)
        attention = {} if base_head_dim is None else attention_from_size(survey.modules, base_head_dim)
        return cls(_planned(survey, whole, widths, options, attention))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Scaling:
        return cls(_plan.from_dict(data))

    def to_dict(self) -> dict[str, Any]:
        """JSON values with a version, to store with a checkpoint. They are the same in every parallel layout."""
        return _plan.to_dict(self._plan)

    def save_base_shapes(self, path: str | os.PathLike[str]) -> None:
        """Write a file that microsoft/mup and NeMo read."""
        write_base_shapes(path, {name: scale.base_shape for name, scale in self._plan.parameters.items()})

    def apply(self, model: Model, *, rescale: bool | None = None) -> Model:
        """Set the multipliers, and turn the model's own initial values into muP's. No value is rescaled twice.

        `rescale` is True for new weights and False for loaded ones. Without it the values decide, and unless they are
        clearly new, a warning says what was done. Values that look loaded are left alone. Those with too few numbers to
        tell are rescaled. Values of an unknown initialiser, or new ones beside trained ones, raise an error.

        Applying another scaling later changes the multipliers, and leaves the values.
        """
        if rescale is not None and not isinstance(rescale, bool):
            raise UsageError(f"rescale must be True for new weights or False for loaded ones, not {rescale!r}")
        apply_plan(self._plan, model, rescale)
        return model

    def param_groups(
        self,
        model: HasParameters,
        optimizer: str = "adamw",
        *,
        lr: float | Tensor | None = None,
        weight_decay: float | None = None,
        params: Iterable[Any] | None = None,
        exclude: Iterable[Any] = (),
        scale_weight_decay: bool = True,
        scale_eps: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Groups for "adam", "adamw", "sgd" or "muon". Those for Muon hold only the hidden matrices.

        `params` and `exclude` are whatever an optimizer takes, groups included. `options` go into every group.
        Every group states its rate and its decay, which is torch's default if it is left out.
        """
        splitter = Splitter(optimizer_name(optimizer), self._plan.alpha, scale_weight_decay, scale_eps)
        scales = scales_of(self._plan, model)
        if params is None:
            params = [each for each, (_, scale) in scales.items() if splitter.optimizer != "muon" or suits_muon(scale)]
        excluded = {tensor for group in as_groups(exclude) for tensor in group["params"]}
        defaults = {key: value for key, value in (("lr", lr), ("weight_decay", weight_decay)) if value is not None}
        groups = []
        for source, group in enumerate(as_groups(params)):
            kept = [index for index, tensor in enumerate(group["params"]) if tensor not in excluded]
            group |= {key: [group[key][index] for index in kept] for key in ("params", "param_names") if key in group}
            groups += splitter.split(options | defaults | group, source, scales)
        watch_ratios()
        return groups

    def attach(
        self,
        optimizer: AnyOptimizer,
        model: HasParameters,
        *,
        kind: str | None = None,
        scale_weight_decay: bool = True,
        scale_eps: bool = False,
    ) -> AnyOptimizer:
        """Scale an optimizer's groups in place, before it gets a scheduler, and those that are added later.

        Each step then takes its rates from the unscaled groups, so that no schedule can change the ratios. The groups
        of a `param_groups` call that gave no unscaled group follow those of another call at the same `lr`. For separate
        schedules, make all groups in one call, with `params=[{"params": first}, {"params": second}]`.
        """
        name = optimizer_name(kind or kind_of(optimizer))
        splitter = Splitter(name, self._plan.alpha, scale_weight_decay, scale_eps)
        attach(optimizer, splitter, lambda: scales_of(self._plan, model))
        return optimizer

    @property
    def parameters(self) -> Mapping[str, ParameterScale]:
        """A tied parameter is here once, under its first name."""
        return MappingProxyType(self._plan.parameters)

    @property
    def readouts(self) -> Mapping[str, float]:
        """What multiplies the input of each readout and router."""
        return MappingProxyType(self._plan.inputs)

    @property
    def branches(self) -> Mapping[str, float]:
        """What multiplies the output of each module that feeds the residual stream."""
        return MappingProxyType(self._plan.outputs)

    @property
    def attention(self) -> Mapping[str, float]:
        """What multiplies each attention module's own scale."""
        return MappingProxyType(self._plan.attention)

    def __getitem__(self, name: str) -> ParameterScale:
        """By any of a parameter's names."""
        if (scale := scale_named(self._plan, name)) is None:
            raise UsageError(f"the scaling does not know {name}; make it from a model that has every parameter")
        return scale

    def table(self, optimizer: str = "adamw") -> str:
        """Each parameter's role and its factors on the initial values, the learning rate and the decay.

        `init` is the factor on what the model drew. torch draws by the fan-in already, so there it is 1 for a hidden
        matrix, and the square root of the width ratio for a readout or a bias.
        """
        return table(self._plan, optimizer_name(optimizer))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Scaling of {len(self._plan.parameters)} parameters>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scaling) and self._plan == other._plan


def _usual_init(model: nn.Module) -> str:
    return "constant" if stated_stds(model) else "fan_in"


def _planned(
    survey: Survey, whole: dict[str, Shape], widths: dict[str, BaseShape], options: Options, attention: dict[str, float]
) -> _plan.Plan:
    plan = Planner(survey, whole, widths, options).plan()
    for path, module in survey.modules.items():
        if is_amplified(module) and (scale := scale_named(plan, join(path, "weight"))):
            plan.outputs[path] = scale.fan_out**-0.5
    from_shards = any(shape != survey.tensors[name].shape for name, shape in whole.items())
    return replace(plan, attention=attention, from_shards=from_shards)
