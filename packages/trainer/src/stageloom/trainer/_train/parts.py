"""Hands each part the sections that it is built from. Only here is it decided which kind of part a config means."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from stageloom.core import UsageError
from stageloom.trainer._data import prepare
from stageloom.trainer._data.base import Data
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.records.images import ImagesFoundError
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._model.config import PARTS
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.revisions import Commits
from stageloom.trainer._model.transformer_spec import TransformerSpec, describe_transformer
from stageloom.trainer._objectives import build as objectives
from stageloom.trainer._objectives.distill import live_teacher
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._run.saved import saved_value
from stageloom.trainer._train.callback import Callback
from stageloom.trainer._train.configs.loop import USUAL_MICRO_BATCH
from stageloom.trainer._train.configs.pretrained import resolve_pretrained
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._train.teacher import pin_teacher
from stageloom.trainer._user_code import build_named, is_named


def pin_commits(config: Config) -> Commits:
    return pin_teacher(config) | resolve_pretrained(config)


def build_objective(config: Config) -> Objective:
    if config.hiddens.enabled:
        from stageloom.trainer._latent.objective import Reconstruction

        return Reconstruction(config.objective, config.hiddens)
    return objectives.build_objective(config.objective)


def load_tokenizer(config: Config) -> Tokenizer:
    return prepare.load_tokenizer(config.data, config.model.name, config.model.revision, config.model.new_tokens)


def reads_tokens(config: Config, objective: Objective) -> bool:
    """A Dataset's examples go as they are only to a model and a loss that are both the user's."""
    return not (config.data.function and config.model.function and objective.head == "output")


def describe_model(config: Config, objective: Objective, tokenizer: Tokenizer | None) -> ModelSpec:
    model, data, head, seed = config.model, config.data, objective.head, config.run.seed
    vocabulary = 0 if tokenizer is None else tokenizer.needed_rows if model.name else tokenizer.vocabulary
    if config.hiddens.enabled and tokenizer:
        from stageloom.trainer._latent.spec import describe_latent_model  # Other runs need not wait for T5.

        run = {"hiddens": config.hiddens, "data": data, "micro_batch": config.train.micro_batch or USUAL_MICRO_BATCH}
        return describe_latent_model(model, vocabulary=vocabulary, end=tokenizer.eos_id, head=head, seed=seed, **run)
    if model.function:
        from stageloom.trainer._model.custom_spec import CustomSpec

        packs = bool(tokenizer) and objective.task(config.objective.kind).packs(data)
        spec = CustomSpec(
            config=model, head=head, seed=seed, blocks=0, vocabulary=vocabulary, length=data.length, packs=packs
        )
        return spec.counted()
    length = (data.sequence_length or 1) if model.name else data.length
    return describe_transformer(
        model, head=head, seed=seed, vocabulary=vocabulary, length=length, cache_dir=data.cache_dir
    )


def may_see(config: Config, objective: Objective) -> bool:
    """Whether images in the data would be read. A run that began on text alone goes on so."""
    saved = saved_value(config.run.folder, "config", "model")
    if (
        not config.model.name
        or objective.records == "text"
        or config.hiddens.enabled
        or (saved and not saved.get("tower"))
    ):
        return False
    from stageloom.trainer._model.pretrained import takes_images

    return takes_images(config.model)


def with_images(config: Config, model: ModelSpec, data: prepare.TokenData) -> ModelSpec:
    if not data.images:
        return model
    from stageloom.trainer._train.images import cut_for_images

    return cut_for_images(config, model)


class Packed(NamedTuple):
    """What a model and an objective allow of a microbatch."""

    flat: bool = False
    #: The longest sequence with which a pair's answers can share their prompt.
    shares_up_to: float = 0
    #: For the banner.
    notes: tuple[str, ...] = ()


def settle_packing(config: Config, objective: Objective, model: ModelSpec, read: Data | None = None) -> Packed:
    """Turns packing off for a model that cannot keep documents apart, and regrouping where it would change the loss."""
    data, train, name, task = config.data, config.train, "", objective.task(config.objective.kind)
    problem, pads, flat, shares_up_to = None, True, isinstance(model, TransformerSpec), math.inf
    if images := isinstance(read, prepare.TokenData) and read.images:
        from stageloom.trainer._train.images import settle_images

        name, (pads, flat, shares_up_to) = (
            f"model.name={config.model.name}",
            settle_images(config, objective, model, images),
        )
    # The Llama from scratch is known to pack, and its launcher does without torch.
    for key, spec in () if images else (("model.name", model), ("objective.teacher", live_teacher(objective))):
        if not (isinstance(spec, TransformerSpec) and spec.config.name):
            continue
        from stageloom.models._rows.packing import study

        packing = (found := study(spec.transformers_config())).packing
        # Attention outside transformers' interface takes a dense mask, or a table no larger than its context.
        flat = flat and not packing.problem and bool(found.calls)
        if not name or (packing.problem and not problem) or (pads and not packing.pads):
            name = f"{key}={spec.config.name}"
        problem, pads = problem or packing.problem, pads and packing.pads
        shares_up_to = (packing.scaled_beyond or math.inf) if packing.shares else 0
    flat = flat and objective.takes_flat_rows
    if train.micro_batch is None and not (flat and objective.reduction == "token" and not _may_balance(model)):
        train.micro_batch = USUAL_MICRO_BATCH if pads else 1
        train.check()
    if not pads and train.rows * task.rows > 1:
        raise UsageError(
            f"padding changes the logits of {name}, so it takes neither pairs nor train.micro_batch above 1"
        )
    if not problem or not task.packs(data):
        return Packed(flat, shares_up_to if flat and task.rows > 1 else 0)
    if data.packing:
        raise UsageError(f"{name} cannot take packed rows, because {problem}. Leave data.packing out.")
    data.packing = False
    return Packed(notes=(f"one document a row: this model cannot take packed rows, because {problem}",))


def _may_balance(model: ModelSpec) -> bool:
    """A mixture's balancing loss is taken over each microbatch."""
    if not model.config.name or model.config.balancing_weight == 0:
        return False
    return bool(re.search(r"expert\w*': [1-9]", str(model.transformers_config().to_dict())))


