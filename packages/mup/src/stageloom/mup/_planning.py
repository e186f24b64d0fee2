"""From a model's shapes and the base model's to each parameter's role and each module's multiplier."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from stageloom.core import UsageError
from stageloom.mup._depth import Depth, place
from stageloom.mup._layouts import Layout, Owner, default_fan, is_embedding, is_layer, layout_of, product
from stageloom.mup._names import join, listed, matching
from stageloom.mup._plan import INITS, Plan
from stageloom.mup._readout import MuReadout
from stageloom.mup._rules import READOUTS, ROLES, BaseShape, ParameterScale, Shape, at_base, relative_std
from stageloom.mup._survey import Survey

Readouts = Sequence[str] | Mapping[str, str | None]


@dataclass(frozen=True)
class Options:
    """What the user may set of a scaling."""

    init: str
    roles: Mapping[str, str] = field(default_factory=dict)
    readouts: Readouts = ()
    transposed: Sequence[str] = ()
    output_mult: float = 1.0
    #: With its ratio filled in.
    depth: Depth | None = None
    partial: bool = False


class Planner:
    """Works out a Plan from a model and its base shapes."""

    def __init__(
        self, survey: Survey, shapes: Mapping[str, Shape], bases: Mapping[str, BaseShape], options: Options
    ) -> None:
        _check(options)
        self._survey, self._shapes, self._bases, self._options = survey, shapes, bases, options
        self._ratio = (options.depth.ratio if options.depth else None) or 1.0
        self._roles = {name: role for key, role in options.roles.items() for name in self._matching([key], "roles")}
        self._transposed = self._matching(options.transposed, "transposed")
        self._shrunk = self._matching(options.depth.shrunk if options.depth else (), "Depth's shrunk")
        given = options.readouts
        named = given if isinstance(given, Mapping) else dict.fromkeys(listed(given))
        self._named = {
            path: source
            for pattern, source in named.items()
            for path in matching(survey.modules, pattern, "readouts", partial=options.partial)
        }

    def plan(self) -> Plan:
        scales = {name: self._classify(name) for name in self._survey.tensors}
        inputs = self._readouts(scales)
        parameters = {name: replace(s, init_scale=self._init_scale(name, scales, inputs)) for name, s in scales.items()}
        if not (inputs or self._roles or self._options.partial) and any(s.fan_out != 1 for s in scales.values()):
            raise UsageError(
                "the model has no readout, a layer from a width to a fixed size, so its outputs would get no "
                "1/width multiplier. Name the module in readouts=, or use a MuReadout. For a part of a model, pass "
                "partial=True."
            )
        alpha = self._options.depth.alpha if self._options.depth else 1.0
        return Plan(parameters, dict(self._survey.aliases), inputs, self._branches(), {}, self._options.init, alpha)

    def _matching(self, patterns: Sequence[str], option: str) -> set[str]:
        names, partial = self._survey.shapes(), self._options.partial
        found = (name for pattern in listed(patterns) for name in matching(names, pattern, option, partial=partial))
        return {self._survey.aliases.get(name, name) for name in found}

    def _layout(self, name: str, owner: Owner) -> Layout:
        return layout_of(owner, self._bases[name], name in self._transposed)

    def _ratios(self, name: str, layout: Layout) -> dict[int, float]:
        axes = list(enumerate(zip(self._shapes[name], self._bases[name], strict=True)))[layout.stacked :]
        return {axis: size / base for axis, (size, base) in axes if base}

    def _classify(self, name: str) -> ParameterScale:
        owners = self._survey.owners[name]
        # A tied matrix is an embedding first.
        owner = next((owner for owner in owners if is_embedding(owner.module)), owners[0])
        layout = self._layout(name, owner)
        ratios = self._ratios(name, layout)
        role = self._roles.get(name) or self._role(name, owner, layout, ratios)
        if role in READOUTS and (owner.own != "weight" or is_embedding(owner.module) or layout.fan_in is None):
            raise UsageError(f"{name} cannot be a {role}: it is not the matrix that multiplies its module's input")
        last = ratios[max(ratios)] if ratios else 1.0
        wide_in = last if layout.fan_in is None else ratios.get(layout.fan_in, last)
        wide_out = 1.0 if layout.fan_out is None else ratios.get(layout.fan_out, 1.0)
        fan_in, fan_out = {
            "fixed": (1.0, 1.0),
            "hidden": (wide_in, wide_out if layout.fan_in in ratios else 1.0),
            **dict.fromkeys(READOUTS, (wide_in, 1.0)),
        }.get(role, (1.0, wide_out if layout.fan_out in ratios else last))
        depth = self._ratio if place(self._options.depth, name) else 1.0
        return ParameterScale(role, self._shapes[name], self._bases[name], fan_in, fan_out, 1.0, depth, layout.stacked)

    def _role(self, name: str, owner: Owner, layout: Layout, ratios: Mapping[int, float]) -> str:
        if not ratios:
            return "fixed"
        if len(ratios) > 2 or (len(ratios) == 2 and set(ratios) != {layout.fan_in, layout.fan_out}):
            raise UsageError(
                f"{name} grows along axes {sorted(ratios)}, and muP has rules only for a fan-in and a fan-out. "
                "Keep the others alike in the base and delta models, or give it a role in roles=."
            )
        if len(ratios) == 2:
            return "hidden"
        if layout.fan_in not in ratios:
            return "vector" if layout.fan_in is None else "input"
        if owner.routes and owner.own == "weight":
            return "router"
        if self._reads_out(owner):
            return "readout"
        # No module's input can be scaled for these. The hidden rule gives updates of the same size.
        is_matrix = layout.stacked or owner.own.startswith("weight_") or owner.own.endswith("_proj_weight")
        return "hidden" if is_matrix else "input"

    def _reads_out(self, owner: Owner) -> bool:
        return owner.own == "weight" and (is_layer(owner.module) or owner.path in self._named)

    def _readouts(self, scales: Mapping[str, ParameterScale]) -> dict[str, float]:
        found, mult = {}, self._options.output_mult
        for name, scale in scales.items():
            for owner in self._survey.owners[name]:
                is_tied = scale.role == "input" and len(self._survey.owners[name]) > 1 and self._reads_out(owner)
                layout = self._layout(name, owner)
                if scale.role in READOUTS:
                    found[owner.path] = (mult if scale.role == "readout" else 1.0) / scale.fan_in
                elif is_tied and layout.fan_in in self._ratios(name, layout):
                    found[owner.path] = mult / scale.fan_out
        modules = self._survey.modules
        for path in (*self._named, *(path for path, module in modules.items() if isinstance(module, MuReadout))):
            if path not in found or self._named.get(path):
                found[path] = mult / self._borrowed_width(path, scales)
        return found

    def _borrowed_width(self, path: str, scales: Mapping[str, ParameterScale]) -> float:
        """For a readout that is handed its weight at each call."""
        aliases = self._survey.aliases
        source = self._named.get(path) or join(path, "weight")
        if scale := scales.get(aliases.get(source, source)):
            if scale.role == "hidden":
                raise UsageError(f"{path} is to be a readout, but {source} is hidden; set its role in roles=")
            return scale.fan_in * scale.fan_out
        if self._named.get(path):
            raise UsageError(f"readouts gives {source!r} as the weight of {path}, and the model has no such parameter")
        owners = self._survey.owners
        widths = {scale.fan_out for name, scale in scales.items() if is_embedding(owners[name][0].module)}
        if len(widths) != 1:
            raise UsageError(f"{path} has no weight of its own; name the one it uses in readouts={{{path!r}: NAME}}")
        return widths.pop()

    def _init_scale(self, name: str, scales: Mapping[str, ParameterScale], inputs: Mapping[str, float]) -> float:
        """The standard deviation that muP wants over the one that the model draws, both relative to the base."""
        scale, owners = scales[name], self._survey.owners[name]
        undone = math.sqrt(self._ratio) if name in self._shrunk else 1.0
        if self._options.init == "constant":
            return relative_std(scale) * undone
        owner, fan = owners[0], default_fan(owners[0])
        if fan is None or self._roles.get(name) == "fixed" or any(is_embedding(each.module) for each in owners):
            return undone
        source = join(owner.path, fan[0])
        if weight := scales.get(self._survey.aliases.get(source, source)):
            growth = product(weight.shape, fan[1]) / product(at_base(weight), fan[1])
        else:
            growth = self._options.output_mult / inputs.get(owner.path, self._options.output_mult)
        return math.sqrt(growth / scale.fan_in if scale.role == "hidden" else growth) * undone

    def _branches(self) -> dict[str, float]:
        if (depth := self._options.depth) is None:
            return {}
        parts = {path: found[1] for path in self._survey.modules if (found := place(depth, path))}
        if parts and (unknown := [branch for branch in depth.branches if branch not in parts.values()]):
            known = ", ".join(dict.fromkeys(part for part in parts.values() if "." not in part))
            raise UsageError(f"Depth's branches has {unknown[0]!r}, and a layer's modules are {known}")
        return {path: self._ratio**-depth.alpha for path, part in parts.items() if part in depth.branches}


def _check(options: Options) -> None:
    if options.init not in INITS:
        raise UsageError(f"init must be 'fan_in' or 'constant', not {options.init!r}")
    if not 0 < options.output_mult < math.inf:
        raise UsageError(f"output_mult must be a positive number, not {options.output_mult}")
    for pattern, role in options.roles.items():
        if role not in ROLES:
            raise UsageError(f"roles gives {pattern!r} the role {role!r}; choose from {', '.join(ROLES)}")
