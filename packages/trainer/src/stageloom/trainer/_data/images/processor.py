"""A model's own processor: what it makes of one image, and how those results join in a microbatch."""

import inspect
import re
import shutil
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image
from transformers.models.auto import processing_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from stageloom.core import UsageError
from stageloom.trainer._data.records.images import IMAGE
from stageloom.trainer._data.records.record import BadRecordError, Message
from stageloom.trainer._data.tokens.pretrained import PretrainedTokenizer, own_template
from stageloom.trainer._data.tokens.tokenizer import Arguments
from stageloom.trainer._hub import PROCESSOR_FILES, first_line, read_json
from stageloom.trainer._run.folder import write_json

TEMPLATE_FILES = ("chat_template.json", "chat_template.jinja")
# Older names for `size`, which take its place where both are given.
_BOUNDS = ("min_pixels", "max_pixels")
_PROBE_SIZE = (40, 168)

Arrays = dict[str, NDArray[Any]]


class Layout(NamedTuple):
    """All that the processor makes of an image but the pixels' values. It depends only on the image's size."""

    #: What takes the placeholder's place in the text.
    text: str
    #: The shape of each floating-point input.
    pixels: dict[str, tuple[int, ...]]
    #: The other inputs, such as its grid.
    arrays: Arrays

    @property
    def size(self) -> int:
        """How many values the tower is given."""
        return sum(int(np.prod(shape)) for shape in self.pixels.values())


