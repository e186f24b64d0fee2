"""muP for a T5 with a hiddens module. Its multipliers are absorbed in its weights, so it stays a stock T5."""

from collections.abc import Iterator
from operator import mul
from typing import Any

from stageloom.mup import Scaling
from stageloom.trainer._latent.t5 import HEAD, HIDDENS, initial_std
from stageloom.trainer._mup.config import MupConfig
from stageloom.trainer._mup.factors import Factors, outputs_of, spread

_STACKS = ("encoder.block.", "decoder.block.")


def shapes_like(model: Any, other: Any) -> dict[str, tuple[int, ...]]:
    """The shapes that the model's parameters have at the other's width."""
    theirs, shapes = dict(other.named_parameters()), {}
    for name, parameter in model.named_parameters():
        if name.endswith(".relative_attention_bias.weight"):  # A number for each head, however many there are.
            shapes[name] = tuple(parameter.shape)
        elif name in theirs:
            shapes[name] = tuple(theirs[name].shape)
        else:  # A projection is left out at the one width that is the latent's too.
            shapes[name] = tuple(other.config.d_model if n == model.config.d_model else n for n in parameter.shape)
    return shapes


def t5_factors(model: Any, base: Any, scaling: Scaling, mup: MupConfig) -> Iterator[tuple[str, Factors]]:
    yield from ((name, Factors(initial=factor)) for name, factor in _as_at_the_base(model, base, scaling))
    yield from ((name, Factors.absorbing(factor)) for name, factor in _multipliers(model, base, scaling, mup))
    if mup.base_layers is None:
        return
    depth, alpha = model.config.num_layers / mup.base_layers, mup.depth_alpha
    inside = Factors(lr=depth ** (alpha - 1), eps=depth**-alpha if mup.scale_eps else 1.0)
    yield from ((name, inside) for name, _ in model.named_parameters() if name.startswith(_STACKS))
    for path, _ in model.named_modules():
        if path.startswith(_STACKS) and path.endswith((".o", ".wo")):
            yield from ((name, Factors.absorbing(depth**-alpha)) for name in outputs_of(model, path))


def expose_multipliers(model: Any, factors: dict[str, Factors]) -> None:
    """For the coordinate check, to which an output that shrinks looks like a fault. Training stays the same.

    Only transformers' own forward applies them, and not the pipeline's blocks.
    """

    def take(name: str) -> float:
        inverse = Factors.absorbing(factors[name].weight_decay)
        factors[name] = Factors(*map(mul, factors[name], inverse))
        return 1 / inverse.lr

    for path, module in model.named_modules():
        if path.endswith("Attention") and not path.startswith(f"{HIDDENS}."):
            module.scaling *= take(f"{path}.q.weight")
    head, *_ = [take(f"{path}.weight") for path in _norms_before_the_head(model)]
    model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0] * head)


def _as_at_the_base(model: Any, base: Any, scaling: Scaling) -> Iterator[tuple[str, float]]:
    """The scaling is for a model that draws with one deviation at every width, and this one does not."""
    theirs, shapes = dict(base.named_parameters()), shapes_like(model, base)
    for name, parameter in model.named_parameters():
        if parameter.dim() < 2:
            continue
        if not name.startswith(f"{HIDDENS}."):
            ratio = initial_std(name, shapes[name], base.config) / initial_std(name, parameter.shape, model.config)
        elif name in theirs and spread(parameter):  # It may be the user's, so only its values show its rule.
            ratio = spread(theirs[name]) / spread(parameter)
        else:
            ratio = (parameter.shape[1] / shapes[name][1]) ** 0.5
        yield name, ratio * scaling[name].init_scale


def _multipliers(model: Any, base: Any, scaling: Scaling, mup: MupConfig) -> Iterator[tuple[str, float]]:
    sizes, readouts = model.config, dict(scaling.readouts)
    head = readouts.pop("lm_head") * mup.output_mult
    if sizes.scale_decoder_outputs:  # T5 divides by the square root of its own width, and should by the base's.
        head *= (sizes.d_model / base.config.d_model) ** 0.5
    if model.lm_head.weight is model.shared.weight:
        yield from ((f"{path}.weight", head) for path in _norms_before_the_head(model))
    else:
        yield HEAD, head
    yield from ((f"{path}.weight", factor) for path, factor in readouts.items())
    for path, _ in model.named_modules():
        if path.endswith("Attention.q"):
            yield from ((name, base.config.d_kv / sizes.d_kv) for name in outputs_of(model, path))


def _norms_before_the_head(model: Any) -> list[str]:
    depths = range(len(model.mtp.depths) if hasattr(model, "mtp") else 0)
    return ["decoder.final_layer_norm", *(f"mtp.depths.{at}.norm" for at in depths)]
