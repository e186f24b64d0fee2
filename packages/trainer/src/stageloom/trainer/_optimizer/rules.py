"""How each parameter is updated. That is settled on the whole model, and the parameter carries it to its rank."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Size, Tensor, nn

from stageloom.core import UsageError
from stageloom.core._internal import show, suggestion
from stageloom.schedules._internal import is_experts
from stageloom.trainer._optimizer.config import OptimizerConfig

_ATTRIBUTE, _SHAPE = "stageloom_update_rule", "stageloom_whole_shape"
#: bitsandbytes' own limit, below which the state stays in fp32.
_FEWEST_FOR_8_BITS = 4096
Names = Mapping[Tensor, Sequence[str]]


class Rule(NamedTuple):
    """One parameter's departures from the `optimizer` section."""

    lr_scale: float = 1.0
    weight_decay: float | None = None
    #: "muon" or "8bit", in an optimizer that leaves the rest to AdamW.
    method: str = ""


def rule_of(parameter: Tensor) -> Rule:
    rule: Rule = vars(parameter).get(_ATTRIBUTE, Rule())
    return rule


def whole_shape(parameter: Tensor) -> Size:
    """The profiler's stand-ins have the shape of one rank's share."""
    return Size(vars(parameter).get(_SHAPE, parameter.shape))


def matches(pattern: str, name: str) -> bool:
    """Whether the glob matches a run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def assign_rules(
    config: OptimizerConfig, model: nn.Module, blocks: Sequence[nn.Module], hidden: Collection[str] | None = None
) -> list[Tensor]:
    """Gives the parameters that it has frozen. Under muP, Muon takes only those that `hidden` names."""
    held, names = set(nn.ModuleList(blocks).parameters()), defaultdict[Tensor, list[str]](list)
    parameter: Tensor
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in held:
            names[parameter].append(name)
    trainable = {parameter: own for parameter, own in names.items() if parameter.requires_grad}
    frozen = [each for each in _matched("frozen", config.frozen, names, "parameter") if each.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(False)
    trained = {parameter: own for parameter, own in names.items() if parameter.requires_grad}
    if frozen and not trained:
        raise UsageError(f"optimizer.frozen={show(config.frozen)} leaves nothing to train")
    scales, decays = (_matched(key, getattr(config, key), trainable) for key in ("lr_scales", "weight_decays"))
    methods: dict[Tensor, str] = {}
    if config.name == "muon":
        methods = dict.fromkeys(_for_muon(config, model, blocks, trained, hidden), "muon")
    elif config.name == "adamw-8bit":  # A rare token's moments would round to zero beside a common one's.
        tables = {p for each in model.modules() if isinstance(each, nn.Embedding) for p in each.parameters()}
        methods = {each: "8bit" for each in trained if each.numel() >= _FEWEST_FOR_8_BITS and each not in tables}
    for parameter in trained:
        vars(parameter)[_SHAPE] = tuple(parameter.shape)
        vars(parameter)[_ATTRIBUTE] = Rule(
            config.lr_scales[scales[parameter]] if parameter in scales else 1.0,
            config.weight_decays[decays[parameter]] if parameter in decays else None,
            methods.get(parameter, ""),
        )
    return frozen


def _matched(key: str, patterns: Collection[str], names: Names, what: str = "trained parameter") -> dict[Tensor, str]:
    """The last pattern that each parameter matches, under any of its names."""
    found: dict[Tensor, str] = {}
    for pattern in patterns:
        own = [each for each, aliases in names.items() if any(matches(pattern, name) for name in aliases)]
        if not own:
            every = [name for aliases in names.values() for name in aliases]
            parts = sorted({part for name in every for part in name.split(".")})
            raise UsageError(
                f"optimizer.{key} has {show(pattern)}, which matches no {what}.{suggestion(pattern, parts)} "
                f"A pattern is a glob over whole parts of a name, such as {every[len(every) // 2]}."
            )
        found |= dict.fromkeys(own, pattern)
    return found


def _for_muon(
    config: OptimizerConfig, model: nn.Module, blocks: Sequence[nn.Module], names: Names, hidden: Collection[str] | None
) -> set[Tensor]:
    """The first block has the embeddings, and the last the head."""
    everyones = set(model.parameters())
    own = [found for block in blocks if (found := everyones.intersection(block.parameters()))]  # Not a teacher's.
    ends = own[0] | own[-1]
    chosen = {each for each in _matrices(model) if each in names and each not in ends and min(each.shape[-2:]) > 1}
    chosen = {each for each in chosen if hidden is None or any(name in hidden for name in names[each])}
    chosen |= _matched(
        "muon_for", config.muon_for, {p: own for p, own in names.items() if p.dim() in (2, 3)}, "matrix"
    ).keys()
    chosen -= _matched("adamw_for", config.adamw_for, names).keys()
    if not chosen:
        raise UsageError(
            "optimizer.name=muon takes the trained linear layers between the first block and the last"
            f"{'' if hidden is None else ' that muP counts as hidden'}, and this run has none. "
            "Name matrices in optimizer.muon_for, or use adamw."
        )
    return chosen


def _matrices(module: nn.Module, *, are_experts: bool = False) -> Iterator[Tensor]:
    """Those that multiply a hidden state, but for routers. A table or a convolution's filters are not among them."""
    if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's name for its linear layers.
        yield from (each for each in module.parameters(recurse=False) if each.dim() == 2)
    elif isinstance(module, nn.MultiheadAttention):
        yield from (each for name, each in module.named_parameters(recurse=False) if name.endswith("proj_weight"))
    elif are_experts:
        yield from (each for each in module.parameters(recurse=False) if each.dim() == 3)
    children = dict(module.named_children())
    experts = [name for name, child in children.items() if name == "experts" or is_experts(child)]
    for name, child in children.items():
        if name != "router" and not (experts and name == "gate"):
            yield from _matrices(child, are_experts=name in experts)
