"""A transformers model, cut into blocks along its own forward."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stageloom.core import UsageError
from stageloom.models._internal import Block, Cut, OwnTensors, in_halves
from stageloom.models._rows.by_document import runs_by_document
from stageloom.schedules import TensorSplit
from stageloom.trainer._model.adapters import Adapters, Initialize
from stageloom.trainer._model.architecture import empty_model, rebuilt, towers
from stageloom.trainer._model.balancing import find_balancing
from stageloom.trainer._model.blocks import ExpertsBlock
from stageloom.trainer._model.config import PARTS
from stageloom.trainer._model.cutting import forward_for, outline_for, training_settings
from stageloom.trainer._model.expert_load import check_biases, track_loads
from stageloom.trainer._model.heads import ModelHead, ModelScore
from stageloom.trainer._model.images import freeze_parts
from stageloom.trainer._model.initialization import initializer_for, is_pretrained
from stageloom.trainer._model.model import Model, ModelSpec, Parts
from stageloom.trainer._model.operators import keep_apart, replace_forwards, use_backend_operators, use_own_operators
from stageloom.trainer._model.tensor_plan import tensor_plan, with_sequence
from stageloom.trainer._text import counted

#: Blocks' labels in a profile.
TOWER_LAYER, PROJECTOR = "tower layer", "projector"


class Transformer(Model):
    """Any causal language model of transformers'."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, settings = spec, training_settings(spec.settings, spec.config)
        self._outline = outline = outline_for(spec)
        self._model = self.module = model = empty_model(settings, spec.head)
        self._sizes, self._parameters, apart = model.config.get_text_config(), model.num_parameters(), towers(model)
        self._balancing = find_balancing(model, spec.config.balancing_weight)
        self._has_experts = track_loads(model, spec.config)
        check_biases(model, spec.config)
        initializer = initializer_for(model, spec)
        (use_own_operators if spec.is_reference else use_backend_operators)(model)
        freeze_parts(model, spec.config)
        self._adapters = Adapters(model, spec)
        self.initialize = partial(_as_in_the_model, self._adapters.around(initializer))
        self.initialize_randomly = partial(_as_in_the_model, self._adapters.around(initializer.randomly))
        blocks = Cut(model, outline, forward_for(spec.head, images=bool(outline.images))).blocks()
        before = 1 + (outline.images.join if outline.images else 0)
        *self._layers, last = blocks[before:]
        if outline.images:
            _tell_apart(blocks[1:before], outline.hands_on[1:], model.config)
        # An export takes the others from the weights that the run began from.
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        apart = set() if spec.config.from_scratch and outline.images else apart - trained
        if unused := _unused(model, blocks, outline.outer, apart):
            last.add_module("unused", unused)
        layers = [self._balanced(block, is_last=block is self._layers[-1]) for block in self._layers]
        head = ModelScore(last, model.score) if spec.head == "score" else ModelHead(last, whole=spec.head == "output")
        self.blocks = [*blocks[:before], *layers, head]

    def halved(self, *, dropout: bool) -> list[nn.Module]:
        """Each half calls the whole block, so the precision policy's casts are those of whole layers."""
        outline = outline_for(self.spec, halves=True)
        if not outline.seams:
            raise UsageError("no layer has a place that a single tensor crosses")
        # An adapter's dropout is not in the outline.
        modules = (module for block in self.blocks for module in block.modules())
        if dropout and (outline.is_random or any(isinstance(each, nn.Dropout) and each.p for each in modules)):
            raise UsageError("dropout's masks would depend on the cut")
        for seam in outline.seams.values():
            if runs_by_document(self._model.get_submodule(seam.layer)):
                raise UsageError(f"{seam.layer} runs once for each document")
            if self._balancing and any(name.partition(".")[0] in seam.first for name, _ in self._balancing.routers):
                raise UsageError(f"{seam.layer} has a router in its first half")
        return in_halves(self.blocks, outline.seams)

    def parts(self) -> Parts:
        outline, width = self._outline, self._sizes.hidden_size
        layer, norms = outline.layers[-1], [path for path in outline.holds[-1] if path != outline.head]
        result = outline.units[layer][-1][0]
        hidden = result[0] if isinstance(result, tuple) else result
        if outline.hands_on[-2:] != [1, 1] or outline.holds[-2] != [layer] or hidden.shape[2:] != (width,):
            problem = "its layers hand on more than one hidden state"
        elif len(norms) != 1 or not outline.readout:
            problem = "its head is more than a norm and a product"
        else:
            norm = self._model.get_submodule(norms[0])
            return Parts(self._model.get_input_embeddings(), width, self._new_layer, partial(self._new, norms[0]), norm)
        raise UsageError(
            f"objective.mtp_depth adds layers like the last, and model_type {self._sizes.model_type} has no place for "
            f"them: {problem}. Leave it out."
        )

    def tensor_plan(self, given: Mapping[str, str], *, sequence: bool = False) -> Mapping[str, str | TensorSplit]:
        plan = tensor_plan(self.module, self.spec)
        return with_sequence(plan, self.module, self._outline.layers) if sequence else plan

    def run_documents(
        self, documents: Sequence[Tensor], images: Sequence[Mapping[str, Tensor]] = ()
    ) -> tuple[list[Tensor], Tensor | float]:
        balancing = self._balancing
        recording: Any = balancing.recording(self._model) if balancing else nullcontext([])
        with self._own_masks(), recording as routed:
            outputs = [
                self._run_document(each[None], images[at] if images else {}) for at, each in enumerate(documents)
            ]
        if not balancing or (load := balancing.add(None, routed)) is None:
            return outputs, 0.0
        return outputs, balancing.weight * balancing.loss(load)

    def describe(self) -> str:
        config, title = self.spec.config, type(self._model.config).__name__.removesuffix("Config").removesuffix("Text")
        parts = [title, counted(len(set(self._outline.layers)), "layer"), f"{self._parameters:,} parameters"]
        if config.name:
            parts[0] = f"{config.name}: {parts[0]}{' from scratch' * config.from_scratch}"
        if config.tower:
            parts += [f"{part.replace('_', ' ')} {getattr(config, part)}" for part in PARTS]
        if self.spec.head == "score":
            parts.append("its own score head" if is_pretrained(self._model.score) else "a new score head")
        return ", ".join([*parts, *self._adapters.describe()])

    def record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"head": "score" if self.spec.head == "score" else "lm", "config": self.spec.settings}
        if self.spec.config.language_model == "frozen":
            record["frozen_language_model"] = True
        if checkpoint := self.spec.checkpoint:
            record["generation_config"] = _generation_config(checkpoint.folder)
        return record | self._adapters.record()

    @cached_property
    def _untouched(self) -> Any:
        return rebuilt(type(self._model), self._model.config)

    def _new(self, path: str) -> nn.Module:
        """Another module like the one at `path`, without its adapters."""
        fresh = self._untouched
        new: nn.Module = deepcopy(fresh.get_submodule(path), {id(fresh.config.get_text_config()): self._sizes})
        (keep_apart if self.spec.is_reference else replace_forwards)(new, self._sizes)
        track_loads(new, self.spec.config)
        return new

    def _new_layer(self) -> nn.Module:
        """It is called as the last layer is, with the same masks and tables."""
        last, path = self._layers[-1], self._outline.layers[-1]
        return self._balanced(Block(last.cut, last.index, last.parts() | {path: self._new(path)}), is_last=True)

    def _balanced(self, block: Block, *, is_last: bool) -> nn.Module:
        return ExpertsBlock(block, self._balancing, is_last=is_last) if self._balancing or self._has_experts else block

    @contextmanager
    def _own_masks(self) -> Iterator[None]:
        """One document needs none of ours."""
        before, self._sizes._attn_implementation = self._sizes._attn_implementation, "eager"
        try:
            yield
        finally:
            self._sizes._attn_implementation = before

    def _run_document(self, input_ids: Tensor, images: Mapping[str, Tensor]) -> Tensor:
        # transformers' classifier would skip a last token that happens to be the padding token.
        if self.spec.head == "score":
            scores: Tensor = self._model.score(self._model.base_model(input_ids=input_ids, use_cache=False)[0])
            return scores[0, -1, 0]
        logits: Tensor = self._model(input_ids=input_ids, **images, use_cache=False).logits
        return logits[0]


