"""Bytes to text, and text files read and written."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from stageloom.core._errors import UsageError

PathLike = str | os.PathLike[str]

SAVE_AS_UTF8 = "Save it as UTF-8; for a Windows file, `iconv -f cp1252 -t utf-8` does that."
_CHUNK = 1 << 20


def decode(file: IO[bytes], name: object) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark, in pieces and with `\\n` line ends."""
    import webencodings  # Here, so that --help does not wait for it.

    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    line, last = 1, "\n"
    try:
        pieces, _ = webencodings.iter_decode(iter(partial(file.read, _CHUNK), b""), "utf-8", errors="strict")
        for piece in chain(pieces, [""]):
            text = line_ends.decode(piece, final=not piece)
            if "\0" in text:
                raise _not_text(name, line + text.count("\n", 0, text.index("\0")), 0)
            line += text.count("\n")
            # Files that were joined with `cat` have marks at the start of a line. Elsewhere it is a character.
            yield re.sub("\n\ufeff+", "\n", last + text)[1:] if "\ufeff" in text else text
            last = text.rstrip("\ufeff")[-1:] or last
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
        raise _not_text(name, line, error.object[error.start]) from None


def _not_text(name: object, line: int, byte: int) -> UsageError:
    return UsageError(
        f"{name} is not UTF-8 text, or UTF-16 with a byte-order mark: line {line} has the byte 0x{byte:02x}. "
        f"{SAVE_AS_UTF8} Export a workbook as CSV, and unpack an archive."
    )


@contextmanager
def reading(path: Path, role: str, *, pipes: bool = False) -> Iterator[None]:
    """Turn a failure to read the file into a message. `pipes` is for a file that is read only once."""
    try:
        if path.exists() and not path.is_file() and not (pipes and path.is_fifo()):
            raise UsageError(f"{role} {path} is {'a folder' if path.is_dir() else 'not a regular file'}; name a file")
        yield
    except FileNotFoundError:
        where = "" if path.is_absolute() else f" (looked from {Path.cwd()})"
        raise UsageError(f"{role} {path} does not exist{where}; check the path") from None
    except OSError as error:
        raise UsageError(f"{role} {path} cannot be read: {error.strerror or error}") from None


def read_text(path: PathLike, role: str, limit: int, *, pipes: bool = False) -> str:
    """A file's whole text, of at most `limit` characters. `role` says in messages what the file is."""
    text = ""
    with reading(Path(path), role, pipes=pipes), Path(path).open("rb") as file:
        for piece in decode(file, f"{role} {path}"):
            text += piece
            if len(text) > limit:
                raise UsageError(
                    f"{role} {path} is longer than the limit of {limit:,} characters; is it the right file?"
                )
    return text


def write_text(path: PathLike, text: str) -> None:
    """It never leaves half a file."""
    target, data = Path(path), text.encode("utf-8", "backslashreplace")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            target.write_bytes(data)
            return
        target = Path(os.path.realpath(target))
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            with suppress(OSError):
                draft.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
