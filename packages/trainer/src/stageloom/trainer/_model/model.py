"""What model a run has, settled in the launcher before any rank starts. A from-scratch Llama needs no torch here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stageloom.trainer._model.config import ModelConfig

if TYPE_CHECKING:
    from stageloom.trainer._model.weights import WeightFiles
    from stageloom.trainer._train.schema import Config


@dataclass(frozen=True)
class ModelSpec:
    blocks: int
    vocabulary: int
    #: The longest sequence that the model takes, if it says.
    max_length: int | None
    #: What transformers keeps in config.json. Empty for a user's own model.
    settings: dict[str, Any] = field(default_factory=dict)
    #: None when the weights start from scratch.
    checkpoint: WeightFiles | None = None

    def fingerprint(self) -> str:
        """A hash of the pretrained weights, or "" without any."""
        return self.checkpoint.fingerprint() if self.checkpoint else ""


def describe_model(config: Config, vocabulary: int) -> ModelSpec:
    """Download the model if need be, and refuse one that cannot be trained. `vocabulary` is the tokenizer's."""
    length = config.data.length
    if config.hiddens.enabled:
        from stageloom.trainer._latent.spec import describe_latent_model

        return describe_latent_model(config, vocabulary)
    if config.model.name:
        from stageloom.trainer._model.pretrained import describe_pretrained

        return describe_pretrained(config, vocabulary)
    if config.model.function:
        from stageloom.trainer._model.custom import describe_custom

        return describe_custom(config, vocabulary)
    return ModelSpec(config.model.num_hidden_layers + 2, vocabulary, length, _llama(config.model, vocabulary, length))


def _llama(config: ModelConfig, vocabulary: int, length: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        # Llama's own rule: two thirds of four times the width, rounded up.
        "intermediate_size": config.intermediate_size or -(-8 * config.hidden_size // (3 * 32)) * 32,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
        "tie_word_embeddings": config.tie_word_embeddings,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
        "bos_token_id": None,
        "eos_token_id": None,
    }
