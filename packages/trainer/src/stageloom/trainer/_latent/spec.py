"""What a run with a `hiddens` section trains, settled and tried out before any rank starts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.core._internal import one_thread
from stageloom.trainer._data.base import Data
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._hub import first_line, locate, read_json
from stageloom.trainer._latent.config import HiddensConfig
from stageloom.trainer._latent.data import pair_microbatch
from stageloom.trainer._latent.model import LatentTransformer
from stageloom.trainer._latent.module import blaming_the_config, build_hiddens
from stageloom.trainer._latent.t5 import HEAD, SHARED, empty_t5, scratch_settings, stored_keys, t5_targets
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.model import Model, ModelSpec, Size
from stageloom.trainer._model.overrides import overridden
from stageloom.trainer._model.pretrained import open_checkpoint
from stageloom.trainer._model.sizes import resized_section, resized_settings
from stageloom.trainer._model.weights import INDEX, WeightFiles

_MAX_LAYERS = 1024
# Two embeddings, the latent and the head.
_OTHER_BLOCKS = 4
_PERCEIVER_HEADS = 4
S = TypeVar("S", bound="LatentSpec")


@dataclass(frozen=True, kw_only=True)
class LatentSpec(ModelSpec):
    """A T5 with a hiddens module between its halves."""

    hiddens: HiddensConfig
    #: What the model has to be told of the run: for its export, and for the banner.
    data: DataConfig
    micro_batch: int
    #: The width of what the decoder is given.
    latent_size: int = 0
    #: The names of the hidden loss and of the diagnostics. Each is a mean over the examples.
    figures: tuple[str, ...] = ()

    @property
    def runs_user_code(self) -> bool:
        return bool(self.hiddens.classes)

    def build(self) -> Model:
        return LatentTransformer(self)

    def resized(self, size: Size) -> Self:
        transform, loss = (
            {name: _resized_entry(name, entry, self.size().width, size.width) for name, entry in entries.items()}
            for entries in (self.hiddens.transform, self.hiddens.loss)
        )
        spec = replace(self, hiddens=replace(self.hiddens, transform=transform, loss=loss), checkpoint=None)
        if self.config.name:
            return _completed(replace(spec, settings=resized_settings(self, size)))
        config = resized_section(self.config, size)
        settings = scratch_settings(config, self.vocabulary, self.settings["eos_token_id"])
        return _completed(replace(spec, config=config, settings=settings))

    def sections(self) -> dict[str, Any]:
        return {"model": self.config, "hiddens": self.hiddens}

    def divided_sizes(self) -> Mapping[str, int]:
        return {"attention heads": self.transformers_config().num_heads}

    def fitted_to(self, data: Data, run: Path) -> Self:
        assert isinstance(data, TokenData)
        return replace(self, data=replace(self.data, sequence_length=data.length))


def describe_latent_model(config: ModelConfig, *, vocabulary: int, end: int, **fields: Any) -> LatentSpec:
    """`end` is the tokenizer's end token."""
    settings, weights = (
        _pretrained(config, vocabulary) if config.name else (scratch_settings(config, vocabulary, end), None)
    )
    return _completed(
        LatentSpec(config=config, blocks=0, vocabulary=0, settings=settings, checkpoint=weights, **fields)
    )


def _completed(spec: S) -> S:
    config, settings, checkpoint = spec.config, spec.settings, spec.checkpoint
    model = empty_t5(settings)
    sizes = model.config
    if checkpoint:
        stored_keys(model, checkpoint)
    if config.lora_rank:
        t5_targets(model, config.lora_targets)
    blocks = sizes.num_layers + sizes.num_decoder_layers + _OTHER_BLOCKS
    latent_size, figures = _try_out(spec.hiddens, sizes.d_model, spec.seed)
    return replace(spec, blocks=blocks, vocabulary=sizes.vocab_size, latent_size=latent_size, figures=figures)


def _pretrained(config: ModelConfig, vocabulary: int) -> tuple[dict[str, Any], WeightFiles | None]:
    name = config.name or ""
    folder = locate(name, ["config.json", "generation_config.json", INDEX], config.revision)
    settings = read_json(folder / "config.json", "the model's config")
    if settings.get("model_type") != "t5" or settings.get("quantization_config"):
        raise UsageError(
            f"a hiddens section trains a T5 that is not quantized, and model.name={name} has the model_type "
            f"{settings.get('model_type')}. Use one such as google-t5/t5-small, or leave model.name out."
        )
    settings = overridden(settings, config.overrides)
    for key in ("num_layers", "num_decoder_layers"):
        if (layers := settings.get(key)) is not None and not (isinstance(layers, int) and 1 <= layers <= _MAX_LAYERS):
            raise UsageError(f"model.name={name} has {key}={layers!r}; from 1 to {_MAX_LAYERS:,} are supported")
    is_tied = settings.get("tie_word_embeddings") is not False
    start = settings.get("decoder_start_token_id")
    settings = {"scale_decoder_outputs": is_tied, **settings, "tie_word_embeddings": is_tied}
    settings["decoder_start_token_id"] = settings.get("pad_token_id") or 0 if start is None else start
    try:
        rows = empty_t5(settings).config.vocab_size
    except Exception as error:
        raise UsageError(f"transformers cannot build {folder / 'config.json'}: {first_line(error)}") from None
    if vocabulary > rows:
        raise UsageError(
            f"the tokenizer has {vocabulary:,} tokens, and model.name={name} has embeddings for {rows:,}. "
            "Use the model's own tokenizer."
        )
    if config.from_scratch:
        return settings, None
    checkpoint = open_checkpoint(name, folder)
    has_both = HEAD in checkpoint.entries and SHARED in checkpoint.entries
    return {**settings, "tie_word_embeddings": not has_both or checkpoint.same(HEAD, SHARED)}, checkpoint


def _try_out(config: HiddensConfig, width: int, seed: int) -> tuple[int, tuple[str, ...]]:
    """Only a run shows how wide a user's transform makes the latent, and whether the widths fit together."""
    batch = pair_microbatch([([0] * 3, [0] * 3, 0), ([0] * 2, [0] * 2, 0)], (0, 1), torch.device("cpu"))
    with one_thread(), torch.no_grad():
        hiddens = build_hiddens(asdict(config), config.classes, width, seed)
        with blaming_the_config():
            outputs = hiddens(torch.linspace(-1, 1, 6 * width).view(2, 3, width), batch["source_mask"], batch)
            figures = f"{hiddens.loss_prefix or 'hiddens_'}loss", *hiddens.diagnostics(outputs)
    latent = outputs["enc_output"]
    if not (
        isinstance(latent, Tensor) and latent.is_floating_point() and latent.shape[:-1] == outputs["hiddens_mask"].shape
    ):
        raise UsageError(
            f"hiddens.enc_output_name={hiddens.enc_output_name} is not a vector for each position, so the decoder "
            "cannot read it. Name one that is, such as z."
        )
    return latent.shape[-1], figures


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
