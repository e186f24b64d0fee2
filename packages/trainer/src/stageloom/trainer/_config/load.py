"""A YAML file and `key=value` overrides, typed and interpolated by OmegaConf."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import Field, field, fields, is_dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar, cast, get_args, get_origin

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException, ValidationError

from stageloom.core import UsageError
from stageloom.core._internal import show
from stageloom.trainer._config.settings import OneOrEach, Setting, file_settings, override_setting, owner_of
from stageloom.trainer._config.trees import Tree, texts_in

T = TypeVar("T")

# References to references multiply, so their number is bounded.
_MAX_REFERENCES = 16
_REFERENCE = re.compile(r"\$\{(\.*[\w.]+|oc\.env:\w+(,[^${}]*)?)\}")
_WHOLE_NUMBER = re.compile(r"\d{1,20}(\.\d{0,20})?([eE]\+?\d{1,2})?")
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "some text", list: "a list of ids"}
_TYPE_NAMES |= {OneOrEach: "one value or a list", dict: "a number for each name"}


def read_settings(schema: type, path: Path, overrides: Sequence[str]) -> dict[str, Setting]:
    """`schema` is a dataclass of sections. `path` may be os.devnull, for a config with no file."""
    types = key_types(schema)
    settings: dict[str, Setting] = {}
    # Each key stands where it was last set, and a mapping has all that was set at or below it.
    for given in [*file_settings(path, types), *(override_setting(each, types) for each in overrides)]:
        key = cast("str", owner_of(given.key, types))
        earlier = settings.pop(key, None)
        if types[key] in (dict, Tree):
            entries = _mapping(given) if given.key == key else _with_entry(earlier, key, given, types[key])
            kept = {name: entry for name, entry in entries.items() if entry is not None}
            given = Setting(key, None, given.source, kept)
        if types[key] in (list, dict):
            _check_names(given)
        settings[key] = given
    _check_references(list(settings.values()))
    return settings


def instantiate(schema: type[T], settings: dict[str, Setting]) -> T:
    tree, types = OmegaConf.structured(schema), key_types(schema)
    for setting in settings.values():
        _assign(tree, setting, types[setting.key])
    for setting in settings.values():
        _resolve(tree, setting)
    if missing := sorted(OmegaConf.missing_keys(tree)):
        raise UsageError(f"{missing[0]} is not set. Pass {missing[0]}=VALUE.")
    return cast("T", OmegaConf.to_object(tree))


def not_a_key(default: Any = None) -> Any:
    """For a section's field that no file sets or shows."""
    return field(default=default, metadata={"omegaconf_ignore": True})


def one_or_each() -> Any:
    """For a section's field of text, which a file may give as a list."""
    return field(default=None, metadata={"kind": OneOrEach})


def values_of(config: Any) -> dict[str, Any]:
    """The keys of a config or of a section, as plain values."""
    values = {each.name: getattr(config, each.name) for each in _keys(config)}
    return {name: values_of(value) if is_dataclass(value) else deepcopy(value) for name, value in values.items()}


def _keys(section: Any) -> list[Field[Any]]:
    return [each for each in fields(section) if not each.metadata.get("omegaconf_ignore")]


def key_types(schema: Any) -> dict[str, type]:
    """Every dotted key, and its type apart from None."""
    annotations = {}
    for section in fields(schema):
        if is_dataclass(section.type):
            annotations.update(
                {f"{section.name}.{each.name}": each.metadata.get("kind", each.type) for each in _keys(section.type)}
            )
        else:
            annotations[section.name] = section.type
    return {key: _kind(annotation) for key, annotation in annotations.items()}


def _kind(annotation: object) -> type:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is dict and arguments[1] is Any:
        return Tree
    return cast("type", origin or annotation) if origin in (None, list, dict) else _kind(arguments[0])


def _mapping(setting: Setting) -> dict[str, Any]:
    """NeMo takes a list of mappings, to fix their order. One mapping keeps its order here."""
    where, given = f"{setting.source}: {setting.key}", {} if setting.tree is None else setting.tree
    joined: dict[str, Any] = {}
    for part in given if isinstance(given, list) else [given]:
        if not isinstance(part, dict):
            raise UsageError(f"{where} must be a mapping, or a list of mappings, not {show(part)}")
        if twice := joined.keys() & part.keys():
            raise UsageError(
                f"{where} has {min(twice)} twice. Give each entry a name of its own, with its keys below that name."
            )
        joined |= part
    return joined


