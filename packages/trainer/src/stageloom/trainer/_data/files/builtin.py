"""A text that needs no download."""

from collections.abc import Iterator
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._data.records.columns import Columns
from stageloom.trainer._data.records.record import Numbered

_NAME = "builtin:python-docs"


class PythonDocs:
    """The documentation that ships with Python."""

    def __init__(self, name: str, key: str) -> None:
        if name != _NAME:
            raise UsageError(f"{key}={name} is not known; the only built-in text is {_NAME}")
        from pydoc_data import topics

        self.name, self.format, self.files = name, "text", [Path(topics.__file__)]
        self._topics = topics.topics

    def text(self) -> Iterator[str]:
        # Topics quote each other at length, which would leak training text into the held-out part.
        paragraphs = (paragraph.strip("\n") for topic in self._topics.values() for paragraph in topic.split("\n\n"))
        yield "\n\n".join(dict.fromkeys(paragraphs)).lstrip("\n").rstrip(" \t\n")

    def records(self, columns: Columns) -> Iterator[Numbered]:
        raise TypeError("the built-in text has no records")

    def bytes_read(self) -> int:
        return 0
