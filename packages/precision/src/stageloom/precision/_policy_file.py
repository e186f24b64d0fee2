"""Reads a policy's YAML. Every value stays text, since YAML would read the path `1.10` as the number 1.1."""

import codecs
import os
from pathlib import Path
from typing import Any

import yaml

from stageloom.core import UsageError

_MAX_BYTES = 1 << 18
_MAX_NESTING = 16
_MAX_VALUES = 20_000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_mapping(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = _read_text(path).replace("\xa0", " ")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _check_depth(depth, path)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        odd = " Use spaces in place of its tabs." * ("\t" in text)
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}.{odd}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} is not a policy: it should hold keys, such as `dtype: bf16`")
    mapping: dict[str, Any] = _Converter(path).convert(root, 0)
    return mapping


def _read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"the policy file {path} cannot be read: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is over {_MAX_BYTES:,} bytes, the limit for a policy")
    try:
        return data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not in a Unicode encoding. Save it as UTF-8.") from None


def _check_depth(depth: int, path: object) -> None:
    if depth > _MAX_NESTING:
        raise UsageError(f"{path} is nested more than {_MAX_NESTING} deep, the limit for a policy")


class _Converter:
    """Counts values as it goes, because aliases can make a short file stand for very many."""

    def __init__(self, path: object) -> None:
        self._path = path
        self._values = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        _check_depth(depth, self._path)
        self._values += 1
        if self._values > _MAX_VALUES:
            raise UsageError(f"{self._path} has more than {_MAX_VALUES:,} values, the limit for a policy")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == "tag:yaml.org,2002:null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        mapping = {}
        for key, value in node.value:
            where = f"{self._path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{where}: a key must be a name, not a list or a section")
            if key.value in mapping:
                raise UsageError(f"{where}: {key.value} is set a second time; remove one")
            mapping[key.value] = self.convert(value, depth + 1)
        return mapping
