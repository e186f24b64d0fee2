"""Keeps secrets out of what a tracker is sent, and out of what is printed of its errors."""

import os
import re
from collections.abc import Mapping
from typing import Any

_HIDDEN = "***"
_SECRET_NAME = re.compile(r"(?i)secret|passw|credential|(^|_)(token|key|apikey|auth|pat)(_|$)")
#: Shorter values, such as 1 or true, are settings.
_SHORTEST = 8
_USER, _QUERY = re.compile(r"(?<=://)[^/\s]*(?=@)"), re.compile(r"(://[^\s?]*\?)\S*")


def without_secrets(text: str) -> str:
    """Without an address's user, password and query, or the value of a variable that is named like a secret."""
    for name, value in sorted(os.environ.items(), key=lambda each: -len(each[1])):
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name):
            text = text.replace(value, _HIDDEN)
    return _QUERY.sub(rf"\1{_HIDDEN}", _USER.sub(_HIDDEN, text))


def public_settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key. Text that is meant for a user's own code could be anything, so it is hidden."""
    found: dict[str, Any] = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict):
            found |= public_settings(value, f"{key}.")
        elif value is None or isinstance(value, int | float):
            is_secret = _is_free(key) and _SECRET_NAME.search(str(name))
            found[key] = _HIDDEN if is_secret else value
        else:
            found[key] = _HIDDEN if _is_free(key) and name != "class" else without_secrets(str(value))
    return found


def _is_free(key: str) -> bool:
    return ".args." in key or key.startswith("train.callbacks.")
