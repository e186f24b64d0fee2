"""The description of a transformers decoder: a named one, or a Llama from the section's sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from stageloom.core import UsageError
from stageloom.trainer._data.base import Data
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._model.config import ModelConfig
from stageloom.trainer._model.model import Model, ModelSpec, Size
from stageloom.trainer._model.sizes import resized_section, resized_settings
from stageloom.trainer._model.supported import EXPERTS

# The embedding and the head.
_OTHER_BLOCKS = 2
_context_problems: dict[str, str | None] = {}


@dataclass(frozen=True, kw_only=True)
class TransformerSpec(ModelSpec):
    """A causal language model of transformers'."""

    def build(self) -> Model:
        from stageloom.trainer._model.transformer import Transformer

        return Transformer(self)

    def check(self, *, adds_layers: bool) -> None:
        if self.config.name:
            from stageloom.trainer._model.spec_checks import check_spec

            check_spec(self, adds_layers=adds_layers)

    def count_halves(self) -> int:
        from stageloom.trainer._model.cutting import outline_of, training_settings

        return len(outline_of(training_settings(self.settings, self.config), self.head, halves=True).seams)

    def import_code(self) -> None:
        import_module("stageloom.trainer._model.transformer")
        if self.config.lora_rank:
            import_module("stageloom.trainer._model.lora")

    def resized(self, size: Size) -> Self:
        spec = replace(self, blocks=size.layers + _OTHER_BLOCKS)
        if self.config.name:
            return replace(spec, settings=resized_settings(self, size))
        config = resized_section(self.config, size)
        return replace(spec, config=config, settings=self.settings | _llama_sizes(config))

    def doubled(self) -> Self:
        return replace(self, settings=resized_settings(self, self.size()._replace(width=2 * self.size().width)))

    def divided_sizes(self) -> Mapping[str, int]:
        sizes = self.transformers_config().to_dict() if self.config.name else self.settings
        found = {
            "attention heads": sizes.get("num_attention_heads") or sizes.get("n_head"),
            "units in an MLP": sizes.get("n_inner"),
        }
        if any(sizes.get(key) for key in EXPERTS):
            found["units in an expert"] = sizes.get("moe_intermediate_size") or sizes.get("intermediate_size")
        return {what: size for what, size in found.items() if size and isinstance(size, int)}

    def context_problem(self) -> str | None:
        if not self.config.name:
            return None
        if (key := repr(self.settings)) not in _context_problems:  # The planner asks for each layout.
            from stageloom.core._internal import one_thread
            from stageloom.models._rows.packing import context_problem

            with one_thread():
                _context_problems[key] = context_problem(self.transformers_config())
        return _context_problems[key]

    def transformers_config(self) -> Any:
        """The language model's."""
        from stageloom.trainer._model.architecture import config_of

        return config_of(self.settings).get_text_config()

    def decoder_config(self) -> Any:
        from stageloom.profiler._internal import tensor_sizes

        try:
            tensor_sizes(config := self.transformers_config())
        except UsageError:  # The profiler has no formulas for it.
            return None
        return config

    def fitted_to(self, data: Data, run: Path) -> Self:
        assert isinstance(data, TokenData)
        if not self.config.name:
            return replace(self, settings=self.settings | {"max_position_embeddings": data.length})
        from stageloom.trainer._model.fitting import fitted

        return fitted(self, data, run)


def describe_transformer(
    config: ModelConfig, *, head: str, seed: int, vocabulary: int, length: int, cache_dir: str | None = None
) -> TransformerSpec:
    """Download the model if need be, and refuse one that cannot be trained. `vocabulary` is the tokenizer's."""
    if config.name:
        from stageloom.trainer._model.cutting import outline_of, training_settings
        from stageloom.trainer._model.pretrained import open_pretrained_model

        settings, sizes, weights = open_pretrained_model(config, head, vocabulary, length, cache_dir)
        # A model may call a layer more than once, or not at all.
        layers, vocabulary = len(outline_of(training_settings(settings, config), head).layers), sizes.vocab_size
    elif not all(key.startswith("rope_") for key in config.overrides):
        raise UsageError(
            "model.overrides changes the config of model.name. Without that, it takes only the rope_ settings."
        )
    else:
        settings = {"model_type": "llama", **_llama_sizes(config), "tie_word_embeddings": config.tie_word_embeddings}
        settings |= {"vocab_size": vocabulary, "max_position_embeddings": length}
        settings |= {"bos_token_id": None, "eos_token_id": None}
        if config.overrides:
            from stageloom.trainer._model.overrides import overridden

            settings = overridden(settings, config.overrides)
        layers, weights = config.num_hidden_layers, None
    return TransformerSpec(
        config=config,
        head=head,
        seed=seed,
        blocks=layers + _OTHER_BLOCKS,
        vocabulary=vocabulary,
        settings=settings,
        checkpoint=weights,
    )


def _llama_sizes(config: ModelConfig) -> dict[str, Any]:
    return {
        "num_hidden_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        # Llama's own rule: two thirds of four times the width, rounded up.
        "intermediate_size": config.intermediate_size or -(-8 * config.hidden_size // (3 * 32)) * 32,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
    }
