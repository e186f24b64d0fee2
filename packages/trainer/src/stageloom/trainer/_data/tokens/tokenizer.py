"""What the trainer needs of a tokenizer, and the one whose tokens are bytes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from stageloom.trainer._data.records.record import Message

#: Marks a place that no token may span. It is half a surrogate pair, which no valid text holds.
BREAK = "\udbff"
BYTE_EOS = "<|end|>"
#: What a chat template gets beside the messages, such as tools.
Arguments = dict[str, Any]

# For tokenizers that have no chat template.
_PLAIN = (
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}{{ message.role | capitalize }}: "
    "{{ message.content }}{{ eos_token if message.role == 'assistant' else '' }}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else '' }}"
)


class Tokenizer(ABC):
    """Encodes text, and renders conversations."""

    name: str
    #: One more than the highest token id.
    vocabulary: int
    eos_id: int
    #: The tokens that were added to the vocabulary after it was made, special or not.
    added: Mapping[int, str] = MappingProxyType({})
    #: The tokenizer's own chat templates, as one text.
    own_templates = ""
    #: The class that transformers chose for it, which its files need not name.
    class_name: str | None = None
    eos: str
    #: What the tokenizer puts before a text of its own accord, such as a BOS token.
    bos: str = ""
    #: Known also where only the chat template writes it.
    bos_id: int | None = None
    #: The strings that stand for special tokens.
    specials: tuple[str, ...]
    #: The tokenizer's own, or the one that data.chat_template names.
    chat_template: str | None = None
    #: Whether the data was rendered with the plain template, which is then saved with the tokenizer.
    plain_chat = False
    #: The special tokens that the training examples end with. A chat template's need not be the EOS.
    end_ids: tuple[int, ...]
    #: Those whose embedding the model replaces, as by an image's features.
    unread: frozenset[int] = frozenset()

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """Nothing is added to the texts, and the strings of special tokens become those tokens."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are written out."""

    @abstractmethod
    def identity(self) -> object:
        """Everything that decides the tokens, in a form that JSON can hold."""

    @abstractmethod
    def save(self, folder: Path, *, pad_id: int | None = None) -> None:
        """Write the files that transformers' AutoTokenizer loads. `pad_id` replaces its own padding token."""

    def tokens(self) -> dict[int, str]:
        """Each id's string, as transformers spells it."""
        return tokens_of(bytes_for_transformers())

    @property
    def needed_rows(self) -> int:
        """Some models have no row for their tokenizer's last added tokens, such as one for an image."""
        rows = self.vocabulary
        while rows - 1 in self.added:
            rows -= 1
        return rows

    def spare_id(self) -> int | None:
        """A special token that no example ends with, the padding token if that will do."""
        return None

    def encode(self, text: str) -> list[int]:
        """The start of a document: with the tokenizer's BOS, if it adds one, and no end token."""
        return [*self.opening(text), *self.encode_batch([text])[0]]

    def encode_prompt(self, text: str) -> list[int]:
        """A user's message, ready to be answered, in the form that the training data had."""
        if self.chat_template is None and not self.plain_chat:
            return self.encode(text)
        return list(self.encode_batch([self.render([{"role": "user", "content": text}], to_answer=True)])[0])

    def opening(self, text: str) -> list[int]:
        """The BOS that `text` lacks."""
        return [] if self.bos_id is None or text.startswith(self.bos) else [self.bos_id]

    def template_for(self, arguments: Arguments) -> str:
        return self.chat_template or ""

    def render(self, messages: list[Message], arguments: Arguments | None = None, *, to_answer: bool = False) -> str:
        return self.bos + str(_plain().render(messages=messages, add_generation_prompt=to_answer, eos_token=self.eos))

    def as_text(self, text: str) -> str:
        """`text` with a break inside each special token's string, so that it is encoded as ordinary characters."""
        return self.special.sub(lambda found: found[0][0] + BREAK + found[0][1:], text)

    @property
    def plain_template(self) -> str:
        return ("{{ bos_token }}" if self.bos else "") + _PLAIN

    @cached_property
    def special(self) -> re.Pattern[str]:
        """Finds any of `specials`."""
        return re.compile("|".join(map(re.escape, sorted(self.specials, key=len, reverse=True))))


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8. The byte 255, which UTF-8 never uses, ends a document."""

    name = "bytes"
    vocabulary = 256
    eos_id = 255
    eos = BYTE_EOS
    specials = (BYTE_EOS,)
    end_ids = (eos_id,)

    def encode_batch(self, texts: Sequence[str]) -> list[Sequence[int]]:
        return [text.encode(errors="replace").replace(BYTE_EOS.encode(), b"\xff") for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        # A model may have more rows than there are bytes.
        known = bytes(token for token in tokens if token < self.vocabulary)
        return known.replace(b"\xff", BYTE_EOS.encode()).decode(errors="replace")

    def identity(self) -> object:
        return self.name

    def save(self, folder: Path, *, pad_id: int | None = None) -> None:
        tokenizer = bytes_for_transformers()
        tokenizer.chat_template = self.plain_template if self.plain_chat else None
        tokenizer.save_pretrained(folder)


@cache
def _plain() -> Any:
    import jinja2

    return jinja2.Template(_PLAIN)


def tokens_of(source: Any) -> dict[int, str]:
    return {index: token for token, index in source.get_vocab().items()}


def bytes_for_transformers() -> Any:
    """The byte tokenizer's twin, with the same ids."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    names = {**bytes_to_unicode(), ByteTokenizer.eos_id: BYTE_EOS}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: byte for byte, name in names.items()}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=BYTE_EOS)
