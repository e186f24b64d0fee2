"""Parquet and Arrow files, a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from stageloom.core import UsageError
from stageloom.trainer._data.records.columns import Columns, spelled

_ROWS = 256


def read_columnar(path: Path, kind: str, columns: Columns) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each record, after the share of the file that has been read."""
    before = 0.0
    try:
        with pyarrow.OSFile(str(path)) as file:
            for share, batch in _parquet(file, columns) if kind == "parquet" else _arrow(file):
                # Arrow's readers trust the file's offsets, and a damaged one would be followed out of its buffer.
                batch.validate(full=True)
                # One batch may be all of a file.
                for number, record in enumerate(records_of(batch, columns), 1):
                    yield before + (share - before) * number / batch.num_rows, record
                before = share
    # Python has no value for some of Arrow's, such as a date beyond the year 9999.
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(
            f"{path} cannot be read as {kind.title()}: {reason}. "
            "Fetch it again or, if it is something else, set data.format."
        ) from None


def records_of(batch: Any, columns: Columns) -> Iterator[dict[str, Any]]:
    names = _wanted(batch.schema.names, columns)
    if len(set(names)) < len(names):
        raise pyarrow.ArrowInvalid("two of its columns have the same name")
    batch = batch.select(names)
    for start in range(0, batch.num_rows, _ROWS):
        for record in batch.slice(start, _ROWS).to_pylist():
            yield {column: _without_nulls(value) for column, value in record.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _wanted(names: list[str], columns: Columns) -> list[str]:
    """Other columns may be images. They are read only if something is missing, so that the message can list them."""
    known = [name for name in names if columns.reads(name)] if columns.known(names) else []
    mapped = {spelled(name) for name in columns.mapping.values()}
    return known if known and mapped <= set(map(spelled, known)) and "role" not in names else names


def _parquet(file: Any, columns: Columns) -> Iterator[tuple[float, Any]]:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    rows = 0
    for batch in table.iter_batches(_ROWS, columns=_wanted(table.schema_arrow.names, columns), use_threads=False):
        rows += batch.num_rows
        yield rows / table.metadata.num_rows, batch


def _arrow(file: Any) -> Iterator[tuple[float, Any]]:
    if file.read_at(6, 0) == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        for index in range(reader.num_record_batches):
            yield (index + 1) / reader.num_record_batches, reader.get_batch(index)
    else:
        file.seek(0)
        for batch in pyarrow.ipc.open_stream(file):
            yield file.tell() / file.size(), batch
