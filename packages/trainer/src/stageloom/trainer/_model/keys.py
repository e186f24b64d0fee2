"""How a model's parameters are named and laid out in a checkpoint, for reading and for writing."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.trainer._model.families import Family
from stageloom.trainer._model.weights import WeightFiles

SCORE = "score.weight"
_FLOATS = ("F64", "F32", "F16", "BF16")
_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
# Tables that older releases of transformers saved, and that are now computed.
_OBSOLETE = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")


class Part(NamedTuple):
    """A checkpoint's tensor, and where it goes in a parameter."""

    key: str
    within: tuple[int | slice, ...] = ()


def published_parts(name: str, shape: tuple[int, ...], family: Family) -> list[Part]:
    """The model holds all of a layer's experts in two tensors, and published checkpoints hold each matrix apart."""
    if family.experts is None:
        return [Part(name)]
    layer, gate, up, down = family.experts
    name = name.replace(".mlp.", f".{layer}.")
    if not (match := _EXPERTS.fullmatch(name)):
        return [Part(name)]
    half = shape[1] // 2
    rows = {down: slice(None)} if match[2] == "down_proj" else {gate: slice(half), up: slice(half, None)}
    return [Part(f"{match[1]}.{at}.{own}.weight", (at, part)) for at in range(shape[0]) for own, part in rows.items()]


def find_parts(model: nn.Module, family: Family, checkpoint: WeightFiles) -> dict[Tensor, list[Part]]:
    """Where each parameter is. Only a score head may be absent, since a reward model starts from a language model."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    found: dict[Tensor, list[Part]] = {}
    missing = []
    for parameter, own in names.items():
        options = [parts for name in own for parts in _layouts(name, tuple(parameter.shape), family)]
        parts = next((parts for parts in options if all(part.key in checkpoint.entries for part in parts)), None)
        if own == [SCORE] and (not parts or checkpoint.entries[SCORE].shape != parameter.shape):
            continue
        if parts is None:
            missing.append(next(part.key for part in options[0] if part.key not in checkpoint.entries))
            continue
        for part in parts:
            _check_entry(part.key, tuple(parameter[part.within].shape), checkpoint)
        found[parameter] = parts
    if missing:
        raise UsageError(f"the weights in {checkpoint.folder} lack {_some(missing)}. {_advice(missing)}")
    _check_all_used({part.key for parts in found.values() for part in parts}, family, checkpoint)
    return found


def _layouts(name: str, shape: tuple[int, ...], family: Family) -> Iterator[list[Part]]:
    for parts in (published_parts(name, shape, family), [Part(name)]):
        yield parts
        # A checkpoint of the body alone, as GPT-2's is, has no prefix.
        yield [Part(key.removeprefix(f"{family.body}."), index) for key, index in parts]


def _check_entry(key: str, shape: tuple[int, ...], checkpoint: WeightFiles) -> None:
    entry = checkpoint.entries[key]
    where = f"{key} in {checkpoint.folder / entry.file}"
    if entry.dtype not in _FLOATS:
        raise UsageError(f"{where} is quantized to {entry.dtype}; name the model's 16-bit or 32-bit release")
    if entry.shape != shape:
        raise UsageError(f"{where} has shape {list(entry.shape)}, and its config.json calls for {list(shape)}")


def _check_all_used(used: set[str], family: Family, checkpoint: WeightFiles) -> None:
    """Other heads are harmless. A layer's tensor with no place means that the model is not what its config says."""
    layers = (f"{family.body}.{family.layers}.", f"{family.layers}.")
    if left := [k for k in checkpoint.entries if k not in used and k.startswith(layers) and not _OBSOLETE.fullmatch(k)]:
        raise UsageError(
            f"the weights in {checkpoint.folder} have {_some(left)}, for which a {family.title} with its config.json "
            "has no place. Check that the config and the weights belong together."
        )


def _some(keys: list[str]) -> str:
    return keys[0] + (f" and {len(keys) - 1:,} more" if len(keys) > 1 else "")


def _advice(missing: list[str]) -> str:
    if missing == ["lm_head.weight"]:
        return "It may be a reward model, which needs objective.kind=orm, or a model without its head."
    return "Check that the config and the weights belong together, and that every shard is there."
