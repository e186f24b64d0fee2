"""A NeMo config, read so that nothing in it can run."""

from __future__ import annotations

import codecs
import re
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stageloom.core import UsageError

MAX_BYTES = 4 << 20
_MAX_NESTING, _MAX_VALUES = 32, 100_000
#: A longer text counts as several values, and is not parsed for a reference.
_TEXT = 1024
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# One reference to another key. A resolver, as in ${oc.env:HOME} or ${eval:...}, is a call, and several can multiply.
_PLAIN = re.compile(r"[^$]*\$\{[\w.\[\] -]+\}[^$]*")
# YAML reads 1:30 as 90, in a time that grows with the square of the length.
_BASE_60 = re.compile(r"[-+]?\d[\d_]*:[\d_:.\s]*")


def model_section(data: bytes, where: object) -> DictConfig:
    """An archive's config is the model section. A training config has it under `model`."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        _check_extent(text := text.replace("\xa0", " ").expandtabs(2), where)
        root = _inert(yaml.load(text, _LOADER))
    except UnicodeDecodeError:
        raise UsageError(f"{where} is not text in UTF-8, and a NeMo config is YAML") from None
    except UsageError:
        raise
    # PyYAML lets the last three out when a value does not suit its tag.
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError, OverflowError) as error:
        raise UsageError(f"{where} is not plain YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, dict):
        raise UsageError(f"{where} is not a NeMo config, which is a mapping of settings")
    if not isinstance(root.get("model"), dict) or "hiddens" in root or "shape_file" in root:
        root = {**root, "model": root}  # so that both ${hidden_size} and ${model.hidden_size} resolve
    try:
        section: DictConfig = OmegaConf.create(root).model
    except (OmegaConfBaseException, RecursionError) as error:
        raise UsageError(f"{where}: {str(error).splitlines()[0]}") from None
    return section


def _check_extent(text: str, where: object) -> None:
    """Before anything is built, and counting what each alias stands for."""
    values = 0
    open_at: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_at.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.CollectionStartEvent):
            open_at.append((event.anchor, values))
            sizes[event.anchor] = _MAX_VALUES  # an alias inside what it names would never end
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > _TEXT and _BASE_60.fullmatch(event.value):
                raise ValueError("a number is too long")
            sizes[event.anchor] = 1 + len(event.value) // _TEXT
            values += len(event.value) // _TEXT
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_at) > _MAX_NESTING or values > _MAX_VALUES:
            raise UsageError(f"{where} may be {_MAX_NESTING} deep and hold {_MAX_VALUES:,} keys and values")


def _inert(value: Any) -> Any:
    """A copy in which every call is a missing value."""
    if isinstance(value, dict):
        return {str(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_inert(item) for item in value]
    if isinstance(value, str):
        return "???" if "${" in value and not (len(value) < _TEXT and _PLAIN.fullmatch(value)) else value
    if isinstance(value, int) and value.bit_length() > _TEXT:  # Python refuses to print the longest
        raise ValueError("a number is too long")
    return value if isinstance(value, int | float | None) else str(value)
