"""Recognising a record: its columns, its messages and its shape."""

from stageloom.trainer._data.records.record import BadRecordError, lines_of

__all__ = ["BadRecordError", "lines_of"]
