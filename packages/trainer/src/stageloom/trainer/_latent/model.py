"""A T5 with a hiddens module between its halves, as the rest of the trainer sees a model."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.models.t5 import modeling_t5

from stageloom.core import UsageError
from stageloom.trainer._latent import blocks
from stageloom.trainer._latent.module import build_hiddens
from stageloom.trainer._latent.spec import LatentSpec
from stageloom.trainer._latent.t5 import HIDDENS, add_projection, draw_initial, empty_t5, stored_keys
from stageloom.trainer._model.attention import operators
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._train.schema import Config


class T5LayerNorm(modeling_t5.T5LayerNorm):
    """Through the backend's operator. It has its parent's name so that a precision pattern still matches."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return operators(hidden_states).rms_norm(hidden_states, self.weight, self.variance_epsilon)


class LatentTransformer:
    def __init__(self, spec: LatentSpec, config: Config) -> None:
        self.spec: ModelSpec = spec
        self._config, self._latent_size = config, spec.latent_size
        dropout = {} if config.model.dropout is None else {"dropout_rate": config.model.dropout}
        model = empty_t5({**spec.settings, **dropout, "use_cache": False})
        self.module: nn.Module = model
        self._sizes = model.config
        self._keys = stored_keys(model, spec.checkpoint) if spec.checkpoint else {}
        _use_backend_norms(model)
        self._adapters = None
        if config.model.lora_rank:
            from stageloom.trainer._latent.adapters import Adapters  # peft takes seconds to import.

            self._adapters = Adapters(model, spec, config.model)
        self._hiddens = build_hiddens(asdict(config.hiddens), config.hiddens.classes, self.hidden_size, config.run.seed)
        model.add_module(HIDDENS, self._hiddens)
        projection = add_projection(model, spec.latent_size, self.hidden_size)
        self.blocks: list[nn.Module] = [
            blocks.SourceEmbedding(model),
            *map(blocks.EncoderLayer, model.encoder.block),
            blocks.LatentBlock(model, self._hiddens, projection),
            blocks.TargetEmbedding(model),
            *(blocks.DecoderLayer(each, is_last=each is model.decoder.block[-1]) for each in model.decoder.block),
            blocks.ScaledHead(model),
        ]

    @property
    def embedding(self) -> nn.Module:
        return self.module.get_submodule("shared")

    @property
    def hidden_size(self) -> int:
        return int(self._sizes.d_model)

    @torch.no_grad()
    def initialize(self, name: str, module: nn.Module) -> None:
        checkpoint = self.spec.checkpoint
        for own, parameter in module.named_parameters(recurse=False):
            # A tied head may be all that its rank holds of the embedding.
            is_shared = name == "lm_head" and self.spec.settings["tie_word_embeddings"]
            path = f"{'shared' if is_shared else name.removesuffix('.base_layer')}.{own}"
            if checkpoint is None or path not in self._keys:
                draw_initial(path, module, parameter, self._sizes)
            elif not parameter.copy_(checkpoint.read(self._keys[path])).isfinite().all():
                raise UsageError(f"{path} in {checkpoint.folder} has values that are not finite in {parameter.dtype}")

    @torch.no_grad()
    def initialize_randomly(self, name: str, module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.uniform_(-0.02, 0.02).add_(isinstance(module, T5LayerNorm))

    def new_layer(self) -> nn.Module:
        sizes: Any = self.module.get_submodule("decoder").config
        with torch.device("meta"):
            block = modeling_t5.T5Block(sizes, has_relative_attention_bias=True, layer_idx=0)  # type: ignore[no-untyped-call, unused-ignore]
        return blocks.AheadLayer(_use_backend_norms(block))

    def new_norm(self) -> nn.Module:
        with torch.device("meta"):
            return T5LayerNorm(self.hidden_size, self._sizes.layer_norm_epsilon)  # type: ignore[no-untyped-call, unused-ignore]

    def run_unsplit(self, documents: Sequence[Tensor]) -> NoReturn:
        raise TypeError("an encoder-decoder has a source as well as a target, so LatentUnsplit runs it")

    def describe(self) -> str:
        sizes, model, section = self._sizes, self._config.model, self._config.hiddens
        title = f"{model.name}: T5{' from scratch' * model.from_scratch}" if model.name else "T5"
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        transforms, losses = (
            ", ".join(each["cls_name"] for each in entries.values()) or "none"
            for entries in (section.transform, section.loss)
        )
        trained = sum(parameter.numel() for parameter in self.module.parameters() if parameter.requires_grad)
        adapted = f", LoRA of rank {model.lora_rank} and the latent train {trained:,}" if self._adapters else ""
        lines = [
            f"{title}, {sizes.num_layers} + {sizes.num_decoder_layers} layers, {parameters:,} parameters{adapted}",
            f"a latent of width {self._latent_size}; transforms: {transforms}; losses: {losses}",
            *(
                f"{loss.name} compares examples, and sees one microbatch of {self._config.train.micro_batch} at a time"
                for loss in self._hiddens.hidden_loss_transforms
                if loss.couples_examples
            ),
        ]
        return "\n             ".join(lines)

    def record(self) -> dict[str, Any]:
        section, data = self._config.hiddens, self._config.data
        used = {each["cls_name"] for each in section.transform.values()}
        hiddens = {
            "transform": section.transform,
            "enc_output_name": section.enc_output_name,
            # Names only. Whoever loads the weights says where the code is.
            "own_classes": sorted(used & section.classes.keys()),
            "latent_size": self._latent_size,
            "sequence_length": data.length,
            "parse_specials": data.special_tokens == "parse",
        }
        adapters = self._adapters.record() if self._adapters else {}
        return {"head": "lm", "config": self.spec.settings, "hiddens": hiddens, **adapters}


def _use_backend_norms(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if type(module) is modeling_t5.T5LayerNorm:
            module.__class__ = T5LayerNorm
    return model
