"""How many tokens each expert got in a step, and DeepSeek's balancing of that through the routers' biases."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stageloom.core import Step, UsageError, current_step, get_backend
from stageloom.core._collectives import for_collective
from stageloom.schedules._internal import is_experts, optional_modules
from stageloom.trainer._model.config import ModelConfig

#: DeepSeek-V3's.
_BIAS_RATE = 1e-3
_BIASES = ("e_score_correction_bias", "expert_bias")


@dataclass(eq=False)
class ExpertLoad:
    """The `finish_step` of a module of experts."""

    experts: int
    #: The module and the name of the buffer that the router adds to its scores, if that is updated.
    bias: tuple[nn.Module, str] | None
    rate: float
    #: Of the last step, over all the replicas.
    counts: Tensor | None = None

    def count(self, step: Step, tokens: Tensor | None, _: nn.Module, args: Any, kwargs: Any) -> None:
        """`tokens` says how many times each one counts."""
        indices = next(each for each in (*args, *kwargs.values()) if not each.is_floating_point()).long()
        indices = indices.flatten(0, -2)
        times = torch.ones_like(indices) if tokens is None else tokens.long().expand_as(indices)
        counts = step.gathered.setdefault(self, indices.new_zeros(self.experts))
        counts.index_add_(0, indices.flatten(), times.flatten())

    @torch.no_grad()
    def __call__(self, step: Step) -> None:
        counts = step.gathered.get(self)
        counts = torch.zeros(self.experts, dtype=torch.long, device=get_backend().device) if counts is None else counts
        if step.replicas:
            dist.all_reduce(counts := for_collective(counts, step.replicas), group=step.replicas)
        self.counts = counts
        if self.bias:
            bias = self.bias[0].get_buffer(self.bias[1])
            # In whole numbers, so that the sign is exact.
            bias.add_((counts.sum() - counts * self.experts).sign().to(bias).view_as(bias), alpha=self.rate)


def track_loads(root: nn.Module, config: ModelConfig) -> bool:
    """Gives each module of experts an `ExpertLoad`, and says whether there is any. Call it before any adapters."""
    rate = (0 if config.is_pretrained else _BIAS_RATE) if config.bias_rate is None else config.bias_rate
    found = [(parent, each) for parent in root.modules() for each in parent.children() if is_experts(each)]
    for parent, experts in found:
        count = len(experts.get_parameter("down_proj"))
        bias = None if config.lora_rank else _bias_in(parent, count)  # At any rate, since a resume may change that.
        vars(experts)["finish_step"] = ExpertLoad(count, bias if rate else None, rate)
    return bool(found)


def check_biases(model: nn.Module, config: ModelConfig) -> None:
    if config.bias_rate and not any(load.bias for _, load in loads_in(model)):
        raise UsageError(
            f"model.bias_rate={config.bias_rate}, but {type(model).__name__} has no router with a bias to balance by, "
            "beside experts in transformers' interface. Leave it out."
        )


def _bias_in(parent: nn.Module, experts: int) -> tuple[nn.Module, str] | None:
    places = [(part, name) for part in parent.modules() for name in _BIASES if torch.is_tensor(getattr(part, name, 0))]
    if len(places) != 1 or (bias := getattr(*places[0])).numel() != experts or bias.requires_grad:
        return None
    if isinstance(bias, nn.Parameter):  # A frozen one would be sharded, and left out of snapshots.
        delattr(*places[0])
        places[0][0].register_buffer(places[0][1], bias.data)
    return places[0]


def is_router_bias(name: str) -> bool:
    return name.rpartition(".")[2] in _BIASES


def loads_in(root: nn.Module) -> list[tuple[str, ExpertLoad]]:
    found = ((name, vars(module).get("finish_step")) for name, module in root.named_modules())
    return [(name, load) for name, load in found if isinstance(load, ExpertLoad)]


@contextmanager
def counting_loads(block: nn.Module, tokens: Tensor | None) -> Iterator[None]:
    """Around a block's forward. An evaluation has no `finish_step`, so what it counts is dropped."""
    step = current_step()
    with ExitStack() as hooks:
        for name, load in loads_in(block) if step and not step.replaying else ():
            count = partial(load.count, step, tokens)  # type: ignore[arg-type]
            hooks.enter_context(block.get_submodule(name).register_forward_pre_hook(count, with_kwargs=True))
        yield


def expert_modules(model: nn.Module, blocks: Sequence[nn.Module], *, is_custom: bool) -> list[str]:
    """What expert ranks share out. In a user's blocks, that includes every module that is called `experts`."""
    held = set(nn.ModuleList(blocks).modules()) - optional_modules(blocks)  # A tower's stay whole on every rank.
    return [
        name
        for name, module in model.named_modules()
        if module in held and (is_experts(module) or (is_custom and name.rpartition(".")[2] == "experts"))
    ]