def _as_in_the_model(initialize: Initialize, name: str, module: nn.Module) -> None:
    initialize(*((module.path, module.as_owner()) if isinstance(module, OwnTensors) else (name, module)))


def _tell_apart(blocks: Sequence[Block], hands_on: Sequence[int], config: Any) -> None:
    """The profiler measures one block for all that look alike. A tower's layers differ in what they are given."""
    whole = getattr(getattr(config, "vision_config", None), "fullatt_block_indexes", None) or ()
    for at, block in enumerate(blocks):
        label = PROJECTOR if block is blocks[-1] else TOWER_LAYER
        vars(block).update(profile_label=label, profile_differs_by=(hands_on[at], at in whole))


def _unused(model: nn.Module, blocks: Sequence[nn.Module], outer: set[str], apart: set[str]) -> nn.ModuleList:
    """Text never reaches these parts of the language model. Some rank still has to load and save them."""
    held, found = {id(tensor) for block in blocks for tensor in block.state_dict(keep_vars=True).values()}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in held and name not in apart and (path := name.rpartition(".")[0]) != "score":
            found[path] = OwnTensors(model.get_submodule(path), path) if path in outer else model.get_submodule(path)
    return nn.ModuleList(found.values())


def _generation_config(folder: Path) -> object:
    """Only handed on to the export, so a damaged one must not cost a run its weights."""
    try:
        return json.loads((folder / "generation_config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
