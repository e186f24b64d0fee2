"""Moved."""

from stageloom.trainer._data.files.json_records import read_json

__all__ = ["read_json"]
