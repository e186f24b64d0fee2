"""A trained model, whole on one device, for encoding and decoding."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput

from stageloom.core import UsageError, get_backend
from stageloom.hiddens import HiddensModule, get_registered_hiddens
from stageloom.trainer._config.checks import check_range, user_path
from stageloom.trainer._data.microbatch import IGNORED
from stageloom.trainer._data.tokens.pretrained import PretrainedTokenizer, open_pretrained
from stageloom.trainer._export.saved import names_of
from stageloom.trainer._hub import first_line
from stageloom.trainer._latent.data import UNLABELLED, PairMicrobatch, encode_texts, pair_microbatch
from stageloom.trainer._latent.module import build_hiddens
from stageloom.trainer._latent.stored import StoredLatentModel
from stageloom.trainer._latent.t5 import HIDDENS, PROJECTION, add_projection, empty_t5

_BATCH = 64
_MOST = 1 << 20
_MOST_VALUES = 1 << 28


@dataclass(frozen=True)
class Latent:
    """One text's latent, on the host."""

    #: [positions, width]. A Gaussian gives its mean.
    values: Tensor
    #: Each quantiser's code at each position, under the name of that output.
    codes: dict[str, Tensor] = field(default_factory=dict)


class LatentModel:
    """Encodes, decodes, samples and interpolates with a model that was trained with a `hiddens` section."""

    def __init__(self, folder: str | os.PathLike[str], *, classes: Mapping[str, type | str] | None = None) -> None:
        """`folder` is a run's or an export. No code is imported but `classes`, which is as in `hiddens.classes`."""
        stored, classes = StoredLatentModel.read(user_path(os.fspath(folder))), classes or {}
        known = {*classes, *get_registered_hiddens()["transform"]}
        if unknown := [name for name in stored.hiddens["own_classes"] if name not in known]:
            raise UsageError(
                f"{folder} uses a class of its trainer's own, {unknown[0]}, and loading weights imports no code. "
                f"Name it with --class {unknown[0]}=FILE.py:CLASS, or in Python with classes=."
            )
        self._device = get_backend().device
        self._t5 = _load(stored, classes).to(self._device).eval().requires_grad_(False)
        self._hiddens: HiddensModule = self._t5.hiddens
        self._tokenizer = PretrainedTokenizer(str(folder), open_pretrained(str(stored.tokenizer), "the folder"), None)
        self._parses = bool(stored.hiddens.get("parse_specials"))
        #: The most tokens that a text keeps, with its end token.
        self.sequence_length: int = stored.hiddens["sequence_length"]
        self.latent_size: int = stored.hiddens["latent_size"]

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> list[Latent]:
        latents = []
        for part in _batches(_texts(texts)):
            outputs = self._transformed(self._microbatch(part))
            codes = {name: value for name, value in outputs.items() if name.endswith("_codes")}
            for at, keep in enumerate(outputs["hiddens_mask"] > 0):
                own = {name: value[at][keep].cpu() for name, value in codes.items() if value.shape[1:] == keep.shape}
                latents.append(Latent(outputs["enc_output"][at][keep].cpu(), own))
        return latents

    @torch.no_grad()
    def decode(self, latents: Sequence[Latent | Tensor], *, temperature: float = 0.0, seed: int = 0) -> list[str]:
        """At temperature 0, each token is the likeliest."""
        check_range("temperature", temperature, 0)
        check_range("seed", seed, 0, 2**63 - 1)
        sizes, end, backend = self._t5.config, self._tokenizer.eos_id, get_backend()
        settings = GenerationConfig(
            max_new_tokens=self.sequence_length,
            decoder_start_token_id=sizes.decoder_start_token_id,
            eos_token_id=end,
            pad_token_id=end,
            # A model may have more rows than its tokenizer has tokens.
            suppress_tokens=list(range(self._tokenizer.vocabulary, sizes.vocab_size)) or None,
            **({"do_sample": True, "temperature": max(float(temperature), 1e-6), "top_k": 0} if temperature else {}),
        )
        state, texts = backend.random_state(), []
        backend.seed(seed)
        try:
            for part in _batches(latents):
                for row in self._t5.generate(generation_config=settings, **self._for_decoder(part))[:, 1:].tolist():
                    texts.append(self._tokenizer.decode(row[: [*row, end].index(end)]))
        finally:
            backend.set_random_state(state)
        return texts

    def sample(self, count: int, *, positions: int | None = None, seed: int = 0) -> list[Latent]:
        """Latents from the prior. `positions` is needed unless a Perceiver fixes their number."""
        check_range("count", count, 1, _MOST)
        check_range("seed", seed, 0, 2**63 - 1)
        if positions is None:
            short, long = (len(each.values) for each in self.encode(["", "A few words."]))
            if short != long:
                raise UsageError("this model has a latent for each token, so say how many with --positions")
            positions = short
        check_range("positions", positions, 1, _MOST)
        if count * positions * self.latent_size > _MOST_VALUES:
            raise UsageError(f"one call may draw {_MOST_VALUES:,} numbers; lower --count or --positions")
        drawn = self._hiddens.sample_prior(positions, count, torch.Generator().manual_seed(seed))
        return [Latent(each) for each in drawn.cpu()]

    def interpolate(self, start: str | Latent, end: str | Latent, *, steps: int = 7) -> list[Latent]:
        """Evenly spaced on the line from one to the other, with both ends. Their lengths are blended too."""
        check_range("steps", steps, 2, _MOST)
        first, last = (self._checked(self.encode([e])[0] if isinstance(e, str) else e) for e in (start, end))
        # Where only one has a position, its own value stands for the other's.
        ends = torch.cat([first, last[len(first) :]]), torch.cat([last, first[len(last) :]])
        shares = [at / (steps - 1) for at in range(steps)]
        return [Latent(torch.lerp(*ends, t)[: round(len(first) + t * (len(last) - len(first)))]) for t in shares]

    @torch.no_grad()
    def token_losses(self, latents: Sequence[Latent | Tensor], texts: Sequence[str]) -> list[Tensor]:
        """For each text, the cross-entropy of each of its tokens and of its end, given the latent beside it."""
        if len(latents) != len(_texts(texts)):
            raise UsageError(f"there are {len(latents)} latents for {len(texts)} texts; give one for each")
        found = []
        for given, part in zip(_batches(latents), _batches(texts), strict=True):
            labels = self._microbatch(part)["labels"]
            logits = self._t5(**self._for_decoder(given), labels=labels, use_cache=False).logits
            losses = cross_entropy(logits.transpose(1, 2), labels, ignore_index=IGNORED, reduction="none")
            found += [row[keep].cpu() for row, keep in zip(losses, labels != IGNORED, strict=True)]
        return found

    def _microbatch(self, texts: Sequence[str]) -> PairMicrobatch:
        limit, end = self.sequence_length, self._tokenizer.eos_id
        encoded = encode_texts(self._tokenizer, texts, limit, parse_specials=self._parses)
        rows = [[*tokens[: limit - 1], end] for tokens in encoded]
        return pair_microbatch([(row, row, UNLABELLED) for row in rows], range(len(rows)), self._device)

    def _transformed(self, batch: PairMicrobatch) -> dict[str, Any]:
        mask = batch["source_mask"]
        hiddens = self._t5.encoder(input_ids=batch["source_ids"], attention_mask=mask).last_hidden_state
        return self._hiddens.apply_hidden_transforms({"hiddens": hiddens, "hiddens_mask": mask}, batch)

    def _for_decoder(self, latents: Sequence[Latent | Tensor]) -> dict[str, Any]:
        values = [self._checked(each) for each in latents]
        padded = pad_sequence(values, batch_first=True).to(self._device)
        mask = torch.stack([pad(torch.ones(len(each)), (0, padded.shape[1] - len(each))) for each in values])
        encoded = BaseModelOutput(last_hidden_state=self._t5.latent_projection(padded))
        return {"encoder_outputs": encoded, "attention_mask": mask.long().to(self._device)}

    def _checked(self, latent: Latent | Tensor) -> Tensor:
        values = latent.values if isinstance(latent, Latent) else latent
        if not isinstance(values, Tensor) or values.shape[1:] != (self.latent_size,) or not len(values):
            found = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise UsageError(f"a latent of this model is [positions, {self.latent_size}], not {found}")
        if not (values := values.float().cpu()).isfinite().all():
            raise UsageError("a latent has values that are not finite")
        return values


