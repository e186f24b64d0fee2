"""The base-shapes files of microsoft/mup and NeMo."""

import codecs
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from stageloom.core import UsageError
from stageloom.mup._rules import BaseShape

_MAX_BYTES = 8 << 20
_MAX_AXES = 16
_MAX_ITEMS = 500_000
_SIZE = re.compile(r"([1-9][0-9]{0,11})(\.0*)?")
_HEADER = """\
# Base shapes for muP, with one list for each parameter and one item for each axis.
# A number is the base model's size along a width.
# null is an axis that does not grow with the model.
"""


def write_base_shapes(path: str | os.PathLike[str], shapes: Mapping[str, BaseShape]) -> None:
    text = _HEADER + yaml.safe_dump({name: list(shape) for name, shape in shapes.items()}, indent=4)
    try:
        Path(path).write_text(text, "utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None


def read_base_shapes(path: str | os.PathLike[str]) -> dict[str, BaseShape]:
    root = _parse(_text(path), path)
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} is not a base-shapes file, which has a list of sizes under each parameter's name")
    shapes: dict[str, BaseShape] = {}
    for key, sizes in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode) or not isinstance(sizes, yaml.SequenceNode):
            raise UsageError(f"{where}: expected a parameter's name, and under it a list with an item for each axis")
        if key.value in shapes:
            raise UsageError(f"{where}: {key.value} is there a second time; remove one")
        if len(sizes.value) > _MAX_AXES:
            raise UsageError(f"{where}: {key.value} has more than {_MAX_AXES} axes")
        shapes[key.value] = tuple(_size(size, f"{where}: {key.value}") for size in sizes.value)
    return shapes


def _text(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must name a base-shapes file; for a {type(path).__name__}, use Scaling.from_models")
    try:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UsageError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, so it is not a base-shapes file")
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"the base-shapes file {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not text in UTF-8; a base-shapes file is YAML") from None


def _parse(text: str, path: str | os.PathLike[str]) -> yaml.Node | None:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    text = re.sub("[\t\xa0]", " ", text)
    try:
        nesting = 0
        for count, event in enumerate(yaml.parse(text, loader)):
            if count > _MAX_ITEMS:
                raise UsageError(f"{path} has more than {_MAX_ITEMS:,} items, the limit for a base-shapes file")
            nesting += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if nesting > 2:
                raise UsageError(f"{path} has nested lists or sections; a base-shapes file has one list a parameter")
        root: yaml.Node | None = yaml.compose(text, loader)
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return root


def _size(node: yaml.Node, where: str) -> int | None:
    text = node.value.strip().lower() if isinstance(node, yaml.ScalarNode) else "a list"
    if text in ("null", "none", "~", ""):
        return None
    if not (match := _SIZE.fullmatch(text)):
        raise UsageError(f"{where} has {text[:40]!r}, and each item must be a positive whole number or null")
    return int(match[1])
