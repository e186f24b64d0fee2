"""Fills in the `model` section from the files that it names: an adapter's settings, and a quantized model's form."""

from pathlib import Path
from typing import Any

from stageloom.core import UsageError
from stageloom.trainer._data.config import DataConfig
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.revisions import Commits, pin_revisions
from stageloom.trainer._train.configs.schema import Config

_ADAPTER = "adapter_config.json"
#: peft's names for the keys that an adapter decides.
_DECIDED = {"lora_rank": "r", "lora_alpha": "lora_alpha", "lora_rslora": "use_rslora", "lora_dora": "use_dora"}


def run_with_commits(config: Config) -> Path:
    """A run that starts from another's checkpoint stays on that one's commits."""
    return origin.parent.parent if (origin := config.checkpoint.origin(config.run.folder)) else config.run.folder


def resolve_pretrained(config: Config) -> Commits:
    """Afterwards model.name is a whole model, at a commit, and any adapter is model.lora_adapter."""
    model, data, run = config.model, config.data, run_with_commits(config)

    def pin(model: ModelConfig, data: DataConfig) -> Commits:
        return pin_revisions(model, data, run, config.pipeline.timeout)

    commits = pin(model, data)
    if not (model.name or model.lora_adapter):
        return commits
    from stageloom.trainer._hub import locate  # The hub's client is slow to import.

    if model.name and not model.lora_adapter:
        folder = locate(model.name, ["config.json", _ADAPTER], model.revision)
        if (folder / _ADAPTER).exists() and not (folder / "config.json").exists():
            model.lora_adapter, model.lora_adapter_revision, model.name, model.revision = (
                model.name,
                model.revision,
                None,
                None,
            )
    if name := model.lora_adapter:
        adapter = ModelConfig(name=name, revision=model.lora_adapter_revision)
        commits |= pin(adapter, DataConfig())
        model.lora_adapter_revision = adapter.revision
        folder = locate(name, [_ADAPTER, "tokenizer_config.json"], adapter.revision, "model.lora_adapter")
        _take_settings(model, folder)
        if not data.tokenizer and (folder / "tokenizer_config.json").exists():
            data.tokenizer, data.tokenizer_revision = name, adapter.revision
        commits |= pin(model, data)
    if model.is_pretrained:
        _take_form(model, locate(str(model.name), ["config.json"], model.revision) / "config.json")
    if model.quantize and not model.lora_rank:
        raise UsageError(
            f"weights in {model.quantize} cannot be trained themselves. Set model.lora_rank, such as 16, or use a "
            "model in 16 bits without model.quantize."
        )
    config.check()
    return commits


def _take_settings(model: ModelConfig, folder: Path) -> None:
    from stageloom.trainer._model.peft_adapter import read_settings

    settings, usual = read_settings(folder), ModelConfig()
    for key in (*_DECIDED, "lora_targets", "lora_modules_to_save"):
        theirs = settings.get(_DECIDED.get(key, ""), getattr(usual, key))
        if getattr(model, key) not in (theirs, getattr(usual, key)):
            raise UsageError(f"the adapter {model.lora_adapter} decides model.{key}; leave that out")
        setattr(model, key, theirs)
    model.lora_dropout = model.lora_dropout or settings.get("lora_dropout", 0.0)
    if not model.name:
        model.name, model.revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not model.name:
        raise UsageError(
            f"{folder / _ADAPTER} does not name its base model. Name that in model.name, and the adapter in "
            "model.lora_adapter."
        )


def _take_form(model: ModelConfig, path: Path) -> None:
    from stageloom.trainer._hub import read_json

    settings: Any = read_json(path, "the model's config").get("quantization_config") if path.exists() else None
    if isinstance(settings, dict) and settings.get("quant_method") == "bitsandbytes":
        form = "int8" if settings.get("load_in_8bit") else str(settings.get("bnb_4bit_quant_type", "fp4"))
        if model.quantize not in (None, form):
            raise UsageError(f"model.name={model.name} is in {form} already; leave out model.quantize={model.quantize}")
        model.quantize = form
