"""JSON and YAML that are read whole, within limits on their size."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from stageloom.core._errors import UsageError
from stageloom.core._names import naming, show
from stageloom.core._text import PathLike, read_text

if TYPE_CHECKING:
    from yaml import Node

_MAX_CHARACTERS = 64 * 2**20
#: Values in a file, and lines. The largest schedule has five for each forward.
MAX_FILE_ITEMS = 3_000_000
_MAX_NESTING = 32
#: A longer text in YAML counts as several values.
_LONG_TEXT = 1024
_ODD_SPACES = {"\t": "tabs", "\xa0": "no-break spaces"}


@contextmanager
def document(path: PathLike, role: str) -> Iterator[str]:
    """A file's text. Mistakes that are found inside the block are reported under its path."""
    text = read_text(path, role, _MAX_CHARACTERS, pipes=True)
    with naming(path):
        if not text.strip():
            raise UsageError("It is empty.")
        # Each becomes an object of dozens of bytes, so the file's size alone does not bound the memory.
        if max(sum(map(text.count, ",[{")), text.count("\n")) > MAX_FILE_ITEMS:
            raise UsageError(f"It has more than the limit of {MAX_FILE_ITEMS:,} values or lines.")
        yield text


def check_version(found: object, version: int) -> None:
    if isinstance(found, bool) or found not in (version, str(version), f"{version}.0"):
        raise UsageError(f"It has format version {show(found)}, and this stageloom reads version {version}.")


def parse_json(text: str, key: Callable[[str], str] = str) -> Any:
    """`key` gives the spelling under which a field is kept."""
    try:
        return json.loads(text, object_pairs_hook=partial(_object, key))
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UsageError(f"It is not valid JSON{where}: {json_mistake(error)}.") from None


def json_mistake(error: ValueError | RecursionError) -> str:
    """The cause of an error from the json module."""
    if not isinstance(error, json.JSONDecodeError):
        return "it is nested too deeply" if isinstance(error, RecursionError) else "a number has thousands of digits"
    rest = error.doc[error.pos :].strip()
    if not rest or error.msg.startswith("Unterminated"):
        return "it ends early, as if it were cut short"
    if rest.startswith(("//", "/*", "#", "```")):
        return "JSON has no comments or code fences, so remove this one"
    if rest.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        return "JSON allows no comma after the last entry"
    return f"{error.msg.removesuffix(' at')}, before {rest[:20].splitlines()[0]!r}"


def _object(key: Callable[[str], str], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would let a repeated field win silently."""
    found = {key(name): value for name, value in pairs}
    if len(found) < len(pairs):
        [(repeated, _)] = Counter(key(name) for name, _ in pairs).most_common(1)
        raise UsageError(f"The field {show(repeated)} is given twice in one object. Keep one of them.")
    return found


def compose_yaml(text: str, where: object, most: int, *, fast: bool = False) -> Node | None:
    """YAML's nodes, if they are at most `most` with their aliases written out. `fast` uses libyaml where it can."""
    import yaml

    loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader) if fast else yaml.SafeLoader
    values = 0
    open_at: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    try:
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                open_at.append((event.anchor, values))
                sizes[event.anchor] = most  # An alias inside what it names would never end.
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = open_at.pop()
                sizes[anchor] = values - start
            elif isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = 1 + len(event.value) // _LONG_TEXT
                values += sizes[event.anchor]
            elif isinstance(event, yaml.AliasEvent):
                values += sizes.get(event.anchor, 1)
            if len(open_at) > _MAX_NESTING or values > most:
                raise UsageError(f"{where} may be nested {_MAX_NESTING} deep and hold {most:,} keys and values")
        root: Node | None = yaml.compose(text, loader)
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = "".join(f" Use spaces in place of its {name}." for char, name in _ODD_SPACES.items() if char in text)
        raise UsageError(f"{where}{line}: not valid YAML: {problem}.{hint}") from None
    return root


def yaml_value(node: Node, where: object, scalar: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
    """Lists, dicts, None and text, since YAML would read `010` as 8 and `no` as false. `scalar` may type the text."""
    source, _, kind = node.tag.rpartition(":")
    if source != "tag:yaml.org,2002" or not kind.isalpha() or kind in ("binary", "merge"):
        raise UsageError(f"{where} holds plain values, lists and mappings, not tagged objects or merges")
    if depth > _MAX_NESTING:
        raise UsageError(f"{where} may be nested {_MAX_NESTING} deep")
    if isinstance(node.value, str):
        return None if kind == "null" else scalar(node) if scalar else node.value
    if node.id == "sequence":  # type: ignore[attr-defined]
        return [yaml_value(item, where, scalar, depth + 1) for item in node.value]
    found = {}
    for key, value in node.value:
        if isinstance(yaml_value(key, where, None, depth + 1), list | dict):
            raise UsageError(f"{where}: the key on line {key.start_mark.line + 1} is not a plain name")
        if key.value in found:
            raise UsageError(f"{where}: {key.value} is set a second time on line {key.start_mark.line + 1}; remove one")
        found[key.value] = yaml_value(value, where, scalar, depth + 1)
    return found
