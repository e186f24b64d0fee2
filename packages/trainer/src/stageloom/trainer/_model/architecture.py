"""transformers' own model for a config, on the meta device."""

import copy
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn

# Imported here, so that forked ranks share the slow imports that every architecture needs.
from transformers import LlamaForCausalLM, PreTrainedModel  # noqa: F401

from stageloom.core import UsageError

# An implementation may name a kernel on the hub, which transformers would download and run.
_NOT_THE_ARCHITECTURE = re.compile(r"_?(attn|experts)_implementation\w*|quantization_config|auto_map")
DROPOUT = re.compile(r"(?!classifier|summary)\w*(dropout(_prob|_rate|_p)?|pdrop)")


def config_of(settings: Mapping[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(_architecture(settings))
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        part.dtype = None  # Or that part alone would be built in the checkpoint's dtype.
    return config


def empty_model(settings: Mapping[str, Any], head: str) -> Any:
    """With a score head, or else a language-model head. A multimodal model is whole, and its towers are frozen."""
    if head == "score":
        settings = {key: value for key, value in settings.items() if key != "num_labels"}
        settings |= {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    config = config_of(settings)
    with torch.device("meta"):
        model = _model_class(config, head)(config)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_meta:  # A few are made in ways that ignore the device, and would then never be loaded.
                setattr(module, name, nn.Parameter(parameter.to("meta"), parameter.requires_grad))
    if head == "score" and not isinstance(getattr(model, "score", None), nn.Linear):
        raise UsageError(f"{type(model).__name__} does not score a text with one linear layer, as a reward model must")
    for name in towers(model):
        if isinstance(tensor := model.get_parameter_or_buffer(name), nn.Parameter):
            tensor.requires_grad_(False)
    return model


def towers(model: Any) -> set[str]:
    """The names of the tensors that text never reaches: those of the other modalities' encoders and projectors."""
    text = model.config.get_text_config()
    if not model.config.sub_configs:
        return set()
    if text is model.config:
        others = [getattr(text, key) for key in text.sub_configs if key.startswith(("vision", "audio"))]
        apart = _tensors(*(each for each in model.modules() if any(getattr(each, "config", 0) is c for c in others)))
    else:
        # Some hold a whole causal LM, whose head may be more than its last layer.
        whole = (each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is text)
        heads = (model.get_output_embeddings(), getattr(model, "score", None))
        apart = _tensors(model) - _tensors(model.get_decoder(), *whole, *(each for each in heads if each is not None))
    return {name for name, tensor in named_tensors(model).items() if tensor in apart}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under each of their names."""
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))


def rebuilt(kind: Any, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Another such model on the meta device, untouched by whatever was done to the first."""
    config, usual = copy.deepcopy(config), torch.get_default_dtype()
    config._attn_implementation, config.get_text_config().dtype = "eager", dtype
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            return kind(config)
    finally:
        torch.set_default_dtype(usual)


def loaded_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What each tensor would have after `from_pretrained(dtype=dtype)`. Some stay in fp32."""
    fresh = rebuilt(type(model), model.config, dtype)
    kept, stored = [each.replace("*", ".*") for each in fresh._get_dtype_plan(dtype)], fresh.state_dict()
    return {
        name: torch.float32 if name in stored and any(re.search(each, name) for each in kept) else tensor.dtype
        for name, tensor in named_tensors(fresh).items()
    }


def with_dropout(settings: Mapping[str, Any], rate: float | None) -> dict[str, Any]:
    """Every dropout of the language model at this rate. None leaves them."""
    if rate is None:
        return dict(settings)
    config = config_of(settings)
    text = config.get_text_config()
    numbers = [key for key, value in text.to_dict().items() if type(value) in (int, float)]
    rates = {key: float(rate) for key in numbers if DROPOUT.fullmatch(key)}
    return with_text(settings, rates | {key: 0.0 for key in numbers if key.endswith("layerdrop")})


def with_text(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """With these changes to the language model's settings."""
    if isinstance(text := settings.get("text_config"), dict):
        return {**settings, "text_config": {**text, **changes}}
    return {**settings, **changes}


def untied(settings: Mapping[str, Any]) -> dict[str, Any]:
    apart = {"tie_word_embeddings": False}
    return with_text(settings, apart) | apart


def _model_class(config: Any, head: str) -> Any:
    kind, is_wrapper = type(config), config.get_text_config() is not config
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder or (
        is_encoder and not getattr(config, "is_decoder", getattr(config, "causal", False))
    ):
        raise UsageError(f"model_type {config.model_type} has an encoder here, and only causal decoders are supported")
    mappings = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING] * is_wrapper
    mappings.append(transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    for mapping in [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING] if head == "score" else mappings:
        if kind in mapping:
            return mapping[kind]
    wanted = "ForSequenceClassification class, which a reward model needs," if head == "score" else "causal LM"
    raise UsageError(f"transformers has no {wanted} for model_type {config.model_type}")


def _architecture(value: Any) -> Any:
    match value:
        case {"__float__": str(number)}:  # As transformers writes an infinity.
            return float(number)
        case Mapping():
            kept = (key for key in value if not _NOT_THE_ARCHITECTURE.fullmatch(str(key)))
            return {key: _architecture(value[key]) for key in kept}
        case list():
            return [_architecture(each) for each in value]
    return value


def _tensors(*modules: nn.Module) -> set[Tensor]:
    return {tensor for module in modules for tensor in named_tensors(module).values()}