class Processor:
    """transformers' processor in `folder`, around the run's tokenizer. `options` is data.image_processor."""

    def __init__(self, folder: Path, model_type: str, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._folder, self._model_type, self._tokenizer, self.options = folder, model_type, tokenizer, dict(options)
        self._own = self._built()
        #: What a chat template writes for an image.
        self.placeholder = str(getattr(self._own, "image_token", None) or "")
        if not self.placeholder:
            raise UsageError(f"its {type(self._own).__name__} has no token that stands for an image")
        image = Image.new("RGB", _PROBE_SIZE, "red")
        one, two = self.outputs([image]), self.outputs([image, image])
        tokens = one["input_ids"][0].tolist()
        #: The token that the tower's features replace.
        self.feature: int = Counter(tokens).most_common(1)[0][0]
        by_token = [key for key in one if all(each[key].shape == each["input_ids"].shape for each in (one, two))]
        marked = (key for key in by_token if key not in ("input_ids", "attention_mask") and one[key].any())
        #: For each input that marks an image's tokens, the value that it gives each of them.
        self._types = {key: {t: v for t, v in zip(tokens, one[key][0].tolist(), strict=True) if v} for key in marked}
        #: For each of the other inputs, the dimension along which images follow each other.
        self._axes = {key: _doubled(key, one[key].shape, two[key].shape) for key in one if key not in by_token}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_own"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own = self._built()

    @property
    def chat_template(self) -> str | None:
        return own_template(self._own) or own_template(self._tokenizer)

    @property
    def keys(self) -> list[str]:
        """The model's inputs that come with images."""
        return [*self._axes, *self._types]

    @property
    def marked_tokens(self) -> list[int]:
        """Those that the model takes for an image's."""
        return [self.feature, *(token for values in self._types.values() for token in values)]

    def tokens(self, layout: Layout) -> list[int]:
        return list(self._tokenizer.encode(layout.text, add_special_tokens=False, verbose=False))

    def identity(self) -> object:
        return [self._own.to_dict(), transformers.__version__]

    def outputs(self, images: Sequence[Image.Image], text: str | None = None, **options: Any) -> Arrays:
        """For one row. It is never given a string for an image, which it would fetch."""
        text = self.placeholder * len(images) if text is None else text
        # Gemma 4's pads by default. The tokenizer would go on doing so, for the records' text too.
        options = {"add_special_tokens": False, "padding": False, "truncation": False, "return_tensors": "pt"} | options
        return {key: np.asarray(each) for key, each in self._own(text=[text], images=[[*images]], **options).items()}

    def prepared(self, image: Image.Image, what: str) -> tuple[Layout, Arrays]:
        """Its layout and its pixels. `what` names it in a message."""
        try:
            found = self.outputs([image])
        except Exception as error:  # Each has its own limits, such as on the ratio of the sides.
            raise BadRecordError(f"the model's processor refuses {what}: {first_line(error).rstrip('.')}") from None
        pixels = {key: found[key].astype(np.float32, copy=False) for key in self._axes if found[key].dtype.kind == "f"}
        arrays = {key: found[key] for key in self._axes if key not in pixels}
        text = self._tokenizer.decode(found["input_ids"][0].tolist(), clean_up_tokenization_spaces=False)
        return Layout(text, {key: each.shape for key, each in pixels.items()}, arrays), pixels

    def inputs(self, images: Sequence[Image.Image], tokens: NDArray[np.int64]) -> Arrays:
        """For one row, with the images joined by the processor itself."""
        found = self.outputs(images)
        return {key: found[key] for key in self._axes} | self.token_types(tokens)

    def token_types(self, tokens: NDArray[np.int64]) -> Arrays:
        types = {key: np.zeros_like(tokens) for key in self._types}
        for key, values in self._types.items():
            for token, value in values.items():
                types[key][tokens == token] = value
        return types

    def joined_shape(self, key: str, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        sizes = enumerate(zip(*shapes, strict=True))
        return tuple(sum(each) if axis == self._axes[key] else max(each) for axis, each in sizes)

    def joined(self, images: Sequence[Arrays]) -> Arrays:
        """One after the other, and padded with zeros to the largest in their other dimensions."""
        found = {}
        for key, first in images[0].items():
            whole, axis, at = self.joined_shape(key, [each[key].shape for each in images]), self._axes[key], 0
            found[key] = np.zeros(whole, first.dtype)
            for part in (each[key] for each in images):
                index = [slice(size) for size in part.shape]
                index[axis] = slice(at, at := at + part.shape[axis])
                found[key][tuple(index)] = part
        return found

    def save(self, folder: Path) -> None:
        """The model's files, with the run's options."""
        for name in (name for name in PROCESSOR_FILES if (self._folder / name).is_file()):
            shutil.copyfile(self._folder / name, folder / name)
        if self.options:
            own, (whole, apart, _) = self._own.image_processor.to_dict(), (folder / name for name in PROCESSOR_FILES)
            if whole.exists() and "image_processor" in (settings := read_json(whole, "the processor's settings")):
                write_json(whole, settings | {"image_processor": own})
            write_json(apart, own | {"processor_class": type(self._own).__name__})

    def _built(self) -> Any:
        """By hand, since `from_pretrained` would also want a video processor, and that needs torchvision."""
        kind = _processor_class(self._model_type)
        settings, _ = kind.get_processor_dict(str(self._folder), local_files_only=True)
        settings |= dict.fromkeys(kind.get_attributes())
        settings |= {"image_processor": _image_processor(self._folder, self.options), "tokenizer": self._tokenizer}
        lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        accepted = inspect.signature(kind.__init__).parameters
        return lenient(**{key: value for key, value in settings.items() if key in accepted})


class ImageTokenizer(PretrainedTokenizer):
    """Renders conversations as a processor does, with a placeholder for each image."""

    def __init__(self, name: str, source: Any, chat_template: str, processor: Processor) -> None:
        super().__init__(name, source, chat_template)
        self.processor, self.unread = processor, frozenset([processor.feature])
        self.specials = tuple(sorted({*self.specials, processor.placeholder, self.decode([processor.feature])}))

    def render(self, messages: list[Message], arguments: Arguments | None = None, *, to_answer: bool = False) -> str:
        written = [{**each, "content": self._content(each)} for each in messages]
        return super().render(written, arguments, to_answer=to_answer)

    def encode_prompt(self, text: str) -> list[int]:
        return self.encode(self.render([{"role": "user", "content": text}], to_answer=True))

    def save(self, folder: Path, *, pad_id: int | None = None) -> None:
        super().save(folder, pad_id=pad_id)
        self.processor.save(folder)
        (folder / TEMPLATE_FILES[1]).write_text(self.chat_template or "", "utf-8")

    def _content(self, message: Message) -> Any:
        text = message["content"]
        if not text or not self._takes_parts or (message["role"] == "tool" and IMAGE not in text):
            return text.replace(IMAGE, self.processor.placeholder)
        pieces = filter(None, re.split(f"({IMAGE})", text))
        return [{"type": "image"} if each == IMAGE else {"type": "text", "text": each} for each in pieces]

    @cached_property
    def _takes_parts(self) -> bool:
        """A template that was written for text alone fails on a list, or prints it."""
        try:
            return self.processor.placeholder in super().render([{"role": "user", "content": [{"type": "image"}]}])
        except Exception:
            return False


def _processor_class(model_type: str) -> Any:
    names: dict[str, str] = vars(processing_auto)["PROCESSOR_MAPPING_NAMES"]
    if (name := names.get(model_type)) is None:
        raise UsageError(f"transformers has no processor for model_type {model_type}")
    if not getattr(kind := getattr(transformers, name), "is_dummy", False):
        return kind
    # It asks for torchvision. Pixtral's does so only for a helper that its PIL image processor has too.
    family = next(
        model_type_to_module_name(key)
        for key, each in names.items()
        if each == name and name.lower().startswith(re.sub("[_-]", "", key))
    )
    package = f"transformers.models.{family}"
    sys.modules[usual := f"{package}.image_processing_{family}"] = import_module(
        f"{package}.image_processing_pil_{family}"
    )
    try:
        return getattr(import_module(f"{package}.processing_{family}"), name)
    finally:
        del sys.modules[usual]


def _image_processor(folder: Path, options: Mapping[str, Any]) -> Any:
    own = transformers.AutoImageProcessor.from_pretrained(str(folder), local_files_only=True, trust_remote_code=False)
    if not options:
        return own
    settings = {key: value for key, value in own.to_dict().items() if key not in _BOUNDS}
    known = own.valid_kwargs.__annotations__
    for key, value in options.items():
        if key not in known:
            raise UsageError(f"data.image_processor has {key}, and its {type(own).__name__} takes {', '.join(known)}")
        was: Any = settings.get(key)
        is_part = isinstance(value, dict) and isinstance(was, dict) and value.keys() < was.keys()
        settings[key] = {**was, **value} if is_part else value
    return type(own).from_dict(settings)


def _doubled(key: str, one: tuple[int, ...], two: tuple[int, ...]) -> int:
    for axis in range(len(one)):
        if two == (*one[:axis], 2 * one[axis], *one[axis + 1 :]):
            return axis
    raise UsageError(f"its processor's {key} does not hold one image after the other")
