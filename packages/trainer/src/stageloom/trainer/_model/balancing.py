"""The loss by which a model's own forward balances its experts, as a sum that each layer adds to.

balancing = find_balancing(model, config.balancing_weight)     # None if there is nothing to add
with balancing.recording(layer) as logits:                     # or the whole model
    hidden = layer(...)
load = balancing.add(load, logits, token_counts(batch))        # None at first; hand it on to the next block
balancing.report(load)                                         # in the last; or weight * balancing.loss(load)
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stageloom.core import UsageError, add_loss, current_step
from stageloom.models._rows.masks import Lengths, Shared, real_tokens
from stageloom.models._rows.probing import is_near, on_the_side
from stageloom.models._rows.twin import Sketching, build_twin, language_class, some_tokens
from stageloom.schedules import split_tokens, sum_tokens

BALANCING_LOSS = "balancing_loss"
_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class Balancing:
    """The Switch Transformer's loss, with the layers pooled as transformers pools them. An even load gives `top_k`."""

    weight: float
    top_k: int
    #: Each router's name within its layer, and where its output has the logits.
    routers: tuple[tuple[str, int | None], ...]
    #: Classes that some layers have under such a name, and that the model leaves out, such as a router by hash.
    others: frozenset[str] = frozenset()

    @contextmanager
    def recording(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """The logits that the routers in `module` give inside the context."""
        logits: list[Tensor] = []

        def record(index: int | None, _: nn.Module, __: Any, output: Any) -> None:
            logits.append(output if index is None else output[index])

        with ExitStack() as hooks:
            for name, part in module.named_modules():
                for ending, index in self.routers:
                    if f".{name}".endswith(f".{ending}") and self.others.isdisjoint(_class_names(part)):
                        hooks.enter_context(part.register_forward_hook(partial(record, index)))
            yield logits

    def add(self, load: Tensor | None, logits: Sequence[Tensor], tokens: Tensor | None = None) -> Tensor | None:
        """[2, experts]: how often each expert was chosen, and its summed probability, over this rank's tokens."""
        for each in logits:
            probabilities = each.flatten(0, -2).softmax(-1, dtype=torch.promote_types(each.dtype, torch.float32))
            chosen = probabilities.topk(self.top_k).indices
            both = torch.stack([torch.zeros_like(probabilities).scatter_(1, chosen, 1), probabilities])
            both = both if tokens is None else both * tokens
            load = both.sum(1) if load is None else load + both.sum(1)
        return load

    def loss(self, load: Tensor) -> Tensor:
        counts, probabilities = load[0].detach(), load[1]
        tokens = (counts.sum() / self.top_k).clamp(min=1)
        return ((counts / tokens) * (probabilities / tokens)).sum() * len(counts)

    def report(self, load: Tensor) -> None:
        add_loss(BALANCING_LOSS, self.loss(sum_tokens(load)), weight=self.weight, mean="microbatch")


def find_balancing(model: Any, weight: float | None = None) -> Balancing | None:
    """`weight` takes the place of the model's own coefficient. A rule that is not shown to be ours is refused."""
    config = model.config.get_text_config(decoder=True)
    holders = (model, config, *(getattr(config, name) for name in config.sub_configs))
    own = next(
        (float(getattr(each, name) or 0) for each in holders for name in _COEFFICIENTS if hasattr(each, name)), 0
    )
    if not (own if weight is None else weight):
        return None
    name, fix = type(model).__name__, "Set model.balancing_weight=0 to train without one."
    try:
        with on_the_side():
            found = _probe(build_twin(model.config, language_class(model.config, type(model))), own)
    except Exception as error:
        raise UsageError(f"the balancing loss of {name} cannot be computed layer by layer: {error}. {fix}") from error
    if found is None and weight:
        raise UsageError(f"model.balancing_weight={weight}, but {name} has no balancing loss. Leave it out.")
    return found and replace(found, weight=weight or own)


def token_counts(batch: Mapping[str, Any]) -> Tensor | None:
    """[tokens, 1]: how many times each of this rank's counts, or None if all do once.

    Padding does not, and a shared prompt counts once for each answer.
    """
    if (ids := batch.get("input_ids")) is None:
        return None
    (rows, width), shared, step = ids.shape, batch.get("shared"), current_step()
    lengths = tuple(map(tuple, batch.get("lengths") or [[width]] * rows))
    if not shared and sum(map(sum, lengths)) == rows * width and not (step and step.context):
        return None
    return split_tokens(_counts(lengths, shared, width, ids.device), fill=0).reshape(-1, 1)


@lru_cache(maxsize=8)  # Every layer asks for a microbatch's.
def _counts(lengths: Lengths, shared: Shared, width: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # A backward will save it.
        if not shared:
            return real_tokens(lengths, width, device)
        counts = [count for _, *answers in shared for count in (len(answers) or 1, *[1] * len(answers))]
        return torch.from_numpy(np.repeat(counts, lengths[0])[None]).to(device, non_blocking=True)


def _class_names(module: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]


def _probe(twin: Any, coefficient: float) -> Balancing | None:
    tokens, start = some_tokens(twin, 2, 7), torch.zeros((), requires_grad=True)
    run = partial(twin, input_ids=tokens, labels=tokens, use_cache=False, return_dict=True)
    # By id, the innermost module that gave each tensor. Holding the tensor keeps its id its own.
    sources: dict[int, tuple[Tensor, nn.Module, str, int | None]] = {}

    def note(name: str, module: nn.Module, _: Any, output: Any) -> None:
        for index, each in enumerate(output) if isinstance(output, tuple) else [(None, output)]:
            sources.setdefault(id(each), (each, module, re.sub(r"^.*\.\d+\.", "", name), index))

    with Sketching():
        without = run(output_router_logits=False).loss
        twin.get_input_embeddings().register_forward_hook(lambda _, __, output: output + start)
        for name, module in twin.named_modules():
            module.register_forward_hook(partial(note, name))
        output = run(output_router_logits=True)
        if not isinstance(output.get("aux_loss"), Tensor):
            return None
        found = [sources[id(each)] for each in output.router_logits]
        routers = tuple(dict.fromkeys((ending, index) for _, _, ending, index in found))
        counted = {name for _, module, _, _ in found for name in _class_names(module)}
        namesakes = (module for _, module, ending, _ in sources.values() if ending in dict(routers))
        rule = Balancing(coefficient, 1, routers, frozenset({type(each).__name__ for each in namesakes} - counted))
        with rule.recording(twin) as logits:
            output = run(output_router_logits=True)
    expected = output.aux_loss
    if not is_near(without + coefficient * expected, output.loss, 1e-6):
        raise ValueError(f"its forward does not add {coefficient} times its aux_loss")
    for top_k in range(1, logits[0].shape[-1] + 1):
        balancing = replace(rule, top_k=top_k)
        load = balancing.add(None, logits)
        if load is not None and is_near(ours := balancing.loss(load), expected):
            gradients = (torch.autograd.grad(each, logits, retain_graph=True) for each in (ours, expected))
            if all(map(partial(is_near, tolerance=1e-3), *gradients)):
                return balancing
    raise ValueError("it is not the Switch Transformer's loss over all layers")
