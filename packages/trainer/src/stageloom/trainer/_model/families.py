"""The architectures that can be cut into blocks, and where each keeps its parts."""

from dataclasses import dataclass
from typing import Any

from stageloom.core import UsageError

#: Of layers, and of experts in a layer.
_MOST = 1024
_CAUSAL = {"add_cross_attention": False, "use_bidirectional_attention": False, "is_causal": True}


@dataclass(frozen=True)
class Family:
    """Where an architecture keeps its parts."""

    title: str
    #: The names of transformers' classes.
    language_model: str
    reward_model: str
    #: Attribute names, from the whole model to its body, and from the body to its parts.
    body: str = "model"
    layers: str = "layers"
    norm: str = "norm"
    dropouts: tuple[str, ...] = ("attention_dropout",)
    #: Gemma's norms multiply by one plus their weight.
    centred_norms: bool = False
    #: A mixture of experts, as its checkpoints name the layer and each expert's gate, up and down matrices.
    experts: tuple[str, str, str, str] | None = None


#: By the `model_type` in config.json.
FAMILIES = {
    "llama": Family("Llama", "LlamaForCausalLM", "LlamaForSequenceClassification"),
    "mistral": Family("Mistral", "MistralForCausalLM", "MistralForSequenceClassification"),
    "ministral": Family("Ministral", "MinistralForCausalLM", "MinistralForSequenceClassification"),
    "qwen2": Family("Qwen2", "Qwen2ForCausalLM", "Qwen2ForSequenceClassification"),
    "qwen3": Family("Qwen3", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification"),
    "gemma": Family("Gemma", "GemmaForCausalLM", "GemmaForSequenceClassification", centred_norms=True),
    "gemma2": Family("Gemma 2", "Gemma2ForCausalLM", "Gemma2ForSequenceClassification", centred_norms=True),
    "gemma3_text": Family("Gemma 3", "Gemma3ForCausalLM", "Gemma3TextForSequenceClassification", centred_norms=True),
    "gpt2": Family(
        "GPT-2",
        "GPT2LMHeadModel",
        "GPT2ForSequenceClassification",
        body="transformer",
        layers="h",
        norm="ln_f",
        dropouts=("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    ),
    "mixtral": Family(
        "Mixtral",
        "MixtralForCausalLM",
        "MixtralForSequenceClassification",
        experts=("block_sparse_moe", "w1", "w3", "w2"),
    ),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        "Qwen3MoeForCausalLM",
        "Qwen3MoeForSequenceClassification",
        experts=("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
}


def check_supported(settings: dict[str, Any], what: str) -> None:
    """Refuses a config.json that cannot be cut into blocks. `what` names where it is from."""
    kind, classes = settings.get("model_type"), settings.get("architectures")
    if not isinstance(kind, str) or kind not in FAMILIES:
        own = f"{classes[0]} (model_type {kind})" if isinstance(classes, list) and classes else f"model_type {kind}"
        raise UsageError(
            f"{what} has the architecture {own}, which is not supported. The supported types are "
            f"{', '.join(FAMILIES)}. Any other model can be cut into blocks with model.function."
        )
    if "AutoModelForCausalLM" in str(settings.get("auto_map")):
        raise UsageError(
            f"{what} brings its own code, which is never run. If it is a plain {FAMILIES[kind].title}, "
            "remove auto_map from a copy of its config.json. Otherwise cut it into blocks with model.function."
        )
    if settings.get("quantization_config"):
        raise UsageError(f"{what} is quantized; name its 16-bit or 32-bit release")
    for key, causal in _CAUSAL.items():
        if bool(settings.get(key, causal)) != causal:
            raise UsageError(f"{what} has {key}={settings[key]}, and only causal decoders are supported")
    for key, least in {"num_hidden_layers": 1, "n_layer": 1, "num_experts": 0, "num_local_experts": 0}.items():
        if not isinstance(count := settings.get(key, 1), int) or not least <= count <= _MOST:
            raise UsageError(f"{what} has {key}={count!r}; from {least} to {_MOST:,} are supported")
