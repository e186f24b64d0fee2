"""Which weights can take each of a model's multipliers: for `stageloom export`, or for pretrained weights."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from stageloom.core import UsageError
from stageloom.mup import Scaling
from stageloom.trainer._export.folding import VERSION, Fold
from stageloom.trainer._model.families import Family
from stageloom.trainer._mup.factors import outputs_of

_LAST_OF_BRANCH = ("o_proj", "c_proj", "down_proj", "experts.down_proj")
_HEAD = "lm_head"


def family_record(model: Any, family: Family, scaling: Scaling) -> dict[str, Any]:
    readouts, untie = dict(scaling.readouts), False
    folds = [*_branch_folds(model, family, scaling), *_attention_folds(model, family, scaling)]
    if hasattr(model, _HEAD) and model.lm_head.weight is model.get_input_embeddings().weight:
        # A small factor on one plus a weight leaves nearly -1, which 16 bits cannot hold well enough.
        untie = family.centred_norms and any(value != 1 for value in (*readouts.values(), *scaling.branches.values()))
        if not untie:
            folds += _output_folds(model, family, f"{family.body}.{family.norm}", readouts.pop(_HEAD, 1.0))
    folds += [Fold(f"{path}.weight", factor) for path, factor in readouts.items()]
    return {"version": VERSION, "untie": untie, "folds": [fold._asdict() for fold in folds if fold.factor != 1]}


def absorbed_multipliers(model: Any, family: Family, scaling: Scaling, output: float) -> Iterator[tuple[str, float]]:
    """Pretrained weights hold the multipliers already, as an export does. `output` is the constant on the logits."""
    for fold in (*_branch_folds(model, family, scaling), *_attention_folds(model, family, scaling)):
        if fold.stop is not None and fold.factor != 1:
            raise UsageError(
                "GPT-2 keeps its queries in one matrix with its keys and values, so their rate cannot be scaled alone. "
                "With pretrained weights, choose mup.base_heads so that the base's heads have the model's size."
            )
        yield fold.parameter, fold.factor
    for path, factor in scaling.readouts.items():
        if path == _HEAD and model.lm_head.weight is (embedding := model.get_input_embeddings()).weight:
            own = next((value for name, value in scaling.branches.items() if model.get_submodule(name) is embedding), 1)
            depths = (f"mtp.depths.{at}.norm" for at in range(len(model.mtp.depths) if hasattr(model, "mtp") else 0))
            for norm in (f"{family.body}.{family.norm}", *depths):
                yield from ((name, factor / own) for name in outputs_of(model, norm))
        else:  # An adapter's first half goes from a width to a fixed size, as a readout does, and gives no logits.
            yield f"{path}.weight", factor / output if ".lora_A." in path else factor


def own_record(model: nn.Module, scaling: Scaling) -> dict[str, Any]:
    """Of a user's own modules, only an nn.Linear that shares nothing is known well enough."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    readouts = {path: model.get_submodule(path) for path, factor in scaling.readouts.items() if factor != 1}
    others = (*scaling.branches.values(), *scaling.attention.values())
    plain = all(type(module) is nn.Linear and uses[id(module.weight)] == 1 for module in readouts.values())
    if not plain or any(factor != 1 for factor in others):
        return {"version": VERSION, "folds": [], "unfolded": scaling.to_dict()}
    folds = [Fold(f"{path}.weight", scaling.readouts[path]) for path in readouts]
    return {"version": VERSION, "folds": [fold._asdict() for fold in folds]}


def is_centred(family: Family, module: nn.Module) -> bool:
    """Whether it multiplies by one plus its weight."""
    return family.centred_norms and type(module).__name__.endswith("RMSNorm")


def _branch_folds(model: nn.Module, family: Family, scaling: Scaling) -> Iterator[Fold]:
    names = {*dict(model.named_modules()), *dict(model.named_parameters())}
    for path, factor in scaling.branches.items():
        last = next((f"{path}.{own}" for own in _LAST_OF_BRANCH if f"{path}.{own}" in names), path)
        yield from [Fold(last, factor)] if ".experts." in last else _output_folds(model, family, last, factor)


def _attention_folds(model: nn.Module, family: Family, scaling: Scaling) -> Iterator[Fold]:
    """Into the queries, after their norm if they have one."""
    for path, factor in scaling.attention.items():
        attention: Any = model.get_submodule(path)
        own = next(own for own in ("q_norm", "q_proj", "c_attn") if hasattr(attention, own))
        for fold in _output_folds(model, family, f"{path}.{own}", factor):
            yield fold._replace(stop=attention.embed_dim) if own == "c_attn" else fold


def _output_folds(model: nn.Module, family: Family, path: str, factor: float) -> Iterator[Fold]:
    offset = float(is_centred(family, model.get_submodule(path)))
    yield from (Fold(name, factor, None, offset) for name in outputs_of(model, path))
