"""The values of the keys that nest freely, such as hiddens.transform. They are typed as OmegaConf would type them."""

import re
from typing import Any

import yaml

from stageloom.core import UsageError

#: Anything may stand below these.
TREES = ("hiddens.transform", "hiddens.loss", "hiddens.classes", "objective.args", "optimizer.args", "train.callbacks")
# An alias is counted each time that it is used.
_MAX_VALUES, _MAX_NESTING = 2000, 8
_WHOLE = re.compile(r"[-+]?\d{1,30}")
_REAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TAGS = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value|map|seq)")


def tree_of(key: str) -> str | None:
    return next((tree for tree in TREES if key == tree or key.startswith(f"{tree}.")), None)


class TreeReader:
    def __init__(self, where: str) -> None:
        self._where, self._values = where, 0

    def read(self, node: yaml.Node, depth: int = 0) -> Any:
        self._values += 1
        if depth > _MAX_NESTING or self._values > _MAX_VALUES:
            raise UsageError(f"{self._where} may be {_MAX_NESTING} deep and hold {_MAX_VALUES:,} values")
        if not _TAGS.fullmatch(node.tag):
            raise UsageError(f"{self._where} holds plain values, lists and mappings, not tagged objects or merges")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            return _scalar(node)
        found: dict[str, Any] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode) or not _TAGS.fullmatch(name.tag):
                raise UsageError(f"{self._where} has a key that is not a plain name")
            if name.value in found:
                raise UsageError(f"{self._where} has {name.value} twice; remove one")
            found[name.value] = self.read(value, depth + 1)
        return found


def _scalar(node: Any) -> Any:
    text, kind = node.value, node.tag.rpartition(":")[2]
    if node.style:
        return text
    if kind == "null":
        return None
    if kind == "bool":
        return text.lower() in ("true", "yes", "on")
    if kind == "float" and text.lower().endswith((".inf", ".nan")):
        return float(text.replace(".", ""))
    return int(text) if _WHOLE.fullmatch(text) else float(text) if _REAL.fullmatch(text) else text


def put(entries: dict[str, Any], key: str, value: Any, where: str) -> dict[str, Any]:
    """A tree with `value` at the dotted `key`, which may be the tree's own. An entry that is null is removed."""
    path = key.split(".")[2:]
    if path:
        parent = entries
        for name in path[:-1]:
            if not isinstance(parent.get(name), dict):
                parent[name] = {}
            parent = parent[name]
        parent[path[-1]] = value
    else:
        entries = _joined(value, where)
    return {name: entry for name, entry in entries.items() if entry is not None}


def _joined(value: Any, where: str) -> dict[str, Any]:
    """NeMo takes a list of mappings, to fix their order. One mapping keeps its order here."""
    joined: dict[str, Any] = {}
    for part in value if isinstance(value, list) else [{} if value is None else value]:
        if not isinstance(part, dict):
            raise UsageError(f"{where} must be a mapping, or a list of mappings, not {part!r}")
        if twice := joined.keys() & part.keys():
            raise UsageError(f"{where} has {min(twice)} twice; rename one")
        joined |= part
    return joined


def texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def escaped(value: Any) -> Any:
    """With nothing in it that OmegaConf would take for a reference."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