def _load(stored: StoredLatentModel, classes: Mapping[str, type | str]) -> Any:
    """In fp32, and without the losses, which only training needs."""
    try:
        t5 = empty_t5({**stored.settings, "use_cache": True})
    except Exception as error:
        raise UsageError(f"transformers cannot build the T5 in {stored.tensors.folder}: {first_line(error)}") from None
    width = t5.config.d_model
    for name, values in stored.t5_weights(t5):
        torch.utils.swap_tensors(t5.get_parameter(name), torch.nn.Parameter(values.float()))
    projection = add_projection(t5, stored.hiddens["latent_size"], width).to_empty(device="cpu")
    hiddens = build_hiddens({**stored.hiddens, "loss": {}}, classes, width, 0)
    added = torch.nn.ModuleDict({HIDDENS: hiddens, PROJECTION: projection})
    for tensor, names in names_of(added).items():
        key = next((name for name in names if name in stored.tensors.entries), None)
        if key is None or stored.tensors.entries[key].shape != tensor.shape:
            raise UsageError(f"the weights in {stored.tensors.folder} lack {names[0]} of shape {list(tensor.shape)}")
        tensor.detach().copy_(stored.tensors.read(key))
    t5.add_module(HIDDENS, hiddens)
    return t5


def _texts(texts: Sequence[str]) -> Sequence[str]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise UsageError("texts must be a list of strings; for one, pass [text]")
    if any("\ud800" <= char <= "\udfff" for text in texts for char in text):
        raise UsageError("a text is not valid Unicode; set LC_ALL=C.UTF-8 and use UTF-8")
    return texts


def _batches(items: Sequence[Any]) -> Iterator[Sequence[Any]]:
    if isinstance(items, Latent):
        raise UsageError("latents must be a list; for one, pass [latent]")
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
