"""A job's model at another width or depth. Every other width of it grows in proportion."""

from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

from transformers import AutoConfig

from stageloom.core import UsageError
from stageloom.trainer._model.model import ModelSpec, describe_model
from stageloom.trainer._train.job import Job

_INNER_WIDTHS = ("intermediate_size", "moe_intermediate_size", "n_inner", "d_ff")
_PERCEIVER_HEADS = 4


class Size(NamedTuple):
    width: int
    heads: int
    layers: int


def size_of(job: Job) -> Size:
    sizes: Any = _complete(job.model.settings) if job.config.model.name else job.config.model
    return Size(sizes.hidden_size, sizes.num_attention_heads, sizes.num_hidden_layers)


def at_width(job: Job, width: int, grow: str | None) -> Size:
    """`grow` is "heads" or "head-size". By default it is what the config's model has done since its base."""
    own, mup = size_of(job), job.config.mup
    if grow is None:
        kept_heads = (mup.base_heads or own.heads) == own.heads and mup.base_width not in (None, own.width)
        grow = "head-size" if kept_heads else "heads"
    if grow == "head-size" or (job.config.model.function and own.heads * width % own.width):
        return own._replace(width=width)
    if own.heads * width % own.width:
        raise UsageError(
            f"a width of {width} is not a whole number of the model's heads, which take {own.width / own.heads:g} "
            "each. Choose other widths, or pass --grow head-size."
        )
    return Size(width, own.heads * width // own.width, own.layers)


def resized(job: Job, size: Size) -> Job:
    own, config, model = size_of(job), job.config, job.config.model
    transform, loss = (
        {name: _resized_entry(name, entry, own.width, size.width) for name, entry in entries.items()}
        for entries in (config.hiddens.transform, config.hiddens.loss)
    )
    config = replace(config, hiddens=replace(config.hiddens, transform=transform, loss=loss))
    if model.name and config.hiddens.enabled:
        from stageloom.trainer._latent.spec import latent_spec  # Other runs need not wait for T5.

        spec: ModelSpec = latent_spec(config, resized_settings(job.model.settings, size), None)
    elif model.name:
        settings = resized_settings(job.model.settings, size)
        spec = replace(job.model, settings=settings, blocks=job.model.blocks + size.layers - own.layers)
    else:
        if not model.function and size.width % (2 * size.heads):
            raise UsageError(f"a Llama of width {size.width} cannot have {size.heads} heads of an even size")
        shared = model.num_key_value_heads and _shared_heads(model.num_key_value_heads, own.heads, size.heads)
        inner = model.intermediate_size and _in_proportion(model.intermediate_size, own.width, size.width)
        model = replace(model, hidden_size=size.width, num_attention_heads=size.heads, num_hidden_layers=size.layers)
        decoder = model.num_decoder_layers and _in_proportion(model.num_decoder_layers, own.layers, size.layers)
        model = replace(model, num_key_value_heads=shared, intermediate_size=inner, num_decoder_layers=decoder)
        config = replace(config, model=model)
        # Describing a user's own model would build it, and only its depth changes what is said of it.
        is_same = model.function and size.layers == own.layers
        spec = job.model if is_same else describe_model(config, job.model.vocabulary)
    return replace(job, config=config, model=spec, blocks=job.blocks + spec.blocks - job.model.blocks)


def resized_settings(settings: dict[str, Any], size: Size) -> dict[str, Any]:
    """`settings` is a config.json."""
    own = _complete(settings)
    width, heads = own.hidden_size, own.num_attention_heads
    head_size = getattr(own, "head_dim", None) or width // heads
    new_size, rest = divmod(head_size * size.width * heads, width * size.heads)
    if rest or size.width % size.heads or (new_size % 2 and own.model_type not in ("gpt2", "t5")):
        raise UsageError(f"this model cannot have a width of {size.width} with {size.heads} heads of an even size")
    changes: dict[str, Any] = {"hidden_size": size.width, "num_attention_heads": size.heads}
    changes |= {key: _in_proportion(n, width, size.width) for key in _INNER_WIDTHS if (n := getattr(own, key, None))}
    if shared := getattr(own, "num_key_value_heads", None):
        changes |= {"num_key_value_heads": _shared_heads(shared, heads, size.heads), "head_dim": new_size}
    if own.model_type == "t5":
        decoder = _in_proportion(own.num_decoder_layers, own.num_layers, size.layers)
        changes |= {"head_dim": new_size, "num_decoder_layers": decoder}
    if scalar := getattr(own, "query_pre_attn_scalar", None):
        changes["query_pre_attn_scalar"] = _in_proportion(scalar, head_size, new_size)
    if size.layers != own.num_hidden_layers:
        changes["num_hidden_layers"] = size.layers
        if kinds := getattr(own, "layer_types", None):
            changes["layer_types"] = list(islice(cycle(kinds), size.layers))
    kept = {key: value for key, value in settings.items() if key not in changes}
    return kept | {own.attribute_map.get(key, key): value for key, value in changes.items()}


def _resized_entry(name: str, entry: dict[str, Any], old: int, new: int) -> dict[str, Any]:
    """A transform or a loss of the hiddens section. A Perceiver's heads keep their size, since their scale is fixed."""
    resized = {**entry, "hidden_size": new} if entry.get("hidden_size") == old else dict(entry)
    if entry["cls_name"] == "perceiver" and resized.get("hidden_size", new) == new != old:
        heads = entry.get("num_attention_heads", _PERCEIVER_HEADS)
        if heads * new % old:
            raise UsageError(
                f"a width of {new} is not a whole number of the heads of hiddens.transform.{name}, which take "
                f"{old / heads:g} each"
            )
        resized["num_attention_heads"] = heads * new // old
    return resized


def _complete(settings: dict[str, Any]) -> Any:
    return AutoConfig.for_model(**settings)


def _in_proportion(value: int, old: int, new: int) -> int:
    return max(1, round(value * new / old))


def _shared_heads(shared: int, old: int, new: int) -> int:
    return max(count for count in range(1, _in_proportion(shared, old, new) + 1) if new % count == 0)
