"""A record's values as text and as lists."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from stageloom.trainer._data.records.record import BadRecordError, shown

# Finding each answer renders the conversation up to it, so the work grows with the square of this.
MAX_MESSAGES = 1000
_MAX_NESTING = 32
_LONGEST_LITERAL = 1 << 20
#: The roles whose words are a tool call.
CALLERS = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *CALLERS), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response", "function_response"), "tool"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")
# An answer may be JSON of its own, so a string counts as messages only if it has a speaker and their words.
_OBJECTS = re.compile(r"\s*(\[\s*)?\{")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.IGNORECASE)
_WORDS = re.compile(r"""["'](content|value)["']\s*:""", re.IGNORECASE)


def text_of(value: object, what: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and (found := _SURROGATE.search(value)):
            raise BadRecordError(f"{what} has \\u{ord(found[0]):04x}, which is half of a character")
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and not is_missing(value):
        return str(value)
    if isinstance(value, BadRecordError):
        raise value
    raise BadRecordError(f"{what} is {shown(value)}, and should be text")


def is_missing(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def holds_messages(value: object) -> bool:
    if isinstance(value, str):
        return bool(_OBJECTS.match(value) and _SPEAKER.search(value) and _WORDS.search(value))
    return isinstance(value, list | dict)


def list_of(value: object, what: str) -> list[Any]:
    """A table's cell holds a list as JSON, or as Python prints it."""
    if isinstance(value, str):
        value = _parsed(value)
    if isinstance(value, BadRecordError):
        raise value
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadRecordError(f"{what} is {shown(value)}, and should be a list")
    if len(value) > MAX_MESSAGES:
        raise BadRecordError(f"{what} has {len(value):,} entries, and the limit is {MAX_MESSAGES:,}")
    # `datasets` stores entries of mixed types as JSON strings.
    return [_parsed(each) if isinstance(each, str) and each.startswith("{") else each for each in value]


def checked(value: Any, what: str, depth: int = 0) -> Any:
    """Nested values, such as tool calls, once every string in them is known to be text."""
    if depth > _MAX_NESTING:
        raise BadRecordError(f"{what} is nested more than {_MAX_NESTING} deep")
    if isinstance(value, dict):
        return {text_of(key, what): checked(each, what, depth + 1) for key, each in value.items()}
    if isinstance(value, list):
        return [checked(each, what, depth + 1) for each in value]
    return text_of(value, what) if isinstance(value, str | BadRecordError) else value


def _parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _LONGEST_LITERAL:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(text.strip())
    return text