def _with_entry(earlier: Setting | None, key: str, entry: Setting, kind: type) -> dict[str, Any]:
    name = entry.key.removeprefix(f"{key}.")
    # Dots go down a tree, except before a colon, where they are part of a name such as my.module:Class.
    *parents, last = re.findall(r"^[^:]*:[^.]*|[^.]+", name) or [""] if kind is Tree else [name]
    entries = parent = earlier.tree if earlier else {}
    for each in parents:
        if not isinstance(parent.get(each), dict):
            parent[each] = {}
        parent = parent[each]
    parent[last] = entry.tree if kind is Tree else entry.value
    return entries


def _check_names(setting: Setting) -> None:
    """For a list of names, or a name for each name."""
    where, given = f"{setting.source}: {setting.key}", setting.tree or []
    for name in [*given, *given.values()] if isinstance(given, dict) else given:
        if not name or not isinstance(name, str):
            raise UsageError(f"{where} holds plain values, as in a,b or name:value, not {show(name)}")
        if "${" in name or "???" in name:
            raise UsageError(f"{where} cannot hold ${{...}} or ???; write its entries out")


def referring_to(key: str, settings: dict[str, Setting]) -> Setting | None:
    reference = re.compile(rf"(?<!\\)\$\{{\.*{re.escape(key)}\}}")
    return next((s for s in settings.values() if any(map(reference.search, texts_in([s.value, s.tree])))), None)


def _check_references(settings: list[Setting]) -> None:
    total = 0
    for setting in settings:
        unescaped = re.sub(r"\\\\|\\\$", "", "\n".join(texts_in([setting.value, setting.tree])))
        rest, count = _REFERENCE.subn("", unescaped)
        if "${" in rest:
            raise UsageError(
                f"{setting.source}: {setting.key} may refer only to another key, as ${{run.seed}}, or to an "
                "environment variable, as ${oc.env:NAME}. Write \\${ for the characters themselves."
            )
        total += count
    if total > _MAX_REFERENCES:
        raise UsageError(f"the config has {total} ${{...}} references, and the limit is {_MAX_REFERENCES}")


def _assign(tree: DictConfig, setting: Setting, kind: type) -> None:
    value: Any = setting.value
    if kind is int and value and _WHOLE_NUMBER.fullmatch(value) and Decimal(value) == int(Decimal(value)):
        value = str(int(Decimal(value)))
    if kind in (list, dict, Tree):
        value = setting.tree
    if kind is list and value is None and OmegaConf.select(tree, setting.key) is not None:
        value = []  # For this key, null says nothing of its own.
    try:
        OmegaConf.update(tree, setting.key, value, merge=False)
    except ValidationError:
        found = "empty" if value is None else repr(value)
        raise UsageError(f"{setting.source}: {setting.key} must be {_TYPE_NAMES[kind]}, not {found}") from None
    except OmegaConfBaseException as error:
        raise _refusal(setting, error) from None


def _resolve(tree: DictConfig, setting: Setting) -> None:
    try:
        found = OmegaConf.select(tree, setting.key)
        if setting.tree:
            _resolve_below(found, setting)
    except OmegaConfBaseException as error:
        raise _refusal(setting, error) from None


def _resolve_below(node: Any, setting: Setting) -> None:
    keys: Any = list(node) if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        if OmegaConf.is_config(child := node[key]):
            # It could hold itself, or double at each reference.
            if OmegaConf.is_interpolation(node, key):
                raise UsageError(f"{setting.source}: under {setting.key}, {key} refers to a section; name one value")
            _resolve_below(child, setting)


def _refusal(setting: Setting, error: Exception) -> UsageError:
    what = f"{setting.key}={setting.value}" if setting.tree is None else getattr(error, "full_key", setting.key)
    return UsageError(f"{setting.source}: {what} cannot be used: {str(error).splitlines()[0]}")
