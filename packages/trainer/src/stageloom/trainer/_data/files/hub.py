"""A data set that the `datasets` library fetches."""

from collections.abc import Iterator
from pathlib import Path

from stageloom.core import UsageError
from stageloom.trainer._data.records.columns import Columns
from stageloom.trainer._data.records.record import Numbered


class Dataset:
    """One split of a data set, as a source of records."""

    def __init__(self, name: str, subset: str | None, split: str, key: str) -> None:
        # A split may be a slice of its files, such as train[:10%], so it is part of what decides the records.
        self.name, self.format = f"{name} ({split})", f"datasets {split}"
        self._rows = 0
        lead = f"{key}={name} is not a file or folder here (looked from {Path.cwd()})"
        try:
            import datasets
        except ImportError:
            raise UsageError(f"{lead}. To fetch it from the hub as a data set, `pip install datasets`.") from None
        try:
            self._dataset = datasets.load_dataset(name, subset, split=split)
        # The hub's client and each builder raise their own kinds.
        except Exception as error:
            reason = " ".join(str(error).split())[:400].rstrip(".")
            raise UsageError(
                f"{lead}, and `datasets` cannot load it: {reason}. Check the name, data.subset and data.split."
            ) from None
        self.files = [Path(file["filename"]) for file in self._dataset.cache_files]
        self._size = sum(file.stat().st_size for file in self.files)
        if not self.files:
            self.format += f" {self._dataset._fingerprint}"

    def records(self, columns: Columns) -> Iterator[Numbered]:
        # It imports pyarrow, which only a data set that has loaded is sure to have.
        from stageloom.trainer._data.files.arrow import records_of

        self._rows = 0
        for batch in self._dataset.with_format("arrow").iter(1024):
            for record in records_of(batch, columns):
                self._rows += 1
                yield -self._rows, record

    def bytes_read(self) -> int:
        return self._size * self._rows // max(len(self._dataset), 1)
