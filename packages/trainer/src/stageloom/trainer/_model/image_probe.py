"""Shows on a twin which microbatches with images give the logits that each conversation has alone.

The conversations go through the run's own encoder and split. Alone, they go through the processor and the untouched
forward.
"""

import io
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from stageloom.core import UsageError
from stageloom.models._rows.attention import OWN
from stageloom.models._rows.by_document import keep_documents_apart
from stageloom.models._rows.packing import Packing, study
from stageloom.models._rows.probing import is_near, on_the_side, set_forward
from stageloom.models._rows.twin import Sketching, build_twin, language_class
from stageloom.trainer._data.config import LONGEST, DataConfig, Task
from stageloom.trainer._data.flat import flat_microbatch
from stageloom.trainer._data.images.encoder import ImageFormat
from stageloom.trainer._data.images.split import ImageSplit
from stageloom.trainer._data.records.images import IMAGE
from stageloom.trainer._data.records.messages import said
from stageloom.trainer._data.rows import DocumentRows
from stageloom.trainer._data.stores.cache import Cache
from stageloom.trainer._data.stores.store import Store
from stageloom.trainer._hub import first_line
from stageloom.trainer._model.architecture import config_of
from stageloom.trainer._model.cutting import forward_for

_HOST, _UNMIXED, _TOLERANCE = torch.device("cpu"), "stageloom_unmixed", 1e-4
# Narrow, since some processors enlarge an image and cut it into tiles.
_PROMPTS = ((f"{IMAGE}What?", (168, 56)), ("Why is that so?", None), (f"And this {IMAGE}?", (56, 224)))


class ImagePacking(NamedTuple):
    """What a model allows of a microbatch with images."""

    #: Its text's.
    packing: Packing
    pads: bool
    flat: bool
    shares: bool


def study_images(settings: dict[str, Any], images: ImageFormat, task: Task) -> ImagePacking:
    """Or a UsageError that says why even one conversation would not be right. It can precede a fork."""
    config = config_of(settings)
    text = study(config)
    with on_the_side(), torch.no_grad(), TemporaryDirectory(prefix="stageloom-") as folder:
        try:
            probe = _Probe(config, images, task, Path(folder))
            probe.keep_apart(text.packing)
            pads = text.packing.pads and probe.passes(lambda: probe.split.microbatch(range(len(_PROMPTS)), _HOST))
            if not pads and (task.rows > 1 or not probe.agrees(probe.split.microbatch([0], _HOST))):
                raise UsageError("an answer's logits depend on what follows it, or on inputs that are not known here")
        except Exception as error:  # Each processor and model raises its own kinds.
            raise UsageError(first_line(error)) from error

        def passes_flat(*, shares: bool) -> bool:
            return probe.passes(lambda: flat_microbatch(probe.split, range(len(_PROMPTS)), _HOST, shares=shares))

        may_be_flat = pads and not text.packing.problem and bool(text.calls)
        shares = may_be_flat and task.rows > 1 and text.packing.shares and passes_flat(shares=True)
        return ImagePacking(text.packing, pads, shares or (may_be_flat and passes_flat(shares=False)), shares)


