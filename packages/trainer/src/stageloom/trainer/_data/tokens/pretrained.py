"""Tokenizers from transformers."""

import hashlib
import json
import re
from collections.abc import Sequence
from datetime import date
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from stageloom.core import UsageError
from stageloom.trainer._data.records.record import Message
from stageloom.trainer._data.tokens.files import read_tokenizer, tokenizer_folder, write_tokenizer
from stageloom.trainer._data.tokens.tokenizer import Arguments, Tokenizer, tokens_of

_MIXED_TEXT = "It's 12345 degrees, isn't it?\n\n    x = f(e, 10)  # \u4e16\u754c"
_PROBE = "A probe"
# For templates that write the date. The tokens must be the same on every host, and when a run is resumed.
_TODAY = date(2025, 1, 1)
_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_OTHERWISE = "Set data.tokenizer to a tokenizer's hub name or folder, or to bytes."


class PretrainedTokenizer(Tokenizer):
    """One of transformers'."""

    def __init__(self, name: str, source: Any, chat_template: str | None) -> None:
        self.name, self._source, self.chat_template = name, source, chat_template
        if source.eos_token_id is None:
            raise UsageError(f"the tokenizer {name} has no eos_token, which ends documents and answers. {_OTHERWISE}")
        self.vocabulary = max(source.get_vocab().values()) + 1
        self.eos, self.eos_id = source.eos_token, source.eos_token_id
        added = [token.content for token in source.added_tokens_decoder.values() if token.special]
        self.added = {index: token.content for index, token in source.added_tokens_decoder.items()}
        self.own_templates, self.class_name = str(source.chat_template or ""), type(source).__name__
        self.specials = tuple(sorted({*added, *source.all_special_tokens} - {""}))
        self.bos_id, self.end_ids = source.bos_token_id, (self.eos_id,)
        self.bos = source.bos_token if source.encode(_PROBE)[:1] == [self.bos_id] else ""
        # The call above has turned off any padding and truncation that the tokenizer's file asked for.
        self._backend = getattr(source, "backend_tokenizer", None)
        if self._backend:
            self._backend.encode_special_tokens = False

    def encode_batch(self, texts: Sequence[str]) -> list[Sequence[int]]:
        if self._backend:
            return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self._source.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token < self.vocabulary]
        return str(self._source.decode(known, clean_up_tokenization_spaces=False))

    def tokens(self) -> dict[int, str]:
        return tokens_of(self._source)

    def template_for(self, arguments: Arguments) -> str:
        """As transformers chooses among a tokenizer's several."""
        own = self._source.chat_template
        if arguments.get("tools") and isinstance(own, dict) and self.chat_template == own.get("default"):
            return str(own.get("tool_use") or self.chat_template or "")
        return self.chat_template or ""

    def render(self, messages: list[Message], arguments: Arguments | None = None, *, to_answer: bool = False) -> str:
        if not (template := self.template_for(arguments or {})):
            return super().render(messages, to_answer=to_answer)
        options = {"chat_template": _dated(template), "add_generation_prompt": to_answer, "tokenize": False}
        return str(self._source.apply_chat_template(messages, **(arguments or {}), **options))

    def identity(self) -> object:
        if self._backend:
            rules = self._backend.to_str()
        else:
            rules = json.dumps([type(self._source).__name__, sorted(self._source.get_vocab().items())])
        return [hashlib.sha256(rules.encode()).hexdigest(), self.bos, self.specials, self._source.special_tokens_map]

    def save(self, folder: Path, *, pad_id: int | None = None) -> None:
        source, template, pad = self._source, self._source.chat_template, self._source.pad_token
        used = self.plain_template if self.plain_chat else self.chat_template
        # Its own may be several, by name.
        source.chat_template = template if used in (None, own_template(source)) else used
        source.pad_token = pad if pad_id is None else source.convert_ids_to_tokens(pad_id)
        try:
            write_tokenizer(source, folder)
        finally:
            source.chat_template, source.pad_token = template, pad

    def spare_id(self) -> int | None:
        names = [name for name in (self._source.pad_token, self._source.unk_token, *self.specials) if name]
        usable = (each for each in self._source.convert_tokens_to_ids(names) if each < self.vocabulary)
        return next((each for each in usable if each not in (self.eos_id, *self.end_ids)), None)


@cache
def _dated(template: str) -> str:
    """With a fixed date where it asks for today's, which transformers has no option for."""
    return _NOW.sub(lambda call: f"{call[1]}{_TODAY.strftime(call[2])}{call[1]}", template)


def open_pretrained(name: str, key: str, revision: str | None = None) -> Any:
    """`key` is the setting that named it."""
    folder = tokenizer_folder(name, key, revision)
    try:
        source = read_tokenizer(name, folder)
    # The hub's client, the parsers and transformers each raise their own kinds.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if folder.is_dir() and not any(folder.glob("tokenizer*")):
            reason = "the folder has no tokenizer files"
        raise UsageError(f"no tokenizer can be loaded from {key}={name}: {reason}. {_OTHERWISE}") from None
    # Given a model's config alone, transformers makes a tokenizer that has nothing but special tokens.
    if len(source) <= len(source.added_tokens_decoder) + 1:
        raise UsageError(f"{key}={name} has no tokenizer files. {_OTHERWISE}")
    return source


def own_template(source: Any) -> str | None:
    template = source.chat_template
    return (template.get("default") if isinstance(template, dict) else template) or None


def check_loads_beside(tokenizer: Tokenizer, model_type: str) -> None:
    """For some models transformers overrules a tokenizer's class, and the export would then read other tokens."""
    with TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        try:
            loaded = AutoTokenizer.from_pretrained(folder, config=AutoConfig.for_model(model_type))
            found = loaded.encode(_MIXED_TEXT, add_special_tokens=False)
        except Exception:  # Each class fails in its own way on another's files.
            found = None
    if found != list(tokenizer.encode_batch([_MIXED_TEXT])[0]):
        raise UsageError(
            f"beside a {model_type} model, transformers would load data.tokenizer={tokenizer.name} with that model's "
            "own rules, and the export would read other tokens than it learnt. Use the model's own tokenizer."
        )
