"""A T5 with a hiddens module between its halves, as the rest of the trainer sees a model."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.models.t5 import modeling_t5

from stageloom.core import UsageError
from stageloom.models._rows.attention import operators
from stageloom.mup import Scaling
from stageloom.schedules import TensorSplit
from stageloom.trainer._latent import blocks
from stageloom.trainer._latent.data import UNLABELLED, encode_texts, pair_microbatch
from stageloom.trainer._latent.module import build_hiddens
from stageloom.trainer._latent.mup import expose_multipliers, shapes_like, t5_factors
from stageloom.trainer._latent.t5 import (
    HIDDENS,
    PROJECTION,
    add_projection,
    draw_initial,
    empty_t5,
    stored_keys,
    t5_targets,
)
from stageloom.trainer._model.model import Model, Parts, Sampler
from stageloom.trainer._model.tensor_plan import layer_plan
from stageloom.trainer._mup.config import MupConfig
from stageloom.trainer._mup.factors import Factors
from stageloom.trainer._mup.scaling import scaling_from


class T5LayerNorm(modeling_t5.T5LayerNorm):
    """Through the backend's operator. It has its parent's name so that a precision pattern still matches."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return operators(hidden_states).rms_norm(hidden_states, self.weight, self.variance_epsilon)


class LatentTransformer(Model):
    """The blocks of a LatentSpec."""

    def __init__(self, spec: Any) -> None:
        self.spec, self._section, self._data, self._latent_size = spec, spec.hiddens, spec.data, spec.latent_size
        self._micro_batch, self.initialize, self.initialize_randomly = spec.micro_batch, self._fill, _fill_randomly
        dropout = {} if spec.config.dropout is None else {"dropout_rate": spec.config.dropout}
        model = empty_t5({**spec.settings, **dropout, "use_cache": False})
        self.module = model
        self._sizes = model.config
        self._keys = stored_keys(model, spec.checkpoint) if spec.checkpoint else {}
        _use_backend_norms(model)
        self._lora = None
        if spec.config.lora_rank:  # The hiddens module and its projection are added afterwards, so they train in full.
            from stageloom.trainer._model.lora import adapt  # peft takes seconds to import.

            self._lora = adapt(model, t5_targets(model, spec.config.lora_targets), spec.config)
        self._hiddens = build_hiddens(asdict(spec.hiddens), spec.hiddens.classes, self._sizes.d_model, spec.seed)
        model.add_module(HIDDENS, self._hiddens)
        self.added = HIDDENS, PROJECTION
        projection = add_projection(model, spec.latent_size, self._sizes.d_model)
        self.blocks = [
            blocks.SourceEmbedding(model),
            *map(blocks.EncoderLayer, model.encoder.block),
            blocks.LatentBlock(model, self._hiddens, projection),
            blocks.TargetEmbedding(model),
            *(blocks.DecoderLayer(each, is_last=each is model.decoder.block[-1]) for each in model.decoder.block),
            blocks.ScaledHead(model),
        ]

    def parts(self) -> Parts:
        return Parts(self.module.get_submodule("shared"), self._sizes.d_model, self._new_layer, self._new_norm)

    def tensor_plan(self, given: Mapping[str, str], *, sequence: bool = False) -> Mapping[str, str | TensorSplit]:
        """The blocks hold only the shared embedding, and the hiddens module may be the user's own."""
        if sequence:
            raise UsageError("parallel.sequence cannot split the T5 of a hiddens section by tokens. Leave it out.")
        return layer_plan(self.module, (f"{HIDDENS}.",)) | {"shared": "vocabulary", "lm_head": "column"}

    def absorbed_scaling(
        self, mup: MupConfig, base: Model, doubled: Model
    ) -> tuple[Scaling, Iterable[tuple[str, Factors]]]:
        if self._section.loss and len({cast("Any", each.spec).latent_size for each in (base, doubled)}) > 1:
            raise UsageError(
                "the latent grows with the model, and so does a loss that sums over it, so muP could not transfer the "
                "loss's weight. Give the transform a latent_size."
            )
        shapes = (shapes_like(self.module, each.module) for each in (base, doubled))
        scaling = scaling_from(mup, self.module, *shapes, init="constant")
        return scaling, t5_factors(self.module, base.module, scaling, mup)

    def expose_multipliers(self, factors: dict[str, Factors]) -> None:
        expose_multipliers(self.module, factors)

    def write_sample(self, sampler: Sampler, prompt: str, *, is_chat: bool) -> str:
        """The prompt, and the likeliest tokens that the decoder gives for its latent."""
        tokenizer, limit, end = sampler.tokenizer, sampler.length, sampler.tokenizer.eos_id
        source = [*encode_texts(tokenizer, [prompt], limit)[0][: limit - 1], end]
        tokens: list[int] = []
        for _ in range(min(sampler.tokens, limit)):
            inputs: Any = pair_microbatch([(source, [*tokens, end], UNLABELLED)], [0], torch.device("cpu"))
            del inputs["labels"]
            if (token := sampler.draw(inputs, True)) == end:
                break
            tokens.append(token)
        return f"{prompt.strip()}\n{tokenizer.decode(tokens)}"

    @torch.no_grad()
    def _fill(self, name: str, module: nn.Module) -> None:
        checkpoint = self.spec.checkpoint
        for own, parameter in module.named_parameters(recurse=False):
            # A tied head may be all that its rank holds of the embedding.
            is_shared = name == "lm_head" and self.spec.settings["tie_word_embeddings"]
            path = f"{'shared' if is_shared else name.removesuffix('.base_layer')}.{own}"
            if checkpoint is None or path not in self._keys:
                draw_initial(path, module, parameter, self._sizes)
            elif not parameter.copy_(checkpoint.read(self._keys[path])).isfinite().all():
                raise UsageError(f"{path} in {checkpoint.folder} has values that are not finite in {parameter.dtype}")

    def _new_layer(self) -> nn.Module:
        sizes: Any = self.module.get_submodule("decoder").config
        with torch.device("meta"):
            block = modeling_t5.T5Block(sizes, has_relative_attention_bias=True, layer_idx=0)  # type: ignore[no-untyped-call, unused-ignore]
        return blocks.AheadLayer(_use_backend_norms(block))

    def _new_norm(self) -> nn.Module:
        with torch.device("meta"):
            return T5LayerNorm(self._sizes.d_model, self._sizes.layer_norm_epsilon)  # type: ignore[no-untyped-call, unused-ignore]

    def describe(self) -> str:
        sizes, model, section = self._sizes, self.spec.config, self._section
        title = f"{model.name}: T5{' from scratch' * model.from_scratch}" if model.name else "T5"
        parameters = sum(parameter.numel() for parameter in self.module.parameters())
        transforms, losses = (
            ", ".join(each["cls_name"] for each in entries.values()) or "none"
            for entries in (section.transform, section.loss)
        )
        trained = sum(parameter.numel() for parameter in self.module.parameters() if parameter.requires_grad)
        adapted = f", LoRA of rank {model.lora_rank} and the latent train {trained:,}" if self._lora else ""
        lines = [
            f"{title}, {sizes.num_layers} + {sizes.num_decoder_layers} layers, {parameters:,} parameters{adapted}",
            f"a latent of width {self._latent_size}; transforms: {transforms}; losses: {losses}",
            *(
                f"{loss.name} compares examples, and sees one microbatch of {self._micro_batch} at a time"
                for loss in self._hiddens.hidden_loss_transforms
                if loss.couples_examples
            ),
        ]
        return "\n             ".join(lines)

    def record(self) -> dict[str, Any]:
        section, data = self._section, self._data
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
        record = {"head": "lm", "config": self.spec.settings, "hiddens": hiddens}
        if self._lora:
            from stageloom.trainer._model.lora import lora_record

            record |= lora_record(self.spec, self._lora)
        return record


def _use_backend_norms(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if type(module) is modeling_t5.T5LayerNorm:
            module.__class__ = T5LayerNorm
    return model


@torch.no_grad()
def _fill_randomly(name: str, module: nn.Module) -> None:
    for parameter in module.parameters(recurse=False):
        parameter.uniform_(-0.02, 0.02).add_(isinstance(module, T5LayerNorm))
