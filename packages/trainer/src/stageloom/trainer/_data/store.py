"""Moved."""

from stageloom.trainer._data.stores.store import ANSWER

__all__ = ["ANSWER"]