class _Probe:
    """A twin, a few conversations, and the logits that each has alone."""

    def __init__(self, config: Any, images: ImageFormat, task: Task, folder: Path) -> None:
        self._twin, self._tokenizer = _light_twin(config), images.tokenizer
        self.split = _conversations(images, task, folder)
        rows = (row for example in range(len(self.split)) for row in self.split.examples.rows(example))
        prompts = (prompt for prompt in _PROMPTS for _ in range(task.rows))
        self._alone = {
            tuple(tokens[:-1]): self._own_logits(tokens, *prompt)[:-1]
            for (span,), prompt in zip(rows, prompts, strict=True)
            for tokens in [self.split.store.tokens(span.start, span.stop).tolist()]
        }

    def keep_apart(self, packing: Packing) -> None:
        self._twin.stageloom_packing = packing
        if packing.masked:
            self._twin.config.get_text_config(decoder=True)._attn_implementation = OWN
        keep_documents_apart(self._twin, mixers=packing.masked)

    def passes(self, build: Callable[[], Any]) -> bool:
        try:
            return self.agrees(build())
        except Exception:  # It does without.
            return False

    def agrees(self, microbatch: Any) -> bool:
        with Sketching():
            logits = forward_for("log_probs", images=True)(self._twin, microbatch)
        for tokens, found, lengths in zip(microbatch["input_ids"], logits, microbatch["lengths"], strict=True):
            pieces = iter([range(end - size, end) for size, end in zip(lengths, accumulate(lengths), strict=True)])
            for group in microbatch.get("shared") or [(size,) for size in lengths]:
                prompt, *answers = (next(pieces) for _ in group)
                for places in ([*prompt, *answer] for answer in answers or [range(0)]):
                    if not is_near(found[places], self._alone[tuple(tokens[places].tolist())], _TOLERANCE):
                        return False
        return True

    def _own_logits(self, tokens: list[int], question: str, size: tuple[int, int] | None) -> Tensor:
        """The processor's inputs for the prompt, and then the answer's tokens."""
        inputs = {"input_ids": np.array([tokens])}
        if size:
            text = self._tokenizer.render([said("user", question)], to_answer=True)
            own = self._tokenizer.processor.outputs([_image(size)], text, add_special_tokens=True)
            if not np.array_equal(own["input_ids"][0, :2], tokens[:2]):  # The template has written the BOS.
                own = self._tokenizer.processor.outputs([_image(size)], text)
            prompt = own["input_ids"]
            known = np.flatnonzero(prompt[0] == self._tokenizer.processor.feature)[-1] + 2
            if prompt[0, :known].tolist() != tokens[:known]:
                raise UsageError("its processor does more to a prompt than put each image's tokens in its place")
            for key in own.keys() - {"input_ids", "attention_mask"}:
                by_token = own[key].shape == prompt.shape
                after = ((0, 0), (0, len(tokens) - known))
                inputs[key] = np.pad(own[key][:, :known], after, "edge") if by_token else own[key]
        with Sketching():
            given = {key: torch.tensor(each) for key, each in inputs.items()}
            logits: Tensor = self._twin(**given, use_cache=False, return_dict=True).logits
        return logits[0]


def _light_twin(config: Any) -> Any:
    """Attention within an image, and a logit for every token, are slow at their real sizes and show nothing here."""
    twin = build_twin(config, language_class(config))
    AttentionInterface.register(_UNMIXED, _unmixed)
    AttentionMaskInterface.register(_UNMIXED, lambda *_, **__: None)
    if tower := getattr(twin.config, "vision_config", None):
        tower._attn_implementation = _UNMIXED
    set_forward(twin.get_output_embeddings(), _no_head)
    return twin


def _unmixed(_: nn.Module, query: Tensor, *__: Any, **___: Any) -> tuple[Tensor, None]:
    return query.transpose(1, 2).contiguous(), None


def _no_head(self: nn.Module, hidden: Tensor) -> Tensor:
    return hidden


def _image(size: Sequence[int]) -> Image.Image:
    coarse = np.random.RandomState(size[0]).randint(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((size[0], size[1]))


def _conversations(images: ImageFormat, task: Task, folder: Path) -> ImageSplit:
    def build(into: Path) -> dict[str, Any]:
        encoder = images.encoder(DataConfig(sequence_length=LONGEST), task)
        with images.writer(into, images.tokenizer.vocabulary) as writer:
            part = encoder.new_part()
            for question, size in _PROMPTS:
                if size:
                    _image(size).save(file := io.BytesIO(), "PNG")
                record = {"prompt": [said("user", question)], "images": [file.getvalue()] if size else []}
                encoder.add_record(record | {"chosen": "This one.", "rejected": "Not so at all."})
            encoder.flush()
            writer.add_part(part)
        return writer.facts()

    store = Store(Cache(folder).entry("probe", "a probe", build))
    return images.split(store, DocumentRows(store, range(store.documents), task.rows), "", "")
