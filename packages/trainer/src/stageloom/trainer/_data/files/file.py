"""One file of data: unpacking it, telling its format, and reading it."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, cast

from stageloom.core import UsageError
from stageloom.core._internal import Table, decode, reading
from stageloom.trainer._data.files.json_records import split_json
from stageloom.trainer._data.records.columns import Columns, unknown_columns
from stageloom.trainer._data.records.record import BadRecordError, Numbered, lines_of

_SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".csv": "csv",
}
_BUILT_IN = "builtin:python-docs"
_PACKED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_HEADER = re.compile(r'"?\w[\w -]*+"?(?:([,;\t])"?\w[\w -]*+"?)+\n')


def format_by_name(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in _PACKED else path
    return _SUFFIXES.get(inner.suffix.lower())


class File:
    """A file of text or of records, compressed or not."""

    def __init__(self, path: Path, key: str, stated_format: str | None = None) -> None:
        self.name = str(path)
        #: Those whose content decides the records.
        self.files = [path]
        self._path, self._key, self._what = path, key, f"{key} {path}"
        self._raw: IO[bytes] | None = None
        self._share, self._stated = 0.0, bool(stated_format)
        self.format = {"jsonl": "json"}.get(stated_format or "", stated_format) or format_by_name(path) or self._guess()

    def text(self) -> Iterator[str]:
        """Without the line ends at its start and the white space at its end."""
        started = False
        held: list[str] = []
        for piece in self._decoded():
            piece = piece if started else piece.lstrip("\n")
            if not started and not self._stated:
                self._check_is_text(piece)
            started = started or bool(piece)
            if content := piece.rstrip(" \t\n"):
                yield from held
                yield content
                held = []
            held.append(piece[len(content) :])

    def records(self, columns: Columns) -> Iterator[Numbered]:
        if self.format in ("parquet", "arrow"):
            return self._columnar(columns)
        return split_json(self._decoded(), self.name) if self.format == "json" else self._rows(columns)

    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else int(self._share * self._path.stat().st_size)

    def _check_is_text(self, head: str) -> None:
        """Spreadsheets save tables as .txt, and editors add it to any name."""
        header = _HEADER.match(head)
        if _JSON.match(head):
            kind = "json"
        elif header and Columns({}).known(header[0].replace('"', "").split(header[1])):
            kind = "tsv" if header[1] == "\t" else "csv"
        else:
            return
        raise UsageError(
            f"{self._what} is not named as {kind.upper()}, and starts like it. "
            f"Set data.format={kind} to read its records, or data.format=text to learn it as it is."
        )

    def _rows(self, columns: Columns) -> Iterator[Numbered]:
        table = Table(lines_of(self._decoded(), self.name), self.name, columns.known, tabs=self.format == "tsv")
        if any(table.header) and not columns.known(table.header):
            found = f"Line {table.header_line} {unknown_columns(table.header)}"
            raise UsageError(f"{self.name} has no column whose name is known. {found}")
        for line, row in table:
            yield line, BadRecordError(row) if isinstance(row, str) else row

    def _columnar(self, columns: Columns) -> Iterator[Numbered]:
        _require_pyarrow(self._path, self.format.title())
        from stageloom.trainer._data.files.arrow import read_columnar

        with reading(self._path, self._key):
            for number, (share, record) in enumerate(read_columnar(self._path, self.format, columns), 1):
                self._share = share
                yield -number, record

    def _decoded(self) -> Iterator[str]:
        with self._open() as file:
            yield from decode(file, self._what)
        self._share = 1.0

    def _guess(self) -> str:
        with self._open() as file:
            head = file.read(6)
        if head.startswith((b"PAR1", b"ARROW1")):
            return "parquet" if head.startswith(b"PAR1") else "arrow"
        with self._open() as file:
            return "json" if _JSON.match(next(decode(file, self._what))) else "text"

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with reading(self._path, self._key), self._path.open("rb") as raw:
            self._raw = raw
            try:
                yield _unpacked(raw, raw.peek(10)[:10], self._path)
            except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
                raise UsageError(f"{self._what} is damaged or cut short ({error}); fetch it again") from None


class PythonDocs(File):
    """The documentation that ships with Python, a text that needs no download."""

    def __init__(self, name: str, key: str) -> None:
        if name != _BUILT_IN:
            raise UsageError(f"{key}={name} is not known; the only built-in text is {_BUILT_IN}")
        from pydoc_data import topics

        super().__init__(Path(topics.__file__), key, "text")
        self.name, self._topics = name, topics.topics

    def text(self) -> Iterator[str]:
        # Topics quote each other at length, which would leak training text into the held-out part.
        paragraphs = (paragraph.strip("\n") for topic in self._topics.values() for paragraph in topic.split("\n\n"))
        yield "\n\n".join(dict.fromkeys(paragraphs)).lstrip("\n").rstrip(" \t\n")


def _require_pyarrow(path: Path, kind: str) -> None:
    if not find_spec("pyarrow"):
        raise UsageError(
            f"{path} is in the {kind} format, which needs pyarrow. `pip install pyarrow`, "
            "or give the data as JSON Lines, plain or compressed with gzip."
        )


def _unpacked(raw: IO[bytes], head: bytes, path: Path) -> IO[bytes]:
    if head.startswith(b"\x1f\x8b"):
        return cast("IO[bytes]", gzip.GzipFile(fileobj=raw))
    if re.match(rb"BZh\d1AY&SY", head):
        return bz2.BZ2File(raw)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(raw)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        _require_pyarrow(path, "Zstandard")
        import pyarrow

        return cast("IO[bytes]", pyarrow.CompressedInputStream(raw, "zstd"))
    return raw
