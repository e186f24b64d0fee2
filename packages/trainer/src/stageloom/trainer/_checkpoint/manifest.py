"""A finished checkpoint, known by its manifest.json."""

import hashlib
import json
import pickle
import re
from dataclasses import dataclass
from pathlib import Path

from stageloom.core import StageloomError, UsageError
from stageloom.trainer._checkpoint.chunks import Chunk, Held, Record
from stageloom.trainer._checkpoint.parts import checksum, index_of, read_parts
from stageloom.trainer._files import write_whole
from stageloom.trainer._text import read_text

VERSION = 1
MANIFEST = "manifest.json"
_MAX_CHARACTERS = 1 << 30
_PART = re.compile(r"rank-\d+-\w+/\w+\.distcp")


class DamagedError(StageloomError):
    """A checkpoint is not as it was written."""


@dataclass(frozen=True)
class Checkpoint:
    """One step on disk."""

    folder: Path
    #: What stays the same from step to step: the config, and what identifies the model and the data.
    about: Record
    #: The step, the data position, the loss scale and the step's metrics.
    progress: Record
    parts: list[Record]

    def write(self) -> None:
        content = {"about": self.about, "progress": self.progress, "parts": self.parts}
        # Only for torch's own tools. We never read it, since a pickle can run code.
        write_whole(self.folder / ".metadata", pickle.dumps(index_of(self.parts)))
        manifest = {"version": VERSION, "sha256": _digest(content), **content}
        write_whole(self.folder / MANIFEST, json.dumps(manifest).encode())

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        try:
            manifest = json.loads(read_text(folder / MANIFEST, "the file", _MAX_CHARACTERS))
        except UsageError as error:
            raise DamagedError(str(error).partition("; ")[0]) from None
        except (ValueError, RecursionError):
            raise DamagedError(f"{MANIFEST} is not JSON") from None
        refuse_newer(manifest, folder)
        match manifest:
            case {"sha256": digest, "about": dict(about), "progress": dict(progress), "parts": list(parts)} if (
                manifest.get("version") == VERSION
                and digest == _digest({"about": about, "progress": progress, "parts": parts})
                and all(isinstance(part, dict) and _PART.fullmatch(str(part.get("file"))) for part in parts)
            ):
                return cls(folder, about, progress, parts)
        raise DamagedError(f"{MANIFEST} does not match its checksum")

    def verify(self, share: slice = slice(None)) -> None:
        """Check a share of the files, so that the ranks can divide the work."""
        for part in self.parts[share]:
            path = self.folder / part["file"]
            try:
                if (size := path.stat().st_size) != part["bytes"]:
                    raise DamagedError(f"{part['file']} has {size:,} bytes in place of {part['bytes']:,}")
                if checksum(path) != part["sha256"]:
                    raise DamagedError(f"{part['file']} does not match its checksum")
            except OSError as error:
                raise DamagedError(f"{part['file']} cannot be read: {error.strerror}") from None

    def index(self) -> dict[str, Chunk]:
        """One chunk of each key."""
        return {record["key"]: Chunk.read(record) for part in self.parts for record in part["chunks"]}

    def fill(self, into: Held) -> None:
        read_parts(self.folder, self.parts, into)


def refuse_newer(record: object, folder: Path) -> None:
    match record:
        case {"version": int(version)} if version > VERSION:
            raise UsageError(f"{folder} has version {version}, and this stageloom reads {VERSION}. Upgrade it.")


def _digest(content: Record) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
