"""Puts a plan into effect on a model."""

from torch import jit, nn

from stageloom.core import UsageError
from stageloom.mup import _multipliers, _rescale
from stageloom.mup._attention import restore_attention, scale_attention
from stageloom.mup._layouts import default_fan, stated_stds
from stageloom.mup._lookup import scale_named, scales_of
from stageloom.mup._names import find, join
from stageloom.mup._origin import Held
from stageloom.mup._plan import Plan
from stageloom.mup._survey import Survey


def apply_plan(plan: Plan, model: nn.Module, rescale: bool | None) -> None:
    survey = Survey(model)
    for path, module in survey.modules.items():
        values = (each[key] for each in (plan.inputs, plan.outputs) if (key := find(path, each)) is not None)
        if isinstance(module, jit.ScriptModule) and any(value != 1 for value in values):
            raise UsageError(f"{path} is scripted or traced, so it cannot get its multiplier. Apply the scaling first.")
    scales = scales_of(plan, model)
    held = []
    for name, tensor in survey.tensors.items():
        owners = survey.owners[name]
        fan = default_fan(owners[0])
        source = scale_named(plan, join(owners[0].path, fan[0])) if fan else None
        held.append(Held(name, tensor, owners, scales[tensor][1], source))
    for module in survey.modules.values():
        _multipliers.clear(module)
        _rescale.clear(module)
        restore_attention(module)
    for path, module in survey.modules.items():
        if (found := find(path, plan.inputs)) is not None:
            _multipliers.multiply_input(module, plan.inputs[found])
        if (found := find(path, plan.outputs)) is not None:
            _multipliers.multiply_output(module, plan.outputs[found])
        if (found := find(path, plan.attention)) is not None:
            scale_attention(module, plan.attention[found])
    _rescale.rescale(held, plan.init, stated_stds(model), rescale)
    if plan.init == "fan_in":
        _rescale.follow_resets(held)
