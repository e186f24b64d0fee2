"""What a run with a `hiddens` section trains, settled and tried out before any rank starts."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from stageloom.core import UsageError
from stageloom.trainer._data.prepare import load_tokenizer
from stageloom.trainer._distributed.threads import one_thread
from stageloom.trainer._latent.data import pair_microbatch
from stageloom.trainer._latent.module import blaming_the_config, build_hiddens
from stageloom.trainer._latent.t5 import HEAD, SHARED, empty_t5, scratch_settings, stored_keys
from stageloom.trainer._model.hub import first_line, locate, read_json
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.pretrained import open_checkpoint
from stageloom.trainer._model.weights import INDEX, WeightFiles
from stageloom.trainer._train.schema import Config

_MAX_LAYERS = 1024
# Two embeddings, the latent and the head.
_OTHER_BLOCKS = 4


@dataclass(frozen=True)
class LatentSpec(ModelSpec):
    #: The width of what the decoder is given.
    latent_size: int = 0
    #: The names of the hidden loss and of the diagnostics. Each is a mean over the examples.
    figures: tuple[str, ...] = ()


def describe_latent_model(config: Config, vocabulary: int) -> LatentSpec:
    if config.model.name:
        settings, checkpoint = _pretrained(config, vocabulary)
    else:
        settings, checkpoint = scratch_settings(config.model, vocabulary, load_tokenizer(config).eos_id), None
    return latent_spec(config, settings, checkpoint)


def latent_spec(config: Config, settings: dict[str, Any], checkpoint: WeightFiles | None) -> LatentSpec:
    model = empty_t5(settings)
    sizes = model.config
    if checkpoint:
        stored_keys(model, checkpoint)
    if config.model.lora_rank:
        from stageloom.trainer._latent.adapters import t5_targets  # peft takes seconds to import.

        t5_targets(model, config.model.lora_targets)
    blocks = sizes.num_layers + sizes.num_decoder_layers + _OTHER_BLOCKS
    return LatentSpec(blocks, sizes.vocab_size, None, settings, checkpoint, *_try_out(config, sizes.d_model))


def _pretrained(config: Config, vocabulary: int) -> tuple[dict[str, Any], WeightFiles | None]:
    name = config.model.name or ""
    folder = locate(name, ["config.json", "generation_config.json", INDEX], config.model.revision)
    settings = read_json(folder / "config.json", "the model's config")
    if settings.get("model_type") != "t5" or settings.get("quantization_config"):
        raise UsageError(
            f"a hiddens section trains a T5 that is not quantized, and model.name={name} has the model_type "
            f"{settings.get('model_type')}. Use one such as google-t5/t5-small, or leave model.name out."
        )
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
    if config.model.from_scratch:
        return settings, None
    checkpoint = open_checkpoint(name, folder)
    has_both = HEAD in checkpoint.entries and SHARED in checkpoint.entries
    return {**settings, "tie_word_embeddings": not has_both or checkpoint.same(HEAD, SHARED)}, checkpoint


def _try_out(config: Config, width: int) -> tuple[int, tuple[str, ...]]:
    """Only a run shows how wide a user's transform makes the latent, and whether the widths fit together."""
    batch = pair_microbatch([([0] * 3, [0] * 3, 0), ([0] * 2, [0] * 2, 0)], (0, 1), torch.device("cpu"))
    with one_thread(), torch.no_grad():
        hiddens = build_hiddens(asdict(config.hiddens), config.hiddens.classes, width, config.run.seed)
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
