"""What a check is given, and what it finds."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    """What one check is to test."""

    #: Empty, and removed afterwards.
    folder: Path
    ranks: int | None
    dtype: str = "fp32"


class Status(StrEnum):
    """Only FAIL changes the command's exit status."""

    OK = "ok"
    WARN = "warn"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True)
class Result:
    """A check's verdict."""

    status: Status
    summary: str
    remedy: str = ""
    #: For the report.
    facts: dict[str, Any] = field(default_factory=dict)
    #: The end of what the check's processes printed, kept if it failed.
    output: str = ""
