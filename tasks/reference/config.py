"""docs/config.md: each key's type and default from its field, and its meaning from the `#:` comment above that."""

import json
from dataclasses import is_dataclass

from tasks.reference.prose import inline, paragraphs, table
from tasks.reference.source import Definition, module

_HEADER = ["Key", "Default", "Type", "Meaning"]
_TYPES = {"int": "integer", "float": "number", "bool": "boolean", "str": "text", "list": "list"}
_TYPES |= {"dict": "mapping", "Tree": "mapping", "OneOrEach": "text or list"}


def page() -> list[str]:
    from stageloom.trainer._config.load import key_types, values_of
    from stageloom.trainer._train.configs.schema import Config

    config, types = Config(), key_types(Config)

    def keys(section: object, prefix: str) -> str:
        meanings = {member.name: member.text for member in _definition(section).members()}
        rows = []
        for name, default in values_of(section).items():
            if (key := prefix + name) in types:
                if not meanings[name]:
                    raise ValueError(f"{key} has no meaning: write one in a `#:` comment above its field")
                rows.append([f"`{key}`", _as_yaml(default), _TYPES[types[key].__name__], inline(meanings[name])])
        return table(_HEADER, rows)

    blocks = [keys(config, "")]
    for name, section in vars(config).items():
        if is_dataclass(section):
            blocks += [f"## {name}", *paragraphs(_definition(section).text), keys(section, f"{name}.")]
    return blocks


def _definition(section: object) -> Definition:
    return module(type(section).__module__).find(type(section).__name__)


def _as_yaml(value: object) -> str:
    import yaml

    if isinstance(value, str):
        return f"`{value if value and value == value.strip() else json.dumps(value)}`"
    return f"`{yaml.safe_dump(value, default_flow_style=True).splitlines()[0]}`"
