"""The base-shapes files of microsoft/mup and NeMo."""

import os
import re
from collections.abc import Mapping

import yaml

from stageloom.core import UsageError
from stageloom.core._internal import compose_yaml, read_text, write_text
from stageloom.mup._rules import BaseShape

_MAX_CHARACTERS = 8 << 20
_MAX_AXES = 16
_MAX_ITEMS = 500_000
_SIZE = re.compile(r"([1-9][0-9]{0,11})(\.0*)?")
_HEADER = """\
# Base shapes for muP, with one list for each parameter and one item for each axis.
# A number is the base model's size along a width.
# null is an axis that does not grow with the model.
"""


def write_base_shapes(path: str | os.PathLike[str], shapes: Mapping[str, BaseShape]) -> None:
    write_text(path, _HEADER + yaml.safe_dump({name: list(shape) for name, shape in shapes.items()}, indent=4))


def read_base_shapes(path: str | os.PathLike[str]) -> dict[str, BaseShape]:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must name a base-shapes file; for a {type(path).__name__}, use Scaling.from_models")
    text = read_text(path, "the base-shapes file", _MAX_CHARACTERS, pipes=True)
    root = compose_yaml(re.sub("[\t\xa0]", " ", text), path, _MAX_ITEMS, fast=True)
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


def _size(node: yaml.Node, where: str) -> int | None:
    text = node.value.strip().lower() if isinstance(node, yaml.ScalarNode) else "a list"
    if text in ("null", "none", "~", ""):
        return None
    if not (match := _SIZE.fullmatch(text)):
        raise UsageError(f"{where} has {text[:40]!r}, and each item must be a positive whole number or null")
    return int(match[1])
