"""From a YAML file or the command line to dotted keys and their values as typed.

Values stay text until their key's type is known, since YAML would read `010` as 8 and `no` as false.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stageloom.core import UsageError
from stageloom.core._internal import compose_yaml, read_text, show, yaml_value
from stageloom.trainer._config.hints import section_keys, unknown_key, unknown_keys, usual_key
from stageloom.trainer._config.trees import Tree

COMMAND_LINE = "the command line"
_MAX_CHARACTERS, _MAX_VALUES = 100_000, 50_000
_NULLS = ("null", "Null", "NULL", "~")
#: A tree whose section types the values itself, since most are paths and names such as `*.jsonl`, `007` and `no`.
_TREE_OF_TEXT = "data.sources"
_WHOLE = re.compile(r"[-+]?\d{1,30}")
_REAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A comma in quotes, or in a glob's brackets, belongs to its entry.
_ENTRY = re.compile(r"""(?:\[[^][]*\]|"[^"]*"|(?<!\w)'[^']*'|[^,])+""")
_BRACKETED = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]|\{(.*)\}", re.DOTALL)

Keys = Mapping[str, type]


class OneOrEach(str):
    """The type of a key that takes one value or a list. It holds the list as text, with commas."""

    __slots__ = ()


@dataclass(frozen=True)
class Setting:
    """One key and its value."""

    key: str
    value: str | None
    #: Where it was written, for messages.
    source: str
    #: In place of `value`, for a key that holds a list or a mapping.
    tree: Any = None


def file_settings(path: Path, keys: Keys) -> list[Setting]:
    text = "" if str(path) == os.devnull else read_text(path, "the config", _MAX_CHARACTERS)
    if (root := compose_yaml(text, path, _MAX_VALUES)) is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} is not a config: it should hold sections such as `train:`, with keys under them")
    settings: dict[str, Setting] = {}
    unknown: dict[str, str] = {}
    for setting in _walk(root, "", path, keys, unknown):
        if (first := settings.setdefault(setting.key, setting)) is not setting:
            raise UsageError(
                f"{setting.source}: {setting.key} is set a second time (first at {first.source}); remove one"
            )
    if unknown:
        raise unknown_keys(unknown, keys)
    return list(settings.values())


def override_setting(override: str, keys: Keys) -> Setting:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise UsageError(
            f"{override[:80]!r} is not a setting; write key=value, such as train.steps=100. "
            "Put no space beside the =, and quote a value that has spaces."
        )
    if not (owner := owner_of(key := usual_key(key), keys)):
        raise unknown_key(key, keys, COMMAND_LINE)
    if any("\ud800" <= char <= "\udfff" for char in override):
        raise UsageError(f"the value of {key} is not text in this locale's encoding; set LC_ALL=C.UTF-8 and use UTF-8")
    if len(override) > _MAX_CHARACTERS:
        raise UsageError(f"the value of {key[:80]} is longer than the limit of {_MAX_CHARACTERS:,} characters")
    if keys[owner] is not Tree:
        return _setting(key, None if text in _NULLS else text, COMMAND_LINE, keys)
    if owner == _TREE_OF_TEXT and key.count(".") > 2:
        return Setting(key, None, COMMAND_LINE, None if text in ("", *_NULLS) else _unquoted(text))
    node = compose_yaml(text, f"{COMMAND_LINE}: {key}", _MAX_VALUES)
    return Setting(key, None, COMMAND_LINE, node and _tree(node, key, COMMAND_LINE))


def _tree(node: yaml.Node, key: str, source: str) -> Any:
    return yaml_value(node, f"{source}: {key}", None if key.startswith(_TREE_OF_TEXT) else _typed)


def owner_of(key: str, keys: Keys) -> str | None:
    """`key` if it is one, or the mapping of which it names an entry."""
    parent = ".".join(key.split(".")[:2])
    return key if key in keys else parent if keys.get(parent) in (dict, Tree) else None


def _walk(mapping: yaml.MappingNode, prefix: str, path: Path, keys: Keys, unknown: dict[str, str]) -> Iterator[Setting]:
    """Adds each key that does not exist to `unknown`, with its place."""
    for name, node in mapping.value:
        source = f"{path}, line {name.start_mark.line + 1}"
        key = usual_key(prefix + (name.value if isinstance(name, yaml.ScalarNode) else "?"))
        if (owner := owner_of(key, keys)) and keys[owner] is Tree:
            yield Setting(key, None, source, _tree(node, key, source))
        elif owner:
            yield _setting(key, yaml_value(node, f"{source}: {key}"), source, keys)
        elif isinstance(node, yaml.MappingNode) and node.value:
            # Under an unknown section too, since its first key says more about what was meant than its name.
            yield from _walk(node, f"{key}.", path, keys, unknown)
        elif ":\xa0" in key + (node.value if isinstance(node, yaml.ScalarNode) else ""):
            raise UsageError(f"{source}: under {key}, a colon has a no-break space after it; type a plain space")
        elif not section_keys(key, keys) or yaml_value(node, source):
            unknown.setdefault(key, source)


def _setting(key: str, value: Any, source: str, keys: Keys) -> Setting:
    kind, where = keys.get(key), f"{source}: {key}"
    if kind is OneOrEach and isinstance(value, list) and all(isinstance(each, str) for each in value):
        return Setting(key, ",".join(value), source)
    if kind not in (list, dict) or value is None:
        if isinstance(value, list | dict):
            raise UsageError(f"{where} takes one value, not a list or a section")
        return Setting(key, value, source)
    entries = entries_of(value, kind, where) if isinstance(value, str) else value or kind()
    if not isinstance(entries, kind):
        raise UsageError(f"{where} must be {'a list such as [a, b]' if kind is list else 'pairs such as name:value'}")
    return Setting(key, None, source, entries)


def entries_of(text: str, kind: type, where: str) -> list[str] | dict[str, str]:
    """From `a,b` or `a:x,b:y`, with or without YAML's brackets and quotes."""
    if bracketed := _BRACKETED.fullmatch(text):
        text = bracketed[1] or bracketed[2] or ""
    entries = [entry for part in _ENTRY.findall(text) if (entry := _unquoted(part))]
    if kind is list:
        return entries
    pairs = [[_unquoted(part) for part in re.split("[:=]", entry, maxsplit=1)] for entry in entries]
    if any(len(pair) != 2 for pair in pairs) or len(found := dict(pairs)) < len(pairs):
        raise UsageError(f"{where} must be pairs such as name:value, with each name once, not {show(text)}")
    return found


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if re.fullmatch(r""""[^"]*"|'[^']*'""", text) else text


def _typed(node: yaml.ScalarNode) -> Any:
    """No annotation says what a tree's values are, so they are typed as OmegaConf would type them."""
    text: str = node.value
    if node.style:
        return text
    if node.tag.endswith(":bool"):
        return text.lower() in ("true", "yes", "on")
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    return int(text) if _WHOLE.fullmatch(text) else float(text) if _REAL.fullmatch(text) else text
