"""What the commands read and print: a text a line, or a latent a line as JSON."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stageloom.core import UsageError
from stageloom.core._internal import decode, reading
from stageloom.trainer._data.files.json_records import read_json
from stageloom.trainer._data.records.record import BadRecordError, lines_of

if TYPE_CHECKING:
    from stageloom.trainer._latent.latent_model import Latent

VERSION = 1


def read_texts(path: Path) -> list[str]:
    texts = [line.strip() for line in lines_of(_text(path, "--file"), str(path))]
    return [text for text in texts if text]


def read_latents(path: Path) -> list[tuple[str, list[list[float]]]]:
    """Each with where it stands, for messages."""
    found = []
    for number, record in read_json(_text(path, "the file of latents"), str(path)):
        where = f"{path}, {'line' if number > 0 else 'record'} {abs(number)}"
        if isinstance(record, BadRecordError):
            raise UsageError(f"{where}: {record}")
        rows = record.get("latent") if isinstance(record, dict) else None
        if not _is_table(rows):
            raise UsageError(f'{where}: expected {{"latent": [[...], ...]}}, a row of numbers for each position')
        if record.get("version", VERSION) != VERSION:
            raise UsageError(f"{where} has version {record['version']!r}, and this stageloom reads {VERSION}")
        found.append((where, record["latent"]))
    if not found:
        raise UsageError(f"{path} holds no latents; `stageloom hiddens encode` writes them")
    return found


def latent_line(text: str, latent: "Latent") -> str:
    codes = {name: values.tolist() for name, values in latent.codes.items()}
    return json.dumps({"version": VERSION, "text": text, "latent": latent.values.tolist(), **codes})


def _text(path: Path, role: str) -> Iterator[str]:
    if str(path) == "-":
        yield from decode(sys.stdin.buffer, "the standard input")
        return
    with reading(path, role), path.open("rb") as file:
        yield from decode(file, f"{role} {path}")


def _is_table(rows: Any) -> bool:
    if not isinstance(rows, list) or not rows or not all(isinstance(row, list) for row in rows):
        return False
    numbers = all(type(value) in (int, float) and abs(value) < 1e38 for row in rows for value in row)
    return numbers and len(set(map(len, rows))) == 1
