"""What a run settles once its data turns out to have images."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from stageloom.core import UsageError
from stageloom.core._internal import one_thread
from stageloom.trainer._data.config import Task
from stageloom.trainer._data.images.encoder import ImageFormat
from stageloom.trainer._data.images.processor import TEMPLATE_FILES, ImageTokenizer, Processor
from stageloom.trainer._data.prepare import TokenData
from stageloom.trainer._data.tokens.pretrained import open_pretrained
from stageloom.trainer._data.tokens.tokenizer import Tokenizer
from stageloom.trainer._hub import PROCESSOR_FILES, first_line, locate
from stageloom.trainer._model.config import PARTS
from stageloom.trainer._model.cutting import outline_for
from stageloom.trainer._model.image_probe import study_images
from stageloom.trainer._model.images import RopePositions, with_images, with_parts
from stageloom.trainer._model.model import ModelSpec
from stageloom.trainer._model.pretrained import settings_of
from stageloom.trainer._objectives.objective import Objective
from stageloom.trainer._text import counted
from stageloom.trainer._train.configs.schema import Config
from stageloom.trainer._user_code import is_named

V = TypeVar("V")
#: A pretrained tower forgets sooner than the language model does.
_TOWER_SCALE = 0.2


def read_images(
    config: Config, tokenizer: Tokenizer, task: Task, read: Callable[[Task, Tokenizer], TokenData]
) -> TokenData:
    with one_thread():  # The processor uses torch, and this process has yet to fork.
        images = _image_format(config, tokenizer, task)
        data = read(replace(task, images=images), images.tokenizer)
    count = sum(part.store.entry.facts["images"] for part in data.train.parts) // task.rows
    return replace(data, images=images, lines=(*data.lines, f"{counted(count, 'image')}, for the model's processor"))


def cut_for_images(config: Config, model: ModelSpec) -> ModelSpec:
    filled = with_parts(model.config)
    try:
        outline_for(replace(model, config=filled))
    except UsageError as error:
        raise _refusal(config, str(error).rstrip(".")) from None
    return with_images(replace(model, config=filled))


def _image_format(config: Config, tokenizer: Tokenizer, task: Task) -> ImageFormat:
    """The model's processor, around the run's tokenizer."""
    data, model, name = config.data, config.model, config.model.name or ""
    _refuse_settings(config, task)
    folder, settings = locate(name, [*PROCESSOR_FILES, *TEMPLATE_FILES], model.revision), settings_of(model)
    key, revision = ("data.tokenizer", data.tokenizer_revision) if data.tokenizer else ("model.name", model.revision)
    source = open_pretrained(tokenizer.name, key, revision)
    source.add_tokens(list(model.new_tokens), special_tokens=True)
    try:
        processor = Processor(folder, settings["model_type"], source, data.image_processor)
    except Exception as error:  # Each processor raises its own kinds.
        raise _refusal(config, f"its processor cannot be used: {first_line(error).rstrip('.')}") from None
    if not (template := tokenizer.chat_template if data.chat_template else processor.chat_template):
        raise _refusal(config, "no chat template says where an image goes. Name one in data.chat_template")
    return ImageFormat(ImageTokenizer(tokenizer.name, source, template, processor), RopePositions(settings) or None)


def settle_images(config: Config, objective: Objective, model: ModelSpec, images: Any) -> tuple[bool, bool, float]:
    """Whether rows may be padded, whether they may be flat, and up to what length answers may share their prompt."""
    try:
        found = study_images(model.settings, images, objective.task(config.objective.kind))
    except UsageError as error:
        raise _refusal(config, str(error).rstrip(".")) from None
    _name_parts(config, model, objective)
    return found.pads, found.flat, (found.packing.scaled_beyond or math.inf) if found.shares else 0


def _refuse_settings(config: Config, task: Task) -> None:
    refused = {
        f"objective.kind={task.kind}": task.scored or task.kind == "distill",
        "data.packing": config.data.packing,
        "objective.mtp_depth": config.objective.mtp_depth,
        "model.compile": config.model.compile,
        "the mup section": config.mup.base_width,
    }
    if setting := next((words for words, value in refused.items() if value), None):
        raise UsageError(f"the data has images, and they cannot be used with {setting}")


def _name_parts(config: Config, model: ModelSpec, objective: Objective) -> None:
    """Puts each part's paths in place of its name, and gives a part that is trained whole a rate that suits it."""
    paths, optimizer, precision, own = model.config.parts, config.optimizer, config.precision, model.config

    def expanded(patterns: Mapping[str, V]) -> dict[str, V]:
        return {path: value for pattern, value in patterns.items() for path in paths.get(pattern, [pattern])}

    scales: dict[str, Any] = {}
    if own.is_pretrained and not is_named(optimizer.name):
        whole, adapters = objective.tuning_rates
        scales = {part: whole / adapters if own.lora_rank else 1.0 for part in PARTS if getattr(own, part) == "full"}
        scales |= {"tower": scales["tower"] * _TOWER_SCALE} if "tower" in scales else {}
        scales = {part: round(scale, 9) for part, scale in scales.items() if scale != 1}
    given = expanded(optimizer.lr_scales)
    config.optimizer = replace(
        optimizer,
        lr_scales={path: scale for path, scale in expanded(scales).items() if path not in given} | given,
        weight_decays=expanded(optimizer.weight_decays),
        frozen=list(expanded(dict.fromkeys(optimizer.frozen))),
    )
    kept = list(expanded(dict.fromkeys(precision.keep_fp32)))
    config.precision = replace(precision, keep_fp32=kept, overrides=expanded(precision.overrides))


def _refusal(config: Config, problem: str) -> UsageError:
    return UsageError(
        f"the data has images, and model.name={config.model.name} cannot be trained on them: {problem}. "
        "To train on the text alone, set data.columns=media:none."
    )
