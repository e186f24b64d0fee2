"""The values of the keys that hold a list of names, or a name for each name, such as data.columns."""

import re
from collections.abc import Sequence

import yaml

from stageloom.core import UsageError

PLAIN_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|timestamp|value)")
# A comma in quotes, or in a glob's brackets, belongs to its entry.
_ENTRY = re.compile(r"""(?:\[[^][]*\]|"[^"]*"|(?<!\w)'[^']*'|[^,])+""")
_BRACKETED = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]|\{(.*)\}", re.DOTALL)

Entries = list[str] | dict[str, str]


def from_text(text: str, kind: type, where: str) -> Entries:
    """From `a,b` or `a:x,b:y`, with or without YAML's brackets and quotes."""
    if bracketed := _BRACKETED.fullmatch(text):
        text = bracketed[1] or bracketed[2] or ""
    entries = [entry for part in _ENTRY.findall(text) if (entry := _unquoted(part))]
    if kind is list:
        return _names(entries, where)
    return _pairs([[_unquoted(part) for part in re.split("[:=]", entry, maxsplit=1)] for entry in entries], where)


def from_node(collection: yaml.CollectionNode, kind: type, where: str) -> Entries:
    """Here YAML has divided the entries already, so they may hold any character."""
    groups = [entry if isinstance(entry, tuple) else (entry,) for entry in collection.value]
    nodes = [node for group in groups for node in group]
    if not all(isinstance(node, yaml.ScalarNode) and PLAIN_TAG.fullmatch(node.tag) for node in nodes):
        raise UsageError(f"{where} holds plain values, not lists, sections or tagged objects")
    if kind is dict:
        return _pairs([[node.value for node in group] for group in groups], where)
    if len(nodes) > len(groups):
        raise UsageError(f"{where} must be a list such as [a, b], not pairs")
    return _names([node.value for node in nodes], where)


def with_entry(entries: dict[str, str], name: str, value: str | None, where: str) -> dict[str, str]:
    """With one entry set, or removed if `value` is None."""
    if value is None:
        return {key: kept for key, kept in entries.items() if key != name}
    return entries | _pairs([[name, value]], where)


def _unquoted(text: str) -> str:
    text = text.strip()
    quoted = len(text) > 1 and text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1] if quoted else text


def _names(names: Sequence[str], where: str) -> list[str]:
    if any("${" in name or "???" in name for name in names):
        raise UsageError(f"{where} cannot hold ${{...}} or ???; write its entries out")
    return [name for name in names if name]


def _pairs(pairs: list[list[str]], where: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs:
        if len(pair) != 2 or _names(pair, where) != pair or pair[0] in found:
            given = ":".join(pair)[:80]
            raise UsageError(f"{where} must be pairs such as name:value, with each name once, not {given!r}")
        found[pair[0]] = pair[1]
    return found
