"""Fetches and checks the model that `model.name` names."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.models._rows.rotary import context_of
from stageloom.trainer._hub import PROCESSOR_FILES, first_line, locate, read_json
from stageloom.trainer._model.adapters import check_adapters
from stageloom.trainer._model.architecture import empty_model, untied
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.keys import StoredModel
from stageloom.trainer._model.overrides import overridden
from stageloom.trainer._model.quantized_files import dequantizing, without_bitsandbytes
from stageloom.trainer._model.supported import check_supported
from stageloom.trainer._model.weights import INDEX, SINGLE, WeightFiles, weight_files

_ADAPTERS = "adapter_config.json"


def open_pretrained_model(
    config: ModelConfig, head: str, vocabulary: int, length: int, cache_dir: str | None
) -> tuple[dict[str, Any], Any, WeightFiles | None]:
    """Its config.json, its language model's part of that as transformers' config, and its weights."""
    name = config.name or ""
    # The config comes first, so that nothing large is downloaded for a model that will be refused.
    folder = locate(
        name, ["config.json", "generation_config.json", _ADAPTERS, INDEX, *PROCESSOR_FILES], config.revision
    )
    settings = _settings(config, folder)
    model = checked_model(settings, head, f"model.name={name}")
    sizes = model.config.get_text_config()
    _check_fits(name, sizes, vocabulary, length)
    check_adapters(model, config)
    if (folder / _ADAPTERS).exists() and not config.from_scratch:
        raise UsageError(
            f"model.name={name} has LoRA adapters beside its config, which transformers would apply. Merge them into "
            f"the weights first, or to train without them name a copy that has no {_ADAPTERS}."
        )
    checkpoint = None if config.from_scratch else open_checkpoint(name, folder, cache_dir)
    # As in transformers, a head that was saved with values of its own is kept, whatever the config says.
    if checkpoint and StoredModel(model, checkpoint).breaks_ties:
        settings = untied(settings)
        if StoredModel(empty_model(settings, head), checkpoint).breaks_ties:
            raise UsageError(f"model.name={name} has different values for weights that its architecture ties")
    return settings, sizes, checkpoint


def settings_of(config: ModelConfig) -> dict[str, Any]:
    """The config.json of model.name, with its overrides."""
    return _settings(config, locate(config.name or "", ["config.json"], config.revision))


def takes_images(config: ModelConfig) -> bool:
    """Whether model.name has a tower for them. It may also be named only for its tokenizer."""
    with suppress(UsageError):
        return isinstance(settings_of(config).get("vision_config"), dict)
    return False


def context_length(config: ModelConfig) -> int | None:
    """The positions that model.name takes, from its config.json alone. None if it has none."""
    name = config.name or ""
    folder = locate(name, ["config.json"], config.revision)
    try:
        return _context(checked_model(_settings(config, folder), "lm", f"model.name={name}").config.get_text_config())
    except UsageError:  # It is a T5, or is named only for its tokenizer. Training says what is wrong with it.
        return None


def open_checkpoint(name: str, folder: Path, cache_dir: str | None = None) -> WeightFiles:
    """`folder` is where `name` was located, and has its index if there is one."""
    files = weight_files(folder)
    if not all((folder / file).exists() for file in files):
        folder = locate(name, files, revision=folder.name)
    if files == [SINGLE] and not (folder / SINGLE).exists():
        raise UsageError(
            f"model.name={name} has no {SINGLE}. Pickled weights, such as pytorch_model.bin, are not read: convert "
            "them with transformers' save_pretrained. To train its architecture anew, set model.from_scratch=true."
        )
    return dequantizing(WeightFiles.of(folder, files, cache_dir))


def checked_model(settings: dict[str, Any], head: str, what: str) -> Any:
    """The empty model, unless it is refused. `what` names where the settings are from."""
    check_supported(settings, what)
    try:
        return empty_model(settings, head)
    except UsageError as error:
        raise UsageError(f"{what} cannot be trained: {error}") from None
    # Each config class and module raises its own kinds.
    except Exception as error:
        raise UsageError(f"transformers cannot build the config of {what}: {first_line(error)}") from None


def _settings(config: ModelConfig, folder: Path) -> dict[str, Any]:
    settings = _read_settings(name := config.name or "", folder)
    if config.overrides:
        checked_model(settings, "lm", f"model.name={name}")
    return overridden(settings, config.overrides)


def _context(sizes: Any) -> int | None:
    """A recurrent model, or one with ALiBi, has no limit."""
    return context_of(sizes) if (getattr(sizes, "max_position_embeddings", None) or 0) > 0 else None


def _read_settings(name: str, folder: Path) -> dict[str, Any]:
    if (folder / "config.json").exists():
        settings = without_bitsandbytes(read_json(folder / "config.json", "the model's config"))
        # transformers' own rule. Mistral's class would give every layer the sliding window.
        if settings.get("model_type") == "mistral" and "layer_types" in settings:
            settings["model_type"] = "ministral"
        return settings
    if (folder / _ADAPTERS).exists():
        raise UsageError(
            f"model.name={name} holds only LoRA adapters; merge them into their base model first, "
            "as `stageloom export RUN OUT` does without --lora apart"
        )
    if (folder / "weights").is_dir():
        raise UsageError(f"model.name={name} looks like a run's folder; `stageloom export {name} OUT` makes a model")
    raise UsageError(f"model.name={name} has no config.json; name a folder that save_pretrained wrote")


def _check_fits(name: str, sizes: Any, vocabulary: int, length: int) -> None:
    if vocabulary > sizes.vocab_size:
        raise UsageError(
            f"the tokenizer has {vocabulary:,} tokens, and model.name={name} has embeddings for {sizes.vocab_size:,}. "
            "Use the model's own tokenizer, or resize its embeddings with transformers' resize_token_embeddings."
        )
    if length > (context := _context(sizes) or length):
        raise UsageError(
            f"data.sequence_length={length} is more than the {context:,} positions of model.name={name}; lower it"
        )