def prepare_alone(config: Config, objective: Objective) -> prepare.TokenData:
    """The rows that training would have, without the model's weights."""
    notes: tuple[str, ...] = ()
    if config.model.name and not config.hiddens.enabled and objective.task(config.objective.kind).packs(config.data):
        unloaded = replace(config, model=replace(config.model, from_scratch=True))
        try:
            model = describe_model(unloaded, objective, None)
        except UsageError:  # It may be named only for its tokenizer.
            return prepare_tokens(config, objective)
        notes = settle_packing(config, objective, model).notes
    data = prepare_tokens(config, objective)
    return replace(data, lines=(*data.lines, *notes))


def prepare_tokens(
    config: Config, objective: Objective | None = None, tokenizer: Tokenizer | None = None
) -> prepare.TokenData:
    """The objective and the tokenizer are built unless they have been."""

    def context() -> int | None:
        if not config.model.name:
            return None
        from stageloom.trainer._model.pretrained import context_length

        return context_length(config.model)

    objective = objective or build_objective(config)
    if not reads_tokens(config, objective):
        raise UsageError(f"the examples of data.function={config.data.function} are used as they are, with no tokens")
    task, tokenizer, run = objective.task(config.objective.kind), tokenizer or load_tokenizer(config), config.run

    def tokenised(task: Task, tokenizer: Tokenizer) -> prepare.TokenData:
        tokens = config.evaluation.tokens
        read = partial(
            prepare.tokenise, task=task, tokenizer=tokenizer, held_out=tokens, context=context, run=run.folder
        )
        return prepare.tokenise_datasets(config.data, run.seed, read) if config.data.function else read(config.data)

    try:
        data = tokenised(replace(task, seeks_images=may_see(config, objective)), tokenizer)
    except ImagesFoundError:
        from stageloom.trainer._train.images import read_images

        return read_images(config, tokenizer, task, tokenised)
    keys = {f"model.{part}": getattr(config.model, part) for part in PARTS}
    keys |= {"data.image_folder": config.data.image_folder, "data.image_processor": config.data.image_processor}
    if key := next((key for key, value in keys.items() if value), None):
        raise UsageError(f"{key} is for a run on answers about images, and this run reads none. Leave it out.")
    return data


def open_examples(config: Config) -> Data:
    from stageloom.trainer._data.datasets import dataset_data, open_datasets

    datasets = open_datasets(config.data)[: 2 if config.evaluation.tokens else 1]
    return dataset_data(datasets, config.data.function or "", config.run.seed)


def build_callbacks(config: Config) -> list[Callback]:
    return [
        build_named(
            entry["class"], f"train.callbacks.{name}.class", {k: v for k, v in entry.items() if k != "class"}, Callback
        )
        for name, entry in config.train.callbacks.items()
    ]


def names_code(config: Config) -> bool:
    """Whether building its parts would run any of the user's."""
    named = config.model.function, config.data.function, config.hiddens.classes, config.train.callbacks
    return any(named) or is_named(config.objective.kind) or is_named(config.optimizer.name)
