"""Moved."""

from stageloom.trainer._data.megatron.stores import check_prefix, write_store

__all__ = ["check_prefix", "write_store"]
