"""Nested lists and mappings, as a config's keys hold them."""

import re
from typing import Any


class Tree(dict[str, Any]):
    """The type of a key that is annotated `dict[str, Any]`. Anything may stand below it."""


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
